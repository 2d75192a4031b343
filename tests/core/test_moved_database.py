"""Logical replication copies the tables, and leaves the sequence where it was made."""

import asyncio
from contextlib import AsyncExitStack

import asyncpg
import pytest

from aioutbox import Record, RetryPolicy, Status, Writer
from aioutbox.testing import ThrowawayPostgres
from tests.support.harness import numbered
from tests.support.own_server import app_on

SEQUENCE = "aioutbox.queue_seq"


@pytest.fixture(scope="module")
def server():
    with ThrowawayPostgres({"fsync": "off", "wal_level": "logical"}) as server:
        yield server


@pytest.fixture
async def move(server):
    """Returns the old database, and a call that moves it and returns the new one."""
    async with AsyncExitStack() as stack:
        old = await stack.enter_async_context(app_on(server.create_database()))
        new = await stack.enter_async_context(app_on(server.create_database()))

        async def move():
            await old.pool.execute("CREATE PUBLICATION everything FOR ALL TABLES")
            # Within one server, a subscription cannot make its own slot.
            await old.pool.execute("SELECT pg_create_logical_replication_slot('move', 'pgoutput')")
            await new.pool.execute(
                f"CREATE SUBSCRIPTION move CONNECTION '{old.dsn}' PUBLICATION everything"
                " WITH (create_slot = false)"
            )
            await new.eventually(
                "SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel"
            )
            await new.pool.execute("DROP SUBSCRIPTION move")
            return new

        yield old, move


async def write_one(conn, record):
    await Writer().write(conn, record)


async def write_many(conn, record):
    await Writer().write_many(conn, [record, *numbered(30, "others")])


async def write_in_sql(conn, record):
    await conn.execute(
        "SELECT aioutbox.write('t', $1::text::json, key => $2, id => $3)",
        record.payload.decode(),
        record.key,
        record.id,
    )


async def leave_the_sequence_behind(app):
    await app.pool.execute(f"SELECT setval('{SEQUENCE}', 1, false)")
    # A move leaves no session open.
    await app.pool.expire_connections()


async def test_a_move_by_logical_replication_keeps_writes_and_order(move):
    old, move = move
    done = await old.write(*numbered(5))
    await old.outbox().drain()
    waiting = await old.write(*numbered(5, keys=1))
    new = await move()

    later = await new.write(*numbered(20, keys=1, start=5))
    assert await new.admin.skip(done[0].id) == 0
    assert await new.outbox().drain() == 25
    new.broker.assert_each_once_in_key_order([*waiting, *later])


@pytest.mark.parametrize("isolation", ["read_committed", "serializable"])
@pytest.mark.parametrize("write", [write_one, write_many, write_in_sql])
async def test_the_first_write_mends_a_sequence_that_is_behind(app, write, isolation):
    await app.write(*numbered(5, keys=1))
    await leave_the_sequence_behind(app)
    async with app.pool.acquire() as conn, conn.transaction(isolation=isolation):
        await write(conn, Record("t", 5, key="t-0"))
    await app.outbox().drain()
    assert [call.value for call in app.broker.acked if call.record.key] == list(range(6))


async def test_first_writes_that_race_all_succeed(app):
    earlier = await app.write(*numbered(20, keys=8))
    await leave_the_sequence_behind(app)
    later = numbered(8, keys=8, start=20)
    await asyncio.gather(*(app.write(record) for record in later))
    await app.outbox().drain()
    app.broker.assert_each_once_in_key_order([*earlier, *later])


async def test_a_replay_goes_behind_what_waits(app):
    (first,) = await app.write(Record("t", 0, key="k"))
    await app.outbox().drain()
    await app.write(Record("t", 1, key="k"))
    await leave_the_sequence_behind(app)
    assert await app.admin.requeue(first.id) == 1
    await app.outbox().drain()
    assert app.broker.values == [0, 1, 0]


@pytest.mark.parametrize("next_value", [1, 1000])
async def test_a_drain_sends_what_was_moved_before_anything_is_written(app, next_value):
    await app.write(*numbered(5))
    await app.pool.execute(f"SELECT setval('{SEQUENCE}', {next_value}, false)")
    assert await app.outbox().drain() == 5


async def test_the_usual_resync_scripts_find_the_sequence(app):
    records = await app.write(*numbered(5))
    await app.outbox().drain()
    await leave_the_sequence_behind(app)
    (owner,) = await app.pool.fetch(
        "SELECT table_name, column_name FROM information_schema.columns"
        " WHERE table_schema = 'aioutbox' AND column_default LIKE 'nextval%'"
        f" AND pg_get_serial_sequence('aioutbox.' || table_name, column_name) = '{SEQUENCE}'"
    )
    resync = f"SELECT setval('{SEQUENCE}', max({owner[1]})) FROM aioutbox.{owner[0]}"
    assert await app.pool.fetchval(resync) == len(records)


@pytest.mark.parametrize("change", ["CACHE 20", "CYCLE", "INCREMENT -1"])
@pytest.mark.parametrize("write", [write_one, write_many, write_in_sql])
async def test_a_sequence_that_would_break_the_order_is_refused_by_name(app, write, change):
    async with app.pool.acquire() as conn:

        async def commit():
            record = Record("t", 1)
            async with conn.transaction():
                await write(conn, record)
            return record

        # Enough for the session to have settled on its plans.
        for _ in range(10):
            await commit()
        await app.pool.execute(f"ALTER SEQUENCE {SEQUENCE} {change}")
        with pytest.raises(asyncpg.PostgresError, match=f"ALTER SEQUENCE {SEQUENCE}") as refusal:
            await commit()
        await app.pool.execute(str(refusal.value).split("`")[1])
        assert await app.status(await commit()) is Status.PENDING


@pytest.mark.parametrize("next_commit", [1, 100], ids=["stays behind", "passes its old value"])
async def test_the_usual_resync_under_a_running_relay_delays_nothing(app, next_commit):
    """Each retry draws from the sequence too, so the log's highest seq sets it back."""

    async def script(call):
        if call.topic == "retried" and call.record.attempt < 4:
            raise OSError("not yet")

    app.broker.script = script
    await app.start(retry=RetryPolicy(delay=0.01, max_delay=0.01))
    records = await app.write(*numbered(5, "retried"), *numbered(5, keys=1))
    await app.events.delivered(10)
    await app.events.asleep()
    await app.pool.execute(f"SELECT setval('{SEQUENCE}', max(seq)) FROM aioutbox.log")

    for count in (next_commit, 1):
        records += await app.write(*numbered(count, keys=1, start=len(records)))
        await app.events.delivered(len(records))
    app.broker.assert_each_once_in_key_order(records)
