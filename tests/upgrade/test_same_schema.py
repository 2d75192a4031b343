"""Every way to the current version ends in the same schema."""

import pytest

from aioutbox import migration_sql
from aioutbox._store.migrate import MIGRATIONS
from tests.upgrade import catalog, version_1, version_2

WAYS = {
    "from 0.1.0": [version_1.SCHEMA, migration_sql(from_version=1)],
    "from 0.2.0": [version_2.SCHEMA, migration_sql(from_version=2)],
    "from 0.1.0 by 0.2.0": [version_1.SCHEMA, version_2.UPGRADE, migration_sql(from_version=2)],
}


@pytest.mark.parametrize("way", WAYS)
async def test_migrations_end_in_the_schema_of_a_new_outbox(app, outbox_pool, way):
    for sql in WAYS[way]:
        await app.pool.execute(sql)
    migrated, new = await catalog.definitions(app.pool), await catalog.definitions(outbox_pool)
    assert (sorted(migrated - new), sorted(new - migrated)) == ([], [])


async def test_the_second_migration_gives_what_it_gave_in_0_2_0(app):
    await app.pool.execute(version_1.SCHEMA)
    await version_1.fill(app.pool)
    results = []
    # In one transaction, so that both see the same now().
    async with app.pool.acquire() as conn, conn.transaction():
        for sql in (version_2.MIGRATION, "".join(MIGRATIONS[0])):
            await conn.execute(f"SAVEPOINT old; SET LOCAL search_path = aioutbox; {sql}")
            results.append((await catalog.definitions(conn), await catalog.contents(conn)))
            await conn.execute("ROLLBACK TO old")
    assert results[0] == results[1]
