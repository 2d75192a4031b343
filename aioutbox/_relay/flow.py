"""One flow's window, back-off and timeout: what this relay has learnt of its destination."""

from collections import deque
from dataclasses import dataclass
from enum import IntEnum
from itertools import islice
from math import exp, inf
from typing import TYPE_CHECKING

from aioutbox._store.rows import Row, Trouble

if TYPE_CHECKING:
    from aioutbox._relay.slots import Link

FIRST_WINDOW = 16
"""The records in flight for an untried flow, and how many must fail before it is down."""
LONGEST_TIMEOUT = 30.0
LONGEST_REST = 3600.0
HORIZON = 0.04
"""Seconds of work to keep in hand, and over which a rate is measured."""
JUST_NOW = 0.25
"""A flow that was answered this recently is unlikely to hang."""
_NO_ROWS: deque[Row] = deque(maxlen=0)


class Standing(IntEnum):
    """Decides which share of the slots a flow may use."""

    ANSWERING = 0
    UNKNOWN = 1
    """Untried, or refusing."""
    HANGING = 2


class Rate:
    """Records a second, lately. Whoever starts records adds them to `count`."""

    __slots__ = ("_at", "_value", "count")

    def __init__(self, now: float) -> None:
        self.count = 0
        self._value = 0.0
        self._at = now

    def read(self, now: float) -> float:
        elapsed = now - self._at
        self._value = self._value * exp(-elapsed / HORIZON) + self.count / max(elapsed, HORIZON)
        self.count, self._at = 0, now
        return self._value


class Flow:
    __slots__ = (
        *("topic", "tenant", "party", "link", "standing", "fresh_from", "ready_from", "ready"),
        *("unstarted", "flying", "calls", "row_size", "rate", "lined_up", "touched_at", "window"),
        *("timeout", "answered_at", "failing_since", "failed", "trouble", "error", "rest_until"),
        *("tries_newest", "_growth", "_fastest", "_congested", "_shrunk_at", "_tolerance"),
        *("_stated_rest", "_accepted", "_probes"),
    )

    def __init__(self, topic: str, tenant: str, link: "Link", now: float) -> None:
        self.topic = topic
        self.tenant = tenant
        self.party: object = tenant or (topic,)
        """Those who take turns: tenants, and the topics of records that have none."""
        self.link = link
        self.standing = Standing.UNKNOWN

        self.fresh_from: int | None = None
        self.ready_from: int | None = None
        """The turn at which each of its two lines goes on in the database, if rows wait there."""
        self.ready = _NO_ROWS
        """Rows in hand that wait only for a slot. Most flows have none, and share this deque."""
        self.unstarted = 0
        """Rows in hand that are ready, or that follow another row of their key."""
        self.flying = 0
        self.calls = 0
        self.row_size = 1
        self.rate = Rate(now)
        self.lined_up = False
        self.touched_at = now

        self.window: float = FIRST_WINDOW
        """The most records in flight."""
        self.timeout = link.timeout
        self.answered_at = -inf
        self.failing_since: float | None = None
        self.failed: frozenset[int] = frozenset()
        """The seqs of the records that have begun to fail since the last success."""
        self.trouble: Trouble | None = None
        self.error = ""
        self.rest_until = -inf
        self.tries_newest = False
        self._growth = 1.0
        self._fastest = inf
        self._congested = False
        self._shrunk_at = -inf
        self._tolerance = FIRST_WINDOW
        self._stated_rest = -inf
        self._accepted = 0
        self._probes = 0

    @property
    def is_waiting(self) -> bool:
        return self.fresh_from is not None or self.ready_from is not None

    @property
    def is_down(self) -> bool:
        """Only probes are sent."""
        return self.trouble == "down" or self.trouble == "unrouted"

    def make_ready(self, row: Row) -> None:
        if self.ready is _NO_ROWS:
            self.ready = deque()
        self.ready.append(row)

    def take_ready(self) -> deque[Row]:
        rows, self.ready = self.ready, _NO_ROWS
        return rows

    def succeeded(self, count: int, duration: float, now: float) -> None:
        """The window doubles with each round trip in which it is used, until a queue builds up."""
        self.answered_at = now
        self._accepted += count
        if duration < self._fastest:
            self._fastest = duration
        self._congested = 2 * duration > self.timeout and duration > 1.5 * self._fastest
        if 2 * self.flying >= self.window and not self._congested:
            self.window += count * self._growth
        if self.timeout > self.link.timeout and 4 * duration < self.timeout:
            self.timeout = max(self.link.timeout, self.timeout / 2)

    def recovered(self) -> None:
        """After the first success, or the first since a failure."""
        if self.is_down:
            self.window = FIRST_WINDOW
            self.rest_until = self._stated_rest
            # It may only hold a long run of bad records, which must not keep it down.
            # Then one of the first probes succeeds: the oldest record's or the newest's.
            quick = self._probes <= 3
            self._tolerance = min(4 * self._tolerance, FIRST_WINDOW**3) if quick else FIRST_WINDOW
            self._probes = 0
        self.standing = Standing.ANSWERING
        self.failing_since, self.failed, self.trouble = None, frozenset(), None

    def failed_on(self, rows: list[Row], started: float, timeout: float | None, now: float) -> None:
        """`timeout` is the one that ended the call, if one did."""
        silent = started > self.answered_at
        # Calls that hang while others are answered quickly are their records' fault.
        if timeout and (silent or self._congested) and started > self._shrunk_at:
            self.window, self._shrunk_at = max(1.0, self.window / 2), now
        if not silent:
            return
        self.standing = Standing.HANGING if timeout else Standing.UNKNOWN
        if timeout and self.link.timeout_grows:
            self.timeout = max(self.timeout, min(2 * timeout, LONGEST_TIMEOUT))
            self._fastest = inf
        if self.failing_since is None:
            self.failing_since = started
        # A blip is not worth an operator's notice.
        if now - self.failing_since > 1:
            self.trouble = self.trouble if self.is_down else "failing"
        if self.trouble != "down":
            # A record that was already failing while others succeeded says nothing of the flow.
            new = (row.seq for row in rows if started - (row.failing_for or 0) > self.answered_at)
            # However large its batches, it takes three calls to go down.
            self.failed |= {*islice(new, self._tolerance // 3 + 1)}
            if len(self.failed) >= self._tolerance or self.trouble == "unrouted":
                self.trouble = "down"

    def found_no_route(self, now: float) -> None:
        self.standing, self.trouble = Standing.UNKNOWN, "unrouted"
        if self.failing_since is None:
            self.failing_since = now

    def await_next_probe(self, longest: float, now: float) -> None:
        """A quarter of the time that it has been failing, so that a blip is over at once."""
        assert self.failing_since is not None
        self._probes += 1
        wait = min(max((now - self.failing_since) / 4, HORIZON), longest)
        self.rest_until = max(self._stated_rest, now + wait)

    def rest_for(self, retry_after: float | None, now: float) -> float:
        """How long a throttle lasts: with no time given, as long as the flow has been refused."""
        if retry_after is not None and retry_after > 0:
            return min(retry_after, LONGEST_REST)
        refused_for = 0.0 if self.failing_since is None else now - self.failing_since
        return min(max(refused_for, 1.0), 2 * LONGEST_TIMEOUT)

    def throttled(self, retry_after: float | None, now: float) -> float:
        """Returns how long it rests."""
        if self.failing_since is None:
            self.failing_since = now
        self.trouble = "throttled"
        self.rest(seconds := self.rest_for(retry_after, now), now)
        return seconds

    def rest(self, seconds: float, now: float) -> None:
        """What is in flight when a throttle begins is refused, so afterwards few go at once."""
        if now >= self._stated_rest:
            self._growth = 0.5 / FIRST_WINDOW
            self.window = max(1.0, min(self.window / 2, self._accepted * self._growth))
            self._accepted = 0
        self._stated_rest = max(self._stated_rest, now + seconds)
        self.rest_until = max(self.rest_until, self._stated_rest)


@dataclass(slots=True)
class Call:
    flow: Flow
    rows: list[Row]
    timeout: float
    started: float
    standing: Standing
    stale: bool
    has_expired_rows: bool = False
    alone: bool = False
    """Nothing else is in flight, so if the process dies, this row is to blame."""
    one_by_one: bool = False
    """The broker refused it whole, and then each row was published by itself."""
