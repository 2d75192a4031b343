import asyncio

import asyncpg
import pytest

from aioutbox import Outbox, Record, SchemaError, Status, Writer, migration_sql
from aioutbox._store import migrate, sql
from aioutbox.events import Trouble
from tests.support.harness import ScriptedBroker
from tests.support.own_server import app_on
from tests.upgrade import version_1

VERSION = migrate.VERSION
# Any DDL gives the row of its object a new xmin.
CATALOG_ROWS = """
SELECT oid, xmin::text FROM pg_proc WHERE pronamespace = 'aioutbox'::regnamespace
UNION ALL SELECT oid, xmin::text FROM pg_class WHERE relnamespace = 'aioutbox'::regnamespace
ORDER BY 1
"""


@pytest.fixture
def next_release(monkeypatch):
    def install():
        upgrade = "ALTER TABLE queue ADD COLUMN added integer;"
        monkeypatch.setattr(migrate, "MIGRATIONS", [*migrate.MIGRATIONS, [upgrade]])
        monkeypatch.setattr(migrate, "VERSION", VERSION + 1)
        monkeypatch.setattr(sql, "VERSION", VERSION + 1)
        sql.statement.cache_clear()

    yield install
    sql.statement.cache_clear()


async def pretend_a_later_schema(app, *, oldest_served):
    for name, number in {"schema_version": VERSION + 1, "oldest_served": oldest_served}.items():
        await app.pool.execute(
            f"CREATE OR REPLACE FUNCTION aioutbox.{name}() RETURNS integer"
            f" LANGUAGE sql STABLE RETURN {number}"
        )


async def test_ten_start_on_an_empty_database_and_one_is_killed_midway(empty_dsn):
    doomed = await asyncpg.connect(empty_dsn)
    await doomed.execute("BEGIN")
    await doomed.execute(migration_sql())
    broker = ScriptedBroker()
    outboxes = [Outbox(broker, empty_dsn, listen=False) for _ in range(9)]
    starting = asyncio.gather(*(outbox.start() for outbox in outboxes))
    while await doomed.fetchval("SELECT count(*) < 9 FROM pg_locks WHERE NOT granted"):
        await asyncio.sleep(0.01)
    doomed.terminate()
    try:
        await starting
        conn = await asyncpg.connect(empty_dsn)
        async with conn.transaction():
            await outboxes[0].writer.write(conn, Record("t", 1))
        await conn.close()
        await broker.called(1)
        assert all(outbox.health().ok for outbox in outboxes)
    finally:
        await asyncio.gather(*(outbox.stop() for outbox in outboxes))


async def test_a_start_beside_a_dump_needs_no_ddl_and_an_upgrade_gives_up(app, next_release):
    await app.write(Record("t", 1))
    async with app.pool.acquire() as dump, dump.transaction():
        await dump.execute("LOCK aioutbox.queue, aioutbox.log IN ACCESS SHARE MODE")
        catalog = "SELECT array_agg(xmin::text ORDER BY oid) FROM pg_proc WHERE proname = 'claim'"
        before = await dump.fetchval(catalog)
        assert await app.outbox().drain() == 1
        assert await dump.fetchval(catalog) == before
        next_release()
        with pytest.raises(SchemaError, match="holds a lock"):
            await app.outbox().start()
    await app.write(Record("t", 2))
    assert await app.outbox().drain() == 1
    assert await app.pool.fetchval("SELECT aioutbox.schema_version()") == VERSION + 1


async def test_without_migrate_a_missing_schema_is_an_error(empty_dsn):
    with pytest.raises(SchemaError, match="aioutbox migrate"):
        await Outbox(ScriptedBroker(), empty_dsn, migrate=False).start()


async def test_a_later_schema_that_serves_this_release_is_used_as_it_is(app):
    await pretend_a_later_schema(app, oldest_served=VERSION)
    (record,) = await app.write(Record("t", 1))
    assert await app.outbox().drain() == 1
    assert await app.status(record) is Status.DONE
    assert await app.pool.fetchval("SELECT aioutbox.schema_version()") == VERSION + 1


async def test_a_later_schema_that_does_not_is_refused_by_running_relays_too(app):
    running = await app.start()
    # Enough claims for PostgreSQL to have settled on a plan.
    for count in range(1, 21):
        await app.write(Record("t", count))
        await app.broker.called(count)
    await pretend_a_later_schema(app, oldest_served=VERSION + 1)
    await app.write(Record("t", 0))
    await app.events.seen(Trouble)
    await app.events.until(lambda: not running.health().ok)
    assert "Upgrade aioutbox" in running.health().reason
    assert len(app.broker.calls) == 20
    with pytest.raises(SchemaError, match="Upgrade aioutbox"):
        await app.outbox().start()


@pytest.mark.parametrize("from_version", range(VERSION))
async def test_generated_sql_that_is_applied_again_changes_nothing(app, from_version):
    await app.write(Record("t", 1))
    before = await app.pool.fetch(CATALOG_ROWS)
    await app.pool.execute(migration_sql(from_version=from_version))
    assert await app.pool.fetch(CATALOG_ROWS) == before
    assert await app.outbox(migrate=False).drain() == 1


@pytest.mark.parametrize("from_version", range(VERSION + 1))
async def test_generated_sql_leaves_a_later_schema_alone(app, from_version):
    await pretend_a_later_schema(app, oldest_served=VERSION + 1)
    before = await app.pool.fetch(CATALOG_ROWS)
    await app.pool.execute(migration_sql(from_version=from_version))
    assert await app.pool.fetch(CATALOG_ROWS) == before


async def test_generated_sql_from_the_current_version_states_the_functions_again(app):
    await app.pool.execute("ALTER SCHEMA aioutbox RENAME TO renamed")
    await app.pool.execute(migration_sql("renamed", from_version=VERSION))
    await app.pool.execute("SELECT renamed.write('t', 'x')")
    assert await app.outbox(schema="renamed", migrate=False).drain() == 1


@pytest.mark.parametrize(("installed", "from_version"), [(0, 1), (0, VERSION), (1, 0), (1, 2)])
async def test_generated_sql_refuses_an_older_schema_that_it_does_not_start_from(
    empty_dsn, installed, from_version
):
    async with app_on(empty_dsn, migrate=False) as app:
        if installed:
            await app.pool.execute(version_1.SCHEMA)
        with pytest.raises(asyncpg.RaiseError, match=f"is at version {installed}"):
            await app.pool.execute(migration_sql(from_version=from_version))


@pytest.mark.parametrize("schema", ["$migration$", "$step$ {steps}", 'it\'s "{version}"'])
async def test_no_schema_name_ends_the_quotes_of_generated_sql(app, schema):
    for _ in range(2):
        await app.pool.execute(migration_sql(schema))
    async with app.pool.acquire() as conn, conn.transaction():
        await Writer(schema=schema).write(conn, Record("t", 1))
    assert await app.outbox(schema=schema, migrate=False).drain() == 1


async def test_generated_sql_leaves_the_settings_of_its_transaction_alone(app):
    settings = "SELECT current_setting('search_path'), current_setting('lock_timeout')"
    async with app.pool.acquire() as conn, conn.transaction():
        before = await conn.fetchrow(settings)
        await conn.execute(migration_sql("other"))
        assert await conn.fetchrow(settings) == before


async def test_a_schema_with_a_clashing_table_is_left_untouched(app):
    await app.pool.execute("CREATE TABLE public.queue (mine integer)")
    with pytest.raises(SchemaError, match="schema of its own"):
        await app.outbox(schema="public").start()
    assert await app.pool.fetchval("SELECT to_regclass('public.log')") is None
