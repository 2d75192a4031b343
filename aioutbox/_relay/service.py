"""Hosts a relay in a task of its own, so that any task can start and stop it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass

import anyio

from aioutbox._errors import first_leaf
from aioutbox._redact import describe
from aioutbox._relay.membership import Membership
from aioutbox._relay.pruner import Pruner
from aioutbox._relay.relay import STOP_OVERHEAD, Relay
from aioutbox._relay.reporter import Reporter
from aioutbox._relay.settings import Settings
from aioutbox._relay.startup import patiently
from aioutbox._store.database import Database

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
        new_relay: Callable[[Reporter, Pruner], Relay],
        prepare_schema: Callable[[Reporter], Awaitable[None]],
        *,
        is_application: bool,
    ) -> None:
        self.relay: Relay | None = None
        self.stopping = False
        self._database = database
        self._reporter = reporter
        self._pruner = Pruner(settings, database, reporter, is_application)
        self._membership = Membership(settings, database, reporter, is_application)
        reporter.ends_relay = self._membership.notice
        self._new_relay = new_relay
        self._prepare_schema = prepare_schema
        self._delivered = 0
        self._started = asyncio.Event()
        # A context of its own, or every publish would join the trace of whoever started it.
        self._task = asyncio.create_task(self._run(), name="aioutbox", context=Context())
        self._task.add_done_callback(lambda _: self._started.set())

    @property
    def ended(self) -> bool:
        return self._task.done()

    def result(self) -> int:
        """How many records it delivered, or the error that ended it."""
        if self._membership.removal:
            raise self._membership.removal
        if not self._task.cancelled():
            self._task.result()
        return self._delivered

    async def wait_until_started(self) -> None:
        await self._started.wait()
        if self.ended:
            self.result()

    async def wait_until_ended(self) -> None:
        await asyncio.wait([self._task])

    async def stop(self, stop_timeout: float) -> None:
        """The stop goes on in the relay's task even if the caller is cancelled."""
        self.stopping = True
        if self.ended:
            return  # Its event loop may be closed, and then the task cannot be awaited.
        if self.relay is not None:
            self.relay.stop()
        elif not self._started.is_set():
            self._task.cancel()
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

    async def _run(self) -> None:
        with self._database.source.kept_open():
            await self._prepare_database()
            while not self.stopping:
                relay = self.relay = self._new_relay(self._reporter, self._pruner)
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
