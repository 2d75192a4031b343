"""Expires the `asyncio.timeout` of publishes that are overdue.

Each publish enters its timeout with no deadline, and one timer serves them all: a timer for each
would cost more than everything else that the relay does for a record.
"""

import asyncio
from dataclasses import dataclass
from time import monotonic

from aioutbox._store.leases import Row

_RESOLUTION = 0.005


@dataclass(slots=True)
class Slot:
    """One worker's publish in flight."""

    row: Row | None = None
    timeout: asyncio.Timeout | None = None
    started: float = 0.0

    def expire(self) -> None:
        if self.row is not None and self.timeout is not None and self.timeout.when() is None:
            self.timeout.reschedule(0)


class Deadlines:
    def __init__(self, publish_timeout: float) -> None:
        self.slots: list[Slot] = []
        self._publish_timeout = publish_timeout
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, earliest_start: float) -> None:
        """Make sure of a check by the deadline of a publish that began then."""
        if self._timer is None:
            delay = max(earliest_start + self._publish_timeout - monotonic(), _RESOLUTION)
            self._timer = asyncio.get_running_loop().call_later(delay, self._check)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _check(self) -> None:
        self._timer = None
        overdue = monotonic() - self._publish_timeout
        starts = []
        for slot in self.slots:
            if slot.started <= overdue:
                slot.expire()
            elif slot.row is not None:
                starts.append(slot.started)
        if starts:
            self.watch(min(starts))
