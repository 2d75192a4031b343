"""The overview's two charts, as coordinates for SVG."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias
from weakref import WeakKeyDictionary

from aioutbox.admin import Admin

WINDOW_SECONDS = 600
_SHORTEST_SPAN = 60
_SECONDS_PER_SAMPLE = 1

Sample: TypeAlias = tuple[float, float]
"""A time in seconds, and a value."""


@dataclass(frozen=True, slots=True)
class Chart:
    points: str
    """The line's points in a box of 100 by 100, with the present at the right edge."""
    left: float
    top: int
    """The value at the upper edge."""
    span: int
    """Seconds across, in whole minutes."""


def chart(samples: Sequence[Sample]) -> Chart:
    now = samples[-1][0]
    span = max(_SHORTEST_SPAN, 60 * math.ceil((now - samples[0][0]) / 60))
    top = _round_up(max(value for _, value in samples))
    points = [(100 - 100 * (now - at) / span, 100 - 100 * value / top) for at, value in samples]
    text = " ".join(f"{x:.2f},{y:.1f}" for x, y in points)
    return Chart(text, round(points[0][0], 2), top, span)


def _round_up(value: float) -> int:
    """Round up to a number whose half is also round, for the middle label of the axis."""
    unit = int(10 ** math.floor(math.log10(max(value, 1))))
    return next(step * unit for step in (2, 4, 6, 8, 10) if step * unit >= value)


class BacklogHistory:
    """The database keeps no past backlog, so the dashboard remembers what it has shown."""

    def __init__(self) -> None:
        self._samples: WeakKeyDictionary[Admin, deque[Sample]] = WeakKeyDictionary()

    def add(self, admin: Admin, now: float, backlog: int) -> list[Sample]:
        samples = self._samples.setdefault(admin, deque())
        while samples and samples[0][0] < now - WINDOW_SECONDS:
            samples.popleft()
        earlier = [sample for sample in samples if sample[0] < now]
        if not samples or now - samples[-1][0] >= _SECONDS_PER_SAMPLE:
            samples.append((now, backlog))
        return [*earlier, (now, backlog)]
