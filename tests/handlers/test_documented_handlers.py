"""The manual's handlers, and its recipes for tests."""

import os
import subprocess
import sys

import pytest
from sqlalchemy import NullPool
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from aioutbox import Record
from aioutbox.testing import advance
from tests.writing.pages import code_block, load

PAGE = "docs/handlers.md"
UNDER_FREEZEGUN = """
@pytest.fixture(autouse=True)
def frozen_time(outbox_dsn):
    with frozen:
        yield
"""
MODELS = """
from sqlalchemy import Column, Integer, Table, orm

Base = orm.declarative_base()
Table("invoices", Base.metadata, Column("order_id", Integer))
"""


async def test_the_first_example(outbox_pool, capsys):
    await load(PAGE, "def send_receipt").main(outbox_pool)
    assert capsys.readouterr().out == "Receipt for order 7 to a@b.c\n"


@pytest.mark.parametrize("driver", ["pool", "sessions"])
async def test_an_effect_happens_once_through_the_inbox(app, driver):
    engine = create_async_engine(app.dsn.replace(":", "+asyncpg:", 1), poolclass=NullPool)
    database = app.pool if driver == "pool" else async_sessionmaker(engine)
    handlers = load(PAGE, f"def billing({driver}").billing(database)

    class LosesTheFirstAnswer:
        async def publish(self, topic, payload, *, record):
            await handlers.publish(topic, payload, record=record)
            if record.attempt == 1:
                raise ConnectionResetError

    await app.pool.execute("CREATE TABLE invoices (order_id integer)")
    await app.write(*(Record("orders.paid", {"id": n, "email": "a@b.c"}) for n in range(12)))
    await app.start(LosesTheFirstAnswer(), app.pool, publish_timeout=60)
    await app.events.delivered(12)
    assert await app.pool.fetchval("SELECT ARRAY(TABLE invoices ORDER BY 1)") == [*range(12)]


async def test_the_debounce_sends_each_burst_once(app):
    index_soon = load("docs/life-cycle.md", "def index_soon").index_soon
    await app.pool.execute("CREATE TABLE documents AS SELECT 7 AS id, NULL::uuid AS index_record")
    async with app.pool.acquire() as conn:
        for _burst in range(3):
            for _edit in range(3):
                async with conn.transaction():
                    await index_soon(conn, 7)
                await advance(conn, "20s")
                assert await app.outbox().drain() == 0
            await advance(conn, "10s")
            assert await app.outbox().drain() == 1


def run_pytest(folder, *arguments):
    command = [sys.executable, "-B", "-m", "pytest", "-q", "-c", os.devnull, "--rootdir=."]
    command += ["-p", "no:cacheprovider", "--timeout=60", *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_recipe_for_tomorrow_passes_with_and_without_freezegun(tmp_path):
    test = code_block("docs/testing.md", "Dentist")
    frozen = code_block("docs/testing.md", "freeze_time") + UNDER_FREEZEGUN
    (tmp_path / "test_plain.py").write_text(test)
    (tmp_path / "test_frozen.py").write_text(test + frozen)
    assert "2 passed" in run_pytest(tmp_path, "-p", "aioutbox.testing.fixtures")


def test_the_recipe_for_a_retry_passes(tmp_path):
    (tmp_path / "test_retry.py").write_text(code_block("docs/testing.md", "then_discarded"))
    assert "1 passed" in run_pytest(tmp_path, "-p", "aioutbox.testing.fixtures")


def test_the_recipe_for_a_repeat_passes_with_sqlalchemy(tmp_path):
    files = {
        "shop/models.py": MODELS,
        "shop/billing.py": code_block(PAGE, "def billing(sessions"),
        "conftest.py": code_block("docs/testing.md", "def sessions"),
        "test_billing.py": code_block("docs/testing.md", "no_second_invoice"),
    }
    (tmp_path / "shop").mkdir()
    for name, code in files.items():
        (tmp_path / name).write_text(code)
    assert "1 passed" in run_pytest(tmp_path, "-p", "aioutbox.testing.fixtures")
