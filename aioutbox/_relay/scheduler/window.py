"""How many records a flow may have in flight, and how long a call of it may take."""

from math import inf

FIRST_WINDOW = 16
LONGEST_TIMEOUT = 30.0
# After a throttle, the window takes this many acknowledged records to grow by one.
_SLOW_GROWTH = 32


class Window:
    __slots__ = (
        "_acknowledged",
        "_fastest",
        "_growth",
        "_queueing",
        "_shrunk_at",
        "size",
        "timeout",
    )

    def __init__(self, timeout: float) -> None:
        self.size: float = FIRST_WINDOW
        self.timeout = timeout
        self._growth = 1.0
        self._acknowledged = 0
        self._fastest = inf
        self._queueing = False
        self._shrunk_at = -inf

    def answered(self, count: int, in_flight: int, duration: float, least_timeout: float) -> None:
        """The size doubles with each round trip in which it is used, until answers come late."""
        self._acknowledged += count
        if duration < self._fastest:
            self._fastest = duration
        self._queueing = 2 * duration > self.timeout and duration > 1.5 * self._fastest
        if 2 * in_flight >= self.size and not self._queueing:
            self.size += count * self._growth
        if self.timeout > least_timeout and 4 * duration < self.timeout:
            self.timeout = max(least_timeout, self.timeout / 2)

    def timed_out(self, started: float, was_silent: bool, now: float) -> None:
        """A call that hangs while others are answered quickly is only its record's fault."""
        if (was_silent or self._queueing) and started > self._shrunk_at:
            self.size, self._shrunk_at = max(1.0, self.size / 2), now

    def lengthen_timeout(self, too_short: float) -> None:
        self.timeout = max(self.timeout, min(2 * too_short, LONGEST_TIMEOUT))
        self._fastest = inf

    def throttled(self) -> None:
        """Whatever is in flight when a throttle begins is refused, so afterwards few go at once."""
        self._growth = 1 / _SLOW_GROWTH
        self.size = max(1.0, min(self.size / 2, self._acknowledged / _SLOW_GROWTH))
        self._acknowledged = 0
