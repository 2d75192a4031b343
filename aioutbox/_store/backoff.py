"""Spaces out new connections, which cost the server a process each."""

import asyncio
from math import inf
from time import monotonic

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 8.0


class Backoff:
    """Gives turns ever further apart. After a quiet spell it starts afresh."""

    def __init__(self) -> None:
        self._pause = 0.0
        self._next_turn = -inf

    @property
    def left(self) -> float:
        """Seconds until the next turn."""
        return max(self._next_turn - monotonic(), 0)

    def try_turn(self) -> bool:
        now = monotonic()
        if now < self._next_turn:
            return False
        was_quiet = now - self._next_turn > _LONGEST_PAUSE
        self._pause = _FIRST_PAUSE if was_quiet else min(2 * self._pause, _LONGEST_PAUSE)
        self._next_turn = now + self._pause
        return True

    async def wait(self) -> None:
        while left := self.left:
            await asyncio.sleep(left)
