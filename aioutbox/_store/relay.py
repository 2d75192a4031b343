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
from aioutbox._store.database import Rows, sqlstate
from aioutbox._store.rows import (
    Blocked,
    Claimant,
    Claimed,
    Demand,
    Line,
    Outcomes,
    Parking,
    Row,
    Settled,
)
from aioutbox._store.sql import integer_array
from aioutbox._topics import for_postgresql

Runner: TypeAlias = Callable[..., Awaitable[Rows]]
"""Runs a named statement, as `Database.run` does."""

_RESTARTED = "AO010"
_NO_END = 2**63 - 1
# Stepping to a line costs about as much as reading this many new rows.
_ROWS_PER_STEP = 50
_FEWEST_STEPS = 400
# The event loop gets a turn after this many lines that a claim found.
_LINES_AT_ONCE = 1000

_seq_of = attrgetter("seq")
_as_row = partial(tuple.__new__, Row)
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class RestartedError(DatabaseUnavailableError):
    """The server is not the one that the last heartbeat found."""


@dataclass(frozen=True, slots=True)
class Beat:
    restarted: bool
    """The server has restarted or failed over since the last one, so earlier claims are void."""
    has_peers: bool
    """The subscription has other live relays, which this one can leave rows to."""
    again_in: float | None
    """Seconds until the first lease of another relay ends. None if there is no other."""
    orphans: bool
    """Locks kept it from freeing all rows of dead relays."""


class RelayStore:
    def __init__(
        self,
        name: str,
        subscription: str,
        lease: float,
        limits: Claimant,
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
        self._limits = limits
        self._draining = draining
        self._due_by: str | None = None
        self._subscription = 0
        self._boot: str | None = None
        self._oldest_claim = "0"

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
            "wakeups": "drain" if self._draining else wakeups,
            "lease": self._lease,
            "on_trial": on_trial,
            "keep": keep,
            "next_token": next_token,
            "boot": self._boot,
            "oldest": self._oldest_claim,
        }
        answer = json.loads((await run("heartbeat", json.dumps(beat)))[0][0])
        restarted = answer["boot"] != self._boot
        if restarted:
            self.bookmark = Bookmark()
        self._subscription, self._boot = answer["subscription"], answer["boot"]
        self._oldest_claim = answer["oldest"]
        if self._draining and self._due_by is None:
            self.last_seq, self._due_by = answer["top"], answer["now"]
        has_peers = answer["peers"] > 0 and not self._draining
        return Beat(restarted, has_peers, answer["next_expiry"], answer["orphans"])

    async def claim(
        self, run: Runner, demand: Demand, acknowledged: Outcomes
    ) -> tuple[Claimed, Settled]:
        """Also settles rows that are done."""
        bookmark = self.bookmark
        who = {
            "subscription": self._subscription,
            "pattern": self._pattern,
            "relay": self._id,
            "boot": self._boot,
            "patience": str(min(ceil(self._lease * 1000), 60_000)),
            "last_seq": self.last_seq,
            "due_by": self._due_by,
        }
        want = {
            "lines": [line._asdict() for line in demand.lines],
            "newest": [line._asdict() for line in demand.newest],
            "many": _ROWS_PER_STEP * (_FEWEST_STEPS + demand.known_flows),
        }
        request = {
            "who": self._limits._asdict() | who,
            "mark": bookmark.as_sent(),
            "want": vars(demand) | want,
            "finished": acknowledged.finished,
        }
        try:
            answer = await run("claim", _to_json(request), _stretches(acknowledged.done))
        except asyncpg.PostgresError as error:
            if sqlstate(error) != _RESTARTED:
                raise
            self._boot = None
            raise RestartedError(str(error)) from None
        report = json.loads(answer.pop()["report"])
        # A heartbeat may have found a new server meanwhile.
        if self.bookmark is bookmark:
            self.bookmark = bookmark.after(**report["bookmark"])
        # New flows take their turns in this order, the oldest first. Flows that are claimed
        # together then have their rows near each other in the tables, which saves reading pages.
        lines = sorted(starmap(Line, report["lines"] or ()), key=attrgetter("first"))
        portions = [lines[at : at + _LINES_AT_ONCE] for at in range(0, len(lines), _LINES_AT_ONCE)]
        claimed = Claimed(
            rows=sorted(map(_as_row, answer), key=_seq_of),
            lines=lines[:_LINES_AT_ONCE],
            more_lines=portions[1:],
            top=report["bookmark"]["top"],
            blocked=list(starmap(Blocked, report["blocked"] or ())),
            oversize=report["oversize"],
            rests=report["rests"] or (),
            paces=report["paces"] or {},
            may_find_more=report["may_find_more"],
            has_rechecks=report["bookmark"]["recheck"] is not None,
            backfilling=report["backfilling"],
            due_in=report["due_in"],
            expires_in=report["expires_in"],
        )
        return claimed, Settled(report["settled"])

    async def park(self, run: Runner, parking: Parking) -> bool:
        """True if any row was parked or became ready."""
        mark = self.bookmark
        rechecks = _NO_END if mark.recheck is None else mark.recheck
        arguments = parking.old, mark.floor, mark.lowest, parking.stuck, rechecks
        return bool((await run("park", self._subscription, *arguments))[0][0])

    async def step_backfill(self, run: Runner) -> bool | None:
        """True if it got further, False if it waits for a transaction, None if there is none."""
        further: bool | None = (await run("step_backfill", self._subscription))[0][0]
        return further

    async def expire(self, run: Runner) -> list[tuple[int, str, str | None]]:
        """End a batch of the deliveries whose time is up. Gives each count, topic and tenant."""
        bounds = self.bookmark.floor, self.bookmark.expiry
        return list(json.loads((await run("expire", self._subscription, *bounds))[0][0]))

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
            done = _stretches(outcomes.done), outcomes.finished
            answer = await run("settle", *who, *done, *texts, self.bookmark.lowest)
            result = json.loads(answer[0][0])
            return Settled(result["acknowledged"], frozenset(result["given_back"] or ()))

        try:
            return await attempt("utf-8")
        except asyncpg.UntranslatableCharacterError:  # The database's encoding is a narrower one.
            return await attempt("ascii")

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
    for name in ("error", "reason", "code"):
        if isinstance(text := fields.get(name), str):
            fields[name] = text.encode(encoding, "backslashreplace").decode()
    return fields
