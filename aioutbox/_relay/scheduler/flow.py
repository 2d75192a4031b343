"""Flows, the links that lead to their brokers, and the lanes in which they wait."""

from collections import Counter
from dataclasses import dataclass, field
from math import inf

from aioutbox._broker import BrokerTraits
from aioutbox._relay.scheduler.breaker import Breaker
from aioutbox._relay.scheduler.shares import Shares, Standing
from aioutbox._relay.scheduler.turns import Turns
from aioutbox._relay.scheduler.window import FIRST_WINDOW, Window
from aioutbox._store.rows import Row

_DECAY = 0.7


@dataclass(slots=True)
class Recent:
    """The records that were started during the last three claims or so.

    It is measured in claims and not in seconds, because rows in hand must last until the next
    claim brings more, however long a claim takes.
    """

    count: int = 0
    """Whoever starts records adds them here."""
    _value: float = 0.0
    _claim: int = 0

    def at(self, claim: int) -> int:
        if claim > self._claim:
            self._value = (self._value * _DECAY + self.count) * _DECAY ** (claim - self._claim - 1)
            self.count, self._claim = 0, claim
        return int(self._value)


class Link:
    """This relay's way to one broker."""

    def __init__(
        self, broker: BrokerTraits, slots: list[Shares], timeout: float, timeout_grows: bool
    ) -> None:
        """A call takes one of each of `slots`: the broker's own, and a router's."""
        self.broker = broker
        self.timeout = timeout
        self.timeout_grows = timeout_grows
        self.lanes = [Lane(self, standing) for standing in Standing]
        self.started = Recent()
        self.failed_flows = 0
        """How many have begun to fail since the last success on any."""
        self.failed_at = -inf
        self._slots = slots
        self._calls_by_tenant: Counter[str] = Counter()

    def free_slots(self, standing: Standing) -> int:
        return min([slots.free(standing) for slots in self._slots])

    def parties_with_calls(self) -> set[object]:
        return {party for slots in self._slots for party in slots.holders()}

    def admits(self, flow: "Flow") -> bool:
        """Whether the flow may have another call in flight."""
        for slots in self._slots:
            if not slots.admits(flow.party, flow, flow.lane.standing):
                return False
        most = self.broker.max_per_tenant
        return most is None or self._calls_by_tenant[flow.tenant] < most

    def occupy(self, call: "Call", count: int) -> None:
        """1 when the call starts, and -1 when it ends."""
        for slots in self._slots:
            slots.add(call.flow.party, call.flow, call.standing, count)
        if self.broker.max_per_tenant and (tenant := call.flow.tenant):
            self._calls_by_tenant[tenant] += count
            if not self._calls_by_tenant[tenant]:
                del self._calls_by_tenant[tenant]


@dataclass(slots=True, eq=False)
class Lane:
    """The flows of one link that have one standing. They wait only for each other."""

    link: Link
    standing: Standing
    to_claim: Turns["Flow"] = field(default_factory=Turns)
    """Flows with rows in the database."""
    to_start: Turns["Flow"] = field(default_factory=Turns)
    """Flows with rows in hand that wait only for a slot."""
    reach: int = FIRST_WINDOW
    """How many flows the next claim is told of."""


@dataclass(slots=True, eq=False)
class Flow:
    topic: str
    tenant: str
    party: object
    """Those who take turns: tenants, and the topics of records that have none."""
    lane: Lane
    window: Window
    breaker: Breaker = field(default_factory=Breaker)

    cursors: dict[str, int] = field(default_factory=dict)
    """The turn at which each of its two lines goes on, if rows wait in that line."""
    paced_until: float = -inf
    """Its tenant's rate limit allows no claim before this."""
    most_while_blocked: float = inf
    """The most to ask for, because its next rows wait for rows of other flows."""
    look_past: int = 0
    """How many more rows to read, because blocked ones stand at the front of its lines."""

    first_rows: list[Row] = field(default_factory=list)
    """Rows in hand that follow no other row of their key."""
    unstarted: int = 0
    """All rows in hand that are not in flight."""
    in_flight: int = 0
    started: Recent = field(default_factory=Recent)


@dataclass(slots=True)
class Call:
    flow: Flow
    rows: list[Row]
    timeout: float
    started: float
    standing: Standing
    is_probe: bool
    has_expired_rows: bool = False
    alone: bool = False
    """Nothing else is in flight, so if the process dies, this row is to blame."""
    one_by_one: dict[int, Exception | None] = field(default_factory=dict)
    """Results by seq, if the broker refused it whole and each row is published by itself."""
