"""What `Admin.stats` returns. Counts are of deliveries, and ages are seconds."""

from dataclasses import dataclass
from datetime import datetime

from aioutbox._admin.results import Reason, RecordInfo


@dataclass(frozen=True, slots=True)
class _Counts:
    pending: int
    """How many deliveries wait to be published."""
    progress: int
    """How many deliveries a relay holds right now."""
    failed: int
    """How many deliveries wait for a requeue or a skip."""
    scheduled: int
    """The part of `pending` whose `deliver_at` has not come."""
    oldest_pending_age: float | None
    """The longest wait of a record that is pending or in progress, in seconds since its write, its
    `deliver_at` or its replay. It is None if nothing waits."""
    lateness: float | None
    """The longest wait to alert on. It leaves out records that are paused, that wait behind another
    record of their key, or that only their own tenant's destination holds up."""


@dataclass(frozen=True, slots=True)
class _CountsAndCondition(_Counts):
    subscription: str | None
    """The subscription's name, or None for records that no subscription takes."""
    condition: str
    """One of "ok", "paused", "down", "failing", "throttled", "unrouted", "no relay" and "failed".
    It is "failed" if a record has failed for good, and nothing was delivered since."""
    paused_at: datetime | None
    """When it was paused, if it is."""
    since: datetime | None
    """When the condition began. A restart of the relays does not change this time."""
    last_error: str | None
    """The error behind the condition."""

    @property
    def paused(self) -> bool:
        """Whether a pause covers all of it."""
        return self.paused_at is not None


@dataclass(frozen=True, slots=True)
class TopicStats(_CountsAndCondition):
    """The backlog of one topic within one subscription.

    One relay may only have lost its own connection. So a topic counts as failing once all relays
    agree, or a record has failed twice. A topic stays "ok" while only one tenant is in trouble.
    """

    topic: str
    troubled_tenants: int
    """How many tenants' records of this topic are held up."""

    @property
    def down(self) -> bool:
        """Whether so many publishes have failed that the relays send only probes."""
        return self.condition == "down"

    @property
    def down_at(self) -> datetime | None:
        """Since when the topic has been down, if it is."""
        return self.since if self.down else None

    @property
    def unrouted(self) -> bool:
        """Whether no subscription takes the topic, or no running relay has a broker for it."""
        return self.condition == "unrouted"


@dataclass(frozen=True, slots=True)
class TenantStats(_CountsAndCondition):
    """The backlog of one tenant within one subscription."""

    tenant: str


@dataclass(frozen=True, slots=True)
class SubscriptionStats(_Counts):
    """The backlog of one subscription."""

    name: str
    relays: int
    """How many of its relays are running."""
    filling: bool
    """Whether it is still being given earlier records."""
    paused_at: datetime | None
    """When the whole subscription was paused, if it is."""
    condition: str
    """One of a topic's conditions, or "filling". A topic's trouble shows here only if the
    subscription has delivered nothing since that trouble began."""


@dataclass(frozen=True, slots=True)
class Pause:
    """A pause that is in force. Where a name is None, the pause covers every name."""

    subscription: str | None
    topic: str | None
    tenant: str | None
    paused_at: datetime


@dataclass(frozen=True, slots=True)
class Problem:
    """One cause for which records wait.

    It has a `subscription`, `topic` or `tenant` if the cause is confined to that one.
    """

    kind: Reason
    summary: str
    """What is wrong, in plain words."""
    next_step: str
    """What to do about it."""
    waiting: int
    """How many deliveries it holds up."""
    urgent: bool
    """Whether someone should act now. It is False for a pause, a throttle, one tenant's trouble, a
    record that keeps failing while others flow, and a subscription that a relay is filling."""
    subscription: str | None = None
    topic: str | None = None
    tenant: str | None = None
    tenants: int = 0
    """How many tenants have this trouble."""
    since: datetime | None = None
    """When it began, if that is known."""
    error: str | None = None
    """The broker's or the handler's error, if there is one."""


@dataclass(frozen=True, slots=True)
class BlockedKey:
    """A key whose first record has failed, or is being retried while others wait behind it."""

    key: str
    blocker: RecordInfo
    """The key's first undelivered record."""
    waiting: int
    """How many records wait behind the blocker."""
    cause: Reason
    """`FAILED`, `RETRYING`, or whatever holds up the blocker's whole topic or tenant."""

    @property
    def needs_person(self) -> bool:
        """Whether the blocker has failed, and waits for a requeue or a skip."""
        return self.cause is Reason.FAILED

    @property
    def symptom(self) -> bool:
        """Whether the key only waits for its topic or tenant, and will flow again with that."""
        return self.cause not in (Reason.FAILED, Reason.RETRYING)


@dataclass(frozen=True, slots=True)
class Stats(_Counts):
    """The backlog and what holds it up. The command line, the dashboard and the metrics show this.

    The counts are of deliveries, so a record that two subscriptions take counts twice.
    """

    estimated: bool
    """Whether the backlog is so large that the counts come from a sample."""
    named: bool
    """Whether the outbox has a subscription other than the default one."""
    unmatched: int
    """How many records have a topic that no subscription takes."""
    problems: tuple[Problem, ...]
    """Why records wait, the worst cause first. There are at most 50 of each kind."""
    subscriptions: tuple[SubscriptionStats, ...]
    """The backlog of each subscription."""
    topics: tuple[TopicStats, ...]
    """Up to 200 topics that have undelivered records or are paused, the most troubled first."""
    tenants: tuple[TenantStats, ...]
    """Up to 20 tenants: those in trouble, and then those with the most records waiting."""
    pauses: tuple[Pause, ...]
    """Up to 200 pauses that are in force."""
    blocked_keys: tuple[BlockedKey, ...]
    """Up to 20 keys that need a person, and then up to 20 others. Longer backlogs come first."""
