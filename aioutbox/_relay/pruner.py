"""Prunes every subscription's done deliveries, each by its own retention."""

import asyncio
from math import inf
from time import monotonic

from aioutbox._relay.reporter import Reporter
from aioutbox._relay.settings import Settings
from aioutbox._store.database import Database
from aioutbox.events import Pruned

_LONGEST_BETWEEN_PRUNES = 60.0
# Each batch begins at the floors that the last one returned. A very late commit, a failover or a
# clock that steps back can leave entries below them, so now and then a pass starts from the top.
_PASSES_BETWEEN_FULL_LOOKS = 60


class Pruner:
    def __init__(
        self, settings: Settings, database: Database, reporter: Reporter, is_application: bool
    ) -> None:
        self._retention = settings.retention
        self._subscription = settings.subscription
        self._tick = settings.tick
        self._database = database
        self._reporter = reporter
        self._is_application = is_application
        self._shortest = inf
        self._floors = "{}"
        self._passes = 0

    async def prune_batch(self) -> bool:
        """False once nothing is left to prune."""
        # A backfill holds pruning back, and its subscription may have no relay to finish it.
        backfilled = await self._database.value("step_all_backfills")
        who = self._subscription, self._retention, self._is_application
        rows = await self._database.run("prune_by_retention", *who, self._floors)
        self._floors, pruned, shortest = rows[0]
        if pruned is None:
            self._passes += 1
            if self._passes % _PASSES_BETWEEN_FULL_LOOKS == 0:
                self._floors = "{}"
        self._shortest = inf if shortest is None else shortest
        self._reporter.succeeded("pruning")
        if pruned:
            self._reporter.emit(Pruned(pruned))
        return pruned is not None or bool(backfilled)

    async def step(self) -> None:
        started = monotonic()
        if await self.prune_batch():
            # Half the time at most, so that a large arrears leaves the database room.
            await asyncio.sleep(monotonic() - started)
        else:
            tenth = max(self._shortest / 10, 0.1)
            await asyncio.sleep(min(tenth, _LONGEST_BETWEEN_PRUNES, self._tick * 12))
