"""What `Admin` returns. Times are aware and follow the database's clock; ages are seconds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Literal, overload
from uuid import UUID

from aioutbox._record import Status


class Outcome(StrEnum):
    """How a delivery became done."""

    DELIVERED = "delivered"
    SKIPPED = "skipped"
    CANCELLED = "cancelled"
    EXPIRED = "expired"
    DISCARDED = "discarded"
    ERASED = "erased"


@dataclass(frozen=True, slots=True)
class DeliveryInfo:
    """Where a record stands with one subscription."""

    subscription: str | None
    """None if no subscription takes the record."""
    status: Status
    attempts: int | None
    """Failed attempts. Like the next four fields, None once it is `DONE`."""
    last_error: str | None
    failed_at: datetime | None
    due_at: datetime | None
    """When it is next due, if it is scheduled or retrying."""
    expires_at: datetime | None
    done_at: datetime | None
    """None until it is `DONE`."""
    outcome: Outcome | None
    reason: str | None
    """Why it was discarded, or the last error of one that was skipped or expired."""

    @property
    def skipped(self) -> bool:
        return self.outcome is Outcome.SKIPPED


@dataclass(frozen=True, slots=True)
class RecordInfo(DeliveryInfo):
    """A record without its payload and headers.

    The fields of a delivery are those of the one that was asked for, or else that is worst off.
    """

    id: UUID
    topic: str
    tenant: str | None
    key: str | None
    content_type: str
    size: int
    """Bytes of payload."""
    created_at: datetime
    replay: int
    erased: bool
    deliveries: tuple[DeliveryInfo, ...]
    named: bool
    """The outbox has a subscription other than the default one."""


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """A failed attempt, or the end of a delivery. Show customers only `at`, `outcome`, `code`."""

    at: datetime
    subscription: str | None
    outcome: Literal["failed", "throttled"] | Outcome
    error: str | None
    """The attempt's error. For an ending, it is the `reason` of the delivery."""
    code: int | str | None
    """The `code=` of the broker's error. A webhook's is its HTTP status. A success has none."""


@dataclass(frozen=True, slots=True)
class StoredRecord(RecordInfo):
    """A record with its payload and headers, as `Admin.get` returns it."""

    headers: Mapping[str, str] = field(repr=False, hash=False)
    payload: bytes = field(repr=False)
    history: tuple[HistoryEntry, ...] = field(repr=False)
    """Oldest first, replays included. A delivery keeps its first failure and its last 20."""


@dataclass(frozen=True, slots=True)
class Page(Sequence[RecordInfo]):
    """The records that one call of `Admin.list` found. It is a sequence of them."""

    records: tuple[RecordInfo, ...]
    cursor: str | None
    """Pass it to `list`, with the same filters, to go on. None at the end."""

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
    """Either "listening", or why it polls: "disabled", "small pool", "pooler", "two-phase" or
    "connecting"."""
    subscription: str | None


@dataclass(frozen=True, slots=True)
class FailureGroup:
    """Failed deliveries whose errors differ at most in ids and addresses."""

    code: str
    """Selects the group, as the filter `error=`."""
    error: str
    """The error of `example`."""
    example: UUID
    count: int
    capped: bool
    """Too many records have failed to group them all, so `count` is an estimate."""
    topics: tuple[str, ...]
    """At most 10."""
    subscriptions: tuple[str, ...]
    first_at: datetime | None
    last_at: datetime | None

    @property
    def estimated(self) -> bool:
        return self.capped


@dataclass(frozen=True, slots=True)
class Throughput:
    """The deliveries that became done in the step that began `at`."""

    at: datetime
    count: int
    per_second: float


class Reason(StrEnum):
    """What a record waits for or how it ended, in an `Explanation` or a `Problem`."""

    UNKNOWN = "unknown"
    DELIVERED = "delivered"
    SKIPPED = "skipped"
    CANCELLED = "cancelled"
    EXPIRED = "expired"
    DISCARDED = "discarded"
    ERASED = "erased"
    FAILED = "failed"
    LEASED = "leased"
    SCHEDULED = "scheduled"
    BEHIND = "behind"
    PAUSED = "paused"
    NO_RELAY = "no relay"
    FILLING = "filling"
    DOWN = "down"
    FAILING = "failing"
    THROTTLED = "throttled"
    UNROUTED = "unrouted"
    RETRYING = "retrying"
    WAITING = "waiting"


@dataclass(frozen=True, slots=True)
class Explanation:
    """Where a record stands, in plain words that hold no control characters."""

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
    """The delivery is done, and `requeue` would send it again."""

    def __str__(self) -> str:
        return "\n".join([f"{self.summary} {self.next_step}", *map(str, self.others)])
