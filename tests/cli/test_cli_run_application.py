"""`aioutbox run` in a deployment: the application's outboxes, probes, variables and logs."""

import json
import re
import signal
from urllib.parse import urlsplit

import httpx
import pytest
import typer

from aioutbox import Record, Status, Writer
from aioutbox._cli.app import app as application
from aioutbox.admin import Admin
from aioutbox.brokers import Router
from tests.support.harness import numbered, poll
from tests.support.proxy import Proxy
from tests.support.servers import free_port

FACTORIES = "tests.cli.factories"
BROKER = f"{FACTORIES}:opened"


async def probes_of(relay, app):
    url = re.search(r"http://127\.0\.0\.1:\d+", await relay.line_with("Serving"))[0]
    return await app.stack.enter_async_context(httpx.AsyncClient(base_url=url, trust_env=False))


async def answer(client, path, wanted):
    return await poll(lambda: client.get(path), wanted)


@pytest.fixture
async def write_to_second(app, cli):
    assert (await cli("migrate", "--schema", "second")).code == 0

    async def write(record):
        async with app.pool.acquire() as conn, conn.transaction():
            await Writer(schema="second").write(conn, record)

    return write


async def test_sigterm_stops_all_outboxes_together_before_the_factory_closes(
    app, spawn, write_to_second, tmp_path
):
    await app.write(Record("orders", "slow"))
    await write_to_second(Record("mail", "slow"))
    go_on = tmp_path / "go-on"
    relay = await spawn("run", f"{FACTORIES}:named_outboxes", "--port", 0, GO_ON=str(go_on))
    client = await probes_of(relay, app)
    for _ in range(2):
        await relay.line_with("publishing slowly")
    assert (await client.get("/health")).json() == {"ok": True, "reason": None}
    metrics = (await client.get("/metrics")).text
    assert set(re.findall(r'outbox="(\w+)"', metrics)) == {"orders", "mail"}

    both = "outbox orders: stopped; outbox mail: stopped"
    for _ in range(2):
        relay.process.send_signal(signal.SIGTERM)
        health = await answer(client, "/health", lambda got: got.json()["reason"] == both)
    assert (health.status_code, (await client.get("/live")).status_code) == (503, 200)
    go_on.touch()

    assert await relay.end() == 0
    assert relay.seen.rindex("published slow") < relay.seen.index("broker closed")
    for word in "Started", "Stopped":
        assert set(re.findall(rf"{word} relay \S+ for outbox (\w+)", relay.seen)) == {
            "orders",
            "mail",
        }
    for schema in "aioutbox", "second":
        assert len(await Admin(app.pool, schema=schema).list(status="done")) == 1


async def test_a_second_ctrl_c_does_not_wait_for_a_publish(app, cli, spawn, tmp_path):
    (record,) = await app.write(Record("t", "slow"))
    options = ["--publish-timeout", "5m", "--stop-timeout", "5m", "--port", 0]
    relay = await spawn("run", "--broker", BROKER, *options, GO_ON=str(tmp_path / "never"))
    client = await probes_of(relay, app)
    await relay.line_with("publishing slowly")
    relay.process.send_signal(signal.SIGINT)
    await answer(client, "/health", lambda got: "stopped" in (got.json()["reason"] or ""))
    assert await relay.end(signal.SIGINT) == 0
    assert await app.status(record) is not Status.DONE


@pytest.mark.parametrize(("factory", "count"), [("outbox", 1), ("awaited_outboxes", 2)])
async def test_once_drains_each_outbox(app, spawn, write_to_second, factory, count):
    await app.write(Record("t", 1))
    await write_to_second(Record("t", 2))
    relay = await spawn(
        "run", "--json", AIOUTBOX_FACTORY=f"{FACTORIES}:{factory}", AIOUTBOX_ONCE="1"
    )
    assert await relay.end() == 0
    assert json.loads(relay.seen.splitlines()[-1]) == {"published": count, "failed": 0}


@pytest.mark.parametrize(
    ("factory", "label"), [("started_outbox", "default"), ("measured_outbox", "mine")]
)
async def test_each_delivery_is_counted_once(app, cli, spawn, factory, label):
    relay = await spawn("run", f"{FACTORIES}:{factory}", "--port", 0)
    client = await probes_of(relay, app)
    await answer(client, "/health", lambda got: got.is_success)
    await app.write(Record("t", "one"))
    counted = r"(?m)^aioutbox_delivered_total(.*)"
    metrics = await answer(client, "/metrics", lambda got: re.search(counted, got.text))
    assert re.findall(counted, metrics.text) == [
        f'{{outbox="{label}",subscription="",topic="t"}} 1.0'
    ]


async def test_the_application_keeps_its_retry_policy_and_hooks(app, cli, spawn):
    (record,) = await app.write(Record("t", "refused"))
    relay = await spawn("run", f"{FACTORIES}:impatient_outbox", AIOUTBOX_BROKER=BROKER)
    await relay.line_with("AIOUTBOX_BROKER has no effect")
    await relay.line_with("the hook saw a failure")
    assert await app.status(record) is Status.FAILED


async def test_the_process_ends_when_one_outbox_does(app, cli, spawn):
    await app.write(Record("t", 1))
    relay = await spawn("run", f"{FACTORIES}:self_stopping_outboxes")
    assert await relay.end() == 1
    assert "stopped outbox 1" in relay.seen


@pytest.mark.parametrize(("payload", "error"), [("poison", "rejects it"), ("refused", "is away")])
async def test_once_exits_with_1_if_a_publish_failed(app, cli, spawn, payload, error):
    await app.write(Record("good", "fine"), Record("bad", payload))
    relay = await spawn("run", "--once", "--broker", BROKER)
    assert await relay.end() == 1
    assert "Published 1 record." in relay.seen
    assert re.search(f"1 record could not be published.*{error}", relay.seen)


async def test_without_its_database_it_is_alive_but_not_ready(app, cli, spawn):
    async with Proxy(urlsplit(app.dsn).port) as proxy:
        options = {"AIOUTBOX_PORT": "0", "AIOUTBOX_ITERATION_RATE": "50ms"}
        relay = await spawn("run", "--broker", BROKER, "-d", proxy.reroute(app.dsn), **options)
        client = await probes_of(relay, app)
        await answer(client, "/health", lambda got: got.is_success)

        proxy.retarget(free_port())
        proxy.cut()
        await answer(client, "/health", lambda got: got.status_code == 503)
        assert (await client.get("/live")).status_code == 200

        proxy.retarget(urlsplit(app.dsn).port)
        await answer(client, "/health", lambda got: got.is_success)
        assert await relay.end(signal.SIGTERM) == 0


async def test_a_blocked_event_loop_is_not_alive(app, cli, spawn, tmp_path):
    go_on = tmp_path / "go-on"
    relay = await spawn("run", "--broker", BROKER, "--port", 0, GO_ON=str(go_on))
    client = await probes_of(relay, app)
    await app.write(Record("t", "blocking"))
    await relay.line_with("blocking the loop")
    with pytest.raises(httpx.TimeoutException):
        await client.get("/live", timeout=0.2)
    go_on.touch()
    assert (await client.get("/live")).status_code == 200


async def test_one_broker_is_refused_while_the_application_routes(app, cli, spawn):
    async def run_once(*options):
        relay = await spawn("run", "--once", *options)
        return await relay.end(), relay.seen

    await app.outbox(Router({"t": app.broker})).drain()
    routed, other = await app.write(Record("t", 1), Record("elsewhere", 2))

    code, said = await run_once("--broker", BROKER)
    assert code == 2
    assert "aioutbox run module:factory" in said
    assert [await app.status(one) for one in (routed, other)] == [Status.PENDING] * 2

    assert (await run_once("--broker", BROKER, "--one-broker"))[0] == 0
    assert await app.status(other) is Status.DONE
    # That was for one process.
    assert (await run_once("--broker", BROKER))[0] == 2

    await app.outbox().drain()
    assert (await run_once("--broker", BROKER))[0] == 0


async def test_a_running_relay_with_one_broker_ends_when_a_router_starts(app, cli, spawn):
    await app.write(*numbered(1))
    bare = await spawn("run", "--broker", BROKER, "--iteration-rate", "50ms")
    await bare.line_with("published")
    routing = await spawn("run", "--once", "--broker", f"{FACTORIES}:router")
    assert (await routing.end(), await bare.end()) == (0, 2)
    assert await app.admin.relays() == []


async def test_json_logs_are_one_object_a_line_up_to_the_last_error(app, cli, spawn):
    await app.write(Record('a "topic"', "poison"))
    relay = await spawn("run", "--once", "--broker", BROKER, AIOUTBOX_LOG_FORMAT="JSON")
    assert await relay.end() == 1
    printed = ("broker closed", "Published 0 records.")
    lines = [json.loads(line) for line in relay.seen.splitlines() if line not in printed]
    assert all(line.keys() == {"timestamp", "level", "logger", "message"} for line in lines)
    assert [line["level"] for line in lines[-2:]] == ["ERROR", "CRITICAL"]
    assert 'a "topic"' in lines[-2]["message"]


@pytest.mark.parametrize("name", ["run", "dashboard"])
def test_every_option_has_a_variable(name):
    prefixes = {"run": "AIOUTBOX_", "dashboard": "AIOUTBOX_(DASHBOARD_)?"}
    for parameter in typer.main.get_command(application).commands[name].params:
        if parameter.name not in ("database", "schema", "as_json"):
            assert re.fullmatch(prefixes[name] + parameter.name.upper(), parameter.envvar)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Nothing to run"),
        (["amqp://user:hunter2@broker.invalid"], "goes after --broker"),
        ([BROKER], "gave a PrintingBroker"),
        ([f"{FACTORIES}:no_outboxes"], "gave no outbox"),
        ([f"{FACTORIES}:broken"], "factories.py, line"),
        (["tests.cli.absent:outbox"], "cannot be imported"),
        (["--broker", f"{FACTORIES}:outbox"], f"aioutbox run {FACTORIES}:outbox"),
        ([f"{FACTORIES}:outbox", "--broker", BROKER], "--broker does not apply"),
        ([f"{FACTORIES}:outbox", "--schema", "other"], "--schema does not apply"),
    ],
)
async def test_a_mistake_is_named(cli, spawn, arguments, cause):
    relay = await spawn("run", *arguments)
    assert await relay.end() == 2
    assert cause in relay.seen
    assert "hunter2" not in relay.seen


async def test_subscriptions_of_one_schema_report_its_gauges_once(app, cli, spawn):
    await app.admin.subscribe("c", ["*"])
    (record,) = await app.write(Record("t", 0))
    await app.admin.fail(record.id)
    relay = await spawn("run", f"{FACTORIES}:five_subscriptions", "--port", 0)
    client = await probes_of(relay, app)
    for _ in range(6):
        await relay.line_with("Started relay")

    def gauges(metrics):
        return dict(re.findall(r'aioutbox_failed_records{outbox="(\w+)"} (\d+)', metrics.text))

    metrics = await answer(client, "/metrics", lambda got: {"a", "own"} <= set(gauges(got)))
    assert gauges(metrics) == {"a": "1", "own": "0"}
