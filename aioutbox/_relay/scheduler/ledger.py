"""What a relay holds, from the claim until the settle."""

import secrets
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import NamedTuple

from aioutbox._store.rows import Dropped, Outcomes, Returned, Row

MEMORY_BYTES = 64 * 1024 * 1024
# What a row in hand takes besides its payload and headers.
_ROW_BYTES = 600

_claim_of = attrgetter("claim")
_size_of = attrgetter("size")


def bytes_of(rows: list[Row]) -> int:
    return sum(map(_size_of, rows)) + _ROW_BYTES * len(rows)


class Acknowledged(NamedTuple):
    rows: list[Row]
    started: float
    ended: float


class FailedPublish(NamedTuple):
    returned: Returned
    error_type: str
    started: float
    ended: float
    was_probe: bool
    place: str
    """Where the application's code raised the error, as `place_of` spells it."""


@dataclass(slots=True)
class Batch(Outcomes):
    """Outcomes that are settled together, with what is reported afterwards."""

    calls: list[Acknowledged] = field(default_factory=list)
    """Kept only for hooks and debugging."""
    failures: list[FailedPublish] = field(default_factory=list)
    discards: list[tuple[Dropped, float, float]] = field(default_factory=list)
    """With when each call started and ended."""
    claimed_at: dict[int, float] = field(default_factory=dict)
    """When each of its rows' claims was sent."""
    returned_keys: set[int] = field(default_factory=set)
    frees_rows: bool = False
    """A call's last row was not fresh. Others may be parked behind it, so the settle is urgent."""


@dataclass(slots=True)
class _Claim:
    rows: int
    sent_at: float
    answered_at: float


class Ledger:
    def __init__(self) -> None:
        self.open = Batch()
        self.settling: Batch | None = None
        self.claims: dict[int, _Claim] = {}
        """By token, oldest first."""
        self.bytes = 0
        self.bytes_by_flow: defaultdict[tuple[str, str], int] = defaultdict(int)
        """Without the oversize row, which must not crowd out the flows that share its memory."""
        self.oversize: Row | None = None
        # Tokens are unique among all relays, and count up.
        self.next_token = self.first_valid = secrets.randbits(62)

    def add(self, rows: list[Row], oversize: int | None, sent_at: float, now: float) -> None:
        self.claims[rows[0].claim] = _Claim(len(rows), sent_at, now)
        if oversize is not None:
            self.oversize = next((row for row in rows if row.seq == oversize), None)
        self._count_bytes(rows, 1)

    def give_back(self, returned: Returned) -> None:
        self.open.returned.append(returned)
        if returned.row.key_hash is not None:
            self.open.returned_keys.add(returned.row.key_hash)

    def begin_settle(self) -> Batch:
        """The same batch until `end_settle`, so that one whose answer is lost is sent again."""
        if self.settling is None:
            batch = self.settling = self.open
            self.open = Batch()
            for token, count in Counter(map(_claim_of, batch.rows())).items():
                claim = self.claims[token]
                claim.rows -= count
                batch.claimed_at[token] = claim.sent_at
                batch.finished += [] if claim.rows else [token]
        # A void claim is left to the heartbeat, which looks whether it still holds rows.
        self.settling.finished = [t for t in self.settling.finished if t >= self.first_valid]
        return self.settling

    def end_settle(self) -> None:
        batch, self.settling = self.settling, None
        assert batch is not None
        self._count_bytes(rows := batch.rows(), -1)
        if self.oversize is not None and any(row is self.oversize for row in rows):
            self.oversize = None
        self.claims = {token: claim for token, claim in self.claims.items() if claim.rows}
        self.bytes_by_flow = defaultdict(int, filter(itemgetter(1), self.bytes_by_flow.items()))

    def _count_bytes(self, rows: list[Row], sign: int) -> None:
        self.bytes += sign * bytes_of(rows)
        by_flow, oversize = self.bytes_by_flow, self.oversize
        for row in rows:
            if row is not oversize:
                by_flow[row.topic, row.tenant] += sign * (row.size + _ROW_BYTES)
