"""An application on release 0.2.0 goes on writing through the upgrade, under its least grants."""

import asyncio
import json
from uuid import uuid4

import pytest

from aioutbox import Record, migration_sql
from aioutbox._topics import for_postgresql
from tests.support.harness import numbered
from tests.upgrade import version_2
from tests.upgrade.version_2 import OldRelay


@pytest.fixture
async def role(app, install_with_roles):
    pools = await install_with_roles(version_2)
    await (await OldRelay(pools.relay).start()).leave()
    return pools


# Each job is given a pending record, and returns what is then to be published, that one included.
async def write(conn, pending):
    record = Record("t", 1, key=pending.key)
    assert await version_2.write(conn, record)
    return [pending, record]


async def write_many(conn, pending):
    records = [Record("t", number, key=pending.key) for number in range(3)]
    assert await version_2.write_many(conn, records) == 3
    return [pending, *records]


async def write_from_sql(conn, pending):
    record = Record("t", "text", key=pending.key)
    call = "SELECT aioutbox.write('t', 'text'::text, key => $1, id => $2)"
    await conn.execute(call, record.key, record.id)
    return [pending, record]


async def cancel(conn, pending):
    assert await version_2.cancel(conn, pending)
    return []


async def replace(conn, pending):
    record = Record("t", 2, key=pending.key, id=pending.id)
    assert await version_2.write(conn, record, replace=True)
    return [record]


async def consume(conn, pending):
    assert await version_2.accept(conn, pending.id)
    assert not await version_2.accept(conn, pending.id)
    await version_2.prune_inbox(conn)
    return [pending]


JOBS = {
    write: "writer",
    write_many: "writer",
    write_from_sql: "writer",
    cancel: "canceller",
    replace: "canceller",
    consume: "consumer",
}


@pytest.mark.parametrize("isolation", ["read_committed", "repeatable_read"])
@pytest.mark.parametrize("job", JOBS)
async def test_a_call_works_before_during_and_after_the_upgrade(app, role, job, isolation):
    """The call that waits for the upgrade goes on in its old function, on the new tables."""
    before, during, after = records = numbered(3, keys=3)
    await version_2.write_many(app.pool, records)
    async with getattr(role, JOBS[job]).acquire() as conn:
        expected = await job(conn, before)
        async with conn.transaction(isolation=isolation):
            await conn.execute("SELECT 'a snapshot from before the upgrade'")
            async with app.pool.acquire() as owner, owner.transaction():
                await owner.execute(migration_sql(from_version=2))
                # The upgrade leaves the inbox alone, and this call must wait like the others.
                await owner.execute("LOCK aioutbox.inbox, aioutbox.log")
                waiting = asyncio.create_task(job(conn, during))
                await app.eventually("SELECT count(*) FROM pg_locks WHERE NOT granted")
            expected += await waiting
        expected += await job(conn, after)
    await app.outbox().drain()
    app.broker.assert_each_once_in_key_order(expected)


async def test_a_consumer_that_accepts_and_then_writes_is_in_no_deadlock(app, role):
    async with app.pool.acquire() as conn, conn.transaction():
        assert await version_2.accept(conn, uuid4())
        await app.pool.execute(migration_sql(from_version=2))
        assert await version_2.write(conn, Record("t", 1))
    assert await app.outbox().drain() == 1


async def test_a_snapshot_from_before_the_upgrade_still_routes_by_topic(app):
    await app.pool.execute(version_2.SCHEMA)
    await (await OldRelay(app.pool, "mail").start(["t"])).leave()
    async with app.pool.acquire() as conn, conn.transaction(isolation="repeatable_read"):
        await conn.execute("SELECT 'a snapshot from before the upgrade'")
        await app.pool.execute(migration_sql(from_version=2))
        await version_2.write_many(conn, [Record("t", 1), Record("other", 2)])
    assert await app.admin.count(subscription="mail") == 1


async def test_the_upgrade_spells_patterns_for_like_as_a_new_subscription_does(app):
    await app.pool.execute(version_2.SCHEMA)
    topics = ["a.*", "b?", "c_%\\d", "e[0-9].[ab]x", "f["]
    wanted = json.dumps(for_postgresql(topics))
    await app.pool.execute("SELECT aioutbox.subscribe('old', $1, NULL)", wanted)
    await app.pool.execute(migration_sql(from_version=2))
    await app.admin.subscribe("new", topics)
    old, new = await app.pool.fetch("SELECT exact_likes, rough_likes FROM aioutbox.subscription")
    assert old == new
