"""docs/examples/subscriptions.py, on Redis and on loopback servers."""

import json
from datetime import timedelta
from time import monotonic

import pytest
from aiohttp import web
from standardwebhooks import Webhook

from aioutbox import Record, ThrottledError
from aioutbox.brokers.webhook import WebhookBroker
from aioutbox.events import Expired
from aioutbox.testing import advance
from docs.examples import subscriptions as example
from tests.brokers.rigs import Receiver
from tests.brokers.test_adapter_webhook import NEW
from tests.support.consumers import consumer_for
from tests.support.servers import HOST, RedisServer
from tests.writing.pages import load


def orders(arrivals):
    return [json.loads(arrival.payload)["id"] for arrival in arrivals]


async def test_orders_reach_the_stream_the_mailer_and_the_webhooks_that_work(app, monkeypatch):
    redis = app.stack.enter_context(RedisServer())
    mailer, shops = [await app.stack.enter_async_context(Receiver()) for _ in range(2)]
    statuses = {"good": 204, "gone": 410, "picky": 422, "down": 500}

    async def answer(request):
        return web.Response(status=statuses[request.query["shop"]])

    shops.answer = answer
    monkeypatch.setenv("DATABASE_URL", app.dsn)
    monkeypatch.setenv("BROKER_URL", redis.url)
    monkeypatch.setenv("MAILER_URL", mailer.url)
    monkeypatch.setattr(example, "ALLOW_NETWORKS", [HOST])
    monkeypatch.setattr(example, "GIVE_UP_AFTER", timedelta(seconds=2))
    for outbox in await app.stack.enter_async_context(example.outboxes()):
        await app.stack.enter_async_context(outbox)
    await app.pool.executemany(
        "INSERT INTO webhooks VALUES ($1, $2, $3)",
        [(shop, f"{shops.url}?shop={shop}", NEW) for shop in statuses],
    )

    began = monotonic()
    async with app.pool.acquire() as conn:
        for order, shop in enumerate([*statuses, "none", "good"]):
            await example.pay(conn, shop, order)
        await app.eventually("SELECT NOT enabled FROM webhooks WHERE tenant = 'gone'")
        await example.pay(conn, "gone", 6)
    await app.eventually("SELECT count(*) = 0 FROM aioutbox.queue WHERE subscription = 1")
    assert monotonic() - began > 0.5
    await app.eventually("SELECT count(*) = 0 FROM aioutbox.queue")

    assert sorted(orders(await consumer_for(redis).read("orders.paid"))) == list(range(7))
    assert sorted(orders(await mailer.read("orders.paid"))) == list(range(7))
    accepted = await shops.read("orders.paid")
    assert orders(accepted) == [0, 5]
    assert Webhook(NEW).verify(accepted[0].payload, dict(accepted[0].native.headers)) == {"id": 0}
    asked = [request.query["shop"] for request in shops.requests]
    assert (asked.count("gone"), asked.count("picky")) == (1, 1)
    assert asked.count("down") > 1
    await app.eventually("SELECT NOT enabled FROM webhooks WHERE tenant = 'down'")
    assert await app.pool.fetchval("SELECT count(*) FROM webhooks WHERE NOT enabled") == 2

    (shown,) = await example.deliveries(app.admin, "down")
    assert (shown["state"], shown["history"][0]["code"]) == ("expired", 500)
    statuses["down"] = 204
    await app.pool.execute("UPDATE webhooks SET enabled = true WHERE tenant = 'down'")
    assert not await example.resend(app.admin, "good", shown["id"])
    assert await example.resend(app.admin, "down", shown["id"])
    await app.eventually("SELECT count(*) = 0 FROM aioutbox.queue")
    (shown,) = await example.deliveries(app.admin, "down")
    assert [one["outcome"] for one in shown["history"][-3:]] == ["failed", "expired", "delivered"]
    assert len(await mailer.read("orders.paid")) == 7


@pytest.mark.parametrize("case", ["dead", "one bad record", "never tried"])
async def test_only_an_endpoint_that_was_tried_and_took_nothing_is_disabled(app, case):
    async def script(call):
        if call.value == "bad":
            raise ThrottledError("Bad gateway.", code=502)

    await app.pool.execute(example.TABLES)
    await app.pool.execute("INSERT INTO webhooks VALUES ('acme', '', '')")
    app.broker.script = script
    outbox = app.outbox(subscription="webhooks", give_up_after=600)
    await outbox.prepare()
    values = ["good", "bad"] if case == "one bad record" else ["bad"]
    await app.write(*(Record("t", value, key="k", tenant="acme") for value in values))
    if case != "never tried":
        await outbox.drain()
    async with app.pool.acquire() as conn:
        await advance(conn, 600)
    await outbox.drain()

    (expired,) = app.events.of(Expired)
    await example.Webhooks(app.pool).disable_if_gone_or_dead(expired)
    assert await app.pool.fetchval("SELECT enabled FROM webhooks") == (case != "dead")


async def test_the_manuals_several_endpoints_fail_apart(app):
    manual = load("docs/brokers/webhook.md", "def announce")
    receiver = await app.stack.enter_async_context(Receiver())

    async def answer(request):
        return web.Response(status=500 if request.query["of"] == "crm" else 204)

    receiver.answer, manual.endpoint_for.__globals__["pool"] = answer, app.pool
    await app.pool.execute(
        "CREATE TABLE endpoints "
        "(id text, customer text, topics text[], url text, secret text, enabled boolean)"
    )
    wanted = {"crm": "orders.paid", "chat": "orders.paid", "billing": "invoices.sent"}
    await app.pool.executemany(
        "INSERT INTO endpoints VALUES ($1, 'acme', $2, $3, $4, true)",
        [(id, [topic], f"{receiver.url}?of={id}", NEW) for id, topic in wanted.items()],
    )
    async with app.pool.acquire() as conn, conn.transaction():
        for n in range(2):
            await manual.announce(conn, "acme", "orders.paid", {"id": n})
    async with WebhookBroker(resolve=manual.endpoint_for, allow_networks=[HOST]) as broker:
        await app.outbox(broker, topics=["hooks.*"]).drain()

    assert orders(await receiver.read("hooks.orders.paid")) == [0, 1]
    assert {request.query["of"] for request in receiver.requests} == {"crm", "chat"}
    assert await app.admin.count(tenant="crm", status="pending") == 2


async def test_the_manuals_history_gets_the_subscriptions_deadline(app):
    await app.outbox().prepare()
    await app.write(Record("orders.paid", {"id": 7}))
    search = app.outbox(subscription="search", topics=["orders.*"], give_up_after="3d")

    manual = load("docs/subscriptions.md", "def add_with_history")
    assert await manual.add_with_history(search) == 1
    (record,) = await app.admin.list(subscription="search")
    assert record.expires_at > record.created_at + timedelta(days=3)
