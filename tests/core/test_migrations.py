import asyncio

import asyncpg
import pytest

from aioutbox import Outbox, Record, SchemaError, migration_sql
from aioutbox._store import migrate
from tests.support.harness import ScriptedBroker


@pytest.fixture
def next_release(monkeypatch):
    def install():
        upgrade = "ALTER TABLE queue ADD COLUMN added integer;"
        monkeypatch.setattr(migrate, "MIGRATIONS", [*migrate.MIGRATIONS, upgrade])

    return install


async def test_ten_start_on_an_empty_database_and_one_is_killed_midway(empty_dsn):
    doomed = await asyncpg.connect(empty_dsn)
    await doomed.execute("BEGIN; SELECT pg_advisory_xact_lock(1634299766, hashtext('aioutbox'))")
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
    assert await app.pool.fetchval("SELECT aioutbox.schema_version()") == 2


async def test_without_migrate_a_missing_schema_is_an_error(empty_dsn):
    with pytest.raises(SchemaError, match="aioutbox migrate"):
        await Outbox(ScriptedBroker(), empty_dsn, migrate=False).start()


async def test_a_schema_from_a_later_release_is_refused(app, next_release, monkeypatch):
    next_release()
    await app.outbox().drain()
    monkeypatch.undo()
    with pytest.raises(SchemaError, match="Upgrade aioutbox"):
        await app.outbox().start()


async def test_a_schema_with_a_clashing_table_is_left_untouched(app):
    await app.pool.execute("CREATE TABLE public.queue (mine integer)")
    with pytest.raises(SchemaError, match="schema of its own"):
        await app.outbox(schema="public").start()
    assert await app.pool.fetchval("SELECT to_regclass('public.log')") is None
