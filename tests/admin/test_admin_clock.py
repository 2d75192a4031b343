"""Stored times are judged by the database's clock, however wrong this machine's is."""

import pytest

from aioutbox import PermanentError, Record

pytestmark = pytest.mark.usefixtures("wrong_clock")


@pytest.mark.parametrize("since", ["1h", "yesterday"])
async def test_filters_count_back_from_the_databases_time(app, since):
    await app.write(Record("t", 1))
    assert len(await app.admin.list(since=since, until="now")) == 1
    assert await app.admin.count(until=since) == 0
    assert await app.admin.erase(until=since) == 0
    assert await app.admin.skip(status="pending", until=since) == 0
    assert await app.admin.skip(status="pending", since=since) == 1


async def test_as_of_counts_back_from_the_databases_time(app):
    async def refuse(_):
        raise PermanentError("no")

    app.broker.script = refuse
    await app.write(Record("t", 1))
    await app.outbox().drain()
    assert len(await app.admin.select(as_of="1h")) == 0
    assert len(await app.admin.select(as_of="now")) == 1


async def test_a_subscriptions_history_counts_back_from_the_databases_time(app):
    # A record that no subscription took would go to each new one, whatever its age.
    await app.outbox().prepare()
    await app.write(Record("t", 1))
    assert await app.admin.subscribe("later", ["t"], since="now") == 0
    assert await app.admin.subscribe("earlier", ["t"], since="1h") == 1
