"""Promise 4: a record whose flow is healthy, and whose key is free, starts within a few claims.

Time is counted in rounds, in each of which every relay made a claim. In a round, each flow is owed
a few of its records, in the order written. A record that was owed must start soon afterwards.
A round does not count for a flow if it was another flow's turn, or if a stated limit applied.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from math import inf
from operator import attrgetter
from typing import NamedTuple

from tests.system.checks import fates
from tests.system.history import Answer, Step

OWED_IN_A_ROUND = 10
PATIENCE = 40
"""The rounds that a record may take once it is owed."""
LARGE = 2**20
"""A flow is owed only one record of this size in a round."""


class Arrival(NamedTuple):
    """A record joins its flow's line."""

    at: float
    write: Step
    is_free: bool
    """No earlier record of its key is still to be acknowledged."""
    started: float


class Debt(NamedTuple):
    arrival: Arrival
    round: int
    deadline: int
    """In rounds that count for its flow."""


def healthy_records_go_on(history):
    rounds = Rounds(history)
    troubled = {
        _flow_of(publish)
        for publish in history.publishes
        if publish.is_hindered or publish.answer is not Answer.ACKNOWLEDGED
    }
    for flow, arrivals in _arrivals(history).items():
        if flow in troubled or not arrivals:
            continue
        if late := _first_late(history, rounds, flow, arrivals):
            write = late.arrival.write
            yield f"{write} was owed in round {late.round}, and waited {PATIENCE} more."


def _flow_of(publish):
    return publish.topic, publish.record.tenant


def _is_large(record):
    return len(record.payload) >= LARGE


def _arrivals(history):
    """Each flow's, in order. The writes of one key must not overlap.

    A record that waits for its key arrives twice, because setting it aside takes a turn too.
    """
    arrivals, key_freed_at = defaultdict(list), {}
    for write in history.writes:
        record, written, publishes = write.record, write.commit.ended, history.publishes_of(write)
        line, freed = arrivals[record.topic, record.tenant], key_freed_at.get(record.key, written)
        if record.key is not None:
            ends = (publish.span.ended for publish in publishes if publish.is_final)
            key_freed_at[record.key] = min(ends, default=inf)
        if not publishes and fates.may_have_ended_unsent(history, write):
            continue
        started = publishes[0].span.began if publishes else inf
        if freed > written:
            line.append(Arrival(written, write, False, started))
        line.append(Arrival(max(written, freed), write, True, started))
    return {flow: deque(sorted(line, key=attrgetter("at"))) for flow, line in arrivals.items()}


def _first_late(history, rounds, flow, arrivals):
    """The first record that waited too long, with the round in which it was owed."""
    line, owed, counted = deque(), deque(), 0
    first = in_line_since = bisect_left(rounds.beginnings, arrivals[0].at)
    for number in range(first, len(history.rounds)):
        span = history.rounds[number].span
        while arrivals and arrivals[0].at <= span.began:
            line.append(arrivals.popleft())
        while owed and owed[0].arrival.started <= span.ended:
            owed.popleft()
        if not (arrivals or line or owed):
            break
        if flow in rounds.served[number] or not (line or owed):
            in_line_since = number
        # Every other flow may go once before this one does.
        elif rounds.longest_unserved[number] <= in_line_since:
            continue
        if not (line or owed) or rounds.is_limited(flow, number):
            continue
        counted += 1
        if owed and counted >= owed[0].deadline:
            return owed[0]
        room = OWED_IN_A_ROUND
        while line and room > 0:
            if (arrival := line.popleft()).started > span.ended:
                room -= OWED_IN_A_ROUND if _is_large(arrival.write.record) else 1
                if arrival.is_free:
                    owed.append(Debt(arrival, number, counted + PATIENCE))
    return None


class Rounds:
    """What happened in each round, and the limits that promise 4 states."""

    def __init__(self, history):
        self.beginnings = [each.span.began for each in history.rounds]
        self.served = [set() for _ in history.rounds]
        """The flows of which a record started."""
        self._history = history
        self._succeeded_at = {}
        self._has_large_records = {
            (write.record.topic, write.record.tenant)
            for write in history.writes
            if _is_large(write.record)
        }
        for publish in history.publishes:
            if number := bisect_left(self.beginnings, publish.span.began):
                self.served[number - 1].add(_flow_of(publish))
            if publish.answer is Answer.ACKNOWLEDGED:
                self._succeeded_at.setdefault(
                    (publish.relay, _flow_of(publish)), publish.span.ended
                )
        self.longest_unserved = []
        """Of the flows that a round served, the earliest round in which one was served before."""
        last_served = {}
        for number, flows in enumerate(self.served):
            rounds_before = (last_served.get(flow, -1) for flow in flows)
            self.longest_unserved.append(min(rounds_before, default=inf))
            last_served |= dict.fromkeys(flows, number)
        self._rate_used_until = self._rate_clocks()

    def is_limited(self, flow, number):
        return (
            self._is_paused(flow, number)
            or self._waits_for_rate(flow, number)
            or any(
                self._waits_for_room(flow, number, relay, calls)
                for relay, calls in self._history.rounds[number].hindered.items()
            )
        )

    def _is_paused(self, flow, number):
        span, names = self._history.rounds[number].span, {"topic": flow[0], "tenant": flow[1]}
        return any(
            pause.names.items() <= names.items()
            and pause.span.began < span.ended
            and span.began < pause.span.ended
            for pause in self._history.pauses
        )

    def _waits_for_room(self, flow, number, relay, calls):
        """Any relay may have claimed the record, so it is enough that one has no room for it."""
        limits, began = self._history.limits, self.beginnings[number]

        def has_succeeded(flow):
            return self._succeeded_at.get((relay, flow), inf) < began

        look_healthy = set(filter(has_succeeded, map(_flow_of, calls)))
        of_tenant = sum(call.record.tenant == flow[1] for call in calls) if flow[1] else 0
        return (
            (bool(calls) and not has_succeeded(flow))
            or len(look_healthy) > limits.calls / 16
            or of_tenant >= (limits.calls_per_tenant or inf)
            or (flow in self._has_large_records and any(map(_is_large, calls)))
        )

    def _waits_for_rate(self, flow, number):
        """While a limit is used up, a round counts only if it gave the rate to other flows."""
        served, began = self.served[number], self.beginnings[number]
        for tenant in {None, flow[1]}:
            if self._rate_used_until[number].get(tenant, 0) > began:
                rivals = {other for other in served if tenant in (None, other[1])}
                if flow in rivals or not rivals:
                    return True
        return False

    def _rate_clocks(self):
        """At the end of each round, when each limit has caught up. None is the subscription's."""
        limits, clocks, by_round = self._history.limits, {}, []
        publishes = deque(self._history.publishes)
        for span in (each.span for each in self._history.rounds):
            clocks = {tenant: until for tenant, until in clocks.items() if until > span.began}
            while publishes and (now := publishes[0].span.began) <= span.ended:
                rates = {publishes.popleft().record.tenant: limits.tenant_rate, None: limits.rate}
                for tenant, rate in rates.items():
                    if rate:
                        clocks[tenant] = max(clocks.get(tenant, now), now) + 1 / rate
            by_round.append(clocks)
        return by_round
