"""What a relay and the database say to each other."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, NamedTuple, TypeAlias

from asyncpg.pgproto.pgproto import UUID

from aioutbox._broker import Delivery
from aioutbox._errors import PermanentError

LineState: TypeAlias = Literal["fresh", "ready"]
Trouble: TypeAlias = Literal["failing", "down", "unrouted", "throttled"]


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
    report: None = None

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
    # asyncpg's subclass, as its queries return: it is built and printed ten times faster.
    id, attempt, tenant = UUID(row.id), row.attempts + 1, row.tenant or None
    return Delivery(id, row.key, headers, row.content_type, created_at, attempt, row.replay, tenant)


def best_delivery_of(row: Row) -> Delivery:
    """For reports, which a malformed row must not break."""
    try:
        return delivery_of(row)
    except Exception:
        return delivery_of(row._replace(headers=None, created_at=0))


class Line(NamedTuple):
    """The claimable rows of one flow in one state."""

    topic: str
    tenant: str
    state: LineState
    first: int | None
    """The turn at which they begin. None if the relay knows of none."""
    last: int | None = None
    """Take no row with a later turn."""
    quota: int = 0


@dataclass(slots=True)
class Demand:
    """What the scheduler wants from a claim."""

    token: int
    live: list[int]
    """Earlier claims that it still works on. Their rows do not block the rest of their keys."""
    bytes: int
    rows: int = 0
    lines: list[Line] = field(default_factory=list)
    newest: list[Line] = field(default_factory=list)
    """Lines of which it wants the last row."""
    quota_of_new: int = 0
    """For each line that the claim finds, and that is not among `lines`."""
    followers: int = 0
    """How many parked rows may come along with earlier rows of their keys."""
    full_keys: list[int] = field(default_factory=list)
    """Keys of which it wants no more. All but the first row of each count as blocked."""


class Claimed(NamedTuple):
    rows: list[Row]
    """In seq order."""
    lines: list[Line]
    """Where each line that was asked for or found goes on. One that has ended is left out.

    The oldest comes first. Flows line up in this order, so those that are claimed together also
    lie together in the tables.
    """
    rests: list[tuple[str, str, float]]
    """Topic, tenant and the seconds left, for each throttle that is new."""
    top: int
    """The last turn that had been drawn."""
    stirred: bool = False
    """Rows were parked, passed over or became ready, so another claim may find more."""
    locked_out: bool = False
    """Rows wait for a lock to end, which sends no wake-up."""
    due_in: float | None = None
    expires_in: float | None = None
    blocked: Sequence[int] = ()
    """The seqs of rows that an earlier row of their key holds up. They are to be parked."""
    early: Sequence[tuple[str, str, int]] = ()
    """Topic, tenant and seq of rows whose key's earlier row has merely not been claimed yet."""
    backfilling: bool = False
    """The subscription is being given earlier records, and some keys may wait for them."""


class Returned(NamedTuple):
    """A row to give back, and its next state."""

    row: Row
    state: Literal["ready", "due", "behind", "failed"]
    wait: float = 0.0
    firm: bool = False
    """The broker named the wait, so the flow's recovery must not shorten it."""
    tried: bool = False
    """A publish of it may have started."""
    charged: bool = False
    timed_out: bool = False
    error: str | None = None


class Dropped(NamedTuple):
    """A row that is done without having been sent."""

    row: Row
    outcome: Literal["expired", "discarded"]
    reason: str | None = None


class FlowNote(NamedTuple):
    """A change in what the relay thinks of a flow."""

    topic: str
    tenant: str
    kind: Trouble | None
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
    """The claims that have no rows but these left."""

    def __len__(self) -> int:
        return len(self.done) + len(self.returned) + len(self.dropped) + len(self.notes)

    def rows(self) -> list[Row]:
        return self.done + [back.row for back in self.returned] + [d.row for d in self.dropped]


class Settled(NamedTuple):
    """Of the outcomes, those whose rows the relay still held."""

    acknowledged: int
    given_back: frozenset[int] = frozenset()
