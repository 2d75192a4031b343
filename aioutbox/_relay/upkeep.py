"""The relay's side chores: the floor, its subscription's backfill, and the backlog's size."""

import asyncio
from collections.abc import Awaitable, Callable

from aioutbox._relay.reporter import Reporter
from aioutbox._store.relay import RelayStore, Runner
from aioutbox._store.rows import Claimed
from aioutbox.events import Backlog

BacklogReader = Callable[[], Awaitable[Backlog]]

# The end of a transaction that a backfill waits for sends no wake-up.
_BACKFILL_POLL = 0.1
_ROWS_BETWEEN_LIFTS = 10_000


class Upkeep:
    def __init__(self, store: RelayStore, run: Runner, wake: Callable[[], None]) -> None:
        self._store = store
        self._run = run
        self._wake = wake
        self._backfilling = asyncio.Event()
        self._floor_may_lag = asyncio.Event()
        self._keyed_rows = 0

    def notice(self, answer: Claimed) -> None:
        if answer.backfilling:
            self._backfilling.set()
        if answer.rows and answer.rows[-1].key_hash is not None:
            self._keyed_rows += len(answer.rows)
        if self._keyed_rows > _ROWS_BETWEEN_LIFTS:
            self._keyed_rows = 0
            self._floor_may_lag.set()

    async def lift_floor(self) -> None:
        await self._floor_may_lag.wait()
        while await self._store.lift_floor(self._run):
            pass
        self._floor_may_lag.clear()

    async def backfill(self) -> None:
        await self._backfilling.wait()
        self._backfilling.clear()
        further: bool | None = False
        try:
            further = await self._store.step_backfill(self._run)
        finally:
            # After an error too, or health would show that error until the next backfill.
            if further is not None:
                self._backfilling.set()
        if further is False:
            await asyncio.sleep(_BACKFILL_POLL)
        else:
            self._wake()


async def report_backlog(read: BacklogReader, reporter: Reporter, interval: float) -> None:
    reporter.emit(await read())
    reporter.succeeded("backlog count")
    await asyncio.sleep(interval)
