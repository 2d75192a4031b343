"""An old snapshot keeps every deleted row in every index. A relay must not walk them again.

Each test measures the same work before and after a long history. Pages count as well as rows,
because an index scan passes over entries that do not match without returning them.
"""

from datetime import timedelta

import pytest

from aioutbox import Record, Writer
from aioutbox._store.rows import Returned
from tests.core.store import ManualRelay, runner
from tests.support.harness import numbered

BATCH = 20
HISTORY = 10_000
READ = """
    SELECT sum(pg_stat_get_xact_tuples_returned(oid))::integer,
           sum(pg_stat_get_xact_blocks_fetched(oid))::integer
    FROM pg_class WHERE relnamespace = 'aioutbox'::regnamespace AND relkind IN ('r', 'i')
"""


@pytest.fixture
async def old(app):
    """A connection with an open snapshot, like that of pg_dump."""
    async with app.pool.acquire() as conn, conn.transaction(isolation="repeatable_read"):
        await conn.execute("SELECT FROM aioutbox.queue")
        yield conn


@pytest.fixture
async def relay(app, old):
    return await new_relay(app)


async def new_relay(app):
    return await ManualRelay.started(await app.stack.enter_async_context(app.pool.acquire()))


class Meter:
    """Counts the rows and pages that a relay's statements read."""

    def __init__(self, relay):
        self.rows = self.pages = 0
        self._connection = relay.connection
        relay.run = self._run

    async def _run(self, *statement):
        conn = self._connection
        async with conn.transaction():
            before = await conn.fetchrow(READ)
            answer = await runner(conn)(*statement)
            after = await conn.fetchrow(READ)
        self.rows += after[0] - before[0]
        self.pages += after[1] - before[1]
        return answer


async def assert_flat(relay, work, history=None):
    """`work(count)` handles so many records. It is also the history, unless one is given."""

    async def cost():
        # The first rounds may still move the bounds past what came before.
        for _ in range(3):
            meter = Meter(relay)
            await work(BATCH)
        relay.run = runner(relay.connection)
        return meter.rows, meter.pages

    rows, pages = await cost()
    for _ in range(HISTORY // 2000):
        await (history or work)(2000)
    later_rows, later_pages = await cost()
    assert later_rows <= rows + 2 * BATCH
    # The indexes have become a level deeper.
    assert later_pages <= 1.6 * pages


async def deliver(relay, count):
    rows = await relay.claim_all()
    assert len(rows) == count
    await relay.settle(done=rows)


def healthy_stream(app, relay, keys):
    async def work(count):
        await app.write(*numbered(count, keys=keys))
        await deliver(relay, count)

    return work


def retries(app, relay, keys):
    async def work(count):
        await app.write(*numbered(count, keys=keys))
        await relay.settle(returned=[Returned(row, "due") for row in await relay.claim_all()])
        rows = []
        while len(rows) < count:
            rows += await relay.claim_all()
        await relay.settle(done=rows)

    return work


def parkings(app, relay, keys):
    async def work(count):
        await app.write(*numbered(count, keys=keys))
        rows = await relay.claim_all()
        await relay.settle(rows[:keys], [Returned(row, "behind") for row in rows[keys:]])
        await deliver(relay, count - keys)

    return work


@pytest.mark.parametrize("keys", [0, 5])
@pytest.mark.parametrize("stream", [healthy_stream, retries])
async def test_after_many_records(app, relay, stream, keys):
    await assert_flat(relay, stream(app, relay, keys))


async def test_after_many_parkings(app, relay):
    await assert_flat(relay, parkings(app, relay, 5))


@pytest.mark.parametrize("history", [retries, parkings])
async def test_a_healthy_stream_after_trouble(app, relay, history):
    await assert_flat(relay, healthy_stream(app, relay, 5), history(app, relay, 5))


async def test_a_healthy_stream_beside_a_failed_record_of_another_key(app, relay):
    await app.write(Record("other", "fails", key="other"))
    await relay.settle(returned=[Returned(row, "failed") for row in await relay.claim_all()])
    await assert_flat(relay, healthy_stream(app, relay, 5))


async def test_a_record_for_tomorrow_does_not_keep_due_times_in_view(app, relay):
    await app.write(Record("t", "waits", deliver_at=timedelta(days=1)))
    await assert_flat(relay, retries(app, relay, 0))


@pytest.mark.parametrize("lifetime", [timedelta(seconds=50), timedelta(days=1)], ids=str)
async def test_after_many_deliveries_with_give_up_after(app, relay, lifetime):
    await app.pool.execute("UPDATE aioutbox.subscription SET give_up_after = $1", lifetime)
    await assert_flat(relay, healthy_stream(app, relay, 0))


async def test_short_lifetimes_beside_many_deliveries_with_a_long_one(app, relay):
    await app.pool.execute("UPDATE aioutbox.subscription SET give_up_after = '1 day'")

    async def work(count):
        await app.write(Record("t", "late", expires_at=timedelta(0)))
        await relay.claim()
        assert await relay.store.expire(relay.run)
        await relay.claim()

    await assert_flat(relay, work, healthy_stream(app, relay, 0))


async def test_a_large_claim_looks_up_no_single_key_if_nothing_has_failed(app, relay):
    await app.write(*numbered(2000, keys=1000))
    await deliver(relay, 2000)
    meters = []
    for keys in (0, 1000):
        await app.write(*numbered(1000, keys=keys))
        meters.append(Meter(relay))
        await deliver(relay, 1000)
    assert meters[1].pages - meters[0].pages < 2 * 1000


@pytest.mark.parametrize("keys", [0, 5])
async def test_after_many_expiries(app, relay, keys):
    async def work(count):
        key = (lambda n: str(n % keys)) if keys else (lambda n: None)
        await app.write(
            *(Record("t", n, key=key(n), expires_at=timedelta(0)) for n in range(count))
        )
        assert await relay.claim() == []
        assert await relay.store.expire(relay.run) == [[count, "t", None]]

    await assert_flat(relay, work)


async def test_after_many_rechecks(app, relay):
    async def work(count):
        await app.pool.execute(
            "INSERT INTO aioutbox.recheck (subscription, key_hash, turn)"
            " SELECT s.id, n, nextval('aioutbox.queue_seq')"
            " FROM aioutbox.subscription s, generate_series(1, $1) n WHERE s.name = 'default'",
            count,
        )
        await relay.claim()
        assert relay.last.has_rechecks
        while relay.last.has_rechecks:
            await relay.park()
            await relay.claim()

    await assert_flat(relay, work)


@pytest.mark.parametrize("has_written", [False, True])
async def test_a_heartbeat_after_many_claims(app, old, relay, has_written):
    async def beat(_):
        await relay.store.heartbeat(relay.run, "disabled", [], 0, None)

    async def claim_singly(_):
        await app.write(*numbered(BATCH))
        for _ in range(BATCH):
            await relay.settle(done=await relay.claim(1))

    if has_written:
        await Writer().write(old, Record("t", "late"))
    await assert_flat(relay, beat, claim_singly)


async def test_a_heartbeat_finds_a_claim_that_committed_after_later_ones(app, relay):
    late = await new_relay(app)
    await app.write(Record("t", "A"))
    async with late.connection.transaction():
        await late.claim()
        for _ in range(2):
            await relay.store.heartbeat(relay.run, "disabled", [], 0, None)
    await app.pool.execute("UPDATE aioutbox.relay SET expires_at = now()")
    await relay.store.heartbeat(relay.run, "disabled", [], 0, None)
    assert [row.payload for row in await relay.claim()] == [b"A"]
