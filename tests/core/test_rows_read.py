"""A claim and a settle read about a batch's worth, whatever the backlog and the statistics."""

from contextlib import asynccontextmanager
from datetime import timedelta

import pytest

from aioutbox import Record, Writer
from aioutbox._store.rows import Demand, FlowNote, Line, Outcomes, Returned
from tests.core.store import ManualRelay
from tests.support.harness import numbered

BATCH = 100
# Index entries, dead ones included, and rows of sequential scans.
READ = """
    SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
    WHERE relnamespace = 'aioutbox'::regnamespace AND relkind IN ('r', 'i')
"""


@pytest.fixture(params=[0, 3, 60], ids="planned for {} rows".format)
async def relay(app, request):
    """Has worked on a short, analyzed queue, so its plans are made for few rows or none."""
    conn = await app.stack.enter_async_context(app.pool.acquire())
    for table in ("queue", "log"):
        await conn.execute(f"ALTER TABLE aioutbox.{table} SET (autovacuum_enabled = false)")
    await app.write(*numbered(request.param, "earlier", keys=3))
    await conn.execute("ANALYZE")
    manual = await ManualRelay.started(conn)
    await manual.settle(returned=[Returned(row, "failed") for row in await manual.claim(1)])
    await manual.settle(done=await manual.claim_all())
    await app.admin.requeue(status="failed")
    for _ in range(10):
        await manual.settle(done=await manual.claim_all())
    return manual


@asynccontextmanager
async def old_snapshot(app):
    """It keeps every deleted row in every index. It has also written a record."""
    async with app.pool.acquire() as old, old.transaction(isolation="repeatable_read"):
        await Writer().write(old, Record("t", "late"))
        yield


async def rows_read(relay, work):
    async with relay.connection.transaction():
        before = await relay.connection.fetchval(READ)
        await work
        return await relay.connection.fetchval(READ) - before


async def rows_read_to_deliver(relay, expected=BATCH, **options):
    async def deliver():
        rows = await relay.claim(BATCH, **options)
        assert len(rows) == expected
        await relay.settle(done=rows)

    return await rows_read(relay, deliver())


async def deliver(relay, count, **options):
    while count > 0:
        rows = await relay.claim(min(count, 2000), **options)
        await relay.settle(done=rows)
        count -= len(rows)


async def find_lines(relay):
    """The claim after a write may read the same rows once more."""
    for _ in range(2):
        await relay.claim(0)


@pytest.mark.parametrize(("backlog", "keys"), [(21_000, 0), (21_000, 1), (21_000, 21_000)])
async def test_right_after_a_bulk_write(app, relay, backlog, keys):
    await app.write(*numbered(backlog, keys=keys))
    assert await rows_read_to_deliver(relay) < 10 * BATCH


async def test_new_rows_are_read_once_to_find_their_lines(app, relay):
    await app.write(*numbered(5000))
    assert await rows_read(relay, relay.claim(0)) < 5000 + BATCH
    assert await rows_read(relay, relay.claim(0)) < BATCH


async def test_with_many_flows(app, relay):
    flows = 1000
    await app.write(
        *(Record(f"t{n % 10}", n, tenant=str(n % flows), key=str(n % flows)) for n in range(21_000))
    )
    assert await rows_read(relay, relay.claim(0)) < 3 * flows
    await find_lines(relay)
    assert await rows_read_to_deliver(relay, flows=20) < 10 * BATCH


async def test_a_new_relay_steps_over_each_backlog(app):
    await app.write(*numbered(5000, "a"), *numbered(5000, "b"))
    relay = await ManualRelay.started(await app.stack.enter_async_context(app.pool.acquire()))
    assert await rows_read(relay, relay.claim(0)) < BATCH
    assert {line.topic for line in relay.last.lines} == {"a", "b"}


@pytest.mark.parametrize("keys", [0, 1000])
async def test_with_rows_that_are_due_again(app, relay, keys):
    await app.write(*numbered(10_000, keys=keys))
    await app.pool.execute("UPDATE aioutbox.queue SET state = 'due', due = now()")
    await deliver(relay, BATCH)
    # Each claim also moves a thousand of them into their line.
    assert await rows_read_to_deliver(relay) < 10 * BATCH + 8 * 1000


async def test_behind_a_failed_record(app, relay):
    await app.write(*numbered(4000, keys=1))
    await relay.settle(returned=[Returned(row, "failed") for row in await relay.claim(1)])
    assert await relay.claim_all() == []
    await app.write(*numbered(2 * BATCH, "other", keys=10))
    await deliver(relay, BATCH)
    assert await rows_read_to_deliver(relay) < 10 * BATCH


async def test_a_keys_parked_backlog_comes_back_in_batches(app, relay):
    head, *_ = await app.write(*numbered(6000, keys=1))
    await app.admin.fail(head.id)
    assert await relay.claim_all() == []
    await app.admin.skip(head.id)
    await deliver(relay, 2000)
    await deliver(relay, BATCH)
    await find_lines(relay)
    # The last batch's index entries are dead, and each look at the key still steps over them.
    assert await rows_read_to_deliver(relay) < 30 * BATCH


async def test_beside_a_paused_topic_and_records_for_tomorrow(app, relay):
    await app.admin.pause("t")
    tomorrow = (Record("later", n, deliver_at=timedelta(days=1)) for n in range(3000))
    await app.write(*numbered(3000), *tomorrow)
    await find_lines(relay)
    await app.write(*numbered(2 * BATCH, "other", keys=10))
    # The first claim of keyed rows moves two bounds past the rows that have no key.
    assert await rows_read_to_deliver(relay) < 2 * 6000 + 10 * BATCH
    assert await rows_read_to_deliver(relay) < 10 * BATCH


async def test_no_pause_is_looked_up_for_a_line_that_is_only_ruled_out(app, relay):
    await app.admin.pause("t")
    await find_lines(relay)
    ruled_out = [Line("t", str(n), "fresh", None) for n in range(BATCH)]
    demand = Demand(token=0, rows=0, bytes=0, lines=ruled_out, lane_rows=[0])
    assert await rows_read(relay, relay.store.claim(relay.run, demand, Outcomes())) < BATCH / 2


async def test_beside_a_dead_flow(app, relay):
    await app.write(*numbered(3000, "dead", keys=100), *numbered(3 * BATCH, keys=10))
    await find_lines(relay)
    await deliver(relay, BATCH, resting={"dead"})
    assert await rows_read_to_deliver(relay, resting={"dead"}) < 10 * BATCH


@pytest.mark.parametrize("keys", [0, 100])
async def test_under_an_old_snapshot_and_an_open_writer(app, relay, keys):
    async with old_snapshot(app):
        await app.write(*numbered(3000 + 2 * BATCH, keys=keys))
        await deliver(relay, 3000)
        await deliver(relay, BATCH)
        assert await rows_read_to_deliver(relay) < 10 * BATCH
    assert len(await relay.claim()) == 1


@pytest.mark.parametrize("why", ["down", "paused"])
async def test_a_flow_that_stands_still_does_not_hold_the_floor_down(app, relay, why):
    async with old_snapshot(app):
        await app.write(*numbered(500, "still", keys=5), *numbered(3000 + 2 * BATCH, keys=100))
        if why == "paused":
            await app.admin.pause("still")
        else:
            await relay.store.settle(relay.run, Outcomes(notes=[FlowNote("still", "", "down")]))
        await find_lines(relay)
        await deliver(relay, 3000, resting={"still"})
        while await relay.store.lift_floor(relay.run):
            pass
        await deliver(relay, BATCH, resting={"still"})
        assert await rows_read_to_deliver(relay, resting={"still"}) < 10 * BATCH
        await app.admin.resume("still")
        assert [int(row.payload) for row in await relay.claim_all()] == list(range(500))


async def test_parking_and_unparking_read_only_their_key(app, relay):
    other = await ManualRelay.started(await app.stack.enter_async_context(app.pool.acquire()))
    await app.write(*numbered(3, keys=1), *numbered(3000, "other"))
    await find_lines(relay)
    await find_lines(other)
    (first,) = await relay.claim(1, resting={"other"})
    assert await other.claim(resting={"other"}) == []
    assert await rows_read(other, other.park()) < BATCH
    assert await rows_read(relay, relay.settle(done=[first])) < BATCH


async def test_giving_back_reads_only_the_claims_rows(app, relay):
    await app.write(*numbered(3000, keys=10))
    rows = await relay.claim(BATCH)
    returned = [Returned(row, "due" if n < 10 else "behind") for n, row in enumerate(rows)]
    assert await rows_read(relay, relay.settle(returned=returned)) < 10 * BATCH


async def test_reaping_reads_only_the_claims_rows(app, relay):
    await app.write(*numbered(3000))
    await relay.claim(BATCH)
    assert await rows_read(relay, relay.store.leave(relay.run)) < 10 * BATCH
    assert (await app.admin.stats()).pending == 3000


async def test_when_the_byte_budget_cuts_a_claim(app, relay):
    await app.write(*(Record("t", bytes(2**20)) for _ in range(12)), *numbered(3000))
    await find_lines(relay)
    assert await rows_read_to_deliver(relay, 8) < 10 * BATCH


async def test_a_replay_reads_only_its_records(app, relay):
    first, *_ = await app.write(*numbered(3000))
    await relay.settle(done=await relay.claim(1))
    replay = "SELECT aioutbox.set_status('requeue', ARRAY[$1::uuid], NULL)"
    assert await rows_read(relay, relay.connection.fetchval(replay, first.id)) < BATCH


async def test_subtransactions_of_other_sessions_do_not_grow_the_bookmark(app, relay):
    await app.pool.execute("CREATE TABLE busy (n integer)")
    async with app.pool.acquire() as other, other.transaction():
        await Writer().write(other, Record("t", "late"))
        await other.execute(
            "DO $$ BEGIN FOR n IN 1..5000 LOOP"
            " BEGIN INSERT INTO busy VALUES (n); EXCEPTION WHEN unique_violation THEN END;"
            " END LOOP; END $$"
        )
        for _ in range(3):
            await relay.claim()
            assert len(repr(relay.store.bookmark)) < 500
        await app.write(*numbered(BATCH))
        assert await rows_read_to_deliver(relay) < 10 * BATCH
    assert len(await relay.claim()) == 1


async def test_a_settle_names_a_stretch_without_taking_the_rows_between(app, relay):
    await app.write(*numbered(6))
    first, second = await relay.claim(4), await relay.claim(2)
    assert (await relay.settle(done=[first[0], *first[2:], second[0]])).acknowledged == 4
    left = await app.pool.fetch("SELECT seq FROM aioutbox.queue ORDER BY seq")
    assert [row["seq"] for row in left] == [first[1].seq, second[1].seq]
