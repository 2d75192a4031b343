"""Health tells the truth through restarts, and when one trouble follows another."""

import asyncio
import socket
from functools import partial

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from aioutbox import PermanentError, Record, RetryPolicy
from aioutbox._admin.gauges import backlog_event
from aioutbox.admin import Reason
from aioutbox.brokers.nats import NatsBroker
from aioutbox.brokers.redis import RedisBroker
from aioutbox.brokers.webhook import WebhookBroker
from aioutbox.events import Failed, Retrying
from aioutbox.telemetry._gauges import readings
from tests.support.harness import hang, numbered, poll, raising

QUICK = RetryPolicy(delay=0.1, max_delay=0.3)


def urgent(stats):
    return [problem for problem in stats.problems if problem.urgent]


def conditions(parts):
    return [part.condition for part in parts]


@pytest.mark.parametrize("fault", ["refuses", "hangs"])
@pytest.mark.parametrize(("adapter", "scheme"), [(NatsBroker, "nats"), (RedisBroker, "redis")])
async def test_a_quiet_topic_stays_red_through_a_restart(app, adapter, scheme, fault):
    dead = app.stack.enter_context(socket.socket())
    dead.bind(("127.0.0.1", 0))
    if fault == "hangs":
        dead.listen()
    url = f"{scheme}://127.0.0.1:{dead.getsockname()[1]}"
    broker = await app.stack.enter_async_context(adapter(url, ack_timeout=0.5))
    (record,) = await app.write(Record("mail", 0))
    old = await app.start(broker, retry=QUICK)
    (before,) = urgent(await poll(app.admin.stats, lambda s: conditions(s.topics) == ["failing"]))
    await old.stop()
    await app.pool.execute("UPDATE aioutbox.queue SET state = 'due', due = now() + interval '40 s'")

    await app.start_registered(broker=broker, retry=QUICK)

    (after,) = urgent(await app.admin.stats())
    assert (after.kind, after.since) == (Reason.FAILING, before.since)
    assert after.error == (await app.admin.get(record.id)).last_error
    assert (await app.admin.why(record.id)).reason is Reason.FAILING

    # It also keeps its start once the new relay has found out for itself.
    await app.admin.requeue(record.id)
    while not await app.pool.fetchval("SELECT count(*) FROM aioutbox.trouble"):
        assert [problem.since for problem in urgent(await app.admin.stats())] == [before.since]
    assert [problem.since for problem in urgent(await app.admin.stats())] == [before.since]


async def test_a_topic_that_is_down_stays_red_though_no_record_has_failed_twice(app):
    app.broker.script = raising(OSError("nobody home"))
    await app.write(*numbered(100))
    old = await app.start(retry=RetryPolicy(delay=60, max_delay=60))
    (before,) = urgent(await poll(app.admin.stats, lambda s: conditions(s.topics) == ["down"]))
    await old.stop()
    assert await app.pool.fetchval("SELECT max(attempts) FROM aioutbox.queue") == 1

    # The new relay learns nothing until its first calls time out.
    app.broker.script = hang
    await app.start_registered(publish_timeout=60)

    assert [problem.since for problem in urgent(await app.admin.stats())] == [before.since]


async def test_stored_attempts_say_nothing_once_the_topic_delivers_again(app):
    app.broker.script = raising(OSError("nobody home"))
    await app.write(Record("mail", 0))
    old = await app.start(retry=QUICK)
    await app.events.seen(Retrying, 3)
    await old.stop()
    await app.pool.execute("UPDATE aioutbox.queue SET state = 'due', due = now() + interval '1 h'")
    await app.start_registered()
    assert urgent(await app.admin.stats())

    app.broker.script = None
    await app.write(Record("other", 0), Record("mail", 1))
    await app.events.delivered(2)
    assert not urgent(await app.admin.stats())


@pytest.mark.parametrize(("fault", "cause"), [("refuses", "503"), ("hangs", "Timeout")])
@pytest.mark.parametrize("delivers_between", [True, False])
async def test_an_outage_has_its_own_cause_and_start(app, fault, cause, delivers_between):
    outage = asyncio.Event()

    async def answer(request):
        if request.headers["aioutbox-tenant"] == "dead":
            return web.Response(status=404)
        if outage.is_set() and fault == "hangs":
            await hang()
        return web.Response(status=503 if outage.is_set() else 200)

    server = await app.stack.enter_async_context(RawTestServer(answer, handler_cancellation=True))
    broker = WebhookBroker(str(server.make_url("/")), ack_timeout=0.5)
    await app.start(await app.stack.enter_async_context(broker), retry=QUICK)
    await app.write(Record("hook", 0, tenant="dead"))
    await poll(app.admin.stats, lambda stats: "failing" in conditions(stats.tenants))
    if delivers_between:
        await app.write(Record("hook", 0, tenant="a"))
        await app.events.delivered(1)

    outage.set()
    first, *_ = await app.write(*(Record("hook", 1, tenant=tenant) for tenant in "abc"))
    stats = await poll(app.admin.stats, lambda s: conditions(s.tenants) == ["failing"] * 4)

    everyones, own = stats.problems
    assert (everyones.urgent, everyones.tenants, cause in everyones.error) == (True, 3, True)
    assert everyones.since > (await app.admin.get(first.id)).created_at
    assert (own.urgent, own.tenant, "404" in own.error) == (False, "dead", True)
    assert (stats.topics[0].since, cause in stats.topics[0].last_error) == (everyones.since, True)


async def test_a_record_that_keeps_failing_while_others_flow_is_a_problem(app):
    async def refuse_one(call):
        if call.value == "poison":
            raise KeyError("customer")

    app.broker.script = refuse_one
    record = partial(Record, "t", tenant="acme")
    await app.write(record("poison", key="k"), *(record(n, key="k") for n in range(30)))
    await app.start(retry=QUICK)

    async def stats_while_others_flow():
        await app.write(record("other"))
        return await app.admin.stats()

    stats = await poll(
        stats_while_others_flow, lambda s: [p.kind for p in s.problems] == [Reason.RETRYING]
    )

    (problem,) = stats.problems
    assert (problem.urgent, problem.tenant, problem.waiting) == (False, "acme", 31)
    assert "KeyError" in problem.summary


async def test_a_subscription_whose_broker_refuses_everything_is_not_ok(app):
    app.broker.script = raising(OSError("nobody home"))
    await app.start(subscription="search", retry=QUICK)
    await app.write(Record("t", 0, tenant="acme"))
    await poll(app.admin.stats, lambda stats: conditions(stats.subscriptions) == ["failing"])

    app.broker.script = None
    await app.events.delivered(1)
    assert conditions((await app.admin.stats()).subscriptions) == ["ok"]


async def test_what_has_no_relay_is_not_ok(app):
    await app.admin.subscribe("search", ["*"])
    await app.write(Record("t", 0, tenant="acme"))
    stats = await app.admin.stats()
    assert conditions([*stats.subscriptions, *stats.topics, *stats.tenants]) == ["no relay"] * 3
    assert readings(backlog_event(stats), str)["topic_failing", "search", "t"] == 1


async def test_a_topic_whose_every_record_fails_is_not_ok(app):
    app.broker.script = raising(PermanentError("no such address"))
    await app.start()
    await app.write(*numbered(3))
    await app.events.seen(Failed, 3)
    stats = await app.admin.stats()
    assert conditions([*stats.subscriptions, *stats.topics]) == ["failed"] * 2

    app.broker.script = None
    await app.write(Record("t", 0))
    await app.events.delivered(1)
    stats = await app.admin.stats()
    assert conditions([*stats.subscriptions, *stats.topics]) == ["ok"] * 2
