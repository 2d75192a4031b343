"""What a relay and the database say to each other."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from math import inf
from types import MappingProxyType
from typing import Literal, NamedTuple, TypeAlias
from uuid import UUID

from aioutbox._broker import Delivery
from aioutbox._errors import PermanentError

ReturnState: TypeAlias = Literal["ready", "due", "behind", "failed"]

ENOUGH_BYTES = 8 * 1024 * 1024
"""A claim stops when it has this much. On a slow link, a larger one would outlast its timeout."""
FailureKind: TypeAlias = Literal["failed", "throttled"]


class MalformedRowError(PermanentError):
    """A row that no writer could have written."""


class Row(NamedTuple):
    """A leased delivery with its record, in the order of the claim's columns."""

    seq: int
    claim: int
    topic: str
    tenant: str
    """Empty if it has none."""
    key_hash: int | None
    payload: bytes
    size: int
    fresh: bool
    attempts: int
    timeouts: int
    deaths: int
    age: float
    """Seconds from when it could first have been published until the claim."""
    failing_for: float | None
    expires_in: float | None
    id: bytes
    key: str | None
    headers: str | None
    content_type: str
    created_at: float
    replay: int
    decoded_id: object = None
    """The id as the driver decodes it. A codec on a borrowed pool may make anything of it."""
    report: None = None
    """Only the claim's last row has a report, and that row is no delivery."""

    @property
    def expired_when_claimed(self) -> bool:
        return self.expires_in is not None and self.expires_in <= 0


def delivery_of(row: Row) -> Delivery:
    headers = {} if row.headers is None else json.loads(row.headers)
    if headers != {} and not (
        isinstance(headers, dict) and all(isinstance(value, str) for value in headers.values())
    ):
        raise MalformedRowError("Its headers are not a JSON object of strings.")
    try:
        created_at = datetime.fromtimestamp(row.created_at, UTC)
    except (OverflowError, TypeError, ValueError):
        raise MalformedRowError("Its created_at is not a usable time.") from None
    # The UUIDs that asyncpg decodes are built and printed many times faster than the standard ones.
    id = row.decoded_id if isinstance(row.decoded_id, UUID) else UUID(bytes=row.id)
    attempt, tenant = row.attempts + 1, row.tenant or None
    return Delivery(id, row.key, headers, row.content_type, created_at, attempt, row.replay, tenant)


def best_delivery_of(row: Row) -> Delivery:
    """For reports, which a malformed row must not break."""
    try:
        return delivery_of(row)
    except Exception:
        return delivery_of(row._replace(headers=None, created_at=0))


class Claimant(NamedTuple):
    """The limits under which a relay claims. The store adds who it is."""

    rate: float | None
    tenant_rate: float | None
    burst: float
    """A claim may take one row, and this many seconds of a rate more."""
    grace: float
    """A blocked row counts as young for this many seconds."""


class Line(NamedTuple):
    """The claimable rows of one flow in one state, which is "fresh" or "ready"."""

    topic: str
    tenant: str
    state: str
    first: int | None
    """Its first turn. None means that if the claim finds this line, it must take no rows."""
    last: int | None = None
    """Take no row with a later turn."""
    quota: int = 0
    lane: int = 0
    """Which of the demand's `lane_rows` its rows count against, from 1."""


@dataclass
class Demand:
    """What the scheduler wants from a claim."""

    token: int
    rows: int
    bytes: int
    known_flows: int = 0
    oversize: bool = False
    """It may bring one row that does not fit in `bytes`."""
    recent: list[int] = field(default_factory=list)
    """Its unsettled claims of the last second. It may lease rows that follow theirs in a key."""
    slow: list[int] = field(default_factory=list)
    """Its older unsettled claims. Rows that follow theirs in a key are to be parked."""
    lines: list[Line] = field(default_factory=list)
    """In the order in which to serve them."""
    newest: list[Line] = field(default_factory=list)
    """Lines of which it wants the last row."""
    quota_of_new: int = 0
    """For each line that the claim finds, and that is not in `lines`. Theirs is the last lane."""
    lane_rows: list[int] = field(default_factory=list)
    """The most rows to take from all lines of each lane."""
    followers: int = 0
    """How many parked rows may come along with earlier rows of their keys."""
    enough_bytes: int = ENOUGH_BYTES


class Blocked(NamedTuple):
    """A flow's rows that a claim left in line, because an earlier row of their key goes first."""

    topic: str
    tenant: str
    young: int
    """How many were only just written, and follow a row that is on its way."""
    old: list[int]
    """The seqs of the others that follow a row that is on its way."""
    stuck: list[int]
    """The seqs of those that follow a row that is retrying, failed or slow."""


class Parking(NamedTuple):
    """The seqs of the rows to park, as in `Blocked`."""

    old: list[int]
    stuck: list[int]


class Claimed(NamedTuple):
    rows: list[Row]
    """In seq order."""
    lines: list[Line]
    """Where each line that was asked for or found goes on. One that has ended is left out."""
    top: int
    """The last turn that had been drawn."""
    more_lines: Sequence[list[Line]] = ()
    """The lines after the first 1,000, in portions, so that the event loop can run in between."""
    blocked: Sequence[Blocked] = ()
    oversize: int | None = None
    """The seq of the row that did not fit."""
    rests: Sequence[tuple[str, str, float]] = ()
    """Topic, tenant and the seconds left, for each rest that is new."""
    paces: Mapping[str, float] = MappingProxyType({})
    """The seconds until a tenant's rate limit allows a row. "" stands for the subscription's."""
    may_find_more: bool = False
    """Rows were passed over or became ready, so another claim may find more."""
    has_rechecks: bool = False
    backfilling: bool = False
    """The subscription is being given earlier records, and some keys may wait for them."""
    due_in: float | None = None
    expires_in: float = inf

    @property
    def rows_met(self) -> int:
        """Those that were leased, and those that were blocked."""
        return len(self.rows) + sum(b.young + len(b.old) + len(b.stuck) for b in self.blocked)


class Returned(NamedTuple):
    """A row to give back, and its next state."""

    row: Row
    state: ReturnState
    wait: float = 0.0
    firm: bool = False
    """The broker named the wait, so the flow's recovery must not shorten it."""
    tried: bool = False
    """A publish of it may have started."""
    charged: bool = False
    timed_out: bool = False
    error: str | None = None
    code: int | str | None = None
    failure: FailureKind | None = None
    """What the record's history calls the attempt, if it lists it."""


class Dropped(NamedTuple):
    """A row that is done without having been sent."""

    row: Row
    outcome: Literal["expired", "discarded"]
    reason: str | None = None
    code: int | str | None = None
    failure: FailureKind | None = None
    """As in `Returned`, for the attempt at which its subscription gave up."""


class FlowNote(NamedTuple):
    """A change in what the relay thinks of a flow."""

    topic: str
    tenant: str
    kind: str | None
    error: str = ""
    rest: float = 0.0
    """Seconds for which every relay is to leave it alone."""
    recovered: bool = False
    """It was down, and a publish has succeeded."""


@dataclass(slots=True)
class Outcomes:
    done: list[Row] = field(default_factory=list)
    returned: list[Returned] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)
    notes: list[FlowNote] = field(default_factory=list)
    finished: list[int] = field(default_factory=list)
    """The claims that will have no rows left once these outcomes are stored."""

    def __len__(self) -> int:
        return len(self.done) + len(self.returned) + len(self.dropped) + len(self.notes)

    def rows(self) -> list[Row]:
        return self.done + [back.row for back in self.returned] + [d.row for d in self.dropped]


class Settled(NamedTuple):
    """Of the outcomes, those whose rows the relay still held."""

    acknowledged: int
    given_back: frozenset[int] = frozenset()
