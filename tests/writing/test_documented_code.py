"""The code in the pages about writing runs, and passes strict mypy."""

import json
import subprocess
import sys
from types import SimpleNamespace
from uuid import uuid4

import psycopg
import pytest
from sqlalchemy import orm

from tests.writing.drivers import open_driver
from tests.writing.pages import ROOT, code_block, code_blocks, load

USER_CODE = """
from datetime import timedelta

import asyncpg
import psycopg

from aioutbox import Delivery, Outbox, Record, RetryPolicy, SyncInbox, SyncWriter
from aioutbox.testing import MemoryBroker, clear, written


class Plain:
    async def publish(self, topic: str, payload: bytes) -> None: ...


class WithRecord:
    async def publish(self, topic: str, payload: bytes, *, record: Delivery) -> None: ...


class Blocking:
    def publish(self, topic: str, payload: bytes) -> None: ...


async def relay(pool: asyncpg.Pool) -> int:
    Outbox(Plain(), "postgresql://", retry=RetryPolicy(delay=1), lease=timedelta(seconds=5))
    Outbox(MemoryBroker(), pool)
    Outbox(Blocking(), pool)  # type: ignore[arg-type]
    async with Outbox(WithRecord(), pool) as outbox, pool.acquire() as conn, conn.transaction():
        return await outbox.writer.write_many(conn, (Record("t", n) for n in range(3)))


def blocking(conn: psycopg.Connection, record: Record) -> bool:
    return SyncInbox().accept(conn, record.id, consumer="c") and SyncWriter().write(conn, record)


async def topics(blocking: psycopg.Connection, conn: asyncpg.Connection) -> list[str]:
    await clear(conn)
    return [record.topic for record in written(blocking) + await written(conn)]
"""


async def written(conn):
    rows = await conn.fetch("SELECT topic, key, payload FROM aioutbox.log ORDER BY seq")
    return [(topic, key, json.loads(payload)) for topic, key, payload in rows]


async def test_the_asyncpg_and_trigger_examples(conn):
    await conn.execute("CREATE TABLE orders (id integer, paid boolean)")
    await conn.execute(code_blocks("docs/writing.md", "sql")[0])
    await conn.execute("INSERT INTO orders VALUES (7, false)")
    await load("docs/writing.md", "def pay").pay(conn, 7)
    assert await written(conn) == [
        ("orders.created", "order-7", {"id": 7, "paid": False}),
        ("orders.paid", "order-7", {"id": 7}),
    ]


async def test_the_sqlalchemy_and_django_examples(conn, outbox_dsn, monkeypatch):
    class User(orm.declarative_base()):
        __tablename__ = "users"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)

    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
    await conn.execute("CREATE TABLE users (id serial)")
    async with open_driver("AsyncSession-asyncpg", outbox_dsn, "aioutbox") as driver:
        await load("docs/writing.md", "def sign_up").sign_up(driver.conn, User(), "a@b")
    async with open_driver("django", outbox_dsn, "aioutbox"):
        load("docs/writing.md", "def cancel").cancel(SimpleNamespace(pk=7, save=lambda: None))
    assert await written(conn) == [
        ("users.created", None, {"email": "a@b"}),
        ("orders.cancelled", "7", {"id": 7}),
    ]


async def test_the_psycopg_and_repeated_id_examples(conn, outbox_dsn):
    await conn.execute("CREATE TABLE orders (id integer, shipped boolean)")
    with psycopg.connect(outbox_dsn, autocommit=True) as blocking:
        load("docs/writing.md", "def ship").ship(blocking, 7)
    refund = load("docs/writing.md", "def refund").refund
    async with conn.transaction():
        wrote = [await refund(conn, tenant, "1001", 7) for tenant in ("acme", "acme", "zeta")]
    assert wrote == [True, False, True]
    assert (await written(conn))[0] == ("orders.shipped", "order-7", {"id": 7})


async def test_the_inbox_example(conn):
    await conn.execute("CREATE TABLE invoices (order_id integer)")
    handle, record_id = load("docs/inbox.md", "def handle").handle, str(uuid4())
    for _ in range(2):
        await handle(conn, record_id, 7)
    assert await conn.fetchval("SELECT array_agg(order_id) FROM invoices") == [7]


@pytest.mark.parametrize("mode", ["auto", "strict"])
def test_the_fixtures_examples_pass_in_a_users_project(tmp_path, mode):
    files = {"conftest": "pytest_plugins", "test_paying": "test_paying", "test_orders": "wait_for"}
    for name, containing in files.items():
        code = code_block("docs/testing.md", containing)
        if mode == "auto":
            code = code.replace("@pytest.mark.asyncio\n", "")
        (tmp_path / f"{name}.py").write_text(code)
    command = [sys.executable, "-m", "pytest", "-q", f"--asyncio-mode={mode}"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "2 passed" in result.stdout, result.stdout
    assert result.returncode == 0


def test_user_code_passes_strict_mypy(tmp_path):
    pages = ["docs/writing.md", "docs/inbox.md", "docs/migrations.md"]
    blocks = [block for page in pages for block in code_blocks(page, "python")]
    # Django ships no types.
    for number, code in enumerate([USER_CODE, *(b for b in blocks if "django" not in b)]):
        (tmp_path / f"user_{number}.py").write_text(code)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent"]
    command += ["--cache-dir", ".mypy_cache/users", tmp_path, "docs/examples"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
