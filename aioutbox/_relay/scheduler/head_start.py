"""A flow that fails on this relay may work on another, so the others get its new rows first."""

from collections import deque

from aioutbox._relay.scheduler.flow import Flow, Link
from aioutbox._relay.scheduler.flows import MEMORY_SECONDS
from aioutbox._relay.scheduler.shares import Standing

_SECONDS = 0.2
# How many of a flow's records, or of a link's flows, must have failed in a row.
_FAILED_RECORDS = 3
_FAILED_FLOWS = 32


class HeadStart:
    def __init__(self) -> None:
        self.has_peers = False
        self._tops: deque[tuple[float, int]] = deque()

    def observe(self, top: int, now: float) -> None:
        """`top` is the last turn that has been drawn."""
        self._tops.append((now, top))
        while len(self._tops) > 1 and self._tops[1][0] < now - _SECONDS:
            self._tops.popleft()

    def doubts(self, link: Link, now: float) -> bool:
        is_recent = now < link.failed_at + MEMORY_SECONDS
        return self.has_peers and link.failed_flows >= _FAILED_FLOWS and is_recent

    def last_turn(self, flow: Flow, now: float) -> int | None:
        """The last turn that this relay may take of the flow. None if it need not stand aside."""
        if not self.has_peers or not (
            len(flow.breaker.failed) >= _FAILED_RECORDS
            or flow.breaker.only_probes
            or flow.lane.standing is Standing.HANGING
            or self.doubts(flow.lane.link, now)
        ):
            return None
        seen_at, top = self._tops[0]
        return top if seen_at < now - _SECONDS else 0
