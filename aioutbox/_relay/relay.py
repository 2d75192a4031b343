"""One relay's life: its loops under a task group, and its graceful stop."""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

import anyio
from anyio.abc import TaskGroup

from aioutbox._broker import BrokerFinder
from aioutbox._redact import describe
from aioutbox._relay import upkeep
from aioutbox._relay.claimer import Claimer, Drain
from aioutbox._relay.expiry import Expiry
from aioutbox._relay.flow import LONGEST_TIMEOUT
from aioutbox._relay.lease import Lease
from aioutbox._relay.ledger import Batch
from aioutbox._relay.pruner import Pruner
from aioutbox._relay.publisher import Publisher
from aioutbox._relay.reporter import Reporter
from aioutbox._relay.scheduler import Scheduler
from aioutbox._relay.settings import Settings
from aioutbox._relay.settler import Settler
from aioutbox._relay.signal import Signal
from aioutbox._relay.waker import Waker
from aioutbox._retry import RetryPolicy
from aioutbox._store.connections import Source
from aioutbox._store.database import Database, NoFreeConnectionError, Rows
from aioutbox._store.relay import RelayStore
from aioutbox._transient import is_transient
from aioutbox.events import Started, Stopped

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

    The scheduler owns the state. Each loop does one kind of I/O for it, and tells the relay when
    it has changed something, which then wakes the loops that this concerns.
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
        read_backlog: upkeep.BacklogReader | None = None,
    ) -> None:
        self.delivered = 0
        self.error: Exception | None = None
        """What ended a drain early."""
        self._name = f"{socket.gethostname()}:{os.getpid()}"
        self._settings = settings
        self._database = database
        self._reporter = reporter
        self._pruner = pruner
        self._draining = draining = drain is not None
        self._read_backlog = read_backlog
        self._recently_done: deque[tuple[float, int]] = deque(maxlen=1000)
        """The time of each settle, and its lowest seq."""
        self._group = anyio.create_task_group()
        self._stopping = asyncio.Event()
        self._progress = Signal()
        self._rate_used = Signal()

        self._store = store = RelayStore(
            self._name,
            settings.subscription,
            settings.lease,
            settings.batch_size,
            draining=draining,
            topics=settings.topics,
        )
        self._scheduler = scheduler = Scheduler(
            settings,
            BrokerFinder(settings.broker),
            self._next_delay,
            keeps_timings=bool(reporter.hooks) or reporter.debugging,
        )
        self._waker = waker = Waker(database, listen, settings.upkeep_interval, reporter)
        self._lease = lease = Lease(
            settings, store, scheduler, waker, self._run, self._after_change, draining=draining
        )
        self._publisher = Publisher(
            scheduler, self._group, reporter, lease.put_on_trial, self._after_publishes
        )
        self._settler = settler = Settler(
            settings, store, scheduler.ledger, self._run, reporter, self._after_settle
        )
        settler.in_a_hurry = draining
        self._expiry = Expiry(store, self._run, reporter, waker.work.set)
        loops = lease, settler, self._expiry, waker
        self._claimer = Claimer(
            settings, store, scheduler, *loops, reporter, self._after_change, drain
        )

    @property
    def broker_trouble(self) -> str | None:
        return self._scheduler.trouble(monotonic())

    @property
    def stopping(self) -> bool:
        return self._stopping.is_set()

    def stop(self) -> None:
        self._stopping.set()

    async def finish_current_claims(self, last_seq: int, since: float) -> bool:
        """Wait until what is claimed so far is settled.

        True if the relay has delivered a record up to `last_seq` since the given time.
        """
        ledger, lease = self._scheduler.ledger, self._lease
        patience = self._settings.lease + (self._settings.publish_timeout or LONGEST_TIMEOUT)
        later = ledger.next_token
        await self._progress.wait_until(
            lambda: min(lease.claim_under_way or later, *ledger.claims, later) == later, patience
        )
        return any(at > since and seq <= last_seq for at, seq in self._recently_done)

    async def run(self) -> None:
        async with self._group as group:
            try:
                self._start_loops(group)
                await self._stopping.wait()
                await self._wind_down()
            finally:
                self._publisher.close()
                self._settler.close()
                group.cancel_scope.cancel()
        if self._stopping.is_set():
            with suppress(Exception):
                async with asyncio.timeout(_FAREWELL_SECONDS):
                    await self._store.leave(self._database.run)

    def _start_loops(self, group: TaskGroup) -> None:
        store, run = self._store, self._run
        steps: dict[str, Callable[[], Awaitable[None]]] = {
            "heartbeat": self._lease.step,
            "claim": self._claim_step,
            "settle": self._settler.step,
            "floor": partial(upkeep.lift_floor, store, run, self._claimer.floor_lags),
        }
        if self._settings.rate_limit is not None:
            steps["rate limit"] = partial(
                upkeep.keep_rate, self._scheduler, store, run, self._rate_used, self._publisher.wake
            )
        if not self._draining:
            self._reporter.emit(Started(self._name))
            if self._waker.mode != "disabled":
                steps["listener"] = self._waker.listen
            steps["expiry"] = self._expiry.step
            steps["backfill"] = partial(
                upkeep.backfill, store, run, self._claimer.backfilling, self._waker.work.set
            )
            steps["pruning"] = self._pruner.step
            if self._read_backlog is not None:
                interval = self._settings.upkeep_interval
                steps["backlog count"] = partial(
                    upkeep.report_backlog, self._read_backlog, self._reporter, interval
                )
        group.start_soon(self._reporter.run_async_hooks, name="aioutbox hooks")
        for part, step in steps.items():
            group.start_soon(self._repeat, part, step, name=f"aioutbox {part}")

    async def _repeat(self, part: str, step: Callable[[], Awaitable[None]]) -> None:
        policy = _TRY_A_FEW_TIMES if self._draining else _KEEP_TRYING
        failures = 0
        while True:
            try:
                await step()
                self._reporter.succeeded(part)
            except Exception as error:
                failures = failures + 1 if part in self._reporter.troubles else 1
                self._reporter.failed(part, error)
                self._waker.check_connection()
                if (wait := policy.next_delay(error, failures)) is None:
                    self.error = error
                    self.stop()
                    return
                await asyncio.sleep(wait)

    async def _claim_step(self) -> None:
        if self._claimer.finished:
            if self._draining and not self.stopping:
                while await self._pruner.prune_batch():
                    pass
            self.stop()
            await anyio.sleep_forever()
        await self._claimer.step()

    async def _wind_down(self) -> None:
        scheduler, lease = self._scheduler, self._lease
        deadline = monotonic() + self._settings.stop_timeout + _LAST_SETTLE_SECONDS
        self._claimer.finish()
        self._settler.in_a_hurry = True
        scheduler.void_claims()
        self._settler.check()
        await self._progress.wait_until(lambda: not scheduler.calls, self._settings.stop_timeout)
        self._publisher.close()
        self._settler.check()
        await self._progress.wait_until(lambda: not lease.claim_under_way, _LAST_SETTLE_SECONDS)
        await self._progress.wait_until(lambda: not scheduler.ledger.claims, deadline - monotonic())
        if not self._draining:
            self._reporter.emit(Stopped(self._name))
        await self._reporter.flush(_FAREWELL_SECONDS)

    async def _run(self, name: str, *args: Any) -> Rows:
        """If the pool or the server has none to spare, the listening connection stands in."""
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

    def _after_change(self) -> None:
        self._publisher.wake()
        self._settler.check()
        self._progress.set()

    def _after_publishes(self) -> None:
        self._settler.check()
        self._progress.set()
        self._rate_used.set()
        if self._scheduler.waiting_flows:
            self._waker.work.set()

    def _after_settle(self, batch: Batch) -> None:
        self.delivered += len(batch.done)
        if batch.done:
            self._recently_done.append((monotonic(), min(batch.done).seq))
        self._progress.set()
        freed = batch.frees_rows or len(batch) > len(batch.done)
        if freed or self._draining or self._scheduler.waiting_flows:
            self._waker.work.set()
        else:
            self._claimer.announce_idle()
