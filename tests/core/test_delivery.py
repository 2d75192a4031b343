"""A record is published if and only if its transaction commits, whole and once."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from aioutbox import Record, Status, Writer
from aioutbox.events import Claimed, Delivered, Failed, Started, Stopped
from tests.support.harness import numbered


async def test_a_late_commit_arrives_and_a_rollback_never_does(app):
    outbox = await app.start(iteration_rate=600)
    async with app.pool.acquire() as late, app.pool.acquire() as undone:
        slow, doomed = late.transaction(), undone.transaction()
        await slow.start()
        await outbox.writer.write(late, Record("t", 1))
        await doomed.start()
        await outbox.writer.write(undone, Record("t", 3))
        await app.write(Record("t", 2))
        await app.events.delivered(1)
        await doomed.rollback()
        await slow.commit()
    await app.events.delivered(2)
    assert await outbox.drain() == 0
    assert app.broker.values == [2, 1]


async def test_a_late_commit_behind_thousands_of_records_keeps_its_keys_order(app):
    await app.start(iteration_rate=600)
    first, second = Record("t", "first", key="k"), Record("t", "second", key="k")
    async with app.pool.acquire() as conn, conn.transaction():
        await Writer().write(conn, first)
        others = await app.write(*numbered(3000))
        await app.events.delivered(3000)
        await Writer().write(conn, second)
    await app.events.delivered(3002)
    app.broker.assert_each_once_in_key_order([first, *others, second])


async def test_a_rolled_back_savepoint_publishes_nothing(app):
    async with app.pool.acquire() as conn, conn.transaction():
        savepoint = conn.transaction()
        await savepoint.start()
        await Writer().write(conn, Record("t", "undone"))
        await savepoint.rollback()
        await Writer().write(conn, Record("t", "kept"))
    assert await app.outbox().drain() == 1
    assert app.broker.values == ["kept"]


@pytest.mark.parametrize("payload", [b'{ "a":1,  "a" : 2 }', b"\x08\x96\x01\x00\xff", b""])
async def test_bytes_reach_the_broker_unchanged(app, payload):
    await app.write(Record("t", payload))
    await app.outbox().drain()
    assert [call.payload for call in app.broker.acked] == [payload]


async def test_the_broker_gets_the_records_other_fields(app):
    (record,) = await app.write(Record("t", {"a": 1}, key="k", headers={"h": "é"}))
    await app.outbox().drain()
    got = app.broker.acked[0].record
    assert (got.id, got.key, got.headers) == (record.id, "k", {"h": "é"})
    assert (got.content_type, got.attempt, got.replay) == ("application/json", 1, 0)
    assert abs(datetime.now(UTC) - got.created_at) < timedelta(minutes=1)
    with pytest.raises(AttributeError):
        got.key = "other"


async def test_a_broker_needs_only_topic_and_payload(app):
    got = []

    class Plain:
        async def publish(self, topic, payload):
            got.append((topic, payload))

    await app.write(Record("t", "text"))
    assert await app.outbox(Plain()).drain() == 1
    assert got == [("t", b"text")]


async def test_a_record_is_done_only_after_publish_returns(app):
    release = asyncio.Event()
    app.broker.script = lambda call: release.wait()
    (record,) = await app.write(Record("t", 1))
    assert await app.status(record) is Status.PENDING
    await app.start(publish_timeout=60)
    await app.broker.called(1)
    assert await app.status(record) is Status.PROGRESS
    release.set()
    await app.events.delivered(1)
    assert await app.status(record) is Status.DONE


async def test_a_scheduled_record_wakes_the_relay_when_it_is_due(app):
    await app.start(iteration_rate=600)
    await app.write(
        Record("t", "tomorrow", deliver_at=timedelta(days=1)),
        Record("t", "soon", deliver_at=timedelta(seconds=0.3)),
        Record("t", "now"),
    )
    await app.events.delivered(2)
    assert app.broker.values == ["now", "soon"]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        ("UPDATE aioutbox.log SET headers = '[1]' WHERE id = $1", "headers"),
        ("""UPDATE aioutbox.log SET headers = '{"a": 1}' WHERE id = $1""", "headers"),
        ("UPDATE aioutbox.log SET created_at = 'infinity' WHERE id = $1", "created_at"),
        ("DELETE FROM aioutbox.log WHERE id = $1", "none in log"),
    ],
)
async def test_a_malformed_row_fails_alone(app, damage, reason):
    records = await app.write(*numbered(100))
    await app.pool.execute(damage, records[50].id)
    assert await app.outbox().drain() == 99
    (failed,) = app.events.of(Failed)
    assert failed.attempt.record.id == records[50].id
    assert reason in failed.error
    assert await app.admin.skip(records[50].id) == 1


async def test_events_tell_the_story_of_a_record(app):
    (record,) = await app.write(Record("t", 1))
    async with app.outbox():
        await app.events.delivered(1)
    story = [e for e in app.events.all if isinstance(e, Started | Claimed | Delivered | Stopped)]
    assert [type(event) for event in story] == [Started, Claimed, Delivered, Stopped]
    (attempt,) = story[2]
    assert (attempt.topic, attempt.record.id) == ("t", record.id)
    assert 0 <= story[2].durations[0] <= story[2].lags[0] < 60


async def test_drain_tries_each_due_record_once(app):
    async def refuse_odd(call):
        if call.value % 2:
            raise OSError("no")

    outbox = app.outbox()
    assert await outbox.drain() == 0
    app.broker.script = refuse_odd
    await app.write(*numbered(10), Record("t", 100, deliver_at=timedelta(hours=1)))
    assert await outbox.drain() == 5
    assert len(app.broker.calls) == 10


async def test_drain_ends_although_records_keep_coming(app):
    async def write_another(call):
        await app.write(Record("t", call.value + 1))

    app.broker.script = write_another
    await app.write(Record("t", 0))
    assert await app.outbox().drain() == 1


async def test_drain_waits_for_what_the_running_relay_holds(app):
    app.broker.script = lambda call: asyncio.sleep(0.01)
    outbox = await app.start()
    records = await app.write(*numbered(30, keys=1))
    await outbox.drain()
    app.broker.assert_each_once_in_key_order(records)


async def test_drain_beside_a_running_relay_ends_although_records_keep_coming(app):
    async def write_another(call):
        await app.write(Record("t", call.value + 1))

    app.broker.script = write_another
    await app.write(Record("t", 0))
    outbox = await app.start()
    async with asyncio.timeout(20):
        await outbox.drain()
    assert app.broker.values[0] == 0


async def test_drain_prunes_too(app):
    await app.outbox().prepare()
    (record,) = await app.write(Record("t", 1))
    assert await app.outbox(retention=0).drain() == 1
    assert await app.admin.get(record.id) is None
