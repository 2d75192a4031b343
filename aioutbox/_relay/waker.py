"""Wake-ups: the listening connection, and the gate that makes writers notify.

NOTIFY serializes commits, so writers send it only while a relay holds the gate, an advisory lock.
A relay takes the gate when writes have paused, which also proves that no silent writer is still
open. It keeps the gate under a light load. When commits come fast, or wait for each other, it lets
go and tells all relays to poll.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial
from math import inf
from time import monotonic
from typing import Any

import asyncpg

from aioutbox._errors import DatabaseUnavailableError
from aioutbox._relay.reporter import Reporter
from aioutbox._relay.signal import Signal
from aioutbox._store.connections import (
    CONNECT_TIMEOUT,
    Access,
    Connection,
    NoFreeConnectionError,
    Source,
    is_behind_pooler,
    terminate,
)
from aioutbox._store.database import Database, Rows
from aioutbox._store.relay import Runner
from aioutbox.events import Listening

# How often to find out whether a pooler is still in the way.
_POOLER_RECHECK = 600.0
# After each so many notifications the load is judged. It is heavy if they came within this time.
_NOTIFICATIONS = 32
_HEAVY_SECONDS = 0.2


class Waker:
    def __init__(
        self, database: Database, source: Source | None, interval: float, reporter: Reporter
    ) -> None:
        self.work = Signal()
        """Set when a claim may find something."""
        self.mode = "disabled" if source is None else "connecting"
        self.mode_changed = Signal()
        self.armed = False
        """Some relay holds the gate, so the next commit notifies."""
        self._database = database
        self._source = source
        self._interval = interval
        self._reporter = reporter
        self._connection: Connection | None = None
        self._access: Access = nullcontext
        self._nudge = Signal()
        self._wants_gate = False
        self._has_gate = False
        self._told_to_poll_at = -inf
        self._heard = 0
        self._counting_since = 0.0

    @property
    def listening(self) -> bool:
        return self._connection is not None

    def ask_for_gate(self) -> None:
        if not self.armed and self.mode == "listening":
            self._wants_gate = True
            self._nudge.set()

    def check_connection(self) -> None:
        self._nudge.set()

    async def run(self, name: str, *args: Any) -> Rows:
        """Run a statement on the listening connection."""
        connection = self._connection
        async with self._access():
            if connection is None or connection is not self._connection:
                raise DatabaseUnavailableError("The listening connection is gone.")
            try:
                return await self._database.run_on(connection, name, *args)
            except asyncpg.PostgresError:
                raise  # The server answered. If it also hung up, the next look at the gate says so.
            except BaseException:
                self._connection = None
                terminate(connection)
                self._nudge.set()
                raise

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[Runner]:
        """Prefer the listening connection: it is awake already, and costs no pool's reset."""
        run: Runner = self.run
        async with AsyncExitStack() as stack:
            if not self.listening or self._source is not self._database.source:
                try:
                    lent = await stack.enter_async_context(self._database.connection(vital=True))
                    run = partial(self._database.run_on, lent)
                except NoFreeConnectionError:
                    if not self.listening:
                        raise
            yield run

    async def listen(self) -> None:
        """Listen until the connection fails, or wait a while if that is not possible."""
        assert self._source is not None
        if not self._source.can_dedicate():
            self._set_mode("small pool")
            await asyncio.sleep(self._interval)
            return
        async with self._source.dedicated() as (connection, self._access):
            async with self._access(), asyncio.timeout(CONNECT_TIMEOUT):
                direct = not await is_behind_pooler(connection)
            if direct:
                await self._serve(connection)
        # There LISTEN would hear nothing, and the gate would leak into the pooler's sessions.
        self._set_mode("pooler")
        await asyncio.sleep(_POOLER_RECHECK)

    async def _serve(self, connection: Connection) -> None:
        eviction = f"{max(3 * self._interval, 10):.0f}s"
        async with self._access():
            (prepared,) = await self._database.run_on(connection, "prepare_listener", eviction)
            channel, two_phase, _ = prepared
            async with asyncio.timeout(CONNECT_TIMEOUT):
                await connection.add_listener(channel, self._notified)
        connection.add_termination_listener(lambda _: self._nudge.set())
        self._connection = connection
        try:
            await self._tend_gate()
            # A transaction that has notified cannot be prepared, so there the gate is never taken.
            self._set_mode("two-phase" if two_phase else "listening")
            while True:
                await self._nudge.wait_up_to(self._interval)
                self._nudge.clear()
                await self._tend_gate()
        finally:
            self._connection = None
            self.armed = self._has_gate = self._wants_gate = False
            self._set_mode("connecting")

    async def _tend_gate(self) -> None:
        """Take the gate, keep it or let it go, as the load requires.

        Every path sends a statement, so that a dead or silent connection is noticed.
        """
        asked_at, was_armed = monotonic(), self.armed
        judging = self._has_gate and self._heard >= _NOTIFICATIONS
        heavy = judging and asked_at - self._counting_since < _HEAVY_SECONDS
        if judging or not self._has_gate:
            self._heard, self._counting_since = 0, asked_at
        if self._has_gate and (heavy or not self.armed):
            self._has_gate = self.armed = False
            await self.run("release_gate")
            return
        # If another relay has the gate we keep asking for it, because that relay may die.
        asking = not self._has_gate and (self._wants_gate or self.armed)
        self._wants_gate = False
        found = (await self.run("check_gate", asking, judging))[0][0]
        if found == "demoted":
            raise DatabaseUnavailableError("The server has become read-only.")
        if asking:
            # "writers" means that silent writers are still open, so nobody can have the gate yet.
            self._has_gate = found == "taken"
            self.armed = found != "writers" and self._told_to_poll_at < asked_at
        elif found == "commits wait":
            self.armed = False
        if self.armed != was_armed or (asking and self._has_gate):
            self.work.set()
        if self._has_gate and not self.armed:
            self._nudge.set()

    def _notified(self, _connection: object, _pid: int, _channel: str, payload: object) -> None:
        self.work.set()
        self._heard += 1
        if payload == "poll":
            self._told_to_poll_at = monotonic()
            self.armed = False
        if self._has_gate and (self._heard >= _NOTIFICATIONS or not self.armed):
            self._nudge.set()

    def _set_mode(self, mode: str) -> None:
        previous, self.mode = self.mode, mode
        if mode != "connecting":
            self._reporter.succeeded("listener")
        if mode != previous:
            self.work.set()
            self.mode_changed.set()
            self._reporter.debug("Wake-ups: %s", mode)
            self._reporter.emit(Listening(mode == "listening"))
