"""Expires the `asyncio.timeout` of publishes that are overdue.

Each publish enters its timeout with no deadline, and one timer serves them all: a timer for each
would cost more than everything else that the relay does for a record.
"""

import asyncio
from dataclasses import dataclass
from time import monotonic
from typing import Any

from aioutbox._relay.reporter import Reporter
from aioutbox._store.leases import Row

_RESOLUTION = 0.005


@dataclass(slots=True)
class Slot:
    """One worker's publish in flight."""

    row: Row | None = None
    timeout: asyncio.Timeout | None = None
    started: float = 0.0
    task: asyncio.Task[Any] | None = None

    def expire(self) -> bool:
        """False if the publish has outlived an earlier cancellation."""
        assert self.timeout is not None
        assert self.task is not None
        if self.timeout.when() is None:
            self.timeout.reschedule(0)
        elif self.timeout.expired():
            # The count stays as it was, so the timeout still takes the cancellation for its own.
            self.task.cancel()
            self.task.uncancel()
            return False
        return True


class Deadlines:
    def __init__(self, publish_timeout: float, reporter: Reporter) -> None:
        self.slots: list[Slot] = []
        self._publish_timeout = publish_timeout
        self._reporter = reporter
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
            if slot.row is None:
                continue
            if slot.started <= overdue:
                if not slot.expire():
                    self._reporter.mishap("a publish", "it ignores cancellation")
                slot.started = monotonic()
            starts.append(slot.started)
        if starts:
            self.watch(min(starts))
