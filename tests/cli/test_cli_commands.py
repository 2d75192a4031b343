import asyncio
import base64
import re
from urllib.parse import urlsplit
from uuid import uuid4

import asyncpg
import pytest

from aioutbox import Record, Status
from aioutbox.events import TopicDown
from tests.support.harness import numbered
from tests.support.servers import free_port

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e[red]x[/red]:smile:[/]"


async def test_migrate_creates_the_schema_once(bare_cli, empty_dsn):
    missing = await bare_cli("stats", "-d", empty_dsn)
    assert missing.code == 1
    assert "aioutbox migrate" in missing.err
    for changed in (True, False):
        assert (await bare_cli("migrate", "-d", empty_dsn, "--json")).json()["changed"] is changed
    assert (await bare_cli("stats", "-d", empty_dsn)).code == 0


async def test_migrate_sql_needs_no_database_and_can_be_applied(bare_cli, empty_dsn):
    script = (await bare_cli("migrate", "--sql", "--schema", "My Outbox")).out
    conn = await asyncpg.connect(empty_dsn)
    await conn.execute(script)
    await conn.close()
    assert (await bare_cli("--schema", "My Outbox", "--database", empty_dsn, "stats")).code == 0


async def test_the_database_comes_from_the_option_then_the_url_then_libpqs_variables(
    app, bare_cli, empty_dsn, monkeypatch
):
    assert "No database is given" in (await bare_cli("stats")).err
    url = urlsplit(app.dsn)
    parts = [url.hostname, url.port, url.username, url.password, url.path[1:]]
    for name, value in zip(["HOST", "PORT", "USER", "PASSWORD", "DATABASE"], parts, strict=True):
        monkeypatch.setenv(f"PG{name}", str(value))
    assert (await bare_cli("stats")).code == 0
    monkeypatch.setenv("DATABASE_URL", empty_dsn)
    assert (await bare_cli("stats")).code == 1
    assert (await bare_cli("stats", "-d", app.dsn.replace("postgresql", "Postgres+x", 1))).code == 0
    assert "not a PostgreSQL URL" in (await bare_cli("stats", "--database", "")).err


async def test_suggested_commands_keep_the_schema(bare_cli, empty_dsn, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", empty_dsn)
    monkeypatch.setenv("AIOUTBOX_SCHEMA", "billing")
    await bare_cli("migrate")
    assert "`aioutbox resume --schema=billing t`" in (await bare_cli("pause", "t")).out


async def test_json_is_for_scripts(app, cli):
    text, binary = await app.write(Record("t", "é", key="k"), Record("t", b"\xff"))
    await app.admin.fail(text.id)

    stats = (await cli("--json", "stats")).json()
    assert (stats["pending"], stats["failed"], stats["topics"][0]["topic"]) == (1, 1, "t")
    first = (await cli("list", "-n", 1, "--json")).json()
    rest = (await cli("list", "--cursor", first["cursor"], "--json")).json()
    assert [one["id"] for one in first["records"] + rest["records"]] == [
        str(text.id),
        str(binary.id),
    ]
    assert (await cli("show", text.id, "--json")).json()["payload"] == "é"
    shown = (await cli("show", binary.id, "--json")).json()
    assert (base64.b64decode(shown["payload"]), shown["payload_encoding"]) == (b"\xff", "base64")
    assert (await cli("show", text.id, "--raw")).out == "é"
    assert "last failure" in (await cli("show", text.id)).out
    assert (await cli("why", text.id, "--json")).json()["reason"] == "failed"
    (group,) = (await cli("errors", "--json")).json()
    assert (await cli("skip", "--error", group["code"], "-y", "--json")).json() == {"changed": 1}


@pytest.mark.parametrize("answer", ["", "\n", "n\n"])
async def test_a_bulk_change_shows_its_count_and_needs_a_yes(app, cli, answer):
    await app.write(*numbered(3), *numbered(2, "other"))
    await app.admin.fail(status="pending")

    refused = await cli("skip", "--topic", "t", answer=answer)
    assert refused.code == 1
    assert "skip 3 failed records (topic 't')" in refused.err
    assert (await app.admin.stats()).failed == 5

    assert (await cli("skip", "--topic", "t", answer="Y\n")).code == 0
    assert (await app.admin.stats()).failed == 2


async def test_a_replay_by_time_and_then_a_prune(app, cli):
    await app.write(*numbered(3))
    await app.outbox().drain()

    replay = await cli("REQUEUE", "--status", "Delivered", "--since", "2 hours ago", answer="y\n")
    assert "published again" in replay.err
    assert "Requeued 3 done records" in replay.out
    assert await app.outbox().drain() == 3

    assert "Pruned 0 records" in (await cli("prune", "--older-than", "7d")).out
    assert (await cli("prune", "--older-than", "0s")).code == 1
    assert await app.admin.count() == 3
    assert "Pruned 3 records" in (await cli("prune", "--older-than", "0", "--yes")).out


async def test_an_id_that_did_not_change_is_reported(app, cli):
    (record,) = await app.write(Record("t", 0))
    result = await cli("fail", record.id, uuid4())
    assert (result.code, result.out) == (1, "Failed 1 record.\n")
    assert "1 of 2 did not change" in result.err
    assert await app.status(record) is Status.FAILED
    for verb in ("show", "why"):
        unknown = await cli(verb, uuid4())
        assert (unknown.code, "There is no record" in unknown.all) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("skip", "ids or at least one filter"),
        ("skip --topic a --topic b -y", "given twice"),
        ("fail --topic t", "--status pending"),
        ("skip --status done", "does not change done"),
        ("why 1234", "whole UUID"),
        ("list --status stuck", "pending, progress"),
        ("list --since 01/02/2026", "year first"),
        ("list --limit 0", "--limit"),
        ("prune --older-than 7", "Give a unit"),
        ("stats --schema pg_x", "schema name"),
        ("stat", "stats"),
    ],
)
async def test_a_mistake_gets_one_line_that_names_the_way_out(
    bare_cli, monkeypatch, arguments, hint
):
    monkeypatch.setenv("DATABASE_URL", f"postgresql://127.0.0.1:{free_port()}/unused")
    result = await bare_cli(*arguments.split())
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert hint in result.err


@pytest.mark.parametrize("terminal", [False, True])
async def test_escapes_and_markup_in_a_record_stay_text(app, cli, monkeypatch, terminal):
    if terminal:
        monkeypatch.setenv("TTY_COMPATIBLE", "1")
        monkeypatch.setenv("TERM", "dumb")

    async def refuse(_call):
        raise ConnectionError(HOSTILE)

    hostile = {"key": HOSTILE, "headers": {HOSTILE: HOSTILE}, "content_type": HOSTILE}
    head, follower = await app.write(*(Record(HOSTILE, HOSTILE, **hostile) for _ in range(2)))
    await app.admin.fail(head.id)
    await app.pool.execute("UPDATE aioutbox.queue SET last_error = $1", HOSTILE)
    await app.write(*(Record(HOSTILE, n, tenant=HOSTILE) for n in range(20)))
    app.broker.script = refuse
    await app.start()
    await app.events.seen(TopicDown)
    for command in [
        ["stats"],
        ["list"],
        ["errors"],
        ["doctor"],
        ["show", head.id],
        ["why", head.id],
        ["why", follower.id],
        ["pause", HOSTILE],
        ["resume", HOSTILE],
        ["pause", "--tenant", HOSTILE],
        ["skip", "--key", HOSTILE],
        ["why", HOSTILE],
    ]:
        for form in ([], ["--json"]):
            printed = (await cli(*command, *form)).all
            assert printed.replace("\n", "").isprintable(), command
            if not form and not terminal:
                assert "[red]x[/red]" in printed, command


async def test_no_output_shows_a_password(app, bare_cli):
    url = urlsplit(app.dsn)
    secret = "hunter2-" + "Xy7" * 20
    wrong = app.dsn.replace(url.password, secret)
    for arguments in [
        ["stats", "-d", wrong],
        ["doctor", "-d", wrong, "--json"],
        ["migrate", "-d", wrong],
        ["dashboard", "-d", wrong],
        ["stats", "-d", wrong.replace(str(url.port), str(free_port()))],
        ["stats", "-d", wrong.replace("hunter2-", "hunter2/")],
        ["stats", "-d", wrong.replace("postgresql", "mysql")],
        ["stats", "-d", f"{wrong}?sslmode=sometimes"],
        ["stats", "-d", f"host=127.0.0.1 password={secret}"],
        ["stats", "-d", app.dsn + "_missing"],
        ["stats", wrong],
        ["stats", f"--databse={wrong}"],
        [wrong],
        ["why", wrong, "-d", app.dsn],
        ["list", "--since", wrong, "-d", app.dsn],
    ]:
        result = await bare_cli(*arguments)
        assert result.code in (1, 2)
        assert result.err.startswith("Error: ")
        assert "hunter" not in result.all
        assert url.password not in result.all


async def test_help_lists_every_command_and_each_has_its_own(bare_cli):
    listed = re.findall(r"^│ (\w+)  ", (await bare_cli()).out, re.MULTILINE)
    assert {"demo", "stats", "why", "requeue", "doctor", "run", "dashboard"} < set(listed)
    for name in listed:
        assert f"aioutbox {name}" in (await bare_cli(name, "--help")).out
    assert re.fullmatch(r"aioutbox \d\S+\n", (await bare_cli("--version")).out)


@pytest.fixture
def while_asking(monkeypatch):
    """Answers yes, but only after `meanwhile()` has run in the test's event loop."""

    def arrange(meanwhile):
        loop = asyncio.get_running_loop()

        def confirm(*_, **__):
            asyncio.run_coroutine_threadsafe(meanwhile(), loop).result()
            return True

        monkeypatch.setattr("typer.confirm", confirm)

    return arrange


@pytest.mark.parametrize("verb", ["requeue", "skip"])
async def test_a_bulk_change_takes_only_what_it_counted(app, cli, while_asking, verb):
    records = await app.write(*numbered(47))
    await app.admin.fail(*(record.id for record in records[-7:]))
    while_asking(lambda: app.admin.fail(status="pending"))

    result = await cli(verb, "--topic", "t", "--json")

    assert f"{verb} 7 failed records" in result.err
    assert result.json() == {"changed": 7}
    assert [one.id for one in await app.admin.list(status="failed")] == [r.id for r in records[:40]]


async def test_prune_takes_only_what_it_counted(app, cli, while_asking):
    counted, later = await app.write(*numbered(2))
    await app.admin.skip(counted.id)
    while_asking(lambda: app.admin.skip(later.id))

    assert (await cli("prune", "--older-than", "0", "--json")).json() == {"changed": 1}
    assert [record.id for record in await app.admin.list()] == [later.id]


async def test_a_replay_takes_skipped_records_only_when_asked_to(app, cli):
    skipped, *_ = await app.write(*numbered(3))
    await app.admin.skip(skipped.id)
    await app.outbox().drain()

    replay = await cli("requeue", "--status", "done", answer="y\n")
    assert "requeue 2 done records (not the skipped ones)" in replay.err
    assert str(skipped.id) in (await cli("list", "--skipped", "only")).out
    assert (await cli("requeue", "--skipped", "only", "-y", "--json")).json() == {"changed": 1}


async def test_show_masks_credentials_in_headers_except_for_scripts(app, cli):
    headers = {"Authorization": "Bearer hunter2", "tenant": "acme"}
    (record,) = await app.write(Record("t", 0, headers=headers))
    shown = (await cli("show", record.id)).out
    assert "tenant: acme" in shown
    assert "hunter2" not in shown
    assert (await cli("show", record.id, "--json")).json()["headers"] == headers


async def test_a_requeue_of_a_scheduled_record_says_that_it_is_scheduled(app, cli):
    await app.outbox().prepare()
    (record,) = await app.write(Record("t", 1, deliver_at="1d"))
    result = await cli("requeue", record.id)
    assert result.code == 1
    assert f"{record.id}: It is scheduled for" in result.err
    assert "unknown" not in result.err
