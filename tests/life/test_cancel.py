"""`True` from a cancel or a replace means that the old record is never published."""

import asyncio
from datetime import timedelta

import asyncpg
import pytest

from aioutbox import Discard, NoRouteError, Record, RetryPolicy, Status, Writer
from aioutbox.testing import ThrowawayPostgres
from tests.life.steps import (
    ISOLATION_LEVELS,
    PATIENT,
    cancel,
    emptied,
    hold,
    in_state,
    outcomes,
    refuse,
    replace,
    someone_waits,
    subscribe,
)
from tests.support.harness import numbered
from tests.support.own_server import app_on

DAY = timedelta(days=1)


async def assert_too_late(app, record):
    assert not await cancel(app, record)
    assert not await replace(app, Record("t", "new", id=record.id))
    assert (await app.admin.get(record.id)).payload == record.payload


async def test_a_cancelled_id_is_remembered_and_only_replace_writes_it_again(app):
    await app.start(**PATIENT)
    (record,) = await app.write(Record("t", "old", deliver_at=DAY))
    assert [await cancel(app, record) for _ in range(2)] == [True, True]
    assert (await app.status(record), await outcomes(app, record)) == (Status.DONE, ["cancelled"])
    await app.write(Record("t", "repeat", id=record.id))
    assert await replace(app, Record("t", "new", id=record.id))
    await app.events.delivered(1)
    assert app.broker.values == ["new"]


async def test_a_transaction_can_take_back_its_own_records(app, conn):
    first, second = numbered(2, keys=1)
    await app.start(**PATIENT)
    async with conn.transaction():
        await Writer().write_many(conn, [first, second])
        assert await Writer().cancel(conn, first.id)
        for value in ("new", "newer"):
            assert await Writer().write(conn, Record("t", value, id=second.id), replace=True)
    await emptied(app)
    assert app.broker.values == ["newer"]


@pytest.mark.parametrize("error", [OSError(), None, Discard("unwanted")], ids=repr)
async def test_it_is_too_late_after_an_attempt(app, error):
    refuse(app, 0, error)
    (record,) = await app.write(*numbered(1))
    await app.start(retry=RetryPolicy(delay=600, max_delay=600))
    await app.broker.called(1)
    await app.eventually("SELECT NOT EXISTS (SELECT FROM aioutbox.queue WHERE claim IS NOT NULL)")
    await assert_too_late(app, record)


async def test_it_is_too_late_once_a_broker_has_said_that_it_has_no_route(app):
    # A handler may have done its work before it passed the record on to a Router.
    refuse(app, 0, NoRouteError("Not here."))
    (record,) = await app.write(*numbered(1))
    outbox = await app.start()
    await app.broker.called(1)
    await outbox.stop()
    await assert_too_late(app, record)


async def test_a_refusal_keeps_no_lock_that_the_settle_needs(app, conn):
    release = hold(app, 0)
    (record,) = await app.write(*numbered(1))
    await app.start(**PATIENT)
    await app.broker.called(1)
    async with conn.transaction():
        assert not await Writer().cancel(conn, record.id)
        release.set()
        await app.events.delivered(1)
        await assert_too_late(app, record)
        assert await app.admin.prune(0) == 1


@pytest.mark.parametrize("commits", [True, False])
@pytest.mark.parametrize("isolation", ISOLATION_LEVELS)
async def test_an_open_change_holds_up_its_key_and_nothing_else(app, conn, isolation, commits):
    await app.outbox().prepare()
    dropped, moved, _ = await app.write(*numbered(3, keys=1))
    transaction = conn.transaction(isolation=isolation)
    await transaction.start()
    assert await Writer().cancel(conn, dropped.id)
    assert await Writer().write(conn, Record("t", 3, id=moved.id, key=moved.key), replace=True)

    await app.start(**PATIENT)
    await app.write(Record("t", "stale", expires_at=-DAY), Record("t", "other", key="other"))
    await app.eventually("SELECT sum(count) = 2 FROM aioutbox.done")
    await in_state(app, "behind")
    assert await app.admin.prune(0) == 2
    assert app.broker.values == ["other"]

    await (transaction.commit() if commits else transaction.rollback())
    await emptied(app)
    assert app.broker.values[1:] == ([2, 3] if commits else [0, 1, 2])


async def test_the_row_ahead_settles_while_its_parked_follower_is_being_cancelled(app, conn):
    refuse(app, 0)
    await app.start(**PATIENT)
    (first,) = await app.write(*numbered(1, keys=1))
    await in_state(app, "failed")
    second, _ = await app.write(*numbered(2, keys=1, start=1))
    await in_state(app, "behind", 2)
    app.broker.script = None
    async with conn.transaction():
        assert await Writer().cancel(conn, second.id)
        await app.admin.requeue(first.id)
        await app.events.delivered(1)
    await emptied(app)
    assert app.broker.values == [0, 2]


@pytest.mark.parametrize("isolation", ISOLATION_LEVELS[1:])
async def test_an_old_snapshot_does_not_hide_a_publish(app, conn, isolation):
    (record,) = await app.write(*numbered(1))
    await conn.transaction(isolation=isolation).start()
    await conn.execute("SELECT")
    await app.start()
    await app.events.delivered(1)
    with pytest.raises(asyncpg.SerializationError):
        await Writer().cancel(conn, record.id)


@pytest.mark.parametrize("exists", [True, False])
async def test_a_change_that_waited_for_a_replace_acts_on_the_new_record(app, conn, exists):
    record = Record("t", "old")
    if exists:
        await app.write(record)
    async with conn.transaction():
        assert await Writer().write(conn, Record("t", "first", id=record.id), replace=True)
        second = asyncio.create_task(replace(app, Record("t", "second", id=record.id)))
        await someone_waits(app)
    assert await second
    assert (await app.admin.get(record.id)).payload == b"second"

    async with conn.transaction():
        assert await Writer().write(conn, Record("t", "third", id=record.id), replace=True)
        cancelling = asyncio.create_task(cancel(app, record))
        await someone_waits(app)
    assert await cancelling
    assert await app.status(record) is Status.DONE


@pytest.mark.parametrize("commits", [True, False])
async def test_pruning_passes_over_a_record_that_is_being_replaced(app, conn, commits):
    records = await app.write(*numbered(2))
    for record in records:
        assert await cancel(app, record)
    transaction = conn.transaction()
    await transaction.start()
    assert await Writer().write(conn, Record("t", "new", id=records[0].id), replace=True)
    assert await app.admin.prune(0) == 1
    await (transaction.commit() if commits else transaction.rollback())
    assert await app.admin.prune(0) == (0 if commits else 1)
    assert await app.admin.count() == (1 if commits else 0)


async def test_a_replace_that_waited_for_pruning_writes_the_record(app, conn):
    (record,) = await app.write(*numbered(1))
    assert await cancel(app, record)
    async with conn.transaction():
        assert await conn.fetchval("SELECT pruned FROM aioutbox.prune(0)") == 1
        replacing = asyncio.create_task(replace(app, Record("t", "new", id=record.id)))
        await someone_waits(app)
    assert await replacing
    assert await app.status(record) is Status.PENDING


async def test_every_delivery_is_cancelled_or_none(app):
    await subscribe(app, "default", "search")
    unsent, moved, sent = await app.write(*numbered(3, keys=1))
    assert await cancel(app, unsent)
    assert await outcomes(app, unsent) == ["cancelled"] * 2
    assert await replace(app, Record("t", "new", id=moved.id, key=moved.key))
    await app.start()
    await app.events.delivered(2)
    assert app.broker.values == [2, "new"]

    await assert_too_late(app, sent)
    await app.admin.prune(0)
    await assert_too_late(app, sent)
    assert await app.pool.fetchval("SELECT count(*) FROM aioutbox.queue") == 2


@pytest.mark.parametrize("verb", ["skip", "fail", "requeue"])
async def test_an_operator_who_waited_for_a_cancel_changes_nothing(app, conn, verb):
    (record,) = await app.write(*numbered(1))
    async with conn.transaction():
        assert await Writer().cancel(conn, record.id)
        changing = asyncio.create_task(getattr(app.admin, verb)(record.id, status="pending"))
        await someone_waits(app)
    assert await changing == 0
    assert await outcomes(app, record) == ["cancelled"]


async def test_an_operator_does_not_deadlock_a_transaction_that_cancels_two(app, conn):
    low, high = sorted(await app.write(*numbered(2)), key=lambda record: record.id)
    async with conn.transaction():
        assert await Writer().cancel(conn, high.id)
        skipping = asyncio.create_task(app.admin.skip(low.id, high.id))
        await someone_waits(app)
        assert await Writer().cancel(conn, low.id)
    assert await skipping == 0


async def test_a_record_that_an_operator_failed_is_unsent_unless_a_dead_relay_held_it(app):
    unsent, held = await app.write(*numbered(2))
    await app.pool.execute("UPDATE aioutbox.queue SET claim = 7 WHERE id = $1", held.id)
    assert await app.admin.fail(unsent.id, held.id) == 2
    assert await cancel(app, unsent)
    await assert_too_late(app, held)


async def test_a_removed_subscription_leaves_tomorrows_record_free_to_cancel(app):
    await subscribe(app, "default", "search")
    (record,) = await app.write(Record("t", 0, deliver_at=DAY))
    await app.admin.unsubscribe("search")
    assert await cancel(app, record)


async def test_a_replay_cannot_be_cancelled(app):
    (record,) = await app.write(*numbered(1))
    async with app.outbox():
        await app.events.delivered(1)
    assert await app.admin.requeue(record.id) == 1
    await assert_too_late(app, record)


async def test_after_a_crash_what_was_claimable_may_have_been_sent():
    with ThrowawayPostgres({"fsync": "off"}) as server:
        async with app_on(server.dsn) as app:
            due, tomorrow, next_week = await app.write(
                Record("t", 0), Record("t", 1, deliver_at=DAY), Record("t", 2, deliver_at=7 * DAY)
            )
            await app.admin.pause("t")
        server.stop("immediate")
        server.start()
        async with app_on(server.dsn, migrate=False) as app:
            await assert_too_late(app, due)
            assert await cancel(app, tomorrow)
            await app.start()
            await app.events.asleep()
            (later,) = await app.write(Record("t", 3))
            await assert_too_late(app, due)
            assert await cancel(app, next_week)
            assert await cancel(app, later)
