"""The two connections of an outbox on a URL, and who gets one next.

Listening costs no connection: the one that listens is lent out between its own statements.
The relay's vital statements take whichever is free first. All others are guests, such as `Admin`
and pruning, and together hold only one. If the server gives no second connection, all share one.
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
_Holder: TypeAlias = Literal["relay", "guest"]

_SIZE = 2


@dataclass(eq=False, slots=True)
class Seat:
    connection: "asyncpg.Connection[Any] | None" = None
    """None until its first holder has connected."""
    holder: _Holder | None = None
    listens: bool = False
    retired: bool = False
    """It is closed as soon as nobody holds it."""


class OwnPool:
    """asyncpg's pool would not do: it tries a refused connection again while another is idle."""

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
        """The listening connection is left to its listener, which checks it all the time."""
        self.retire(*(seat for seat in self._seats if not seat.listens))

    def retire(self, *seats: Seat) -> None:
        for seat in seats:
            seat.retired = True
        self._hand_out()

    @asynccontextmanager
    async def any_seat(self, connect: _Connect, *, vital: bool) -> AsyncIterator[Seat]:
        """The wait has no deadline of its own, because each statement ahead of it has one."""
        holder: _Holder = "relay" if vital else "guest"
        with self.kept_open():
            self._serves_relay |= vital
            while True:
                async with self._held(holder, partial(self._choose, holder)) as seat:
                    if seat.connection is not None or await self._open(seat, connect):
                        yield seat
                        return

    @asynccontextmanager
    async def turn_on(self, seat: Seat) -> AsyncIterator[None]:
        async with self._held("relay", lambda: None if seat.holder else seat):
            yield

    def _choose(self, holder: _Holder) -> Seat | None:
        seats = self._seats
        is_guest = holder == "guest"
        if is_guest and self._serves_relay and any(seat.holder == "guest" for seat in seats):
            return None
        free = [seat for seat in seats if seat.holder is None]
        best = min(free, key=lambda seat: seat.listens, default=None)
        # A guest leaves the listening connection to the relay, if there can be another.
        if best and not (is_guest and best.listens):
            return best
        # One attempt at a time, or two could both be refused the server's last slot.
        connecting = any(seat.connection is None for seat in seats)
        if not seats or (len(seats) < _SIZE and self._may_grow and not connecting):
            seats.append(Seat())
            return seats[-1]
        return best if len(seats) < _SIZE else None

    async def _open(self, seat: Seat, connect: _Connect) -> bool:
        """False if that failed, but there is another connection to wait for."""
        try:
            seat.connection = await connect()
        except Exception as error:
            if self._seats == [seat]:
                # Or each would wait for all the failures ahead of it.
                for future in self._waiting:
                    if not future.done():
                        future.set_exception(error)
                raise
            self._may_grow = False
            self._refusals.try_turn()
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
            # Also if the caller was cancelled just as it was given a seat.
            if future.done() and not future.cancelled() and future.exception() is None:
                future.result().holder = None
                self._hand_out()

    def _hand_out(self) -> None:
        """In the order of asking, so that a busy loop cannot keep a connection to itself."""
        for seat in [seat for seat in self._seats if seat.holder is None]:
            if seat.connection is not None and seat.retired:
                seat.connection.terminate()
            if seat.connection is None or seat.connection.is_closed():
                self._seats.remove(seat)
        for future, (holder, choose) in self._waiting.items():
            if not future.done() and (chosen := choose()):
                chosen.holder = holder
                future.set_result(chosen)
