"""A queue in memory that answers claims by the rules of the SQL, step for step.

It only lets a scheduler run without a database. What the SQL does is tested on PostgreSQL.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import count, dropwhile, islice
from math import inf
from operator import attrgetter

from aioutbox._relay.settings import GRACE, RATE_BURST
from aioutbox._store.rows import Blocked, Claimed, Line, Row

_BLANK = Row(**dict.fromkeys(Row._fields))._replace(payload=b"", deaths=0)
_as_claimed = ("seq", "claim", "topic", "tenant", "size", "attempts", "timeouts")


@dataclass(eq=False)
class Stored:
    seq: int
    topic: str
    tenant: str
    key: int | None
    written: float
    size: int
    state: str = "fresh"
    turn: int = 0
    claim: int | None = None
    attempts: int = 0
    timeouts: int = 0
    first_failed: float | None = None
    calls: int = 0
    parked: bool = False
    arrived: float | None = None

    @property
    def line(self):
        return self.topic, self.tenant, self.state

    @property
    def latency(self):
        return inf if self.arrived is None else self.arrived - self.written


class Queue:
    def __init__(self, world):
        self.world = world
        self.records = {}
        self.lines = defaultdict(dict)
        self.keys = defaultdict(dict)
        self.top = self.rows_locked = 0
        self._turns = count(1)
        self._clocks = defaultdict(float)

    def add(self, topic, tenant, key, size):
        record = Stored(next(self._turns), topic, tenant, key, self.world.now, size)
        self.records[record.seq] = record
        if key is not None:
            self.keys[key][record] = None
        self.line_up(record, "fresh")
        return record

    def claim(self, demand, news, settings):
        """`news` names the lines that have gained rows since this relay's last claim."""
        lines = {}
        for line in demand.lines:
            if line.first or line[:3] in news:
                lines.setdefault(line[:3], line)
        for name in sorted(news - lines.keys()):
            lines[name] = Line(*name, 0, None, demand.quota_of_new, len(demand.lane_rows))
        locked = self._lock_rows(demand, lines.values())
        locked += self._followers(demand, locked)
        self.rows_locked += len(locked)
        fitting, oversize = _within_memory(demand, locked)
        rates = {"": settings.rate_limit} | {
            t: settings.tenant_rate_limit for _, t, _ in lines if t
        }
        rates = {tenant: rate for tenant, rate in rates.items() if rate}
        free, blocked = self._in_key_order(demand, self._within_rates(fitting, rates))
        now = self.world.now
        for record in free:
            self.lines[record.line].pop(record, None)
            record.claim = demand.token
            for tenant in rates.keys() & {"", record.tenant}:
                self._clocks[tenant] = max(self._clocks[tenant], now) + 1 / rates[tenant]
        left = [
            Line(*name, next(iter(self.lines[name])).turn) for name in lines if self.lines[name]
        ]
        waits = {tenant: self._clocks[tenant] - now - RATE_BURST for tenant in rates}
        return Claimed(
            rows=[self._row(record) for record in sorted(free, key=attrgetter("seq"))],
            lines=sorted(left, key=attrgetter("first")),
            top=self.top,
            blocked=blocked,
            oversize=oversize,
            paces={tenant: wait for tenant, wait in waits.items() if wait > 0},
        )

    def park(self, parking):
        parked = [self.records[seq] for seq in parking.old + parking.stuck]
        last_stuck = {self.records[seq].key: seq for seq in sorted(parking.stuck)}
        for key, last in last_stuck.items():
            later = (r for r in self.keys[key] if r.seq > last and r.state == "fresh")
            parked += islice(later, 1000 // len(last_stuck))
        for record in parked:
            if record in self.lines[record.line]:
                del self.lines[record.line][record]
                record.state, record.parked = "behind", True
        for record in parked:
            self._unpark(record.key)

    def settle(self, batch):
        for back in sorted(batch.returned, key=lambda back: back.row.seq):
            record = self.records[back.row.seq]
            record.claim, record.state = None, back.state
            record.attempts += back.charged
            record.timeouts += back.timed_out
            if (back.charged or back.firm) and record.first_failed is None:
                record.first_failed = self.world.now
            if back.state in ("ready", "due"):
                self.world.after(back.wait, self.line_up, record)
        for row in batch.done:
            self.keys[row.key_hash].pop(self.records[row.seq], None)
        for row in batch.rows():
            self._unpark(row.key_hash)

    def line_up(self, record, state="ready"):
        record.state = state
        record.turn = self.top = next(self._turns)
        self.lines[record.line][record] = None
        for relay in self.world.relays:
            relay.news.add(record.line)
            relay.wake()

    def _unpark(self, key):
        first = next(iter(self.keys[key]), None)
        if first and first.state == "behind" and first.claim is None:
            self.line_up(first)

    def _lock_rows(self, demand, lines):
        def take(line, order=iter):
            rows = order(self.lines[line[:3]])
            allowed = (row for row in rows if line.last is None or row.turn <= line.last)
            return islice(allowed, line.quota)

        locked = []
        for lane, total in enumerate(demand.lane_rows, 1):
            locked += islice((r for line in lines if line.lane == lane for r in take(line)), total)
        newest = [row for line in demand.newest for row in take(line, reversed)]
        return list(dict.fromkeys(locked[: demand.rows] + newest))

    def _followers(self, demand, locked):
        def parked_after(first):
            later = dropwhile(lambda record: record is not first, self.keys[first.key])
            return (r for r in later if r.state == "behind" and r.claim is None)

        firsts = {r.key: r for r in sorted(locked, key=lambda r: -r.seq) if r.key is not None}
        heads = [first for first in firsts.values() if any(parked_after(first))]
        room = max(0, demand.rows - len(locked))
        run = max(1, min(room, max(demand.followers, 32 * len(heads))) // max(1, len(heads)))
        return [record for first in heads for record in islice(parked_after(first), run)][:room]

    def _within_rates(self, records, rates):
        allowed = {
            tenant: 1 + (RATE_BURST - max(0, self._clocks[tenant] - self.world.now)) * rate
            for tenant, rate in rates.items()
        }
        kept, counts = [], Counter()
        for record in records:
            counts[record.tenant] += 1
            if not record.tenant or counts[record.tenant] <= allowed.get(record.tenant, inf):
                kept.append(record)
        return kept[: max(0, int(allowed[""]))] if "" in allowed else kept

    def _in_key_order(self, demand, records):
        locked, live = set(records), set(demand.recent)
        blockers = {
            key: next((r for r in self.keys[key] if r not in locked and r.claim not in live), None)
            for key in {record.key for record in records}
        }
        free, flows = [], defaultdict(lambda: ([], [], []))
        for record in records:
            if (blocker := blockers[record.key]) is None or blocker.seq > record.seq:
                free.append(record)
            elif record.state != "behind":
                young, old, stuck = flows[record.topic, record.tenant]
                is_stuck = blocker.state in ("due", "failed") or blocker.claim in demand.slow
                is_young = record.written > self.world.now - GRACE
                (stuck if is_stuck else young if is_young else old).append(record.seq)
        return free, [Blocked(*name, len(young), *rest) for name, (young, *rest) in flows.items()]

    def _row(self, record):
        return _BLANK._replace(
            **{name: getattr(record, name) for name in _as_claimed},
            failing_for=record.first_failed and self.world.now - record.first_failed,
            key_hash=record.key,
            fresh=record.state == "fresh",
        )


def _within_memory(demand, locked):
    """The records that fit, and the seq of the one that goes along although it does not."""
    by_flow, of_flow = Counter(), {}
    for record in locked:
        by_flow[record.topic, record.tenant] += record.size + 1
        of_flow[record] = by_flow[record.topic, record.tenant]
    total, fitting = 0, set()
    for record in sorted(locked, key=lambda record: (record.state == "behind", of_flow[record])):
        if total < demand.enough_bytes and total + record.size <= demand.bytes:
            fitting.add(record)
        total += record.size
    unfit = (r.seq for r in locked if r not in fitting and of_flow[r] == r.size + 1)
    oversize = next(unfit, None) if demand.oversize else None
    return [record for record in locked if record in fitting or record.seq == oversize], oversize
