"""`outbox.prepare()` stores what a start would, and runs no relay."""

import pytest

from aioutbox import Record, SchemaError, Status
from tests.support.harness import numbered
from tests.support.own_server import app_on


async def test_it_installs_the_schema_and_stores_the_subscription_with_its_options(empty_dsn):
    async with app_on(empty_dsn, migrate=False) as app:
        outbox = app.outbox(subscription="s", topics=["a.*"], give_up_after=60, retention=99)
        for _ in range(2):
            await outbox.prepare()
            (stored,) = await app.admin.subscriptions()
            assert (stored.name, stored.topics) == ("s", ("a.*",))
            assert (stored.give_up_after, stored.retention) == (60, 99)


async def test_it_publishes_nothing_and_leaves_no_connection(app):
    (record,) = await app.write(Record("t", 1))
    outbox = app.outbox(database=app.dsn + "?application_name=prepared")
    await outbox.prepare()
    await app.eventually(
        "SELECT NOT EXISTS (SELECT FROM pg_stat_activity WHERE application_name = 'prepared')"
    )
    assert await app.admin.relays() == []
    assert not outbox.health().ok
    assert await app.status(record) is Status.PENDING
    assert await outbox.drain() == 1


async def test_a_prepared_subscription_misses_nothing_of_a_topic_that_another_takes(app, drained):
    await drained("first")
    await app.outbox(subscription="second").prepare()
    records = await app.write(*numbered(5, keys=2))
    for name in ("first", "second"):
        (await drained(name)).assert_each_once_in_key_order(records)


async def test_it_does_not_disturb_an_outbox_that_runs(app):
    outbox = await app.start()
    await outbox.prepare()
    await app.write(Record("t", 1))
    await app.events.delivered(1)
    assert outbox.health().ok


async def test_an_outbox_that_may_not_migrate_only_verifies(empty_dsn):
    async with app_on(empty_dsn, migrate=False) as app:
        with pytest.raises(SchemaError):
            await app.outbox(migrate=False).prepare()
