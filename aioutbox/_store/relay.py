"""One relay's statements: typed rows in, typed rows out."""

import json
import secrets
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from math import ceil
from operator import attrgetter
from typing import Any, TypeAlias

import asyncpg

from aioutbox._errors import DatabaseUnavailableError
from aioutbox._store.bookmark import Bookmark
from aioutbox._store.database import Rows
from aioutbox._store.rows import Claimed, Demand, Line, Outcomes, Row, Settled
from aioutbox._store.sql import integer_array
from aioutbox._topics import for_postgresql

Runner: TypeAlias = Callable[..., Awaitable[Rows]]
"""Runs a named statement, as `Database.run` does."""

_RESTARTED = "AO010"
_NO_END = 2**63 - 1
# Stepping to a line costs about as much as reading this many new rows.
_ROWS_PER_STEP = 50
_FEWEST_STEPS = 400

_seq_of = attrgetter("seq")
_as_row = partial(tuple.__new__, Row)
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class RestartedError(DatabaseUnavailableError):
    """The server is not the one that the last heartbeat found."""


@dataclass(frozen=True, slots=True)
class Beat:
    restarted: bool
    """The server has restarted or failed over since the last one, so earlier claims are void."""
    peers: int
    """The subscription's other live relays."""
    again_in: float | None
    """When another relay's lease would end."""
    orphans: bool
    """Locks kept it from freeing all rows of dead relays."""


class RelayStore:
    def __init__(
        self,
        name: str,
        subscription: str,
        lease: float,
        batch_size: int,
        *,
        draining: bool,
        topics: Iterable[str] | None = None,
    ) -> None:
        """A drain takes only what was written, and due, by its first heartbeat."""
        self.bookmark = Bookmark()
        self.last_seq = _NO_END
        self._id = secrets.randbits(53)
        self._name = name
        self._subscription_name = subscription
        self._pattern = None if topics is None else "|".join(for_postgresql(topics).values())
        self._lease = lease
        self._batch_size = batch_size
        self._draining = draining
        self._due_by: str | None = None
        self._subscription = 0
        self._boot: str | None = None

    async def heartbeat(
        self, run: Runner, wakeups: str, keep: list[int], next_token: int, on_trial: int | None
    ) -> Beat:
        """Renew the lease, and free the rows of claims that nobody works on.

        Those are the claims of dead relays, and ours below `next_token` that are not in `keep`.
        """
        beat = {
            "id": self._id,
            "name": self._name,
            "subscription": self._subscription_name,
            "wakeups": wakeups,
            "lease": self._lease,
            "on_trial": on_trial,
            "keep": keep,
            "next_token": next_token,
        }
        answer = json.loads((await run("heartbeat", json.dumps(beat)))[0][0])
        restarted = answer["boot"] != self._boot
        if restarted:
            self.bookmark = Bookmark()
        self._subscription, self._boot = answer["subscription"], answer["boot"]
        if self._draining and self._due_by is None:
            self.last_seq, self._due_by = answer["top"], answer["now"]
        return Beat(restarted, answer["peers"], answer["next_expiry"], answer["orphans"])

    async def claim(
        self, run: Runner, demand: Demand, known_flows: int, acknowledged: Outcomes
    ) -> tuple[Claimed, Settled]:
        """Also settles rows that are done."""
        bookmark = self.bookmark
        request = {
            "subscription": self._subscription,
            "pattern": self._pattern,
            "relay": self._id,
            "boot": self._boot,
            "patience": str(min(ceil(self._lease * 1000), 60_000)),
            "epoch": bookmark.epoch,
            "since": bookmark.since,
            "open_ids": list(bookmark.open),
            "open_since": list(bookmark.open.values()),
            "floor": bookmark.floor,
            "many": _ROWS_PER_STEP * (_FEWEST_STEPS + known_flows),
            "token": demand.token,
            "live": demand.live,
            "finished": acknowledged.finished,
            "full_keys": demand.full_keys,
            "lines": [line._asdict() for line in demand.lines],
            "newest": [line._asdict() for line in demand.newest],
            "quota_of_new": demand.quota_of_new,
            "rows": demand.rows,
            "followers": demand.followers,
            "batch": self._batch_size,
            "bytes": demand.bytes,
            "last_seq": self.last_seq,
            "due_by": self._due_by,
        }
        try:
            answer = await run("claim", _to_json(request), _stretches(acknowledged.done))
        except asyncpg.PostgresError as error:
            if getattr(error, "sqlstate", None) != _RESTARTED:
                raise
            self._boot = None
            raise RestartedError(str(error)) from None
        report = json.loads(answer.pop()["report"])
        # A heartbeat may have found a new server meanwhile.
        if self.bookmark is bookmark:
            self.bookmark = bookmark.after(**report["bookmark"])
        claimed = Claimed(
            rows=sorted(map(_as_row, answer), key=_seq_of),
            lines=sorted(starmap(Line, report["lines"] or ()), key=attrgetter("first")),
            rests=report["rests"] or [],
            top=report["bookmark"]["top"],
            stirred=report["stirred"],
            locked_out=bool(report["recheck"]),
            due_in=report["due_in"],
            expires_in=report["expires_in"],
            blocked=report["blocked"] or [],
            early=report["early"] or [],
            backfilling=report["backfilling"],
        )
        return claimed, Settled(report["settled"])

    async def park(self, run: Runner, seqs: list[int]) -> bool:
        """True if any row was parked or became ready."""
        return bool((await run("park", self._subscription, seqs, self.bookmark.floor))[0][0])

    async def step_backfill(self, run: Runner) -> bool | None:
        """True if it got further, False if it waits for a transaction, None if there is none."""
        further: bool | None = (await run("step_backfill", self._subscription))[0][0]
        return further

    async def expire(self, run: Runner) -> int:
        """End a batch of the deliveries whose time is up, and count them."""
        return int((await run("expire", self._subscription, self.bookmark.floor))[0][0])

    async def settle(self, run: Runner, outcomes: Outcomes) -> Settled:
        async def attempt(encoding: str) -> Settled:
            who = self._subscription, self._id, self._boot, self.bookmark.floor
            texts = [
                _to_json([_storable(each._asdict(), encoding) for each in group])
                for group in (
                    sorted(outcomes.returned, key=lambda back: back.row.seq),
                    outcomes.dropped,
                    # In one order on every relay, or two settles could deadlock.
                    sorted(outcomes.notes, key=attrgetter("topic", "tenant")),
                )
            ]
            answer = await run("settle", *who, _stretches(outcomes.done), outcomes.finished, *texts)
            result = json.loads(answer[0][0])
            return Settled(result["acknowledged"], frozenset(result["given_back"] or ()))

        try:
            return await attempt("utf-8")
        except asyncpg.UntranslatableCharacterError:  # The database's encoding is a narrower one.
            return await attempt("ascii")

    async def book_rate(self, run: Runner, seconds: float) -> float:
        """Book that much of the rate limit, and return how long it is until it begins."""
        return float((await run("book_rate", self._subscription, seconds))[0][0])

    async def lift_floor(self, run: Runner) -> bool:
        """False once no flow that stands still holds the floor down."""
        return bool((await run("lift_floor", self._subscription, self.bookmark.floor))[0][0])

    async def leave(self, run: Runner) -> None:
        await run("leave", self._id)


def _stretches(rows: list[Row]) -> str:
    """Consecutive seqs of one claim are named together, and cost one descent of the index."""
    firsts: list[int] = []
    lasts: list[int] = []
    claims: list[int] = []
    for row in sorted(rows, key=_seq_of):
        if lasts and row.seq == lasts[-1] + 1 and row.claim == claims[-1]:
            lasts[-1] = row.seq
        else:
            firsts.append(row.seq)
            lasts.append(row.seq)
            claims.append(row.claim)
    # As text, since asyncpg takes several times as long to encode a list.
    return "{" + ",".join(map(integer_array, (firsts, lasts, claims) if rows else ())) + "}"


def _storable(fields: dict[str, Any], encoding: str) -> dict[str, Any]:
    if row := fields.pop("row", None):
        fields |= {"seq": row.seq, "claim": row.claim}
    for name in fields.keys() & {"error", "reason"}:
        fields[name] = fields[name] and fields[name].encode(encoding, "backslashreplace").decode()
    return fields
