"""Claiming, parking and removing the rows of one key, in transactions that overlap."""

import asyncio
import re

import pytest

from aioutbox import Record
from aioutbox._store.rows import Returned
from tests.core.store import ManualRelay

BLOCKED = """
    SELECT count(*) > 0 FROM pg_stat_activity
    WHERE datname = current_database() AND wait_event_type = 'Lock'
"""
STATES = "SELECT array_agg(state::text ORDER BY seq) FROM aioutbox.queue"
SKIP = "SELECT aioutbox.set_status('skip', ARRAY[$1::uuid], NULL)"
STEPS_OF_A_CLAIM = """
    SELECT pg_get_functiondef(step.oid) FROM pg_proc claim JOIN pg_proc step USING (pronamespace)
    WHERE claim.oid = 'aioutbox.claim'::regproc AND step.prolang = claim.prolang
      AND claim.prosrc ~ ('\\m' || step.proname || '\\(') AND step.oid <> claim.oid
"""


async def new_relay(app):
    return await ManualRelay.started(await app.stack.enter_async_context(app.pool.acquire()))


def payloads(rows):
    return [row.payload for row in rows]


@pytest.fixture
async def rivals(app):
    """The first holds A. The second has found B blocked by it, and has yet to park it."""
    holder, other = await new_relay(app), await new_relay(app)
    await app.write(Record("t", "A", key="k"))
    await holder.claim()
    await app.write(Record("t", "B", key="k"))
    assert await other.claim() == []
    assert other.last.rows_met == 1
    return holder, other


async def test_a_settle_waits_for_a_parking_and_then_unparks(app, rivals):
    holder, other = rivals
    async with other.connection.transaction():
        assert await other.park()
        settling = asyncio.create_task(holder.settle(done=holder.held))
        await app.eventually(BLOCKED)
    await settling
    assert await app.pool.fetchval(STATES) == ["ready"]
    assert payloads(await other.claim_all()) == [b"B"]


async def test_what_is_parked_behind_a_row_that_is_being_removed_is_checked_again(app, rivals):
    holder, other = rivals
    async with holder.connection.transaction():
        await holder.settle(done=holder.held)
        assert await other.park()
        # It neither waits for the lock nor forgets the key.
        assert await other.claim_all() == []
        assert other.last.has_rechecks
    # Any relay will do, since the one that parked it may have died.
    assert payloads(await holder.claim_all()) == [b"B"]
    assert not holder.last.has_rechecks


async def test_a_row_whose_blocker_went_since_the_claim_is_not_left_parked(app, rivals):
    holder, other = rivals
    await holder.settle(done=holder.held)
    await other.park()
    assert payloads(await holder.claim()) == [b"B"]


async def test_a_row_that_another_relay_has_claimed_meanwhile_is_not_parked(app, rivals):
    holder, other = rivals
    await holder.claim()
    assert not await other.park()
    assert (await holder.settle(done=holder.held)).acknowledged == 2


async def test_a_parked_row_that_is_locked_when_its_turn_comes_is_checked_again(app, rivals):
    holder, other = rivals
    await other.park()
    await app.write(Record("t", "C", key="k"))
    async with other.connection.transaction():
        # This locks B as a follower of C, and leaves both.
        assert await other.claim() == []
        await holder.settle(done=holder.held)
    assert payloads(await holder.claim_all()) == [b"B", b"C"]


async def test_a_follower_that_is_given_back_while_its_blocker_is_skipped_goes_on(app):
    relay = await new_relay(app)
    a, _ = await app.write(Record("t", "A", key="k"), Record("t", "B", key="k"))
    first, second = await relay.claim()
    await relay.settle(returned=[Returned(first, "failed")])
    async with app.pool.acquire() as conn, conn.transaction():
        await conn.execute(SKIP, a.id)
        await relay.settle(returned=[Returned(second, "behind")])
    assert payloads(await relay.claim_all()) == [b"B"]


async def test_two_removals_that_each_see_the_others_row_strand_nothing(app):
    relay = await new_relay(app)
    a, b, _ = await app.write(*(Record("t", name, key="k") for name in "ABC"))
    await app.admin.fail(a.id, b.id)
    await relay.claim_all()
    assert await app.pool.fetchval(STATES) == ["failed", "failed", "behind"]
    async with app.pool.acquire() as conn, conn.transaction():
        await conn.execute(SKIP, a.id)
        second = asyncio.create_task(app.pool.execute(SKIP, b.id))
        await app.eventually(BLOCKED)
    await second
    assert payloads(await relay.claim_all()) == [b"C"]


async def test_a_resume_during_the_claim_that_passes_a_row_over_strands_nothing(app):
    relay = await new_relay(app)
    await app.admin.pause("t")
    await app.write(Record("t", "A"))
    async with relay.connection.transaction():
        assert await relay.claim() == []
        await app.admin.resume("t")
    assert payloads(await relay.claim()) == [b"A"]


async def test_a_row_that_was_locked_by_a_claim_that_rolled_back_is_found_again(app):
    doomed, other = await new_relay(app), await new_relay(app)
    await app.write(Record("t", "A"), Record("t", "B"))
    await doomed.connection.execute("BEGIN")
    await doomed.claim(1)
    assert payloads(await other.claim()) == [b"B"]
    await doomed.connection.execute("ROLLBACK")
    assert payloads(await other.claim()) == [b"A"]


async def test_a_row_that_changes_state_during_a_claim_still_holds_its_key(app):
    """Each step of a claim has its own snapshot, so the change comes before each step in turn."""
    holder, other = await new_relay(app), await new_relay(app)
    brake = await app.stack.enter_async_context(app.pool.acquire())
    pid = other.connection.get_server_pid()
    wait = f"PERFORM pg_advisory_xact_lock_shared(1) WHERE pg_backend_pid() = {pid};"
    stopped = 0
    for number, (step,) in enumerate(await app.pool.fetch(STEPS_OF_A_CLAIM)):
        await app.write(Record("t", "A", key=str(number)))
        assert payloads(await holder.claim_all()) == [b"A"]
        await app.write(Record("t", "B", key=str(number)))
        await brake.execute(re.sub(r"(?m)^BEGIN$", f"BEGIN {wait}", step, count=1))
        await brake.execute("SELECT pg_advisory_lock(1)")
        claiming = asyncio.create_task(other.claim())
        while not claiming.done() and not await brake.fetchval(BLOCKED):
            await asyncio.sleep(0.002)
        stopped += not claiming.done()
        await holder.settle(returned=[Returned(row, "due", 3600) for row in holder.held])
        await brake.execute("SELECT pg_advisory_unlock(1)")
        assert payloads(await claiming) == [], step.partition("(")[0]
        await brake.execute(step)
        await other.claim_all()
    assert stopped >= 2


async def test_two_relays_remove_parked_rows_of_one_key_at_once(app):
    """One of them can hold the later row from before its lease lapsed."""
    one, other = [
        await ManualRelay.started(await app.stack.enter_async_context(app.pool.acquire()))
        for _ in range(2)
    ]
    await app.write(*(Record("t", value, key="k") for value in "abc"))
    first, second = await one.claim(2)
    await app.pool.execute("UPDATE aioutbox.queue SET state = 'behind'")
    async with one.connection.transaction():
        await one.settle(done=[first])
        await other.settle(done=[second])
    assert [row.payload for row in await other.claim_all()] == [b"c"]
