"""Where each tenant is a destination of its own, each has its own limits."""

import asyncio
from collections import Counter
from itertools import pairwise
from time import monotonic

import pytest

from aioutbox import ConfigurationError, Record, RetryPolicy
from tests.support.harness import ScriptedBroker, hang, numbered
from tests.support.proxy import Proxy

BURST_SECONDS = 0.05


def records_of(tenant, count, topics=1, keys=0):
    return [
        Record(f"t{n % topics}", n, tenant=tenant, key=f"{tenant}-{n % keys}" if keys else None)
        for n in range(count)
    ]


def by_tenant(calls):
    return Counter(call.record.tenant for call in calls)


def timing(times):
    async def script(call):
        times.append(monotonic())

    return script


async def test_max_per_tenant_counts_a_tenants_calls_over_all_its_topics(app):
    in_flight, peak = Counter(), Counter()

    async def script(call):
        tenant = call.record.tenant
        in_flight[tenant] += 1
        peak[tenant] = max(peak[tenant], in_flight[tenant])
        await asyncio.sleep(0.02)
        in_flight[tenant] -= 1

    app.broker.script, app.broker.max_per_tenant = script, 3
    records = await app.write(
        *records_of("acme", 90, topics=5), *records_of("globex", 90), *records_of(None, 90)
    )
    await app.start()
    await app.events.delivered(len(records))
    assert (peak["acme"], peak["globex"]) == (3, 3)
    assert peak[None] > 3


async def test_a_tenant_that_has_all_its_calls_in_flight_delays_nobody(app):
    async def script(call):
        if call.record.tenant == "acme":
            await hang()

    app.broker.script, app.broker.max_per_tenant = script, 2
    await app.write(*records_of("acme", 2000, topics=50))
    await app.start(publish_timeout=600, concurrency=64)
    await app.broker.called(2)
    await app.write(*records_of("globex", 200, topics=2), *records_of(None, 200))
    await app.events.delivered(400)
    assert by_tenant(app.broker.calls)["acme"] == 2


async def test_a_dead_tenant_is_probed_ever_less_often_and_at_once_after_a_requeue(app):
    times = []

    async def refuse(call):
        times.append(monotonic())
        raise ConnectionError("Gone")

    app.broker.script, app.broker.max_per_tenant = refuse, 4
    records = await app.write(*records_of("acme", 200))
    await app.start(retry=RetryPolicy(delay=600, max_delay=600))
    # Any other flow is probed every second.
    await app.broker.until(lambda: len(times) > 1 and times[-1] - times[-2] > 1.2)
    waits = [later - earlier for earlier, later in pairwise(times)]
    assert waits[-1] > waits[-3] > waits[-5]

    app.broker.script = None
    assert await app.admin.requeue(records[0].id) == 1
    await app.events.delivered(1, within=waits[-1] * 0.8)
    await app.events.delivered(200)


@pytest.mark.parametrize(("topics", "keys"), [(1, 0), (4, 0), (4, 3)])
async def test_a_tenants_rate_limit_holds_across_relays_and_topics(app, topics, keys):
    times, rate = [], 50
    broker = ScriptedBroker(timing(times))
    for _ in range(3):
        await app.start(broker, tenant_rate_limit=rate)
    began = monotonic()
    records = await app.write(*records_of("acme", 60, topics, keys))
    await app.events.delivered(60, within=10)
    broker.assert_each_once_in_key_order(records)
    assert all(n <= (at - began + BURST_SECONDS) * rate for n, at in enumerate(times))


async def test_a_tenants_rate_limit_spares_other_tenants_and_records_with_none(app):
    await app.write(*records_of("acme", 3000, topics=3))
    await app.start(tenant_rate_limit=1 / 600)
    await app.events.delivered(1)
    others = [Record("t0", n, tenant=str(n)) for n in range(300)]
    await app.write(*others, *records_of(None, 1000))
    await app.events.delivered(1301, within=10)
    assert by_tenant(app.broker.calls)["acme"] == 1


async def test_a_tenants_topics_take_turns_under_its_rate_limit(app):
    await app.write(*records_of("acme", 1000))
    await app.start(tenant_rate_limit=10)
    await app.events.delivered(2)
    await app.write(Record("urgent", "now", tenant="acme"))
    before = len(app.broker.calls)
    await app.broker.called(before + 6)
    assert "now" in app.broker.values


async def test_both_rate_limits_hold_together(app):
    times = []
    app.broker.script = timing(times)
    await app.write(*records_of("acme", 10), *numbered(50))
    began = monotonic()
    assert await app.outbox(rate_limit=100, tenant_rate_limit=10).drain() == 60
    of_acme = [at for at, call in zip(times, app.broker.calls, strict=True) if call.record.tenant]
    for rate, starts in ((100, times), (10, of_acme)):
        assert all(n <= (at - began + BURST_SECONDS) * rate for n, at in enumerate(starts))


@pytest.mark.parametrize(
    ("rate", "tenants", "each", "keys"),
    [(4, 1, 4, 0), (100, 1, 100, 0), (100, 1, 100, 1), (1000, 3, 1000, 0), (5, 300, 5, 0)],
)
async def test_a_drain_waits_for_each_tenants_rate_limit(app, rate, tenants, each, keys):
    for tenant in range(tenants):
        await app.write(*records_of(str(tenant), each, topics=2, keys=keys))
    began = monotonic()
    assert await app.outbox(tenant_rate_limit=rate).drain() == tenants * each
    assert monotonic() - began >= (each - 1) / rate - BURST_SECONDS


@pytest.mark.parametrize("rate", [0, -1, "10", True, float("nan"), float("inf")])
async def test_an_unusable_rate_for_tenants_is_refused(app, rate):
    with pytest.raises(ConfigurationError, match=r"tenant_rate_limit=.*records a second"):
        app.outbox(tenant_rate_limit=rate)


@pytest.mark.parametrize("option", ["rate_limit", "tenant_rate_limit"])
async def test_a_drain_goes_on_when_a_turn_comes_during_a_claim(app, outbox_postgres, option):
    await app.write(*records_of("acme", 40))
    async with Proxy(outbox_postgres.port, delay=0.003) as proxy:
        assert await app.outbox(database=proxy.reroute(app.dsn), **{option: 40}).drain() == 40


@pytest.mark.parametrize("option", ["rate_limit", "tenant_rate_limit"])
async def test_a_drain_waits_for_the_turn_that_the_last_one_left(app, option):
    began = monotonic()
    for _ in range(3):
        await app.write(*records_of("acme", 1))
        assert await app.outbox(**{option: 2}).drain() == 1
    assert monotonic() - began > 1 - BURST_SECONDS


async def test_each_subscription_has_its_own_rate_for_a_tenant(app):
    other = ScriptedBroker()
    await app.start(tenant_rate_limit=1 / 600)
    await app.start(other, subscription="other", tenant_rate_limit=1 / 600)
    await app.write(*records_of("acme", 5))
    await app.events.delivered(2)
    assert len(app.broker.calls) == len(other.calls) == 1


@pytest.mark.parametrize("option", ["rate_limit", "tenant_rate_limit"])
async def test_a_stall_saves_up_no_burst_beyond_a_rate_limit(app, option):
    answers = asyncio.Event()
    app.broker.script, app.broker.max_per_tenant = lambda call: answers.wait(), 2
    await app.write(*records_of("acme", 200, topics=4))
    await app.start(publish_timeout=600, **{option: 20})
    await app.broker.called(2)
    await asyncio.sleep(2)
    answers.set()
    began = monotonic()
    await app.broker.called(2 + 30)
    assert monotonic() - began > 0.75
