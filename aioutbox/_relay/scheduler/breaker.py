"""What a relay thinks of a flow's destination, and when it may try that again."""

from enum import StrEnum
from itertools import islice
from math import inf

from aioutbox._relay.scheduler.shares import Standing
from aioutbox._store.rows import Row

JUST_NOW = 0.25
"""A flow that was answered this recently is unlikely to hang."""
_FAILURES_UNTIL_DOWN = 16
_SHORTEST_PROBE_WAIT = 0.04
_LONGEST_THROTTLE = 3600.0
_LONGEST_UNSTATED_THROTTLE = 60.0


class State(StrEnum):
    """From `FAILING` on, these are the words that operators see."""

    SOUND = "sound"
    STUMBLING = "stumbling"
    """Failing for under a second, which is not worth an operator's notice."""
    FAILING = "failing"
    THROTTLED = "throttled"
    DOWN = "down"
    UNROUTED = "unrouted"


class Breaker:
    __slots__ = (
        *("state", "error", "answered_at", "rest_until", "failed", "_standing", "_failing_since"),
        *("was_down", "_throttled_until", "_tolerance", "_probes", "_probes_newest"),
    )

    def __init__(self) -> None:
        self.state = State.SOUND
        self.error = ""
        self.answered_at = -inf
        self.rest_until = -inf
        """No call starts before this: the end of a throttle, or the time of the next probe."""
        self.failed: frozenset[int] = frozenset()
        """The seqs of the records that have begun to fail since the last success."""
        self.was_down = False
        """At some time since the last success, even if it is only throttled now."""
        self._standing = Standing.DOUBTFUL
        self._failing_since = -inf
        self._throttled_until = -inf
        self._tolerance = _FAILURES_UNTIL_DOWN
        self._probes = 0
        self._probes_newest = False

    @property
    def only_probes(self) -> bool:
        return self.state is State.DOWN or self.state is State.UNROUTED

    @property
    def trouble(self) -> str | None:
        return None if self.state in (State.SOUND, State.STUMBLING) else self.state.value

    def standing(self, now: float) -> Standing:
        if self._standing is not Standing.ANSWERING or now - self.answered_at <= JUST_NOW:
            return self._standing
        return Standing.QUIET

    def answered(self, now: float) -> None:
        self.answered_at, self._standing = now, Standing.ANSWERING
        # A success during a throttle comes from an earlier call, so the throttle stays.
        if self.state is State.SOUND or self._throttled_until > now:
            return
        if self.only_probes:
            # If one of the first probes succeeds, the flow only had a long run of bad records.
            # The rest of that run must not take it down again and again.
            was_bad_run = self._probes <= 3
            self._tolerance = (
                min(4 * self._tolerance, 4096) if was_bad_run else _FAILURES_UNTIL_DOWN
            )
        self.state, self.failed, self._probes = State.SOUND, frozenset(), 0
        self.was_down = False
        self.probe_at_once()

    def failed_on(self, rows: list[Row], started: float, timed_out: bool, now: float) -> None:
        """For a call during which nothing else of the flow was answered."""
        self._stumble(started)
        self._standing = Standing.HANGING if timed_out else Standing.DOUBTFUL
        # A record that was already failing while others succeeded says nothing of the flow.
        since_success = started - self.answered_at
        new = (row.seq for row in rows if (row.failing_for or 0) < since_success)
        if self.state is not State.DOWN:
            # However large its batches, it takes three calls to go down.
            self.failed |= {*islice(new, self._tolerance // 3 + 1)}
        if self.only_probes or len(self.failed) >= self._tolerance:
            self.state, self.was_down = State.DOWN, True
        elif now - self._failing_since > 1:
            self.state = State.FAILING

    def found_no_route(self, now: float) -> None:
        self._stumble(now)
        self.state, self._standing = State.UNROUTED, Standing.DOUBTFUL

    def throttled(self, retry_after: float | None, now: float) -> float:
        """Returns the seconds to rest: `retry_after`, or else how long it has been failing."""
        self._stumble(now)
        self.state = State.THROTTLED
        if retry_after is not None and retry_after > 0:
            return min(retry_after, _LONGEST_THROTTLE)
        return min(max(now - self._failing_since, 1.0), _LONGEST_UNSTATED_THROTTLE)

    def rest(self, seconds: float, now: float) -> bool:
        """Obey a throttle, which any relay may have met. True if none was in force."""
        is_new = now >= self._throttled_until
        self._throttled_until = max(self._throttled_until, now + seconds)
        self.rest_until = max(self.rest_until, self._throttled_until)
        return is_new

    def await_next_probe(self, longest: float, now: float) -> None:
        """A quarter of the time that it has been failing, so that a blip is over at once."""
        self._probes += 1
        wait = min(max((now - self._failing_since) / 4, _SHORTEST_PROBE_WAIT), longest)
        self.rest_until = max(self._throttled_until, now + wait)

    def shorten_throttle(self, until: float) -> None:
        self._throttled_until = min(self._throttled_until, until)
        self.probe_at_once()

    def probe_at_once(self) -> None:
        self.rest_until = self._throttled_until

    def flip_probe_end(self) -> bool:
        """Probes take the oldest row and the newest by turns. True if the next takes the newest.

        So bad records at the front of its line cannot keep a flow down.
        """
        self._probes_newest = self.only_probes and not self._probes_newest
        return self._probes_newest

    def _stumble(self, since: float) -> None:
        if self.state is State.SOUND:
            self.state, self._failing_since = State.STUMBLING, since
