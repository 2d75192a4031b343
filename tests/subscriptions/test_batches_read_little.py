"""A step of a backfill or of pruning reads about its own size, whatever the backlog."""

import pytest

from tests.core.test_rows_read import READ
from tests.support.harness import numbered

BACKLOG = 30_000
STRETCH = 5000
STEP = "SELECT bool_or(aioutbox.step_backfill(true, subscription)) FROM aioutbox.backfill"


@pytest.fixture(params=[0, 8])
async def rows_read(app, request):
    """With the statistics of an outbox that is empty or nearly so, which are the usual ones."""
    await app.write(*numbered(request.param, "early"))
    for table in ("queue", "log", "done"):
        await app.pool.execute(f"ALTER TABLE aioutbox.{table} SET (autovacuum_enabled = false)")
    await app.pool.execute("ANALYZE")

    async def run(sql):
        async with app.pool.acquire() as conn, conn.transaction():
            before = await conn.fetchval(READ)
            return await conn.fetchval(sql), await conn.fetchval(READ) - before

    return run


async def test_taking_unrouted_records(app, rows_read):
    await app.admin.subscribe("s", ["other"])
    await app.write(*numbered(100))
    for _ in range(BACKLOG // 1000):
        await app.write(*numbered(1000, "nobody"))
    await app.outbox(subscription="s", topics=["t"]).prepare()
    _, read = await rows_read(STEP)
    assert await app.admin.count(subscription="s") == 100
    assert read < BACKLOG + 3 * STRETCH  # Each unrouted row once, to see its topic.


async def test_filling_and_pruning(app, rows_read):
    await app.admin.subscribe("default", ["*"])
    await app.admin.subscribe("quick", ["first"])
    await app.write(*numbered(100, "first", keys=10))
    for _ in range(BACKLOG // 1000):
        await app.write(*numbered(1000))
    assert await app.outbox(subscription="quick").drain() == 100
    pruned, read = await rows_read("SELECT pruned FROM aioutbox.prune(0)")
    assert pruned == 0
    assert read < 3000

    await app.pool.execute(
        """SELECT aioutbox.subscribe('new', '{"first": "^first$"}', '-infinity')"""
    )
    _, read = await rows_read(STEP)
    assert await app.admin.count(subscription="new") == 100
    assert read < 3 * STRETCH
