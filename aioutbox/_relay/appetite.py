"""How much to claim: only what can start soon, so that other relays get the rest."""

from math import exp, inf
from time import monotonic

from aioutbox._relay.holdings import Holdings
from aioutbox._relay.publisher import Publisher
from aioutbox._relay.settings import Settings

MEMORY_BYTES = 64 * 1024 * 1024
# The rest is kept for other topics when slow ones fill this much.
_USUAL_BYTES = MEMORY_BYTES * 3 // 4
_CLAIM_BYTES = 24 * 1024 * 1024
# Rows in hand should last this long, or two claims' time if that is longer.
_HORIZON = 0.03
_RATE_MEMORY = 0.03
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
        self._batch = settings.batch_size
        self._claim_seconds = 0.0
        self._rate = 0.0
        self._rated_at = monotonic()
        self._starved_since = inf
        self._heavy_topics: set[str] = set()

    @property
    def byte_budget(self) -> int:
        limit = MEMORY_BYTES if self._heavy_topics else _USUAL_BYTES
        return min(_CLAIM_BYTES, limit - self._holdings.bytes)

    def crowded_topics(self) -> list[str]:
        return list(
            self._heavy_topics.union(*(g.crowding for g in self._publisher.gates.crowded()))
        )

    def forget_heavy_topics(self) -> bool:
        """True if there is room for their rows again."""
        relieved = bool(self._heavy_topics) and self._holdings.bytes < _USUAL_BYTES
        if relieved:
            self._heavy_topics = set()
        return relieved

    def rows(self) -> int:
        """0 while a claim would be too small to be worth its round trip."""
        settings, publisher = self._settings, self._publisher
        ahead = min(self._rate * max(_HORIZON, 2 * self._claim_seconds), 2 * settings.batch_size)
        target = settings.concurrency - publisher.in_flight + int(ahead)
        startable = publisher.unstarted - sum(len(g.waiting) for g in publisher.gates.crowded())
        want = min(target - startable, self._most_held - self._holdings.rows, self._batch)
        worthwhile = want >= min(target / 3, self._batch)
        return want if want > 0 and worthwhile and self.byte_budget > 0 else 0

    def claimed(self, rows: int, size: int, seconds: float) -> None:
        if rows:
            # Rows past the byte budget would be locked for nothing.
            fitting = 2 * _CLAIM_BYTES * rows // max(size, 1)
            self._batch = max(1, min(fitting, self._settings.batch_size))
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
        publisher, full = self._publisher, self._holdings.bytes >= _USUAL_BYTES
        starved = publisher.has_idle_slots and (full or publisher.unstarted > 0)
        if not (backlog and starved and self._rate < _FLOWING):
            self._starved_since = inf
        elif self._starved_since > now:
            self._starved_since = now
        elif now - self._starved_since >= PATIENCE:
            self._starved_since = inf
            publisher.lanes.shed_followers()
            publisher.gates.mark_crowded()
            for topic, size in publisher.bytes_by_topic().items() if full else ():
                if size > _USUAL_BYTES / 8:
                    self._heavy_topics.add(topic)
