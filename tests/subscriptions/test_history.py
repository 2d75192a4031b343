"""`admin.subscribe(..., since=...)`."""

import asyncio
from datetime import timedelta

import asyncpg
import pytest

from aioutbox import OutboxError, Record, Writer
from tests.support.harness import ScriptedBroker, numbered, poll


@pytest.fixture(autouse=True)
async def default_exists(app):
    await app.admin.subscribe("default", ["*"])


async def history(app, records):
    for record in records:
        await app.write(record)
    await app.outbox().drain()
    return records


async def drained(app, name="new"):
    broker = ScriptedBroker()
    await app.outbox(broker, subscription=name).drain()
    return broker


async def is_filling(app):
    return any(each.filling for each in await app.admin.subscriptions())


async def test_the_history_comes_in_order_and_before_what_follows(app):
    await history(app, numbered(3))
    since = await app.pool.fetchval("SELECT clock_timestamp()")
    done = await history(app, numbered(30, keys=3))
    await history(app, numbered(5, "other"))
    waiting = await app.write(*numbered(20, keys=3, start=30))
    assert await app.admin.subscribe("new", ["t"], since) == 50
    later = await app.write(*numbered(10, keys=3, start=50))
    (await drained(app)).assert_each_once_in_key_order([*done, *waiting, *later])


async def test_nothing_is_given_twice(app):
    await history(app, numbered(10, "a") + numbered(10, "b"))
    assert await app.admin.subscribe("new", ["a"], "1h") == 10
    assert await app.admin.subscribe("new", ["a"], "1h") == 0
    assert len((await drained(app)).acked) == 10
    assert await app.admin.subscribe("new", ["a", "b"], "1h") == 10
    assert {call.topic for call in (await drained(app)).acked} == {"b"}
    assert await app.admin.subscribe("default", ["*"], "1h") == 0


async def test_nothing_is_given_twice_when_only_another_subscription_keeps_the_record(app):
    await app.admin.subscribe("new", ["*"])
    (record,) = await app.write(Record("t", 1))
    await drained(app)
    assert await app.admin.prune(0) == 0
    assert await app.admin.subscribe("new", ["*"], "1h") == 0
    assert await app.admin.subscribe("newer", ["*"], "1h") == 1
    async with app.pool.acquire() as conn, conn.transaction():
        assert not await Writer().cancel(conn, record.id)


async def test_cancelled_expired_and_erased_records_are_left_out(app):
    kept, cancelled, erased = await app.write(*numbered(3))
    await app.write(Record("t", "expired", expires_at=timedelta(milliseconds=1)))
    async with app.pool.acquire() as conn, conn.transaction():
        assert await Writer().cancel(conn, cancelled.id)
    assert await app.admin.erase(erased.id) == 1
    await app.outbox().drain()
    assert await app.admin.subscribe("new", ["*"], "1h") == 1
    (await drained(app)).assert_each_once_in_key_order([kept])


async def test_a_scheduled_record_keeps_its_time(app):
    await app.write(Record("t", 1, deliver_at=timedelta(hours=1)))
    assert await app.admin.subscribe("new", ["*"], "1h") == 1
    assert (await drained(app)).calls == []


async def test_unrouted_records_take_their_place_in_the_history(app):
    await app.admin.subscribe("default", ["a"])
    records = await history(app, [Record("ab"[n % 2], n, key="k") for n in range(20)])
    await app.admin.subscribe("new", ["*"], "1h")
    (await drained(app)).assert_each_once_in_key_order(records)


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
async def test_a_writer_that_began_earlier_is_waited_for(app, reader, open_transaction, isolation):
    late, records = await open_transaction(isolation), numbered(3, keys=1)
    if isolation == "READ COMMITTED":
        await Writer().write(late, records.pop(0))
    subscribing = asyncio.create_task(app.admin.subscribe("new", ["t"], "1h"))
    await poll(lambda: is_filling(app))
    new = await reader("new")
    await Writer().write(late, records[0])
    await late.execute("COMMIT")
    await app.write(*records[1:])

    assert await subscribing == 1
    await new.events.delivered(3)
    assert new.values == [0, 1, 2]


async def test_a_transaction_that_stays_open_is_named(app, open_transaction):
    late = await open_transaction()
    await Writer().write(late, Record("t", 1))
    with pytest.raises(OutboxError, match=f"process {late.get_server_pid()}"):
        await app.admin.subscribe("new", ["t"], "1h", patience=0.1)
    await late.execute("COMMIT")
    assert await app.admin.subscribe("new", ["t"]) == 1


@pytest.fixture
async def half_filled(app):
    """Breaks off after the first step. Returns the records, the last 10 of which are still owed."""

    def interrupt(added):
        raise InterruptedError

    records = await app.write(*numbered(5001, keys=50))
    records += await app.write(*numbered(10, keys=5, start=5001))
    with pytest.raises(InterruptedError):
        await app.admin.subscribe("new", ["t"], "1h", on_progress=interrupt)
    assert await app.admin.count(subscription="new") == 5001
    return records


async def test_subscribing_again_finishes_an_interrupted_fill(app, half_filled):
    assert await is_filling(app)
    assert await app.admin.subscribe("new", ["t"]) == 10
    assert not await is_filling(app)


async def test_a_new_record_does_not_overtake_the_rest_of_an_interrupted_fill(app, half_filled):
    later = await app.write(*numbered(10, keys=10, start=6000))
    (await drained(app)).assert_each_once_in_key_order([*half_filled, *later])


async def test_two_fills_at_once_give_each_record_once(app):
    records = await history(app, numbered(40, keys=2))
    added = await asyncio.gather(*(app.admin.subscribe("new", ["t"], "1h") for _ in range(2)))
    assert max(added) == 40
    (await drained(app)).assert_each_once_in_key_order(records)


async def test_a_record_whose_cancel_is_open_is_not_revived(app, half_filled):
    cancelled = half_filled[-1]
    async with app.pool.acquire() as conn, conn.transaction():
        assert await Writer().cancel(conn, cancelled.id)
        with pytest.raises(OutboxError, match="locked"):
            await app.admin.subscribe("new", ["t"], patience=0.3)
    assert await app.admin.subscribe("new", ["t"]) == 0
    assert await app.admin.count(subscription="new") == len(half_filled) - 1


async def test_a_cancel_that_cannot_see_the_new_delivery_fails(app, half_filled):
    async with app.pool.acquire() as conn, conn.transaction(isolation="repeatable_read"):
        await conn.execute("SELECT 'takes the snapshot'")
        assert await app.admin.subscribe("new", ["t"]) == 10
        with pytest.raises(asyncpg.SerializationError):
            await Writer().cancel(conn, half_filled[-1].id)
