"""How much to claim: only what can start soon, so that other relays get the rest."""

from math import exp, inf
from time import monotonic

from aioutbox._relay.holdings import Holdings
from aioutbox._relay.publisher import Publisher
from aioutbox._relay.settings import Settings

MEMORY_BYTES = 64 * 1024 * 1024
_CLAIM_BYTES = 8 * 1024 * 1024
# Rows in hand should last this long, or two claims' time if that is longer.
_HORIZON = 0.03
_RATE_MEMORY = 0.1
# Slots that idle this long beside waiting rows mean that a slow key or topic is in the way.
PATIENCE = 0.05
# Above this many records a second a backlog passes about as soon as it could be parked.
_FLOWING = 3000


class Appetite:
    def __init__(self, settings: Settings, holdings: Holdings, publisher: Publisher) -> None:
        self._settings = settings
        self._holdings = holdings
        self._publisher = publisher
        self._most_held = 3 * settings.batch_size + 4 * settings.concurrency
        self._claim_seconds = 0.0
        self._rate = 0.0
        self._rated_at = monotonic()
        self._starved_since = inf

    @property
    def byte_budget(self) -> int:
        return min(_CLAIM_BYTES, MEMORY_BYTES - self._holdings.bytes)

    def rows(self) -> int:
        """0 while a claim would be too small to be worth its round trip."""
        settings, publisher = self._settings, self._publisher
        ahead = min(self._rate * max(_HORIZON, 2 * self._claim_seconds), 2 * settings.batch_size)
        target = settings.concurrency - publisher.in_flight + int(ahead)
        startable = publisher.unstarted - sum(len(g.waiting) for g in publisher.gates.crowded())
        want = min(target - startable, self._most_held - self._holdings.rows, settings.batch_size)
        worthwhile = want >= min(target / 3, settings.batch_size)
        return want if want > 0 and worthwhile and self.byte_budget > 0 else 0

    def claim_took(self, seconds: float) -> None:
        self._claim_seconds += (seconds - self._claim_seconds) / 4

    def delivered(self, count: int) -> None:
        now = monotonic()
        self._rate *= exp((self._rated_at - now) / _RATE_MEMORY)
        self._rate += count / _RATE_MEMORY
        self._rated_at = now

    def look_past_slow_rows(self, backlog: bool) -> None:
        """Set the backlog of slow keys and topics aside if it keeps idle slots from other work."""
        now = monotonic()
        self.delivered(0)
        if not (backlog and self._rate < _FLOWING and self._publisher.is_starved):
            self._starved_since = inf
        elif self._starved_since > now:
            self._starved_since = now
        elif now - self._starved_since >= PATIENCE:
            self._starved_since = inf
            self._publisher.lanes.shed_followers()
            self._publisher.gates.mark_crowded()
