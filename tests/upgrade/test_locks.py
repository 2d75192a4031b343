"""The upgrade gets its locks from a busy application, and aborts none of its transactions."""

import asyncio
from contextlib import aclosing

import asyncpg
import pytest

from aioutbox import Record, migration_sql
from tests.upgrade import version_2
from tests.upgrade.version_2 import OldRelay

WAITING = "SELECT count(*) >= $1 FROM pg_locks WHERE NOT granted"


@pytest.fixture(autouse=True)
async def _installed(app):
    await app.pool.execute(version_2.SCHEMA)


async def upgrade(app):
    await app.pool.execute(migration_sql(from_version=2))


async def one_connection(dsn):
    conn = await asyncpg.connect(dsn)
    try:
        while True:
            yield conn
    finally:
        conn.terminate()


async def new_connections(dsn):
    while True:
        async with aclosing(one_connection(dsn)) as connections:
            yield await anext(connections)


@pytest.mark.parametrize(
    ("connections", "replace"),
    [(one_connection, True), (new_connections, False)],
    ids=["replacing", "a connection for each request"],
)
async def test_it_succeeds_although_some_transaction_is_always_open(app, connections, replace):
    relay = await OldRelay(app.pool).start()

    async def keep_writing(seconds):
        async with aclosing(connections(app.dsn)) as each:
            async for conn in each:
                async with conn.transaction():
                    await version_2.write(conn, Record("t", 1), replace=replace)
                    await asyncio.sleep(seconds)
                if upgrading.done():
                    return

    async def keep_relaying():
        while True:
            await relay.deliver()

    async def upgrade_once_busy():
        await app.eventually("SELECT count(*) > 10 FROM aioutbox.log")
        await upgrade(app)

    async with asyncio.TaskGroup() as tasks:
        upgrading = tasks.create_task(upgrade_once_busy())
        for seconds in (0.11, 0.13, 0.17, 0.19):
            tasks.create_task(keep_writing(seconds))
        with pytest.raises(asyncpg.PostgresError) as refusal:
            await keep_relaying()
    assert not isinstance(refusal.value, asyncpg.TransactionRollbackError)


async def test_a_writer_that_has_waited_for_long_is_not_taken_for_a_deadlock(app):
    async def write_after_reading():
        async with app.pool.acquire() as conn, conn.transaction():
            await conn.execute("SELECT FROM aioutbox.subscription")
            return await version_2.write(conn, Record("t", 2))

    async with app.pool.acquire() as conn, conn.transaction():
        await version_2.write(conn, Record("t", 1))
        upgrading = asyncio.create_task(upgrade(app))
        await app.eventually(WAITING, 1)
        writing = asyncio.create_task(write_after_reading())
        await app.eventually(WAITING, 2)
        # The upgrade gets on just before the writer looks for a deadlock.
        await app.pool.execute(
            "SELECT pg_sleep_until(max(waitstart) + current_setting('deadlock_timeout')::interval"
            " - interval '60 ms') FROM pg_locks"
        )
    assert await writing
    await upgrading


async def test_it_waits_for_a_vacuum_without_holding_up_writers(app):
    async with app.pool.acquire() as vacuum, vacuum.transaction():
        await vacuum.execute("LOCK aioutbox.done IN SHARE UPDATE EXCLUSIVE MODE")
        upgrading = asyncio.create_task(upgrade(app))
        await app.eventually(WAITING, 1)
        waits_in = await app.pool.fetchval("SELECT mode FROM pg_locks WHERE NOT granted")
        assert await version_2.write(app.pool, Record("t", 1))
    await upgrading
    assert waits_in == "ShareUpdateExclusiveLock"
