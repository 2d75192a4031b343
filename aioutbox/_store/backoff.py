"""Spaces out new connections, which cost the server a process each."""

import asyncio
from math import inf
from time import monotonic

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 8.0


class Backoff:
    """Doubles the pause between attempts. After a quiet spell, the pause is short again."""

    def __init__(self) -> None:
        self._pause = 0.0
        self._pause_end = -inf

    @property
    def left(self) -> float:
        """Seconds until the next attempt is allowed."""
        return max(self._pause_end - monotonic(), 0)

    def begin_pause(self) -> bool:
        """Call this at each attempt. It returns False if the last pause has not ended yet."""
        now = monotonic()
        if now < self._pause_end:
            return False
        was_quiet = now - self._pause_end > _LONGEST_PAUSE
        self._pause = _FIRST_PAUSE if was_quiet else min(2 * self._pause, _LONGEST_PAUSE)
        self._pause_end = now + self._pause
        return True

    async def wait(self) -> None:
        while left := self.left:
            await asyncio.sleep(left)
