"""Flows take turns, and each has a window and a timeout of its own."""

import asyncio
import re
from collections import Counter

import pytest

from aioutbox import Record, RetryPolicy
from aioutbox.events import Retrying, TopicDown
from tests.support.harness import PATIENCE, Events, ScriptedBroker, hang, numbered, raising

AT_ONCE = RetryPolicy(delay=0)


def of_tenant(tenant, count, topic="t"):
    return [Record(topic, n, tenant=tenant) for n in range(count)]


def timeouts(events):
    return [float(re.search(r"within (\S+) s", event.error)[1]) for event in events]


@pytest.fixture
def short_default_timeout(monkeypatch):
    monkeypatch.setattr("aioutbox._relay.scheduler.flows.DEFAULT_PUBLISH_TIMEOUT", 0.05)


async def test_a_tenants_record_does_not_wait_for_anothers_backlog(app):
    app.broker.script = lambda call: asyncio.sleep(0.01)
    await app.write(*of_tenant("bulk", 20_000))
    await app.start(concurrency=32)
    await app.events.delivered(200)
    await app.write(Record("t", "code", tenant="login"))
    before = len(app.broker.calls)
    await app.broker.until(lambda: any(c.record.tenant == "login" for c in app.broker.calls))
    assert len(app.broker.calls) - before < 1000


async def test_tenants_take_turns_and_within_one_its_topics_do(app):
    app.broker.script = lambda call: asyncio.sleep(0.002)
    wide = [record for topic in "abcd" for record in of_tenant("wide", 1000, topic)]
    await app.write(*wide, *of_tenant("narrow", 2000), *numbered(2000, "x"), *numbered(2000, "y"))
    await app.start(concurrency=16)
    await app.broker.called(2000)
    calls = app.broker.calls[400:2000]
    parties = Counter(call.record.tenant or call.topic for call in calls)
    assert all(250 < parties[name] < 550 for name in ("wide", "narrow", "x", "y")), parties
    topics = Counter(call.topic for call in calls if call.record.tenant == "wide")
    assert all(topics[topic] > 40 for topic in "abcd"), topics


async def test_a_dead_tenant_does_not_take_its_topic_down_for_others(app):
    async def script(call):
        if call.record.tenant == "gone":
            raise OSError

    app.broker.script = script
    await app.write(*of_tenant("gone", 200))
    await app.start()
    await app.events.seen(TopicDown)
    await app.write(*of_tenant("fine", 200), *numbered(200))
    await app.events.delivered(400)
    assert [(down.topic, down.tenant) for down in app.events.of(TopicDown)] == [("t", "gone")]


async def test_key_order_holds_across_tenants_although_one_has_a_backlog(app):
    app.broker.script = lambda call: asyncio.sleep(0.001)
    records = await app.write(
        *of_tenant("bulk", 1000),
        *(Record("t", n, key="k", tenant=["bulk", "other", None][n % 3]) for n in range(30)),
    )
    await app.start(concurrency=16)
    await app.events.delivered(len(records))
    app.broker.assert_each_once_in_key_order(records)


async def test_an_untried_flow_starts_with_a_few_calls_and_earns_more(app):
    answer = asyncio.Event()

    async def script(call):
        if call.topic == "t":
            await answer.wait()
            await asyncio.sleep(0.02)

    app.broker.script = script
    await app.write(*numbered(2000))
    await app.start(publish_timeout=60)
    await app.broker.called(8)
    await app.write(Record("marker", 0))
    await app.events.delivered(1)
    assert app.broker.in_flight <= 16
    answer.set()
    await app.events.delivered(2001)
    assert app.broker.peak > 100


@pytest.mark.parametrize("concurrency", [8, 512])
async def test_however_many_flows_hang_one_that_has_been_succeeding_goes_on(app, concurrency):
    app.broker.script = lambda call: asyncio.sleep(0) if call.topic == "fine" else hang()
    await app.start(concurrency=concurrency, publish_timeout=600)
    await app.write(Record("fine", 0))
    await app.events.delivered(1)
    await app.write(*(Record(f"hangs{n % 300}", n) for n in range(3000)))
    await app.broker.until(lambda: app.broker.in_flight >= concurrency // 4)
    await app.write(*numbered(200, "fine"))
    await app.events.delivered(201)
    assert app.broker.in_flight <= concurrency // 2


@pytest.mark.usefixtures("short_default_timeout")
async def test_the_default_timeout_doubles_for_a_record_also_on_another_relay(app):
    app.broker.script = hang
    await app.write(Record("t", 0))
    for _ in range(3):
        await app.outbox(retry=AT_ONCE).drain()
    assert timeouts(app.events.of(Retrying)) == [0.05, 0.1, 0.2]


@pytest.mark.usefixtures("short_default_timeout")
async def test_the_default_timeout_doubles_for_a_flow_that_is_always_slow(app):
    app.broker.script = lambda call: asyncio.sleep(0.12)
    await app.start(retry=AT_ONCE)
    await app.write(Record("t", 0))
    await app.events.delivered(1)
    assert timeouts(app.events.of(Retrying))[:2] == [0.05, 0.1]
    await app.write(Record("t", 1), Record("other", 0))
    await app.events.delivered(3)
    retried = [event for event in app.events.of(Retrying)[2:] if timeouts([event])[0] < 0.12]
    assert {event.attempt.topic for event in retried} == {"other"}


@pytest.mark.usefixtures("short_default_timeout")
@pytest.mark.parametrize(
    ("given", "brokers_own", "exact"), [(0.02, None, 0.02), (None, 0.03, 0.03), (0.02, 60, 0.02)]
)
async def test_a_timeout_that_is_given_or_the_brokers_own_is_exact(app, given, brokers_own, exact):
    app.broker.script, app.broker.publish_timeout = hang, brokers_own
    await app.write(Record("t", 0))
    await app.start(publish_timeout=given, retry=AT_ONCE)
    assert set(timeouts(await app.events.seen(Retrying, 4))) == {exact}


@pytest.mark.parametrize(
    ("script", "why"),
    [(raising(OSError("wrong port")), "wrong port"), (hang, "did not acknowledge")],
    ids=["refuses", "hangs"],
)
async def test_a_relay_with_a_broken_link_stands_aside_and_says_why(app, script, why):
    broken, written = ScriptedBroker(script), 0
    healthy = [await app.start() for _ in range(2)]
    await app.eventually("SELECT count(*) = 2 FROM aioutbox.relay")
    outbox = await app.start(broken, publish_timeout=0.1, hooks=[Events()], iteration_rate=1)
    async with asyncio.timeout(PATIENCE):
        while "other relays go first" not in (outbox.health().reason or ""):
            written += len(await app.write(*numbered(50)))
            await app.events.delivered(written)
    assert why in outbox.health().reason
    assert outbox.health().ok

    before = len(broken.calls)
    for record in numbered(30):
        written += len(await app.write(record))
        await app.broker.called(written)
    assert len(broken.calls) - before <= 3
    assert not any(topic.down for topic in (await app.admin.stats()).topics)

    for relay in healthy:
        await relay.stop()
    broken.script = None
    await app.write(*numbered(50))
    await broken.until(lambda: len(broken.acked) == 50)
    assert outbox.health().reason is None


async def test_writes_to_flows_that_have_no_room_do_not_make_the_relay_spin(app, proxy, waits):
    app.broker.script = hang
    await app.write(*(Record("t", n, tenant=str(n % 300)) for n in range(6000)))
    await app.start(database=proxy.reroute(app.dsn), publish_timeout=600)
    await waits.long_ones(1)
    statements, begun = proxy.statements, waits.begun
    async with asyncio.timeout(PATIENCE), app.pool.acquire() as conn:
        while waits.begun < begun + 30:
            await conn.execute(
                "DO $$ BEGIN FOR i IN 1..200 LOOP"
                " PERFORM aioutbox.write('t', 'x', tenant => '1'); COMMIT;"
                " END LOOP; END $$"
            )
    assert proxy.statements - statements <= 1.5 * (waits.begun - begun)
