"""What a batch of pruning reads and takes."""

from datetime import timedelta

import pytest

from aioutbox import Record, Writer
from aioutbox.events import Pruned
from tests.core.test_old_snapshot import READ
from tests.support.harness import numbered
from tests.support.history import done_days_ago, kept

BATCH = "SELECT * FROM aioutbox.prune(0, $1)"
# As delivery leaves them under a light load.
END_ONE_BY_ONE = """
    WITH gone AS (DELETE FROM aioutbox.queue RETURNING *)
    INSERT INTO aioutbox.done (subscription, block, first, last, count, ids, seqs)
    SELECT subscription, aioutbox.block_of(seq), seq, seq, 1, ARRAY[id], ARRAY[seq] FROM gone
"""


async def deliver_one_by_one(app, count, topic="t"):
    await app.write(*numbered(count, topic))
    await app.pool.execute(END_ONE_BY_ONE)


async def test_under_an_old_snapshot_a_batch_does_not_read_what_earlier_ones_deleted(app):
    await app.outbox().prepare()
    await deliver_one_by_one(app, 20_000)
    floors, read = "{}", []
    async with app.pool.acquire() as old, old.transaction(isolation="repeatable_read"):
        await old.execute("SELECT FROM aioutbox.done LIMIT 1")
        for _ in range(10):
            async with app.pool.acquire() as conn, conn.transaction():
                before = await conn.fetchval(READ)
                floors, pruned = await conn.fetchrow(BATCH, floors)
                read.append(await conn.fetchval(READ) - before)
            assert pruned == 2000
    assert read[-1] < 1.2 * read[1]


@pytest.mark.parametrize("early", [0, 8])
async def test_with_plans_made_for_small_tables_a_batch_reads_about_its_own_size(app, early):
    await app.outbox().prepare()
    async with app.pool.acquire() as conn:
        for table in ("queue", "log", "done"):
            await conn.execute(f"ALTER TABLE aioutbox.{table} SET (autovacuum_enabled = false)")
        await deliver_one_by_one(app, early)
        await conn.execute("ANALYZE")
        await deliver_one_by_one(app, 1)
        await conn.execute(BATCH, "{}")
        await deliver_one_by_one(app, 20_000)
        await app.write(*numbered(10_000))
        async with conn.transaction():
            before = await conn.fetchrow(READ)
            assert (await conn.fetchrow(BATCH, "{}"))["pruned"] == 2000
            after = await conn.fetchrow(READ)
    assert after[0] - before[0] < 5 * 2000
    assert after[1] - before[1] < 15 * 2000


async def test_idle_subscriptions_do_not_make_a_batch_smaller(app):
    for number in range(50):
        await app.admin.subscribe(f"s{number}", [f"topic{number}"])
    await deliver_one_by_one(app, 1000, "topic7")
    assert (await app.pool.fetchrow(BATCH, "{}"))["pruned"] == 1000


async def test_a_relay_finds_an_entry_that_appears_below_its_floor(app):
    await done_days_ago(app, 30)
    await app.start(iteration_rate=0.002)
    await app.events.seen(Pruned)
    records = await done_days_ago(app, 100)
    await app.events.until(lambda: len(app.events.of(Pruned)) == 2, within=20)
    assert await kept(app, records) == []


async def test_what_is_left_of_a_replaced_record_does_not_keep_its_successor(app):
    await app.admin.subscribe("long", ["old"])
    await app.admin.subscribe("default", ["new"])
    first, last = Record("new", 0), Record("new", 3)
    old = Record("old", 1, deliver_at=timedelta(days=1))
    await app.write(first, old)
    assert await app.admin.skip(old.id) == 1
    async with app.pool.acquire() as conn, conn.transaction():
        assert await Writer().write(conn, Record("new", 2, id=old.id), replace=True)
    await app.write(last)
    assert await app.outbox().drain() == 3
    await app.pool.execute("UPDATE aioutbox.done SET at = at - interval '1 day' WHERE tried")
    assert await app.admin.prune(3600) == 3
