"""One relay's life: its loops under a task group, and its graceful stop."""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic
from typing import Any

import anyio
from anyio.abc import TaskGroup

from aioutbox._broker import BrokerFinder
from aioutbox._redact import describe
from aioutbox._relay.lease import Lease
from aioutbox._relay.loop import Loop
from aioutbox._relay.pacing import DrainPacing, Pacing, RelayPacing, Round
from aioutbox._relay.pruner import Pruner
from aioutbox._relay.publisher import Publisher
from aioutbox._relay.reporter import Reporter
from aioutbox._relay.scheduler.ledger import Batch
from aioutbox._relay.scheduler.scheduler import Scheduler
from aioutbox._relay.scheduler.window import LONGEST_TIMEOUT
from aioutbox._relay.settings import GRACE, RATE_BURST, Settings
from aioutbox._relay.signal import Signal
from aioutbox._relay.upkeep import BacklogReader, Upkeep, report_backlog
from aioutbox._relay.waker import Waker
from aioutbox._retry import RetryPolicy
from aioutbox._store.connections import NoFreeConnectionError, Source
from aioutbox._store.database import Database, Rows
from aioutbox._store.relay import RelayStore
from aioutbox._store.rows import Claimant, Claimed
from aioutbox._transient import is_transient
from aioutbox.events import Started, Stopped

Drain = Callable[[int, float], Awaitable[bool]]
"""A drain that finds nothing calls this with its last seq, and the time when its claim began.

The same Outbox may also run a relay, which holds some rows. The call waits until those are settled.
It is true if that relay has delivered any since that time, because more may then be claimable.
"""

_LAST_SETTLE_SECONDS = 1.5
_FAREWELL_SECONDS = 0.4
STOP_OVERHEAD = _LAST_SETTLE_SECONDS + 3 * _FAREWELL_SECONDS
"""The most that a stop takes beyond `stop_timeout`: hooks, cancelled statements and leaving."""

# A running relay never gives up on its database. A drain has a caller to tell.
_KEEP_TRYING = RetryPolicy(
    immediate_retries=1, delay=0.05, max_delay=1, is_transient=lambda _: True
)
_TRY_A_FEW_TIMES = RetryPolicy(immediate_retries=1, backoff_retries=3, is_transient=is_transient)


class Relay:
    """Runs once: until `stop()`, or with `drain`, until what was due has been tried.

    The scheduler owns the state. The loop, the publisher and the lease do its I/O. Each tells the
    relay when it has changed something, and the relay wakes whoever that concerns.
    """

    def __init__(
        self,
        settings: Settings,
        database: Database,
        reporter: Reporter,
        pruner: Pruner,
        *,
        drain: Drain | None = None,
        listen: Source | None = None,
        read_backlog: BacklogReader | None = None,
    ) -> None:
        self.delivered = 0
        self.error: Exception | None = None
        """What ended a drain early."""
        self._name = f"{socket.gethostname()}:{os.getpid()}"
        self._settings = settings
        self._database = database
        self._reporter = reporter
        self._pruner = pruner
        self._drain = drain
        self._read_backlog = read_backlog
        self._recently_done: deque[tuple[float, int]] = deque(maxlen=1000)
        """The time of each settle, and its lowest seq."""
        self._group = anyio.create_task_group()
        self._stopping = asyncio.Event()
        self._stop_timeout = settings.stop_timeout
        self._progress = Signal()

        claimant = Claimant(settings.rate_limit, settings.tenant_rate_limit, RATE_BURST, GRACE)
        self._store = store = RelayStore(
            self._name,
            settings.subscription,
            settings.lease,
            claimant,
            draining=drain is not None,
            topics=settings.topics,
        )
        self._scheduler = scheduler = Scheduler(
            settings,
            BrokerFinder(settings.broker),
            self._next_delay,
            keeps_timings=bool(reporter.hooks) or reporter.debugging,
        )
        self._waker = waker = Waker(database, listen, settings.upkeep_interval, reporter)
        self._pacing: Pacing = (
            RelayPacing(scheduler, waker, reporter, settings.tick)
            if drain is None
            else DrainPacing(scheduler, waker, partial(self._more_may_come, drain))
        )
        self._lease = lease = Lease(settings, store, scheduler, waker, self._run, self._after_beat)
        self._publisher = Publisher(
            scheduler,
            settings.concurrency,
            self._group,
            reporter,
            lease.put_on_trial,
            self._after_publishes,
        )
        self._loop = Loop(
            store, scheduler, lease, waker, self._pacing, reporter, self, self._group, self._run
        )
        self._upkeep = Upkeep(store, self._run, self._pacing.wake)

    @property
    def broker_trouble(self) -> str | None:
        return self._scheduler.trouble(monotonic())

    @property
    def stopping(self) -> bool:
        return self._stopping.is_set()

    def stop(self, stop_timeout: float = inf) -> None:
        """Started publishes get this long to finish, or the settings' time if that is less."""
        self._stop_timeout = min(self._stop_timeout, stop_timeout)
        self._stopping.set()

    async def finish_current_claims(self, last_seq: int, since: float) -> bool:
        """Wait until what is claimed so far is settled.

        True if the relay has delivered a record up to `last_seq` since the given time.
        """
        patience = self._settings.lease + (self._settings.publish_timeout or LONGEST_TIMEOUT)
        last = self._scheduler.last_token
        await self._progress.wait_until(lambda: self._scheduler.oldest_token > last, patience)
        return any(at > since and seq <= last_seq for at, seq in self._recently_done)

    async def run(self) -> None:
        async with self._group as group:
            try:
                self._start_loops(group)
                await self._stopping.wait()
                await self._wind_down()
            finally:
                self._publisher.close()
                group.cancel_scope.cancel()
        if self._stopping.is_set():
            with suppress(Exception):
                async with asyncio.timeout(_FAREWELL_SECONDS):
                    await self._store.leave(self._run)

    def after_claim(self, answer: Claimed | None) -> None:
        self._publisher.wake()
        self._progress.set()
        if answer is not None:
            self._upkeep.notice(answer)
        if self._scheduler.has_outcomes and not self._scheduler.outcomes_can_wait:
            self._pacing.wake()

    def after_settle(self, batch: Batch) -> None:
        self.delivered += len(batch.done)
        if batch.done:
            self._recently_done.append((monotonic(), min(batch.done).seq))
        self._progress.set()

    def _start_loops(self, group: TaskGroup) -> None:
        steps: dict[str, Callable[[], Awaitable[None]]] = {
            "heartbeat": self._lease.step,
            "floor": self._upkeep.lift_floor,
        }
        if self._drain is None:
            steps["backfill"] = self._upkeep.backfill
            self._reporter.emit(Started(self._name))
            if self._waker.mode != "disabled":
                steps["listener"] = self._waker.listen
            steps["pruning"] = self._pruner.step
            if self._read_backlog is not None:
                interval = self._settings.upkeep_interval
                steps["backlog count"] = partial(
                    report_backlog, self._read_backlog, self._reporter, interval
                )
        group.start_soon(self._reporter.run_async_hooks, name="aioutbox hooks")
        # The loop reports its settles and its claims as parts of their own.
        group.start_soon(self._repeat, self._loop.step, name="aioutbox claim")
        for part, step in steps.items():
            group.start_soon(
                self._repeat, partial(self._watch, part, step), name=f"aioutbox {part}"
            )

    async def _watch(self, part: str, step: Callable[[], Awaitable[None]]) -> None:
        with self._reporter.watching(part):
            await step()

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> None:
        policy = _KEEP_TRYING if self._drain is None else _TRY_A_FEW_TIMES
        failures, troubles = 0, self._reporter.troubles
        while True:
            was_troubled = bool(troubles)
            try:
                await step()
            except Exception as error:
                failures = failures + 1 if was_troubled else 1
                self._waker.check_connection()
                if (wait := policy.next_delay(error, failures)) is None:
                    self.error = error
                    self.stop()
                    return
                await asyncio.sleep(wait)

    async def _more_may_come(self, drain: Drain, last: Round) -> bool:
        """A drain has found nothing. If nothing is on its way either, it prunes and stops."""
        assert last.answer is not None
        if last.answer.backfilling:
            with self._reporter.watching("backfill"):
                if await self._store.step_backfill(self._run) is not False:
                    return True
        if await drain(self._store.last_seq, last.began):
            return True
        with self._reporter.watching("pruning"):
            while not self.stopping and await self._pruner.prune_batch():
                pass
        self.stop()
        return False

    async def _wind_down(self) -> None:
        scheduler = self._scheduler
        deadline = monotonic() + self._stop_timeout + _LAST_SETTLE_SECONDS
        scheduler.void_claims(monotonic())
        self._pacing.finish()
        await self._progress.wait_until(lambda: not scheduler.calls, self._stop_timeout)
        self._publisher.close()
        self._pacing.wake()
        await self._progress.wait_until(lambda: not scheduler.is_claiming, _LAST_SETTLE_SECONDS)
        await self._progress.wait_until(lambda: not scheduler.holds_rows, deadline - monotonic())
        if self._drain is None:
            self._reporter.emit(Stopped(self._name))
        await self._reporter.flush(_FAREWELL_SECONDS)

    async def _run(self, name: str, *args: Any) -> Rows:
        """Run a statement. If no other connection is free, use the listening one."""
        patience = min(self._settings.lease / 10, 1) if self._waker.listening else None
        try:
            return await self._database.run(name, *args, patience=patience, vital=True)
        except NoFreeConnectionError:
            if not self._waker.listening:
                raise
            return await self._waker.run(name, *args)

    def _next_delay(self, error: Exception, attempt: int, elapsed: float) -> float | None:
        try:
            return self._settings.retry.next_delay(error, attempt, elapsed)
        except Exception as broken:
            # Its text may quote the broker's error, and so a payload.
            self._reporter.mishap("the retry policy", describe(broken).partition(":")[0])
            return RetryPolicy().next_delay(error, attempt, elapsed)

    def _after_beat(self, is_gained: bool) -> None:
        self._publisher.wake()
        if is_gained:
            self._pacing.wake()

    def _after_publishes(self) -> None:
        self._pacing.after_publishes()
        self._progress.set()
