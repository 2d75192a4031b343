"""The two connections of an outbox on a URL, and who gets one next.

Listening needs no connection of its own, because the listening connection also runs statements.
A vital statement, on which delivery depends, takes whichever connection is free first. Other
statements, such as those of `Admin` and pruning, together hold at most one connection while a
relay runs. If the server refuses a second connection, all statements share the first.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

import asyncpg

from aioutbox._store.backoff import Backoff

_Connect: TypeAlias = Callable[[], Awaitable["asyncpg.Connection[Any]"]]
_Holder: TypeAlias = Literal["vital", "other"]

_SIZE = 2


@dataclass(eq=False, slots=True)
class Seat:
    """A place for one connection."""

    connection: "asyncpg.Connection[Any] | None" = None
    """None until its first holder has connected."""
    holder: _Holder | None = None
    listens: bool = False
    retired: bool = False
    """It is closed as soon as nobody holds it."""


class OwnPool:
    """asyncpg's pool would retry a connection that the server refuses, even with another idle."""

    def __init__(self) -> None:
        self._seats: list[Seat] = []
        self._waiting: dict[asyncio.Future[Seat], tuple[_Holder, Callable[[], Seat | None]]] = {}
        self._keepers = 0
        self._serves_relay = False
        self._may_grow = True
        self._refusals = Backoff()

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        self._keepers += 1
        try:
            yield
        finally:
            self._keepers -= 1
            if not self._keepers:
                self._serves_relay = False
                self.retire(*self._seats)

    def distrust(self) -> None:
        """Replace the connections, except the listening one, which its listener keeps checking."""
        self.retire(*(seat for seat in self._seats if not seat.listens))

    def retire(self, *seats: Seat) -> None:
        for seat in seats:
            seat.retired = True
        self._hand_out()

    @asynccontextmanager
    async def any_seat(self, connect: _Connect, *, vital: bool) -> AsyncIterator[Seat]:
        """The wait has no deadline of its own, because each statement ahead of it has one."""
        holder: _Holder = "vital" if vital else "other"
        with self.kept_open():
            self._serves_relay |= vital
            while True:
                async with self._held(holder, partial(self._choose, holder)) as seat:
                    if seat.connection is not None or await self._open(seat, connect):
                        yield seat
                        return

    @asynccontextmanager
    async def access_to(self, seat: Seat) -> AsyncIterator[None]:
        async with self._held("vital", lambda: None if seat.holder else seat):
            yield

    def _choose(self, holder: _Holder) -> Seat | None:
        seats = self._seats
        is_other = holder == "other"
        if is_other and self._serves_relay and any(seat.holder == "other" for seat in seats):
            return None
        free = [seat for seat in seats if seat.holder is None]
        best = min(free, key=lambda seat: seat.listens, default=None)
        # Leave the listening connection to vital statements, if a second one can be opened.
        if best and not (is_other and best.listens):
            return best
        # Connect one at a time. If two raced for the server's last slot, both could be refused.
        connecting = any(seat.connection is None for seat in seats)
        if not seats or (len(seats) < _SIZE and self._may_grow and not connecting):
            seats.append(Seat())
            return seats[-1]
        return best if len(seats) < _SIZE else None

    async def _open(self, seat: Seat, connect: _Connect) -> bool:
        """Connect. If that fails and there is another connection to wait for, return False."""
        try:
            seat.connection = await connect()
        except Exception as error:
            if self._seats == [seat]:
                # Fail the waiting callers too. Otherwise each would sit through every failure
                # ahead of it in the queue.
                for future in self._waiting:
                    if not future.done():
                        future.set_exception(error)
                raise
            self._may_grow = False
            self._refusals.begin_pause()
            asyncio.get_running_loop().call_later(self._refusals.left, self._allow_growth)
            return False
        self._hand_out()
        return True

    def _allow_growth(self) -> None:
        self._may_grow = True
        self._hand_out()

    @asynccontextmanager
    async def _held(
        self, holder: _Holder, choose: Callable[[], Seat | None]
    ) -> AsyncIterator[Seat]:
        future: asyncio.Future[Seat] = asyncio.get_running_loop().create_future()
        self._waiting[future] = holder, choose
        try:
            self._hand_out()
            yield await future
        finally:
            del self._waiting[future]
            # Free the seat even if the caller was cancelled just as it got the seat.
            if future.done() and not future.cancelled() and future.exception() is None:
                future.result().holder = None
                self._hand_out()

    def _hand_out(self) -> None:
        """Serve callers in the order of asking, so that no busy loop keeps a connection."""
        for seat in [seat for seat in self._seats if seat.holder is None]:
            if seat.connection is not None and seat.retired:
                seat.connection.terminate()
            if seat.connection is None or seat.connection.is_closed():
                self._seats.remove(seat)
        for future, (holder, choose) in self._waiting.items():
            if not future.done() and (chosen := choose()):
                chosen.holder = holder
                future.set_result(chosen)
