"""The code and the commands of the operator's guides."""

import asyncio
import json
import re
import runpy
import shlex
import sys
from contextlib import nullcontext
from importlib import import_module

import asyncpg
import httpx
import pytest
import typer
from prometheus_client import CollectorRegistry

from aioutbox import Record, Status, Writer
from aioutbox._cli.app import app as application
from aioutbox.telemetry.prometheus import PrometheusHook
from tests.support.harness import ScriptedBroker, numbered
from tests.writing.pages import ROOT, code_block, code_blocks, load

DEPLOYING, ON_CALL, ADMIN = "docs/deploying.md", "docs/operations.md", "docs/admin.md"
SERVERS = ("run", "dashboard")


@pytest.fixture
def myapp(tmp_path, monkeypatch, empty_dsn):
    """The package that the deploying guide builds. This gives the broker that it publishes to."""
    broker = ScriptedBroker()
    (tmp_path / "myapp").mkdir()
    for name in ("outbox", "web", "job"):
        file = f"myapp/{name}.py"
        (tmp_path / file).write_text(code_block(DEPLOYING, f"# {file}"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("aioutbox.brokers.broker_from_url", lambda url: nullcontext(broker))
    monkeypatch.setenv("BROKER_URL", "unused")
    monkeypatch.setenv("DATABASE_URL", empty_dsn)
    yield broker
    for name in [name for name in sys.modules if name.partition(".")[0] == "myapp"]:
        del sys.modules[name]


async def write_one(dsn):
    conn = await asyncpg.connect(dsn)
    async with conn.transaction():
        await Writer().write(conn, Record("orders.created", 7))
    await conn.close()


async def test_a_deploy_migrates_and_the_service_then_delivers(myapp, bare_cli, empty_dsn):
    command, answer = re.search(
        r"\$ aioutbox (migrate .*)\n +(.*)", (ROOT / DEPLOYING).read_text("utf-8")
    ).groups()
    assert (await bare_cli(*command.split())).out.strip() == answer
    await write_one(empty_dsn)
    web = import_module("myapp.web")
    async with web.lifespan(web.app):
        await myapp.until(lambda: myapp.values == [7])


async def test_a_short_run_delivers(myapp, bare_cli, empty_dsn, capsys):
    await bare_cli("migrate")
    await write_one(empty_dsn)
    await asyncio.to_thread(runpy.run_module, "myapp.job")
    assert (capsys.readouterr().out, myapp.values) == ("Delivered 1 records.\n", [7])

    (doctor,) = [words for words in commands(DEPLOYING) if words[0] == "doctor"]
    findings = json.loads((await bare_cli(*doctor)).out)["findings"]
    assert [one["check"] for one in findings if one["level"] == "trouble"] == ["relays"]


def commands(page):
    lines = (line for block in code_blocks(page, "sh") for line in block.splitlines())
    return [shlex.split(line)[1:] for line in lines if line.startswith("aioutbox ")]


@pytest.mark.parametrize("page", [ON_CALL, ADMIN])
async def test_every_command_works(app, cli, page):
    await app.admin.subscribe("search", ["orders.*"])
    (record,) = await app.write(Record("orders.created", 1, key="order-7", tenant="acme"))
    for words in commands(page):
        if words[0] not in SERVERS:
            outcome = await cli(*(record.id if w == "ID" else w for w in words), answer="y\n")
            # No relay runs, which is trouble to doctor.
            assert outcome.code == (words[0] == "doctor"), (words, outcome.all)


def test_the_servers_take_the_flags_that_are_shown():
    known = typer.main.get_command(application).commands
    shown = [w for page in (DEPLOYING, ON_CALL, ADMIN) for w in commands(page) if w[0] in SERVERS]
    assert shown
    for name, *arguments in shown:
        assert known[name].make_context(name, arguments).args == []


async def test_the_examples_of_admin(app, capsys):
    names = {}
    for function in ("report", "print_failed", "print_history", "repair", "skip_a_few"):
        exec(code_block(ADMIN, f"def {function}("), names)
    first, *_ = await app.write(*numbered(101, "mail"))
    await app.admin.fail(topic="mail", status="pending")

    await names["report"](app.dsn)
    assert "101 failed records need a person" in capsys.readouterr().out
    await names["print_failed"](app.admin)
    assert len(capsys.readouterr().out.splitlines()) == 101

    await names["skip_a_few"](app.admin)
    assert await app.admin.count(status=Status.FAILED) == 101
    await app.admin.skip(first.id)
    await names["print_history"](app.admin, str(first.id))
    assert "skipped" in capsys.readouterr().out
    await names["repair"](app.admin, str(first.id))
    assert await app.admin.count(status=Status.PENDING) == 101


@pytest.mark.parametrize(("role", "status"), [("operator", 200), ("customer", 403)])
async def test_the_mounted_dashboard_lets_only_operators_in(outbox_dsn, monkeypatch, role, status):
    monkeypatch.setenv("DATABASE_URL", outbox_dsn)
    site = load(ADMIN, "Dashboard(").app

    async def signed_in(scope, receive, send):
        await site(scope | {"session": {"role": role}}, receive, send)

    async with httpx.AsyncClient(transport=httpx.ASGITransport(signed_in)) as client:
        assert (await client.get("http://localhost/outbox/")).status_code == status


def test_the_tables_of_metrics_list_every_metric():
    registry = CollectorRegistry()
    PrometheusHook(registry)
    exported = {one.name + "_total" * (one.type == "counter") for one in registry.collect()}
    listed = re.findall(
        r"(?m)^\| `(aioutbox_\w+)`", (ROOT / "docs/telemetry.md").read_text("utf-8")
    )
    assert set(listed) == exported
