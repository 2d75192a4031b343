"""A claim and a settle read about a batch's worth, whatever the backlog and the statistics."""

from datetime import timedelta

import pytest

from aioutbox import Record
from aioutbox._store.leases import Returned
from tests.core.store import ManualRelay
from tests.support.harness import numbered

BATCH = 100
# Index entries, dead ones included, and rows of sequential scans.
READ = """
    SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
    WHERE relnamespace = 'aioutbox'::regnamespace AND relkind IN ('r', 'i')
"""


@pytest.fixture
async def relay(app):
    """Has polled an empty, analyzed queue, so its plans are made for no rows."""
    conn = await app.stack.enter_async_context(app.pool.acquire())
    for table in ("queue", "log"):
        await conn.execute(f"ALTER TABLE aioutbox.{table} SET (autovacuum_enabled = false)")
    await conn.execute("ANALYZE")
    manual = ManualRelay(1, connection=conn)
    manual.connection = conn
    for _ in range(10):
        await manual.claim()
    return manual


async def rows_read(relay, work):
    async with relay.connection.transaction():
        before = await relay.connection.fetchval(READ)
        await work
        return await relay.connection.fetchval(READ) - before


async def rows_read_to_deliver(relay, expected=BATCH):
    async def deliver():
        rows = await relay.claim(BATCH)
        assert len(rows) == expected
        await relay.settle(done=rows)

    return await rows_read(relay, deliver())


async def park_everything(relay):
    await relay.claim(2000)
    while relay.last.more:
        await relay.claim(2000)
    await relay.claim()


@pytest.mark.parametrize(("backlog", "keys"), [(200_000, 0), (30_000, 1), (30_000, 30_000)])
async def test_with_statistics_of_an_empty_queue(app, relay, backlog, keys):
    await app.write(*numbered(backlog, keys=keys))
    assert await rows_read_to_deliver(relay) < 10 * BATCH


@pytest.mark.parametrize("keys", [0, 1000])
async def test_with_rows_that_are_due_again(app, relay, keys):
    await app.write(*numbered(20_000, keys=keys))
    await app.pool.execute("UPDATE aioutbox.queue SET state = 'due', due = now()")
    await relay.claim(0)
    assert await rows_read_to_deliver(relay, BATCH // 2) < 20 * BATCH


async def test_behind_a_failed_record(app, relay):
    await app.write(*numbered(100_000, keys=1))
    await relay.settle(returned=[Returned(row, "failed") for row in await relay.claim(1)])
    await park_everything(relay)
    await app.write(*numbered(BATCH, "other", keys=10))
    assert await rows_read_to_deliver(relay) < 10 * BATCH


async def test_beside_a_paused_topic_and_records_for_tomorrow(app, relay):
    await app.admin.pause("t")
    tomorrow = (Record("later", n, deliver_at=timedelta(days=1)) for n in range(15_000))
    await app.write(*numbered(15_000), *tomorrow)
    await park_everything(relay)
    await app.write(*numbered(BATCH, "other", keys=10))
    assert await rows_read_to_deliver(relay) < 10 * BATCH


@pytest.mark.parametrize("keys", [0, 100])
async def test_under_an_old_snapshot_and_an_open_writer(app, relay, keys):
    async with app.pool.acquire() as old, old.transaction(isolation="repeatable_read"):
        await app.outbox().writer.write(old, Record("t", "late"))
        await app.write(*numbered(20_000 + 2 * BATCH, keys=keys))
        for want in [2000] * 10 + [BATCH]:
            await relay.settle(done=await relay.claim(want))
        assert await rows_read_to_deliver(relay) < 10 * BATCH
    assert len(await relay.claim()) == 1


async def test_when_the_byte_budget_cuts_a_claim(app, relay):
    await app.write(*(Record("t", bytes(2**20)) for _ in range(12)), *numbered(10_000))
    assert await rows_read_to_deliver(relay, 8) < 10 * BATCH


async def test_a_replay_reads_only_its_records(app, relay):
    first, *_ = await app.write(*numbered(10_000))
    await relay.settle(done=await relay.claim(1))
    replay = "SELECT aioutbox.set_status('requeue', ARRAY[$1::uuid], NULL)"
    assert await rows_read(relay, relay.connection.fetchval(replay, first.id)) < BATCH
