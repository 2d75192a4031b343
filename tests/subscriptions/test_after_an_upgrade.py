"""What release 0.1.0 published may never be taken back, whoever is given it later."""

import pytest

from aioutbox import Record, migration_sql
from tests.life.steps import cancel, replace
from tests.support.own_server import app_on
from tests.upgrade import version_1


@pytest.mark.parametrize("take_back", [cancel, replace])
@pytest.mark.parametrize("default_is_removed", [False, True])
async def test_a_published_record_is_not_taken_back_once_it_is_in_a_history(
    empty_dsn, take_back, default_is_removed
):
    async with app_on(empty_dsn, migrate=False) as app:
        await app.pool.execute(version_1.SCHEMA)
        old_relay, record = version_1.OldRelay(app.pool), Record("t", 1)
        await version_1.write_one(app.pool, record)
        await old_relay.claim()
        await old_relay.acknowledge(record)
        await app.pool.execute(migration_sql(from_version=1))
        await app.outbox().drain()
        if default_is_removed:
            await app.admin.unsubscribe("default")

        assert await app.admin.subscribe("new", ["*"], "1d") == 1
        assert not await take_back(app, record)
        assert await app.outbox(subscription="new").drain() == 1
