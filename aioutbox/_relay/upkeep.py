"""The relay's slow chores: its heartbeat, pruning, and the backlog's size for hooks."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

from aioutbox._relay.reporter import Reporter
from aioutbox._relay.settings import Settings
from aioutbox._relay.waker import Waker
from aioutbox._store.database import Database
from aioutbox.events import Backlog, Pruned

BacklogReader = Callable[[], Awaitable[Backlog]]

_MISSED_HEARTBEATS = 3
_LONGEST_BETWEEN_PRUNES = 60.0


class Upkeep:
    def __init__(self, settings: Settings, database: Database, reporter: Reporter) -> None:
        self._settings = settings
        self._database = database
        self._reporter = reporter

    async def beat(self, relay_id: int, name: str, waker: Waker) -> None:
        interval = self._settings.upkeep_interval
        waker.mode_changed.clear()
        lifetime = _MISSED_HEARTBEATS * interval + 2
        await self._database.run("heartbeat", relay_id, name, lifetime, waker.mode)
        self._reporter.succeeded("heartbeat")
        await waker.mode_changed.wait_up_to(interval)

    async def prune_batch(self) -> bool:
        """False once nothing is left to prune."""
        pruned = await self._database.value("prune", self._settings.retention)
        self._reporter.succeeded("pruning")
        if pruned:
            self._reporter.emit(Pruned(pruned))
        return pruned is not None

    async def prune(self) -> None:
        started = monotonic()
        if await self.prune_batch():
            # Half the time at most, so that a large arrears leaves the database room.
            await asyncio.sleep(monotonic() - started)
        else:
            tenth = (self._settings.retention or 0) / 10
            await asyncio.sleep(
                min(max(tenth, 0.1), _LONGEST_BETWEEN_PRUNES, self._settings.tick * 12)
            )

    async def report_backlog(self, read: BacklogReader) -> None:
        self._reporter.emit(await read())
        self._reporter.succeeded("backlog count")
        await asyncio.sleep(self._settings.upkeep_interval)
