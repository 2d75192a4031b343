"""State that belongs to one event loop, in objects that outlive it.

An object made at import time may serve one `asyncio.run` after another, or several in threads.
A connection, a task or a lock works only in the loop that made it.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerLoop(Generic[T]):
    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        # Weak keys would free nothing, because the values refer to their loops.
        self._values: dict[asyncio.AbstractEventLoop, T] = {}

    def get(self) -> T:
        """The running loop's value, which is made at its first use."""
        loop = asyncio.get_running_loop()
        if loop not in self._values:
            for other in list(self._values):
                if other.is_closed():
                    self._values.pop(other, None)
            self._values[loop] = self._make()
        return self._values[loop]


class AtLoopEnd:
    """While it is armed, the end of `asyncio.run` awaits `close`.

    A loop offers one hook for this: it closes its unfinished async generators. It does so after
    its tasks have ended, so a relay has stopped before its broker is closed.
    """

    def __init__(self, close: Callable[[], Awaitable[None]]) -> None:
        self._close = close
        self._waiting: AsyncGenerator[None, None] | None = None

    async def arm(self) -> None:
        if self._waiting is None:
            self._waiting = self._wait()
            await anext(self._waiting)

    async def disarm(self) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting is not None:
            await anext(waiting, None)

    async def _wait(self) -> AsyncGenerator[None, None]:
        try:
            yield
        except GeneratorExit:
            self._waiting = None
            await self._close()
            raise
