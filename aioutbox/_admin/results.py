"""What `Admin` returns. Times are aware and follow the database's clock; ages are seconds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Literal, overload
from uuid import UUID

from aioutbox._record import Status


class Outcome(StrEnum):
    """How a delivery became done.

    An operator skips or erases a record, a writer cancels it, and a broker discards it. It expires
    at its `expires_at`, or by the subscription's `give_up_after`.
    """

    DELIVERED = "delivered"
    SKIPPED = "skipped"
    CANCELLED = "cancelled"
    EXPIRED = "expired"
    DISCARDED = "discarded"
    ERASED = "erased"


@dataclass(frozen=True, slots=True)
class DeliveryInfo:
    """Where a record stands with one subscription.

    `attempts`, `last_error`, `failed_at`, `due_at` and `expires_at` are None once the delivery is
    `DONE`. `done_at` and `outcome` are None until then.
    """

    subscription: str | None
    """None if no subscription takes the record."""
    status: Status
    attempts: int | None
    """How many attempts have failed."""
    last_error: str | None
    failed_at: datetime | None
    due_at: datetime | None
    """When it is next due, if it is scheduled or retrying."""
    expires_at: datetime | None
    done_at: datetime | None
    outcome: Outcome | None
    reason: str | None
    """Why it was discarded. If it was skipped or it expired, this is its last error."""

    @property
    def skipped(self) -> bool:
        return self.outcome is Outcome.SKIPPED


@dataclass(frozen=True, slots=True)
class RecordInfo(DeliveryInfo):
    """A record without its payload and headers.

    Its `status` and the other fields of `DeliveryInfo` describe the subscription that you asked
    for, or else the delivery that is worst off. So the record is `DONE` only when all its
    deliveries are.
    """

    id: UUID
    topic: str
    tenant: str | None
    key: str | None
    content_type: str
    size: int
    """The payload's size in bytes."""
    created_at: datetime
    replay: int
    """How often the record was deliberately sent again."""
    erased: bool
    """True if its content was erased. A record that was already done keeps its `outcome`."""
    deliveries: tuple[DeliveryInfo, ...]
    """One for each subscription that takes the record."""
    named: bool
    """True if the outbox has a subscription other than the default one."""


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """A failed attempt, or the end of a delivery.

    An error can name your hosts and quote your code, so show customers only `at`, `outcome` and
    `code`.
    """

    at: datetime
    """When the attempt's result was stored, or when the delivery ended."""
    subscription: str | None
    outcome: Literal["failed", "throttled"] | Outcome
    """This is "failed" or "throttled" for an attempt, and an `Outcome` for an ending."""
    error: str | None
    """The attempt's error. For an ending, it is the `reason` of the delivery."""
    code: int | str | None
    """The `code` of the broker's error, such as a webhook's HTTP status. A success has none."""


@dataclass(frozen=True, slots=True)
class StoredRecord(RecordInfo):
    """A record with its payload and headers, as `Admin.get` returns it."""

    headers: Mapping[str, str] = field(repr=False, hash=False)
    payload: bytes = field(repr=False)
    history: tuple[HistoryEntry, ...] = field(repr=False)
    """Each failed attempt and each ending, oldest first, for every subscription and replay.

    A delivery keeps its first failure and its last 20. An attempt whose relay died is not listed,
    and an erase leaves only the time and outcome of each ending.
    """


@dataclass(frozen=True, slots=True)
class Page(Sequence[RecordInfo]):
    """The records that one call of `Admin.list` found. It is a sequence of them."""

    records: tuple[RecordInfo, ...]
    cursor: str | None
    """Pass it to `Admin.list` with the same filters to get the next page. It is None at the end."""

    def __len__(self) -> int:
        return len(self.records)

    @overload
    def __getitem__(self, index: int) -> RecordInfo: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[RecordInfo]: ...
    def __getitem__(self, index: int | slice) -> RecordInfo | Sequence[RecordInfo]:
        return self.records[index]


@dataclass(frozen=True, slots=True)
class RelayInfo:
    """A relay that is running or has lately died, as `Admin.relays` returns it."""

    name: str
    alive: bool
    """False if its heartbeat stopped. A relay that stopped cleanly is not listed."""
    started_at: datetime
    seen_at: datetime
    wakeups: str
    """It is "listening" if the relay hears of commits.

    Otherwise it says why the relay polls: "disabled", "small pool", "pooler", "two-phase" or
    "connecting".
    """
    subscription: str | None


@dataclass(frozen=True, slots=True)
class FailureGroup:
    """Failed deliveries whose errors differ only in ids, addresses or long numbers."""

    code: str
    """Pass it as the filter `error` to select this group."""
    error: str
    """The error of the record whose id is `example`."""
    example: UUID
    count: int
    capped: bool
    """True if too many records have failed to group them all, so that `count` is an estimate."""
    topics: tuple[str, ...]
    """Up to 10 of their topics."""
    subscriptions: tuple[str, ...]
    first_at: datetime | None
    last_at: datetime | None

    @property
    def estimated(self) -> bool:
        """The same as `capped`."""
        return self.capped


@dataclass(frozen=True, slots=True)
class Throughput:
    """How many deliveries became done in one step of `Admin.throughput`, which began `at`."""

    at: datetime
    count: int
    per_second: float


class Reason(StrEnum):
    """What a record waits for or how it ended, in an `Explanation` or a `Problem`.

    A record that is done has the reason with the name of its `Outcome`.
    """

    UNKNOWN = "unknown"
    """The record was never committed, or it was pruned."""
    DELIVERED = "delivered"
    SKIPPED = "skipped"
    CANCELLED = "cancelled"
    EXPIRED = "expired"
    DISCARDED = "discarded"
    ERASED = "erased"
    FAILED = "failed"
    """It holds up its key until someone requeues or skips it."""
    LEASED = "leased"
    """A relay is publishing it."""
    SCHEDULED = "scheduled"
    """Its `deliver_at` has not come."""
    BEHIND = "behind"
    """It waits for an earlier record of its key."""
    PAUSED = "paused"
    NO_RELAY = "no relay"
    """It is due, but no relay is running for it."""
    FILLING = "filling"
    """Its subscription is still being given earlier records."""
    DOWN = "down"
    """Its topic or tenant keeps failing, so the relays try only a record now and then."""
    FAILING = "failing"
    """Attempts for its topic or tenant are failing."""
    THROTTLED = "throttled"
    """The destination asked for less."""
    UNROUTED = "unrouted"
    """No subscription takes its topic, or no running relay has a broker for the topic."""
    RETRYING = "retrying"
    """An attempt failed, and the next one is not due yet."""
    WAITING = "waiting"
    """It is due, and a relay will come to it."""


@dataclass(frozen=True, slots=True)
class Explanation:
    """What `Admin.why` returns. `summary` and `next_step` are plain sentences for an operator."""

    reason: Reason
    summary: str
    next_step: str
    record: RecordInfo | None
    blocker: RecordInfo | None = None
    """The first undelivered record of its key, if the reason is `BEHIND`."""
    subscription: str | None = None
    others: "tuple[Explanation, ...]" = ()
    """The record's other deliveries, none of which is worse off."""
    can_replay: bool = False
    """True if the delivery is done, and `Admin.requeue` would send it again."""

    def __str__(self) -> str:
        return "\n".join([f"{self.summary} {self.next_step}", *map(str, self.others)])
