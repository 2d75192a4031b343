"""Records of one key start one after another, whatever fails and however many relays run."""

import asyncio
import random

import pytest

from aioutbox import PermanentError, Record, RetryPolicy, Status, Writer
from aioutbox.events import Failed, Retrying
from tests.life.steps import PATIENT, hold
from tests.support.harness import ScriptedBroker, numbered

QUICK = RetryPolicy(delay=0.005, max_delay=0.02)


async def test_a_failing_record_holds_its_key_and_no_other(app):
    others_arrived = asyncio.Event()

    async def fail_twice(call):
        if call.value == "other":
            others_arrived.set()
        elif call.value == 1 and call.record.attempt <= 2:
            await others_arrived.wait()
            raise OSError("not yet")

    app.broker.script = fail_twice
    await app.write(*(Record("t", n, key="k") for n in (1, 2, 3)), Record("t", "other", key="j"))
    await app.start(retry=QUICK, iteration_rate=600)
    await app.events.delivered(4)
    assert app.broker.values == ["other", 1, 2, 3]
    assert [call.value for call in app.broker.calls if call.record.key == "k"] == [1, 1, 1, 2, 3]


@pytest.mark.parametrize(("verb", "expected"), [("skip", [1, 2]), ("requeue", [0, 1, 2])])
async def test_a_failed_record_holds_its_key_across_topics_until_released(app, verb, expected):
    async def reject(call):
        raise PermanentError("bad")

    app.broker.script = reject
    head, *rest = await app.write(*(Record(f"t{n}", n, key="k") for n in range(3)))
    outbox = await app.start(iteration_rate=600)
    await app.events.seen(Failed)
    app.broker.script = None
    assert await outbox.drain() == 0
    assert [await app.status(record) for record in rest] == [Status.PENDING] * 2
    assert await getattr(app.admin, verb)(head.id) == 1
    await app.events.delivered(len(expected))
    assert app.broker.values == expected


async def test_every_earlier_record_counts_not_only_the_nearest(app):
    """A concurrent record between two ordered ones must not let the second one through."""
    release = asyncio.Event()

    async def script(call):
        if call.value == "first":
            raise OSError("not yet")
        await release.wait()

    app.broker.script = script
    await app.start(retry=RetryPolicy(delay=60), publish_timeout=60)
    async with app.pool.acquire() as conn, conn.transaction():
        await Writer().write(conn, Record("t", "first", key="k"))
        await app.write(Record("t", "concurrent", key="k"))
        await app.broker.called(1)
    other = ScriptedBroker(script)
    release.set()
    await app.start(other, retry=RetryPolicy(delay=60))
    await app.events.seen(Retrying)
    await app.write(Record("t", "after first", key="k"), Record("t", "marker"))
    await app.events.delivered(2)
    await app.eventually("SELECT count(*) = 1 FROM aioutbox.queue WHERE state = 'behind'")
    assert "after first" not in [call.value for call in app.broker.calls + other.calls]


@pytest.mark.parametrize(("keys", "batch_size"), [(1, 7), (5, 1), (40, 25), (400, 2000)])
async def test_relays_share_keys_in_order_while_the_broker_fails_at_random(app, keys, batch_size):
    dice = random.Random(keys)
    busy_keys, overlaps = set(), []

    async def flaky(call):
        overlaps.extend(busy_keys & {call.record.key})
        busy_keys.add(call.record.key)
        await asyncio.sleep(dice.choice([0, 0, 0.001]))
        busy_keys.discard(call.record.key)
        if dice.random() < 0.05:
            raise OSError("flaky")

    app.broker.script = flaky
    for _ in range(3):
        await app.start(retry=QUICK, batch_size=batch_size, concurrency=8, iteration_rate=600)
    records = numbered(200 if batch_size < 10 else 1600, keys=keys)
    for start in range(0, len(records), 100):
        await app.write(*records[start : start + 100])
    await app.events.delivered(len(records))
    app.broker.assert_each_once_in_key_order(records)
    assert overlaps == []


async def test_relays_that_come_and_go_repeat_nothing(app):
    app.broker.script = lambda call: asyncio.sleep(0.002)
    records = await app.write(*numbered(1500, keys=20))
    await app.start(concurrency=4)
    while app.events.delivered_count < len(records):
        async with app.outbox(stop_timeout=30):
            await app.events.delivered(min(app.events.delivered_count + 100, len(records)))
    app.broker.assert_each_once_in_key_order(records)


async def test_a_replay_goes_to_its_keys_tail(app):
    first, _ = await app.write(*numbered(2, keys=1))
    outbox = app.outbox()
    await outbox.drain()
    await app.write(*numbered(1, keys=1, start=2))
    await app.admin.requeue(first.id)
    await outbox.drain()
    assert [(c.value, c.record.replay) for c in app.broker.acked] == [
        (0, 0),
        (1, 0),
        (2, 0),
        (0, 1),
    ]


@pytest.mark.parametrize("batch_size", [1, 2000])
async def test_a_record_that_waits_for_another_flow_does_not_block_its_own(app, batch_size):
    await app.write(Record("paused", 0, key="k"), Record("t", 1, key="k"), Record("t", "free"))
    await app.admin.pause("paused")
    await app.start(batch_size=batch_size)
    await app.events.delivered(1, within=5)
    await app.admin.resume("paused")
    await app.events.delivered(3)
    assert app.broker.values == ["free", 0, 1]


async def test_large_followers_in_other_flows_do_not_crowd_out_their_keys_first_record(app):
    sizes = {"a": 15, "b": 13, "c": 13}
    await app.write(*(Record(topic, bytes(mib * 2**20), key="k") for topic, mib in sizes.items()))
    await app.start()
    await app.events.delivered(3)
    assert [call.topic for call in app.broker.calls] == list(sizes)


async def test_a_late_commit_for_a_slow_key_is_not_parked_and_unparked_in_a_loop(app, proxy, waits):
    release = hold(app, 0)
    await app.start(database=proxy.reroute(app.dsn), **PATIENT)
    async with app.pool.acquire() as conn, conn.transaction():
        await Writer().write(conn, Record("t", "late", key="t-0"))
        await app.write(*numbered(2, keys=1))
        await app.broker.called(1)
        await waits.long_ones(1)
    await waits.long_ones(2)
    before = proxy.statements
    await waits.long_ones(3)
    assert proxy.statements - before <= 4 * 3
    release.set()
    await app.events.delivered(3)
