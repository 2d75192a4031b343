"""A slow, failing or blocked record delays only its key, and a dead topic only itself."""

import asyncio
import logging
import time

import pytest

from aioutbox import NoRouteError, PermanentError, Record, RetryPolicy, Status
from aioutbox.events import Failed, Retrying, TopicDown, TopicUp
from tests.support.harness import Events, ScriptedBroker, hang, numbered


def down_for(*prefixes):
    async def script(call):
        if call.topic.startswith(prefixes):
            raise ConnectionRefusedError("refused")

    return script


async def test_a_slow_publish_holds_up_nothing_and_outlives_its_lease(app):
    release = asyncio.Event()
    app.broker.script = lambda call: release.wait() if call.value == 0 else asyncio.sleep(0.001)
    records = await app.write(*numbered(501))
    await app.start(publish_timeout=60, lease=1)
    await app.start(publish_timeout=60, lease=1)
    await app.events.delivered(500)
    two_leases_on = await app.pool.fetchval("SELECT now() + interval '2 s'")
    await app.eventually("SELECT min(seen_at) > $1 FROM aioutbox.relay", two_leases_on)
    release.set()
    await app.events.delivered(501)
    assert len(app.broker.calls) == len(records)


async def test_an_outage_fails_nothing_and_only_probes_are_sent(app, caplog):
    caplog.set_level(logging.INFO, "aioutbox")
    app.broker.script = down_for("t")
    records = await app.write(*numbered(5000), *numbered(5000, keys=100))
    outbox = await app.start(iteration_rate=600)
    await app.events.seen(TopicDown)
    before, since = len(app.broker.calls), time.monotonic()
    await app.broker.called(before + 14)
    assert time.monotonic() - since > 0.7
    assert before < 200
    assert outbox.health().ok
    assert "down" in outbox.health().reason

    app.broker.script = None
    await app.events.delivered(len(records), within=90)
    app.broker.assert_each_once_in_key_order(records)
    assert app.events.of(Failed) == []
    first, *changes = caplog.messages
    assert "after attempt 1" in first
    assert [line.split(" is ")[1][:4] for line in changes] == ["down", "back"]


async def test_many_dead_topics_get_only_probes_and_all_come_back(app):
    app.broker.script = down_for("t")
    records = await app.write(*(Record(f"t{n % 100}", n) for n in range(2000)))
    await app.start(iteration_rate=600, retry=RetryPolicy(delay=0.001, max_delay=0.001))
    await app.events.seen(TopicDown, 100)
    before, since = len(app.broker.calls), time.monotonic()
    await app.write(*numbered(100, "fine"))
    await app.events.delivered(100)
    await app.broker.called(before + 100 + 5 * 100)
    assert time.monotonic() - since > 0.15
    app.broker.script = None
    await app.events.delivered(len(records) + 100)
    assert len(app.events.of(TopicUp)) == len(app.events.of(TopicDown)) == 100


async def test_each_relay_says_for_itself_that_a_flow_is_down(app):
    await app.write(*(Record("t", n, tenant="acme") for n in range(200)))
    for _ in range(2):
        heard, broker = Events(), ScriptedBroker(down_for("t"))
        await app.start(broker, hooks=[heard])
        (down,) = await heard.seen(TopicDown)
        assert (down.topic, down.tenant) == ("t", "acme")
        assert len({call.record.id for call in broker.calls}) >= 16


async def test_a_hanging_topic_leaves_slots_to_others_before_its_first_timeout(app):
    app.broker.script = lambda call: hang() if call.topic == "hangs" else asyncio.sleep(0)
    await app.write(*numbered(5000, "hangs"), *numbered(100, "fine"))
    await app.start(publish_timeout=600)
    await app.events.delivered(100)
    assert {call.topic for call in app.broker.acked} == {"fine"}


async def test_a_hanging_topic_is_set_aside(app):
    app.broker.script = lambda call: hang() if call.topic == "hangs" else asyncio.sleep(0)
    await app.write(*numbered(2000, "hangs"))
    await app.start(publish_timeout=0.1, concurrency=64)
    await app.events.seen(TopicDown)
    await app.write(*numbered(100, "fine"))
    await app.events.delivered(100)
    assert sum(call.topic == "hangs" for call in app.broker.calls) < 100


@pytest.mark.parametrize(
    ("topics", "count", "size"), [(1, 10_000, 1), (5, 10_000, 1), (1, 100, 2**20)]
)
async def test_the_backlog_of_slow_topics_does_not_delay_another_topic(app, topics, count, size):
    hurry = asyncio.Event()
    app.broker.script = lambda call: asyncio.sleep(0) if call.topic == "fine" else hurry.wait()
    slow = [Record(f"slow{n % topics}", bytes(size)) for n in range(count)]
    await app.write(*slow, Record("fine", 1))
    await app.start(publish_timeout=60)
    await app.broker.until(lambda: any(call.topic == "fine" for call in app.broker.acked))
    assert len(app.broker.acked) == 1
    hurry.set()
    await app.events.delivered(count + 1)


async def test_a_slow_keys_backlog_does_not_delay_another_key(app):
    app.broker.script = lambda call: asyncio.sleep(0.02 if call.topic == "slow" else 0)
    records = await app.write(*numbered(10_000, "slow", keys=1), Record("fine", -1, key="other"))
    await app.start(concurrency=8)
    await app.broker.until(lambda: -1 in app.broker.values)
    assert len(app.broker.acked) < 1000
    app.broker.script = None
    await app.events.delivered(len(records))
    app.broker.assert_each_once_in_key_order(records)


async def test_a_backlog_behind_a_failed_record_does_not_hold_other_keys(app):
    async def reject_the_head(call):
        if call.value == 0:
            raise PermanentError

    app.broker.script = reject_the_head
    head, *rest = await app.write(*numbered(10_000, keys=1), Record("t", -1, key="other"))
    await app.start(iteration_rate=600)
    await app.events.delivered(1)
    assert app.broker.values == [-1]
    await app.admin.skip(head.id)
    await app.events.delivered(len(rest))
    app.broker.assert_each_once_in_key_order(rest)


async def test_a_few_bad_records_do_not_set_their_topic_aside(app):
    async def refuse_some(call):
        if call.value < 8:
            raise OSError

    app.broker.script = refuse_some
    await app.write(*numbered(8))
    await app.start(retry=RetryPolicy(delay=0.001, max_delay=0.005))
    await app.events.seen(Retrying, 200)
    await app.write(*numbered(50, start=8))
    await app.events.delivered(50)
    assert app.events.of(TopicDown) == []


async def test_a_long_run_of_bad_records_cannot_keep_a_topic_down(app):
    async def refuse_the_old(call):
        if call.value < 3000:
            raise OSError

    app.broker.script = refuse_the_old
    await app.write(*numbered(3050))
    await app.start()
    await app.events.delivered(50)
    assert 1 <= len(app.events.of(TopicUp)) <= 4


async def test_a_paused_topic_waits_for_all_relays_and_holds_only_its_keys(app):
    await app.start(iteration_rate=600)
    await app.start(iteration_rate=600)
    await app.admin.pause("paused")
    records = await app.write(
        *numbered(50, "paused"),
        Record("paused", "first", key="k"),
        Record("open", "second", key="k"),
        Record("open", "free"),
    )
    await app.events.delivered(1)
    assert await app.outbox().drain() == 0
    assert [call.value for call in app.broker.calls] == ["free"]
    await app.admin.resume("paused")
    await app.events.delivered(len(records))
    app.broker.assert_each_once_in_key_order(records)
    assert not (await app.admin.stats()).topics


async def test_an_unrouted_record_waits_uncharged_for_a_relay_with_the_route(app):
    async def no_route(call):
        raise NoRouteError("no route")

    old = ScriptedBroker(no_route)
    await app.start(old, iteration_rate=600, retry=RetryPolicy(backoff_retries=0))
    records = await app.write(*numbered(200, keys=5))
    await old.called(10)
    assert await app.status(records[0]) is not Status.FAILED
    await app.start(iteration_rate=600)
    await app.events.delivered(len(records))
    app.broker.assert_each_once_in_key_order(records)
    assert {call.record.attempt for call in app.broker.acked} == {1}


async def test_a_drain_gives_up_on_a_topic_that_is_down_and_the_next_tries_afresh(app):
    app.broker.script = down_for("t")
    await app.write(*numbered(500))
    outbox = app.outbox(retry=RetryPolicy(delay=0))
    assert await outbox.drain() == 0
    assert len(app.broker.calls) < 100
    app.broker.script = None
    assert await outbox.drain() == 500
