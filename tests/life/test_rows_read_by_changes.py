"""A change reads about as much as it changes, whatever the backlog and the statistics."""

from datetime import timedelta

import pytest

from aioutbox import Record, Writer
from tests.core.test_rows_read import READ
from tests.life.steps import subscribe
from tests.support.harness import numbered


async def cancel(conn, record):
    assert await Writer().cancel(conn, record.id)


async def replace(conn, record):
    assert await Writer().write(conn, Record("t", "new", id=record.id, key="k"), replace=True)


async def erase(conn, record):
    assert '"erased" : 1' in await conn.fetchval("SELECT aioutbox.erase($1)", [record.id])


async def write_again(conn, record):
    assert await Writer().write_many(conn, [record, Record("t", "new")]) == 1


@pytest.mark.parametrize("change", [cancel, replace, erase, write_again])
async def test_with_plans_made_for_empty_tables(app, conn, change):
    await subscribe(app, "default", "search")
    for table in ("queue", "log", "done"):
        await conn.execute(f"ALTER TABLE aioutbox.{table} SET (autovacuum_enabled = false)")
    await conn.execute("ANALYZE")
    for record in await app.write(*numbered(8, keys=1)):
        async with conn.transaction():
            await change(conn, record)

    backlog = await app.write(
        *numbered(3000, keys=3), *(Record("t", 0, deliver_at=timedelta(1)) for _ in range(2000))
    )
    await conn.execute(
        "INSERT INTO aioutbox.done (first, block, reason, count, ids, seqs) "
        "SELECT n, n, 'error', 1, ARRAY[gen_random_uuid()], ARRAY[1024 * n] "
        "FROM generate_series(1000, 4000) n"
    )
    for record in (backlog[1500], backlog[-1]):
        async with conn.transaction():
            before = await conn.fetchval(READ)
            await change(conn, record)
            assert await conn.fetchval(READ) - before < 200


async def test_a_cancel_does_not_read_the_entries_of_earlier_cancels(app, conn):
    await subscribe(app, "default", "search")
    *earlier, record = await app.write(*numbered(300))
    await conn.execute(
        "SELECT aioutbox.cancel(id) FROM unnest($1::uuid[]) id", [r.id for r in earlier]
    )
    async with conn.transaction():
        before = await conn.fetchval(READ)
        await cancel(conn, record)
        assert await conn.fetchval(READ) - before < 50
