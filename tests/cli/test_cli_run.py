import json
import re
import signal
from datetime import timedelta
from urllib.parse import urlsplit

import httpx
import pytest

from aioutbox import Record, Status
from tests.support.consumers import consumer_for
from tests.support.harness import numbered, poll
from tests.support.history import done_days_ago, kept, stored_no_retention
from tests.support.servers import RedisServer

BROKER = "tests.cli.factories:opened"


async def test_an_incident_is_solved_through_the_command_line_alone(app, cli, spawn):
    payloads = ["first", "poison", "second", "third"]
    await app.write(*(Record("orders", payload, key="order-7") for payload in payloads))
    relay = await spawn("run", "--broker", BROKER)
    await relay.line_with("published first")
    await app.eventually("SELECT count(*) = 2 FROM aioutbox.queue WHERE state = 'behind'")

    doctor = await cli("doctor")
    assert doctor.code == 1
    assert re.search(r"trouble +failed +1 failed record", doctor.out)
    assert re.search(r"order-7 +2 .*registry rejects", (await cli("stats")).out)
    follower = (await cli("list", "--status", "pending")).out.splitlines()[-1].split()[0]
    why = (await cli("why", follower)).out
    poison = re.search(r"behind (\S+),", why)[1]
    assert "poison" in (await cli("show", poison)).out

    skip = await cli(*re.search(r"`aioutbox (skip .*?)`", why)[1].split())

    assert (skip.code, skip.out) == (0, "Skipped 1 record.\n")
    await relay.line_with("published third")
    assert re.findall(r"published (\w+)", relay.seen) == ["first", "second", "third"]
    assert "skipped" in (await cli("why", poison)).out
    assert (await cli("doctor")).code == 0
    assert await relay.end(signal.SIGTERM) == 0
    assert urlsplit(app.dsn).password not in relay.seen


async def test_sigterm_lets_a_started_publish_finish(app, cli, spawn, tmp_path):
    (record,) = await app.write(Record("t", "slow"))
    go_on = tmp_path / "go-on"
    arguments = ["--publish-timeout", "1m", "--stop-timeout", "1m", "--port", 0]
    relay = await spawn("run", "--broker", BROKER, *arguments, GO_ON=str(go_on))
    health = re.search(r"http\S+/health", await relay.line_with("Serving"))[0]
    await relay.line_with("publishing slowly")

    relay.process.send_signal(signal.SIGTERM)
    async with httpx.AsyncClient(trust_env=False) as client:
        await poll(lambda: client.get(health), lambda got: got.status_code == 503)
    go_on.touch()

    assert await relay.end() == 0
    assert relay.seen.index("published slow") < relay.seen.index("broker closed")
    assert await app.status(record) is Status.DONE
    assert await app.admin.relays() == []


async def test_the_port_serves_health_and_metrics_on_loopback(app, cli, spawn):
    await app.write(Record("t", "one"))
    relay = await spawn("run", "--port", 0, AIOUTBOX_BROKER=BROKER)
    url = re.search(r"(http://127\.0\.0\.1:\d+)/", await relay.line_with("Serving"))[1]
    await relay.line_with("published one")

    async with httpx.AsyncClient(base_url=url, trust_env=False) as client:
        assert (await client.get("/health")).json() == {"ok": True, "reason": None}
        await poll(lambda: client.get("/metrics"), lambda got: 'topic="t"} 1.0' in got.text)
        assert (await client.get("/other")).status_code == 404

    second = await spawn("run", "--broker", BROKER, "--port", urlsplit(url).port)
    assert await second.end() == 2
    assert "free port" in second.seen
    assert await relay.end(signal.SIGINT) == 0


@pytest.mark.parametrize("factory", ["PrintingBroker", "awaited", "instance"])
async def test_once_publishes_what_is_due_with_any_kind_of_factory(app, cli, spawn, factory):
    await app.write(*numbered(3))
    relay = await spawn("run", "--once", "--broker", f"tests.cli.factories:{factory}")
    assert await relay.end() == 0
    assert "Published 3 records." in relay.seen


async def test_a_url_names_a_real_broker(app, cli, spawn):
    records = await app.write(*numbered(3, keys=1))
    with RedisServer() as server:
        relay = await spawn("run", "--once", "--broker", server.url, "--retention", "forever")
        assert await relay.end() == 0
        arrivals = await consumer_for(server).read("t")
    assert [arrival.id for arrival in arrivals] == [record.id for record in records]


@pytest.mark.parametrize(
    ("broker", "cause"),
    [
        ("tests.cli.factories:broken", "RuntimeError"),
        ("tests.cli.factories:missing", "no attribute"),
        ("ftp://user:hunter2@broker.invalid", "no known broker"),
    ],
)
async def test_a_bad_broker_is_named_without_its_password(cli, spawn, broker, cause):
    relay = await spawn("run", "--broker", broker)
    assert await relay.end() == 2
    assert cause in relay.seen
    assert "hunter2" not in relay.seen


async def test_watch_prints_a_line_of_json_for_each_look(app, cli, spawn):
    watcher = await spawn("stats", "--watch", "--every", "50ms", "--json")
    assert json.loads(await watcher.line_with("pending"))["pending"] == 0
    await app.pool.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
        " WHERE datname = current_database() AND pid <> pg_backend_pid()"
    )
    await app.write(*numbered(2))
    await watcher.line_with('{"pending": 2,')
    assert await watcher.end(signal.SIGINT) == 0


async def test_the_dashboard_prints_a_link_that_opens_it_and_logs_changes(app, cli, spawn):
    await app.write(Record("a-topic", 0))
    server = await spawn("dashboard")
    link = (await server.line_with("http://127.0.0.1:")).strip()
    async with httpx.AsyncClient(follow_redirects=True, trust_env=False) as client:
        page = await client.get(link)
        assert "a-topic" in page.text
        pause = page.url.join("change?verb=pause&topic=a-topic")
        await client.post(pause, headers={"sec-fetch-site": "same-origin"})
    assert "a-topic" in await server.line_with("INFO aioutbox: Dashboard: pause")
    assert await server.end(signal.SIGINT) == 0


async def test_it_prunes_only_by_a_retention_that_is_stored_or_given(app, cli, spawn):
    async def run_once(*options):
        relay = await spawn("run", "--once", "--broker", BROKER, *options)
        assert await relay.end() == 0

    await stored_no_retention(app)
    records = await done_days_ago(app, 100, 60, 30)
    await run_once()
    assert await kept(app, records) == [100, 60, 30]

    async with app.outbox(retention=timedelta(days=90)):
        pass
    await run_once()
    assert await kept(app, records) == [60, 30]

    await run_once("--retention", "45d")
    assert await kept(app, records) == [30]
    # That was for one process: the application's retention stands.
    records = await done_days_ago(app, 60)
    await app.outbox().drain()
    assert await kept(app, records) == [60]


async def test_a_rate_limit_holds_records_back(app, cli, spawn):
    await app.write(*numbered(20))
    relay = await spawn("run", "--broker", BROKER, "--rate-limit", "0.01")
    await relay.line_with("published")
    assert await relay.end(signal.SIGTERM) == 0
    assert len(await app.admin.list(status="done")) == 1


async def test_a_tenant_rate_limit_holds_each_tenants_records_back(app, cli, spawn):
    await app.write(*(Record("t", n, tenant=tenant) for n in range(10) for tenant in "ab"))
    relay = await spawn("run", "--broker", BROKER, "--tenant-rate-limit", "0.01")
    for _ in range(2):
        await relay.line_with("published")
    assert await relay.end(signal.SIGTERM) == 0
    assert sorted(done.tenant for done in await app.admin.list(status="done")) == ["a", "b"]
