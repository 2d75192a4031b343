"""The documented recipes and grants, under unprivileged roles."""

import asyncio
import os
import subprocess
import sys
from datetime import timedelta
from uuid import uuid4

import asyncpg
import psycopg
import pytest
from sqlalchemy import make_url

from aioutbox import (
    Admin,
    Inbox,
    Outbox,
    PermanentError,
    Record,
    Status,
    ThrottledError,
    Writer,
    events,
    migration_sql,
)
from aioutbox.testing import MemoryBroker
from tests.support.harness import Events, numbered
from tests.writing.pages import code_block, code_blocks

ROLES = ["owner", "writer", "canceller", "relay", "viewer", "operator", "consumer"]
PAGE = "docs/migrations.md"

ALEMBIC_ENV = """
import asyncio, os
from alembic import context
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import create_async_engine

def migrate(connection=None, **options):
    context.configure(connection, **options)
    with context.begin_transaction():
        context.run_migrations()

async def migrate_async():
    async with create_async_engine(url).begin() as connection:
        await connection.run_sync(migrate)

url = os.environ["DATABASE_URL"]
if context.is_offline_mode():
    migrate(url=url, literal_binds=True, dialect_opts={"paramstyle": "named"})
elif "asyncpg" in url:
    asyncio.run(migrate_async())
else:
    with create_engine(url).begin() as connection:
        migrate(connection)
"""


@pytest.fixture
def dsn_of(outbox_postgres):
    """Each role's URL for an empty database, which belongs to the owner."""
    dsn = outbox_postgres.create_database()
    url = make_url(dsn)
    with psycopg.connect(outbox_postgres.dsn, autocommit=True) as superuser:
        for role in ROLES:
            superuser.execute(f"CREATE ROLE outbox_{role} LOGIN PASSWORD '{url.password}'")
        superuser.execute(f"ALTER DATABASE {url.database} OWNER TO outbox_owner")
        yield lambda role: url.set(username=f"outbox_{role}").render_as_string(False)
        outbox_postgres.drop_database(dsn)
        for role in ROLES:
            superuser.execute(f"DROP ROLE outbox_{role}")


def run_shell_recipe(server, dsn, folder, *, lines):
    script = "\n".join(code_blocks(PAGE, "sh")[0].splitlines()[:lines])
    path = os.pathsep.join([os.path.dirname(sys.executable), str(server.bin_dir), os.defpath])
    env = os.environ | {"DATABASE_URL": dsn, "PATH": path}
    subprocess.run(["sh", "-ec", script], cwd=folder, env=env, check=True)


def definitions(dsn):
    with psycopg.connect(dsn) as conn:
        return conn.execute(
            "SELECT pg_get_functiondef(oid) FROM pg_proc"
            " WHERE pronamespace = to_regnamespace('aioutbox') ORDER BY 1"
        ).fetchall()


@pytest.mark.parametrize("mode", ["psycopg", "asyncpg", "offline"])
def test_alembic_builds_the_same_schema(outbox_postgres, outbox_dsn, dsn_of, tmp_path, mode):
    owner = dsn_of("owner")
    versions = tmp_path / "versions"
    versions.mkdir()
    run_shell_recipe(outbox_postgres, owner, versions, lines=1)
    (versions / "aioutbox_1.py").write_text(code_blocks(PAGE, "python")[0])
    (tmp_path / "env.py").write_text(ALEMBIC_ENV)
    (tmp_path / "alembic.ini").write_text("[alembic]\nscript_location = .\n")
    dbapi = "psycopg" if mode == "offline" else mode
    env = os.environ | {"DATABASE_URL": owner.replace("postgresql:", f"postgresql+{dbapi}:")}

    def alembic(*arguments):
        command = [sys.executable, "-m", "alembic", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    if mode == "offline":
        with psycopg.connect(owner, autocommit=True) as conn:
            conn.execute(alembic("upgrade", "head", "--sql"))
    else:
        alembic("upgrade", "head")
    assert definitions(owner) == definitions(outbox_dsn) != []
    alembic("stamp", "base")
    alembic("upgrade", "head")
    assert definitions(owner) == definitions(outbox_dsn)
    alembic("downgrade", "base")
    assert definitions(owner) == []


def test_psql_can_apply_it_twice(outbox_postgres, outbox_dsn, dsn_of, tmp_path):
    for _ in range(2):
        run_shell_recipe(outbox_postgres, dsn_of("owner"), tmp_path, lines=2)
        assert definitions(dsn_of("owner")) == definitions(outbox_dsn)


def test_psql_without_a_transaction_creates_nothing(outbox_postgres, dsn_of):
    command = [outbox_postgres.bin_dir / "psql", dsn_of("owner")]
    result = subprocess.run(command, input=migration_sql(), capture_output=True, text=True)
    assert "Run this SQL in one transaction" in result.stderr
    with psycopg.connect(dsn_of("owner")) as conn:
        assert conn.execute("SELECT FROM pg_proc WHERE proname = 'write_one'").fetchall() == []


def test_django_can_apply_it_once_for_each_tenants_schema(outbox_dsn, dsn_of, tmp_path):
    owner = dsn_of("owner")
    options = psycopg.conninfo.conninfo_to_dict(owner)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname")}
    databases = {
        tenant: database | {"OPTIONS": options | {"options": f"-c search_path={tenant}"}}
        for tenant in ("default", "acme")
    }
    (tmp_path / "shop/migrations").mkdir(parents=True)
    for name, text in {
        "settings.py": f"INSTALLED_APPS = ['shop']\nDATABASES = {databases}",
        "shop/migrations/__init__.py": "",
        "shop/migrations/0001_outbox.py": code_block(PAGE, "RunSQL"),
        "shop/migrations/aioutbox_1.sql": migration_sql(),
    }.items():
        (tmp_path / name).write_text(text, "utf-8")
    for tenant in databases:
        with psycopg.connect(owner) as conn:
            conn.execute(f'CREATE SCHEMA "{tenant}"')
        command = [sys.executable, "-m", "django", "migrate", "--settings=settings"]
        output = subprocess.check_output([*command, "--database", tenant], cwd=tmp_path, text=True)
        assert "Applying shop.0001_outbox... OK" in output
        assert definitions(owner) == definitions(outbox_dsn)


@pytest.fixture
async def pool_of(outbox_postgres, dsn_of, tmp_path):
    run_shell_recipe(outbox_postgres, dsn_of("owner"), tmp_path, lines=2)
    pools = {role: await asyncpg.create_pool(dsn_of(role), min_size=0) for role in ROLES}
    await pools["owner"].execute(code_blocks(PAGE, "sql")[0])
    with psycopg.connect(outbox_postgres.dsn) as superuser:
        superuser.execute("GRANT outbox_writer TO outbox_canceller")
    yield pools
    for pool in pools.values():
        pool.terminate()


async def test_each_role_can_do_its_work(pool_of, dsn_of):
    writer, broker, seen, news = Writer(), MemoryBroker(), [], asyncio.Event()
    first, bad, behind = Record("t", 1), Record("bad", 2, key="k"), Record("t", 3, key="k")
    async with pool_of["writer"].acquire() as conn, conn.transaction():
        await writer.write(conn, first)
        await writer.write(conn, Record("t", 0, deliver_at=timedelta(0)))
        await writer.write_many(conn, [first, bad, behind])
        await writer.write_many(conn, [Record("t", number) for number in range(50)])
        await conn.execute("SELECT aioutbox.write('t', 'x')")

    def hook(event):
        seen.append(event)
        news.set()

    async def until(kind, total):
        def amount(event):
            return len(event) if kind is events.Delivered else getattr(event, "count", 1)

        async with asyncio.timeout(30):
            while sum(amount(event) for event in seen if isinstance(event, kind)) < total:
                news.clear()
                await news.wait()
                assert not [event for event in seen if isinstance(event, events.Trouble)]

    viewer, operator = Admin(pool_of["viewer"]), Admin(pool_of["operator"])
    broker.fail(PermanentError("no"), topic="bad")
    broker.fail(times=20, topic="t")
    async with Outbox(broker, dsn_of("relay"), migrate=False, hooks=[hook]):
        await until(events.Delivered, 53)
        await until(events.Failed, 1)
        assert (await viewer.stats()).failed == 1
        assert (await viewer.get(bad.id)).status is Status.FAILED
        assert [record.id for record in await viewer.list(status=Status.FAILED)] == [bad.id]
        await operator.pause("t")
        assert await operator.fail(behind.id) == 1
        assert await operator.skip(bad.id) == 1
        assert await operator.requeue(behind.id, first.id) == 2
        await operator.resume("t")
        await until(events.Delivered, 55)

    await pool_of["owner"].execute("UPDATE aioutbox.done SET at = at - interval '1 year'")
    await pool_of["owner"].execute("UPDATE aioutbox.shared_topic SET until = now()")
    async with Outbox(broker, dsn_of("relay"), migrate=False, hooks=[hook]):
        await until(events.Pruned, 55)

    async with pool_of["consumer"].acquire() as conn, conn.transaction():
        assert await Inbox().accept(conn, uuid4(), consumer="billing")


async def test_subscriptions_and_a_records_life_need_no_more(pool_of, dsn_of):
    writer, broker, hook = Writer(), MemoryBroker(), Events()
    viewer, operator = Admin(pool_of["viewer"]), Admin(pool_of["operator"])
    options = {"migrate": False, "hooks": [hook], "retention": 3600, "rate_limit": 1000}
    sent, cancelled, replaced, erased = records = numbered(4, keys=1)
    async with pool_of["writer"].acquire() as conn, conn.transaction():
        await writer.write_many(conn, [*records, Record("t", 4, expires_at=timedelta(0))])
    await operator.subscribe("first", ["t"])
    assert await operator.subscribe("second", ["t"], since="1h") == 4
    async with pool_of["canceller"].acquire() as conn, conn.transaction():
        assert await writer.cancel(conn, cancelled.id)
        assert await writer.write(conn, replaced, replace=True)
    assert await operator.erase(erased.id) == 1

    broker.fail(ThrottledError("slower", 0.01), times=1)
    async with Outbox(broker, dsn_of("relay"), topics=["t", "u"], subscription="first", **options):
        await hook.delivered(2)
        await hook.seen(events.Expired)
    assert await Outbox(broker, dsn_of("relay"), subscription="third", **options).drain() == 2
    assert not hook.of(events.Trouble)

    assert len(await viewer.subscriptions()) == 3
    assert await viewer.why(sent.id)
    assert await viewer.relays() == await viewer.failures() == []
    assert await viewer.throughput()
    assert await operator.prune(0) == 3
    assert await operator.unsubscribe("second")
    assert await operator.prune(0) == 2


async def test_no_role_can_do_anothers_work(pool_of):
    for role, statement in [
        ("writer", "SELECT payload FROM aioutbox.log"),
        ("canceller", "SELECT payload FROM aioutbox.log"),
        ("writer", "DELETE FROM aioutbox.queue"),
        ("writer", "UPDATE aioutbox.log SET payload = ''"),
        ("relay", "SELECT aioutbox.write('t', 'x')"),
        ("viewer", "SELECT aioutbox.write('t', 'x')"),
        ("viewer", "DELETE FROM aioutbox.queue"),
        ("relay", "UPDATE aioutbox.log SET payload = ''"),
        ("operator", "SELECT aioutbox.write('t', 'x')"),
        ("consumer", "SELECT FROM aioutbox.log"),
    ]:
        with pytest.raises(asyncpg.InsufficientPrivilegeError):
            await pool_of[role].execute(statement)
