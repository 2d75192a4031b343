"""Parking a row and removing its predecessor, in two open transactions, in either order."""

import asyncio

import pytest

from aioutbox import Record
from aioutbox._store.leases import PAYLOAD, Returned
from tests.core.store import ManualRelay

BLOCKED = "SELECT count(*) > 0 FROM pg_locks WHERE NOT granted"
STATES = "SELECT array_agg(state::text ORDER BY seq) FROM aioutbox.queue"


@pytest.fixture
async def rivals(app):
    """Two relays on connections of their own. The first holds a key's only row, which is aged."""
    connections = [await app.stack.enter_async_context(app.pool.acquire()) for _ in range(2)]
    holder, other = (ManualRelay(n, connection=conn) for n, conn in enumerate(connections))
    await app.write(Record("t", "A", key="k"))
    await holder.settle(returned=[Returned(row, "due") for row in await holder.claim()])
    await holder.claim()
    await app.write(Record("t", "B", key="k"))
    return holder, other, connections


async def test_a_settle_waits_for_the_claim_that_parks_and_then_unparks(app, rivals):
    holder, other, (_, others_connection) = rivals
    async with others_connection.transaction():
        assert await other.claim() == []
        assert other.last.parked == 1
        settling = asyncio.create_task(holder.settle(done=holder.held))
        await app.eventually(BLOCKED)
    assert (await settling).unparked
    assert [row[PAYLOAD] for row in await other.claim()] == [b"B"]


async def test_a_claim_does_not_park_behind_a_row_that_is_being_removed(app, rivals):
    holder, other, (holders_connection, _) = rivals
    async with holders_connection.transaction():
        await holder.settle(done=holder.held)
        assert await other.claim() == []
        assert (other.last.parked, other.last.contended) == (0, True)
    assert [row[PAYLOAD] for row in await other.claim()] == [b"B"]


async def test_two_removals_that_each_see_the_others_row_strand_nothing(app):
    a, b, _ = await app.write(*(Record("t", name, key="k") for name in "ABC"))
    await app.admin.fail(a.id, b.id)
    relay = ManualRelay(1, app.pool)
    await relay.claim()
    assert await app.pool.fetchval(STATES) == ["failed", "failed", "behind"]
    skip = "SELECT aioutbox.set_status('skip', ARRAY[$1::uuid], NULL)"
    async with app.pool.acquire() as conn, conn.transaction():
        await conn.execute(skip, a.id)
        second = asyncio.create_task(app.pool.execute(skip, b.id))
        await app.eventually(BLOCKED)
    await second
    assert [row[PAYLOAD] for row in await relay.claim()] == [b"C"]


async def test_a_resume_during_the_claim_that_holds_a_row_strands_nothing(app):
    other = ManualRelay(2, app.pool)
    await other.claim()
    await app.admin.pause("t")
    await app.write(Record("t", "A"))
    async with app.pool.acquire() as conn, conn.transaction():
        assert await ManualRelay(1, connection=conn).claim() == []
        await app.admin.resume("t")
        assert await other.claim() == []
    assert [row[PAYLOAD] for row in await other.claim()] == [b"A"]
