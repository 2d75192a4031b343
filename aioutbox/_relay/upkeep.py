"""The relay's side chores: its rate, the floor, its backfill, and the backlog's size."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

from aioutbox._relay.reporter import Reporter
from aioutbox._relay.scheduler import Scheduler
from aioutbox._relay.signal import Signal
from aioutbox._store.relay import RelayStore, Runner
from aioutbox.events import Backlog

BacklogReader = Callable[[], Awaitable[Backlog]]

# The end of a transaction that a backfill waits for sends no wake-up.
_BACKFILL_POLL = 0.1


async def keep_rate(
    scheduler: Scheduler, store: RelayStore, run: Runner, changed: Signal, wake: Callable[[], None]
) -> None:
    """Books moments under the rate limit while they are wanted, and wakes a worker for each."""
    limit = scheduler.rate_limit
    assert limit is not None
    changed.clear()
    if count := limit.to_book(scheduler.unstarted):
        begins_in = await store.book_rate(run, count / limit.rate)
        limit.booked(monotonic() + begins_in, count)
    elif not await changed.wait_up_to(max(limit.next_moment - monotonic(), 0.001)):
        wake()


async def lift_floor(store: RelayStore, run: Runner, asked: Signal) -> None:
    await asked.wait()
    while await store.lift_floor(run):
        pass
    asked.clear()


async def backfill(store: RelayStore, run: Runner, asked: Signal, wake: Callable[[], None]) -> None:
    await asked.wait()
    asked.clear()
    if (further := await store.step_backfill(run)) is not None:
        asked.set()
    if further is False:
        await asyncio.sleep(_BACKFILL_POLL)
    else:
        wake()


async def report_backlog(read: BacklogReader, reporter: Reporter, interval: float) -> None:
    reporter.emit(await read())
    reporter.succeeded("backlog count")
    await asyncio.sleep(interval)
