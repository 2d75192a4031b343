"""What `Admin.stats` returns. Counts are of deliveries, and ages are seconds."""

from dataclasses import dataclass
from datetime import datetime

from aioutbox._admin.results import Reason, RecordInfo


@dataclass(frozen=True, slots=True)
class _Counts:
    pending: int
    progress: int
    failed: int
    scheduled: int
    """The part of `pending` whose `deliver_at` has not come."""
    oldest_pending_age: float | None
    """The longest wait of a record that is pending or in progress, and not scheduled for later."""
    lateness: float | None
    """The same, without what is paused, behind its key, or held up by one tenant's destination."""


@dataclass(frozen=True, slots=True)
class _Standing(_Counts):
    subscription: str | None
    """None for records that no subscription takes."""
    condition: str
    """One of "ok", "paused", "down", "failing", "throttled", "unrouted", "no relay" and "failed".

    It is "failed" if a record has failed for good, and nothing was delivered since.
    """
    paused_at: datetime | None
    since: datetime | None
    """When the condition began."""
    last_error: str | None

    @property
    def paused(self) -> bool:
        return self.paused_at is not None


@dataclass(frozen=True, slots=True)
class TopicStats(_Standing):
    """A topic within one subscription. Single tenants' trouble leaves its condition "ok"."""

    topic: str
    troubled_tenants: int

    @property
    def down(self) -> bool:
        return self.condition == "down"

    @property
    def down_at(self) -> datetime | None:
        return self.since if self.down else None

    @property
    def unrouted(self) -> bool:
        """No subscription takes it, or no live relay has a broker for it."""
        return self.condition == "unrouted"


@dataclass(frozen=True, slots=True)
class TenantStats(_Standing):
    """A tenant within one subscription."""

    tenant: str


@dataclass(frozen=True, slots=True)
class SubscriptionStats(_Counts):
    """The backlog of one subscription."""

    name: str
    relays: int
    """How many are running."""
    filling: bool
    paused_at: datetime | None
    condition: str
    """As for a topic, or "filling". Trouble shows here only if nothing was delivered since."""


@dataclass(frozen=True, slots=True)
class Pause:
    """A pause that is in force. A name that is None stands for any."""

    subscription: str | None
    topic: str | None
    tenant: str | None
    paused_at: datetime


@dataclass(frozen=True, slots=True)
class Problem:
    """A cause for which records wait. A name is None if the cause is not confined to one."""

    kind: Reason
    summary: str
    next_step: str
    waiting: int
    urgent: bool
    """False for what was asked for, passes by itself, or concerns single tenants."""
    subscription: str | None = None
    topic: str | None = None
    tenant: str | None = None
    tenants: int = 0
    """How many tenants have this trouble."""
    since: datetime | None = None
    error: str | None = None


@dataclass(frozen=True, slots=True)
class BlockedKey:
    """A key that a failed record holds, or a retrying one with others behind it."""

    key: str
    blocker: RecordInfo
    waiting: int
    cause: Reason
    """`FAILED`, `RETRYING`, or what holds up the blocker's whole flow."""

    @property
    def needs_person(self) -> bool:
        return self.cause is Reason.FAILED

    @property
    def symptom(self) -> bool:
        """It flows again when its topic or tenant does."""
        return self.cause not in (Reason.FAILED, Reason.RETRYING)


@dataclass(frozen=True, slots=True)
class Stats(_Counts):
    """The backlog and what holds it up. Counts are of deliveries, and ages are in seconds."""

    estimated: bool
    """The backlog is large, so most of it was sampled."""
    named: bool
    """The outbox has a subscription other than the default one."""
    unmatched: int
    """Records that no subscription takes."""
    problems: tuple[Problem, ...]
    """Causes, the worst first; at most 50 of a kind."""
    subscriptions: tuple[SubscriptionStats, ...]
    topics: tuple[TopicStats, ...]
    """Those with undelivered records or paused, the most troubled first; at most 200."""
    tenants: tuple[TenantStats, ...]
    """The 20 that are most troubled, or else have the most records waiting."""
    pauses: tuple[Pause, ...]
    """At most 200."""
    blocked_keys: tuple[BlockedKey, ...]
    """The 20 longest that need a person, then the 20 longest of the others."""
