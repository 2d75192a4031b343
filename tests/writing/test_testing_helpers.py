"""`written` and `clear`, and Django's test cases. Their drivers are in test_every_driver."""

import asyncio
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import asyncpg
import psycopg
import pytest

from aioutbox import Inbox, PermanentError, Record, Writer, events, migration_sql
from aioutbox.testing import clear, written
from tests.support.harness import numbered
from tests.writing.pages import code_block

ORDERS = """
from types import SimpleNamespace

def place():
    return SimpleNamespace(pk=7, save=lambda: None)
"""
# Django runs this after the documented TransactionTestCase.
LATER_TEST = """
class LaterTests(TransactionTestCase):
    def test_nothing_leaked(self):
        self.assertEqual(written(connection, committed=True), [])
"""


async def test_written_shows_every_field(conn):
    records = [
        Record("t", bytes(range(256)), key="é\n", headers={"b": "1", "a": "'"}),
        Record("u", {"id": 7}, tenant="acme", deliver_at=datetime.now(UTC) + timedelta(1)),
    ]
    async with conn.transaction():
        await Writer().write_many(conn, records)
        found = await written(conn)
    for name in [
        "id",
        "topic",
        "payload",
        "key",
        "headers",
        "content_type",
        "tenant",
        "deliver_at",
    ]:
        assert [getattr(each, name) for each in found] == [getattr(each, name) for each in records]
    assert found[1].json() == {"id": 7}


async def test_clear_empties_the_outboxs_tables_and_no_others(app, conn):
    async def refuse_bad(call):
        if call.topic == "bad":
            raise PermanentError("no")

    await conn.execute("CREATE TABLE aioutbox.users AS SELECT 1 AS id")
    app.broker.script = refuse_bad
    await app.admin.pause("paused")
    await app.write(Record("t", 1), Record("bad", 2), Record("paused", 3))
    await app.outbox(retention=60).drain()
    async with conn.transaction():
        await Inbox().accept(conn, "evt_1", consumer="billing")

    await clear(conn)
    tables = await conn.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'aioutbox'")
    filled = {t for (t,) in tables if await conn.fetchval(f"SELECT count(*) FROM aioutbox.{t}")}
    assert filled - {"subscription", "installed", "boot"} == {"users", "backfill"}


async def test_a_running_relay_goes_on_after_each_clear(app, conn):
    await app.start()
    for lap in range(10):
        await app.write(*numbered(300, keys=3))
        await clear(conn)
        (last,) = await app.write(Record("t", f"after {lap}", key="t-0"))
        await app.broker.until(lambda last=last: last.payload.decode() in app.broker.values)
        assert [record.id for record in await written(conn, committed=True)] == [last.id]
    assert app.events.of(events.Trouble) == []


async def test_a_running_relay_is_not_held_by_a_failure_or_pause_that_was_cleared(app, conn):
    async def refuse_bad(call):
        if call.value == "bad":
            raise PermanentError("no")

    app.broker.script = refuse_bad
    await app.admin.pause("paused")
    await app.write(Record("paused", 0), Record("t", "bad", key="k"), Record("t", 0, key="k"))
    await app.start()
    await app.events.seen(events.Failed)
    await clear(conn)
    await app.write(Record("paused", 1), Record("t", 2, key="k"))
    await app.events.delivered(2, within=10)
    assert sorted(app.broker.values) == [1, 2]


async def test_clear_waits_for_an_open_transaction(app, conn):
    async with app.pool.acquire() as other, other.transaction():
        await Writer().write(other, Record("t", 1))
        clearing = asyncio.ensure_future(clear(conn))
        await app.eventually("SELECT pg_blocking_pids($1)", conn.get_server_pid())
    await clearing
    assert await written(conn, committed=True) == []


async def test_clear_refuses_a_schema_that_holds_no_outbox(conn):
    await conn.execute("CREATE TABLE log AS SELECT 1 AS id")
    with pytest.raises(asyncpg.UndefinedTableError, match="public"):
        await clear(conn, schema="public")
    assert await conn.fetchval("SELECT id FROM log") == 1


def test_the_django_recipes_pass_in_a_users_project(empty_dsn, tmp_path):
    options = psycopg.conninfo.conninfo_to_dict(empty_dsn)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname")}
    databases = {"default": database | {"OPTIONS": options}}
    (tmp_path / "shop/migrations").mkdir(parents=True)
    for name, text in {
        "settings.py": f"INSTALLED_APPS = ['shop']\nDATABASES = {databases}",
        "shop/__init__.py": "",
        "shop/orders.py": code_block("docs/writing.md", "def cancel(order)") + ORDERS,
        "shop/tests.py": code_block("docs/testing.md", "django.test") + LATER_TEST,
        "shop/migrations/__init__.py": "",
        "shop/migrations/0001_outbox.py": code_block("docs/migrations.md", "RunSQL"),
        "shop/migrations/aioutbox_1.sql": migration_sql(),
    }.items():
        (tmp_path / name).write_text(text, "utf-8")
    result = subprocess.run(
        [sys.executable, "-m", "django", "test"],
        cwd=tmp_path,
        env=os.environ | {"DJANGO_SETTINGS_MODULE": "settings"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "Ran 3 tests" in result.stderr
