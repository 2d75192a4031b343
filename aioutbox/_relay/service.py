"""Hosts a relay in a task of its own, so that any task can start and stop it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from time import monotonic
from typing import TypeAlias

import anyio

from aioutbox._errors import DatabaseUnavailableError, first_leaf
from aioutbox._redact import describe
from aioutbox._relay.membership import Membership
from aioutbox._relay.pruner import Pruner
from aioutbox._relay.relay import STOP_OVERHEAD, Relay
from aioutbox._relay.reporter import Reporter
from aioutbox._relay.settings import Settings
from aioutbox._relay.startup import patiently
from aioutbox._store.database import Database

NewRelay: TypeAlias = Callable[[Settings, Reporter, Pruner], Relay]

_RESTART_DELAY = 0.2
# Without these parts nothing is delivered.
_VITAL_PARTS = ("claim", "settle", "heartbeat")


@dataclass(frozen=True, slots=True)
class Health:
    """What `Outbox.health` returns. It is true when `ok` is."""

    ok: bool
    """The relay runs and reaches its database. A broker's outage leaves it true."""
    reason: str | None = None
    """Why it is not ok, or what else is amiss. None when all is well."""

    def __bool__(self) -> bool:
        return self.ok


class Service:
    def __init__(
        self,
        settings: Settings,
        database: Database,
        reporter: Reporter,
        new_relay: NewRelay,
        prepare_schema: Callable[[Reporter], Awaitable[None]],
        context: Context,
        *,
        is_application: bool,
    ) -> None:
        """`context` is not the caller's, or every publish would join the caller's trace."""
        self.relay: Relay | None = None
        self.stopping = False
        self._settings = settings
        self._database = database
        self._reporter = reporter
        self._pruner = Pruner(settings, database, reporter, is_application)
        self._membership = Membership(settings, database, reporter, is_application)
        reporter.ends_relay = self._membership.notice
        self._new_relay = new_relay
        self._prepare_schema = prepare_schema
        self._delivered = 0
        self._started = asyncio.Event()
        self._task = asyncio.create_task(self._run(), name="aioutbox", context=context)
        self._task.add_done_callback(lambda _: self._started.set())

    @property
    def ended(self) -> bool:
        return self._task.done()

    def result(self) -> int:
        """How many records it delivered, or the error that ended it."""
        if self._membership.removal:
            raise self._membership.removal
        if self.ended and not self._task.cancelled():
            self._task.result()
        return self._delivered + (self.relay.delivered if self.relay else 0)

    async def wait_until_started(self) -> None:
        await self._started.wait()
        if self.ended:
            self.result()

    async def wait_until_ended(self) -> None:
        await asyncio.wait([self._task])

    async def end_within(self, seconds: float) -> None:
        """Let it run for as long as leaves time for its stop, and cut that short if need be."""
        deadline = monotonic() + seconds
        for_settling = min(seconds / 5, STOP_OVERHEAD)
        for_publishes = min(seconds / 5, self._settings.stop_timeout)

        async def ends_with(time_left: float) -> bool:
            await asyncio.wait([self._task], timeout=deadline - time_left - monotonic())
            return self.ended

        if await ends_with(for_publishes + for_settling):
            return
        had_started = self._started.is_set()
        self._begin_stop(for_publishes)
        if not await ends_with(for_settling / 3):
            self._task.cancel()
            self._reporter.log(
                logging.WARNING,
                "The drain's timeout cut its stop short. Any records that it still held wait until "
                "its lease ends, and may repeat",
            )
            await ends_with(for_settling / 6)
        if not had_started:
            raise DatabaseUnavailableError(
                f"The drain could not begin within its timeout of {seconds:g} s, because "
                "PostgreSQL had not answered. Check that it is reachable, or allow more time."
            )

    async def stop(self) -> None:
        """The stop goes on in the relay's task even if the caller is cancelled."""
        stop_timeout = self._settings.stop_timeout
        self._begin_stop(stop_timeout)
        if self.ended:
            return  # Its event loop may be closed, and then the task cannot be awaited.
        if asyncio.current_task() is self._reporter.hook_task:
            return  # The stop waits for the hook that asked for it.
        with anyio.CancelScope(shield=True):
            await asyncio.wait([self._task], timeout=stop_timeout + STOP_OVERHEAD + _RESTART_DELAY)
        if not self.ended:
            self._reporter.log(logging.ERROR, "A publish ignores cancellation, and was left behind")

    def health(self) -> Health:
        if self._membership.removal:
            return Health(False, "its subscription was removed")
        if self.ended or self.stopping:
            return Health(False, "stopped")
        troubles = self._reporter.troubles
        notes = [f"its {part} fails: {error}" for part, error in troubles.items()]
        notes += [f"{who} failed: {why}" for who, why in self._reporter.recent_mishaps().items()]
        if self.relay is None:
            return Health(False, "; ".join(["starting", *notes]))
        if broker_trouble := self.relay.broker_trouble:
            notes.append(broker_trouble)
        return Health(not any(part in troubles for part in _VITAL_PARTS), "; ".join(notes) or None)

    def _begin_stop(self, stop_timeout: float) -> None:
        self.stopping = True
        if self.relay is not None:
            self.relay.stop(stop_timeout)
        elif not self._started.is_set():
            self._task.cancel()

    async def _run(self) -> None:
        with self._database.source.kept_open():
            await self._prepare_database()
            while not self.stopping:
                relay = self.relay = self._new_relay(self._settings, self._reporter, self._pruner)
                self._started.set()
                crash = "one of its tasks was cancelled"
                try:
                    await self._run_until_removed(relay)
                except Exception as error:
                    crash = describe(first_leaf(error))
                finally:
                    self.relay = None
                    self._reporter.drop_queued()
                    self._delivered += relay.delivered
                if self._membership.removal:
                    return
                if relay.error is not None:
                    raise relay.error
                if relay.stopping:
                    return
                self._reporter.mishap("the relay, which restarted,", crash)
                await asyncio.sleep(_RESTART_DELAY)

    async def _run_until_removed(self, relay: Relay) -> None:
        async def stop_at_removal() -> None:
            await self._membership.keep()
            relay.stop()

        async with anyio.create_task_group() as group:
            group.start_soon(stop_at_removal, name="aioutbox membership")
            await relay.run()
            group.cancel_scope.cancel()

    async def _prepare_database(self) -> None:
        await self._prepare_schema(self._reporter)
        await patiently(self._membership.join)
        # A database that takes no writes just now is no reason not to start. The heartbeat tries
        # this again.
        with suppress(Exception):
            if await self._database.value("advance_sequence"):
                self._reporter.log(logging.WARNING, "The sequence was behind, and was moved on")
