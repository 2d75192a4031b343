"""Subscriptions and tenants on the command line."""

import asyncio
import re
import shlex
from datetime import timedelta
from uuid import uuid4

from aioutbox import Record, RetryPolicy, Status
from aioutbox.brokers import Router
from tests.support.harness import numbered, raising

BROKER = "tests.cli.factories:opened"
DAY = timedelta(days=1)


async def test_a_subscription_is_declared_filled_narrowed_and_removed(app, cli):
    await app.write(Record("orders.paid", 0), Record("mail", 0))
    await app.outbox().drain()

    made = await cli("subscribe", "search", "orders.*", "users.*", "--since", "1h")
    assert "given 1 earlier record" in made.out
    assert re.search(
        r"search +orders\.\* users\.\* +0 .*no relay", (await cli("subscriptions")).out
    )

    narrowed = await cli("subscribe", "search", "orders.*", answer="n\n")
    assert (narrowed.code, "take 'users.*'" in narrowed.err) == (1, True)
    assert (await cli("subscribe", "search", "orders.*", "-y")).code == 0

    assert (await cli("unsubscribe", "serch")).code == 2
    refused = await cli("unsubscribe", "search", answer="n\n")
    assert "give up its 1 undelivered record" in refused.err
    assert "Removed" in (await cli("unsubscribe", "search", answer="y\n")).out
    assert [one["name"] for one in (await cli("subscriptions", "--json")).json()] == ["default"]


async def test_doctor_reports_a_subscription_with_no_relay_and_a_record_with_none(app, cli):
    await app.start(subscription="stream", topics=["orders.*"])
    await app.eventually("SELECT count(*) FROM aioutbox.relay")
    assert (await cli("doctor")).code == 0

    await app.admin.subscribe("search", ["orders.*"])
    assert re.search(r"warning +relays .*'search'", (await cli("doctor")).out)
    await app.write(Record("orders.paid", 0), Record("odrers.paid", 0))

    doctor = await cli("doctor")
    assert doctor.code == 1
    assert re.search(r"trouble +relays .*'search'", doctor.out)
    assert re.search(r"trouble +topics .*odrers\.paid", doctor.out)


async def test_each_delivery_is_shown_and_changed_by_itself(app, cli):
    for name in "search", "stream":
        await app.admin.subscribe(name, ["*"])
    (record,) = await app.write(Record("orders", 0))
    await app.outbox(subscription="stream").drain()
    assert (await cli("fail", record.id, "--subscription", "search")).code == 0

    shown = (await cli("show", record.id)).out
    assert re.findall(r"subscription +(\w+) *\nstatus +(\w+)", shown) == [
        ("search", "failed"),
        ("stream", "delivered"),
    ]
    assert re.search(
        r"(?s)'search'.*failed.*'stream'.*delivered", (await cli("why", record.id)).out
    )
    assert re.search(r"search +orders +no relay", (await cli("stats")).out)
    assert "search" in (await cli("errors")).out
    assert "search" not in (await cli("stats", "--subscription", "stream")).out
    assert "No record" in (await cli("list", "--subscription", "stream", "--status", "failed")).out

    assert "Requeued 1" in (await cli("requeue", "--subscription", "search", "-y")).out
    assert await app.outbox(subscription="stream").drain() == 0
    assert await app.outbox(subscription="search").drain() == 1


async def test_a_replay_says_that_it_reaches_every_subscription(app, cli):
    for name in "search", "stream":
        await app.admin.subscribe(name, ["*"])
    await app.write(Record("orders", 0))
    for name in "search", "stream":
        await app.outbox(subscription=name).drain()
    replay = await cli("requeue", "--status", "done", answer="y\n")
    assert "in 2 deliveries: 1 for 'search', 1 for 'stream'" in replay.err
    assert re.search(r"Requeued 1 done record.*, in 2 deliveries", replay.out)


async def test_a_tenant_is_paused_and_resumed_as_the_output_suggests(app, cli):
    held, _ = await app.write(Record("t", 0, tenant="acme inc"), Record("t", 1, tenant="other"))
    paused = await cli("pause", "--tenant", "acme inc")
    assert await app.outbox().drain() == 1
    assert re.search(r"acme inc +paused +1", (await cli("stats")).out)
    assert str(held.id) in (await cli("list", "--tenant", "acme inc")).out

    resumed = await cli(*shlex.split(re.search("`aioutbox (.*)`", paused.out)[1]))

    assert resumed.out == "Resumed the tenant 'acme inc'.\n"
    assert await app.outbox().drain() == 1


async def test_run_serves_one_subscription_and_keeps_to_its_topics(app, cli, spawn):
    for name in "search", "stream":
        await app.admin.subscribe(name, ["*"])
    order, user, mail = await app.write(
        *numbered(1, "orders.paid"), *numbered(1, "users"), *numbered(1, "mail")
    )

    unnamed = await spawn("run", "--broker", BROKER, "--once")
    assert await unnamed.end() == 2
    assert "search, stream" in unnamed.seen

    own = ["--subscription", "search", "--topic", "orders.*", "--topic", "users"]
    relay = await spawn("run", "--broker", BROKER, "--once", *own)
    assert await relay.end() == 0, relay.seen
    done = await app.admin.list(subscription="search", status="done")
    assert [one.id for one in done] == [order.id, user.id]
    assert await app.status(mail) is await app.status(order) is Status.PENDING


async def test_a_relay_whose_subscription_is_removed_exits_and_says_why(app, cli, spawn):
    await app.admin.subscribe("search", ["*"])
    own = ["--subscription", "search", "--iteration-rate", "0.2s"]
    relay = await spawn("run", "--broker", BROKER, *own)
    await relay.line_with("Started relay")
    await cli("unsubscribe", "search", "--yes")
    assert await relay.end() == 2
    assert "'search' was removed" in relay.seen.splitlines()[-1]


async def test_a_relay_that_seldom_looks_exits_as_soon_as_it_ends(app, cli, spawn):
    await app.admin.subscribe("search", ["*"])
    own = ["--subscription", "search", "--iteration-rate", "1h", "--lease", "1s"]
    relay = await spawn("run", "--broker", BROKER, *own)
    await relay.line_with("Started relay")
    await cli("unsubscribe", "search", "--yes")
    async with asyncio.timeout(10):
        assert await relay.end() == 2


async def test_one_broker_is_refused_only_for_the_subscription_that_routes(app, cli, spawn):
    await app.outbox().drain()
    await app.outbox(Router({"t": app.broker}), subscription="routed").drain()
    for name, code in {"routed": 2, "default": 0}.items():
        relay = await spawn("run", "--broker", BROKER, "--once", "--subscription", name)
        assert await relay.end() == code, relay.seen


async def test_one_records_two_deliveries_do_not_pass_for_two_records(app, cli):
    for name in "search", "stream":
        await app.admin.subscribe(name, ["*"])
    (record,) = await app.write(Record("orders", 0))

    for verb in "fail", "requeue", "skip", "requeue":
        result = await cli(verb, record.id, uuid4())
        assert " 1 record, in 2 deliveries." in result.out
        assert (result.code, "1 of 2 did not change" in result.err) == (1, True)


async def test_a_change_by_filters_says_how_many_records_it_left(app, cli):
    for name in "search", "stream":
        await app.admin.subscribe(name, ["*"])
    retrying, _ = await app.write(Record("retrying", 0), Record("later", 0, deliver_at=DAY))
    app.broker.script = raising(ConnectionRefusedError())
    for name in "search", "stream":
        await app.outbox(subscription=name, retry=RetryPolicy(delay=DAY, max_delay=DAY)).drain()
    assert [one.attempts for one in (await app.admin.get(retrying.id)).deliveries] == [1, 1]

    result = await cli("requeue", "--status", "pending", "-y")

    assert result.out == "Requeued 1 pending record, in 2 deliveries.\n"
    assert "1 of the 2 did not change" in result.err


async def test_stats_show_the_relays_of_a_subscription_however_it_is_spelt(app, cli):
    await app.admin.subscribe("other", ["*"])
    await app.start_registered(subscription="search")
    for name, relays in {"Search ": 1, "other": 0}.items():
        found = (await cli("stats", "--subscription", name, "--json")).json()
        assert len(found["relays"]) == relays
