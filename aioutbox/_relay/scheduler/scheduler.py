"""The scheduler's one door: events come in, and actions go out.

`demand` says what to claim, and `claimed` takes the answer. `next_call` says what to publish, and
`finished` takes the result. `outcomes` says what to settle, and `settled` ends that.
"""

from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import NamedTuple, TypeAlias

from aioutbox._broker import BrokerTraits
from aioutbox._errors import Discard
from aioutbox._relay.scheduler.blocked import deal_with_blocked
from aioutbox._relay.scheduler.breaker import State
from aioutbox._relay.scheduler.failures import Fates, NextDelay, sort_results
from aioutbox._relay.scheduler.flow import Call, Flow
from aioutbox._relay.scheduler.flows import Flows
from aioutbox._relay.scheduler.hand import Hand
from aioutbox._relay.scheduler.head_start import HeadStart
from aioutbox._relay.scheduler.ledger import MEMORY_BYTES, Acknowledged, Batch, Ledger
from aioutbox._relay.scheduler.lessons import Lessons
from aioutbox._relay.scheduler.planner import Planner
from aioutbox._relay.scheduler.shares import Shares, Standing
from aioutbox._relay.settings import Settings
from aioutbox._store.rows import Claimed, Demand, FlowNote, Line, Parking, Returned, Row

Results: TypeAlias = Sequence[Exception | None] | None
"""A call's outcome for each row. None acknowledges."""

# A key whose rows have been in hand for this long gets no more. The rest of its backlog is parked.
_SLOW_CLAIM = 1.0
_MOST_WITH_A_CLAIM = 100
_TROUBLE_WORDS = {
    State.DOWN: "is down",
    State.UNROUTED: "has no route",
    State.THROTTLED: "is throttled",
}


class Holdings(NamedTuple):
    """The claims that a heartbeat must leave alone: those in `keep`, and from `next_token` on."""

    keep: list[int]
    next_token: int
    has_void_claims: bool


class Scheduler:
    def __init__(
        self,
        settings: Settings,
        broker_for: Callable[[str], BrokerTraits],
        next_delay: NextDelay,
        *,
        keeps_timings: bool = False,
    ) -> None:
        self._ledger = ledger = Ledger()
        self._flows = flows = Flows(settings, broker_for)
        self._hand = Hand(flows, ledger)
        self._head_start = HeadStart()
        self._planner = Planner(settings, flows, self._head_start)
        self._lessons = Lessons(flows, ledger)
        self._fates = Fates(ledger, next_delay, bool(settings.give_up_after))
        self._batch_size = settings.batch_size
        self._keeps_timings = keeps_timings
        self._lease_until = -inf
        self._paced_until = -inf
        self._claim_under_way: int | None = None

    @property
    def calls(self) -> int:
        return self._hand.calls

    @property
    def unstarted(self) -> int:
        return self._hand.unstarted

    @property
    def holds_rows(self) -> bool:
        return bool(self._ledger.claims)

    @property
    def is_claiming(self) -> bool:
        return self._claim_under_way is not None

    @property
    def last_token(self) -> int:
        return self._ledger.next_token - 1

    @property
    def oldest_token(self) -> int:
        """Every claim before this one has been settled."""
        return next(iter(self._ledger.claims), self._claim_under_way or self._ledger.next_token)

    @property
    def waiting_flows(self) -> int:
        """How many flows have rows in the database that a claim could take."""
        return sum(len(lane.to_claim.members) for lane in self._flows.lanes)

    @property
    def has_outcomes(self) -> bool:
        return bool(self._ledger.open or self._ledger.settling)

    @property
    def claim_can_pass_outcomes(self) -> bool:
        """They are only acknowledgements that no row waits for, so they need not go first."""
        batch = self._ledger.open
        is_plain = len(batch) == len(batch.done) and not batch.frees_rows
        return is_plain and self._ledger.settling is None

    @property
    def outcomes_can_wait(self) -> bool:
        """They are also so few that a later claim can take them along."""
        return self.claim_can_pass_outcomes and len(self._ledger.open.done) <= _MOST_WITH_A_CLAIM

    def next_rest_end(self, now: float) -> float:
        return self._paced_until if self._paced_until > now else self._flows.next_rest_end

    def is_paced(self, now: float) -> bool:
        """Whether rows wait only for a rate limit."""
        paced = (
            flow for flow in self._flows.busy if max(flow.paced_until, self._paced_until) > now
        )
        return any(flow.cursors and flow.breaker.rest_until <= now for flow in paced)

    def has_lease(self, now: float) -> bool:
        """Nothing starts without it."""
        return now <= self._lease_until

    def has_expired(self, row: Row, now: float) -> bool:
        return self._hand.has_expired(row, now)

    def trouble(self, now: float) -> str | None:
        """The latest failure of a flow that has had no success since."""
        if (flow := next(reversed(self._flows.troubled), None)) is None:
            return None
        what = _TROUBLE_WORDS.get(flow.breaker.state, "fails")
        if self._head_start.last_turn(flow, now) is not None:
            what += ", so other relays go first"
        return f"topic {flow.topic!r} {what}: {flow.breaker.error}"

    def holdings(self) -> Holdings:
        ledger = self._ledger
        keep, next_token = list(ledger.claims), self._claim_under_way or ledger.next_token
        return Holdings(keep, next_token, self.oldest_token < ledger.first_valid)

    def renewed(self, lease_until: float, has_peers: bool) -> None:
        self._lease_until = lease_until
        self._head_start.has_peers = has_peers

    def void_claims(self, now: float) -> None:
        """Give back what has not started, and what a claim that is on its way will bring."""
        self._ledger.first_valid = self._ledger.next_token
        self._hand.shed_all(now)

    def demand(self, now: float) -> Demand:
        ledger, flows = self._ledger, self._flows
        flows.end_rests(now)
        for flow in flows.forget_idle(now):
            if flow.breaker.trouble:
                ledger.open.notes.append(FlowNote(flow.topic, flow.tenant, None))
        self._claim_under_way = ledger.next_token
        ledger.next_token += 1
        free = MEMORY_BYTES - ledger.bytes
        demand = Demand(self._claim_under_way, self._batch_size, free // 2, len(flows.by_name))
        demand.oversize = ledger.oversize is None and free > 0
        for token, claim in ledger.claims.items():
            if token >= ledger.first_valid:
                (demand.slow if now - claim.answered_at > _SLOW_CLAIM else demand.recent).append(
                    token
                )
        if now >= self._paced_until:
            memory = Shares(MEMORY_BYTES)
            for name, held in ledger.bytes_by_flow.items():
                if its_flow := flows.by_name.get(name):
                    memory.add(its_flow.party, its_flow, its_flow.lane.standing, held)
            self._planner.fill(demand, memory, now)
        return demand

    def claim_failed(self) -> None:
        self._claim_under_way = None

    def claimed(self, demand: Demand, answer: Claimed, sent_at: float, now: float) -> Parking:
        """Take a claim's answer, apart from its `more_lines`. Returns the rows to park."""
        flows = self._flows
        self._claim_under_way = None
        self._head_start.observe(answer.top, now)
        self._paced_until = now + answer.paces.get("", -inf)
        leased = self._take(answer, sent_at, now)
        blocked = {flows.get(rows.topic, rows.tenant): rows for rows in answer.blocked}
        changed = dict.fromkeys([*leased, *blocked])
        for line in demand.lines:
            if line.first is not None:
                changed[flow := flows.by_name[line.topic, line.tenant]] = None
                del flow.cursors[line.state]
        unstored = {(note.topic, note.tenant) for note in self._ledger.open.notes if note.rest}
        for topic, tenant, seconds in answer.rests:
            changed[flow := flows.get(topic, tenant)] = None
            # The stored rest may have been shortened. It holds, unless we know of a newer throttle.
            if (topic, tenant) not in unstored:
                flow.breaker.shorten_throttle(now + seconds)
                flow.paced_until = -inf
            self._lessons.told_to_rest(flow, seconds, now)
        changed |= self._move_cursors(answer.lines)
        for flow in changed:
            if flow.tenant and flow.tenant in answer.paces:
                flow.paced_until = now + answer.paces[flow.tenant]
            flows.file(flow, now)

        # The tenant "" stands for the whole subscription's rate limit.
        was_cut_short = "" in answer.paces or answer.rows_met >= demand.rows
        self._planner.rotate({*leased, *blocked}, was_cut_short)
        return deal_with_blocked(blocked, leased, is_flat_out=4 * len(answer.rows) >= demand.rows)

    def found(self, lines: Iterable[Line], now: float) -> None:
        """Take some of a claim's `more_lines`."""
        for flow in self._move_cursors(lines):
            self._flows.file(flow, now)

    def next_call(self, now: float) -> Call | None:
        return self._hand.next_call(now) if now <= self._lease_until else None

    def finished(self, call: Call, results: Results, now: float) -> None:
        if results is None or results.count(None) == len(results):
            done = call.rows
            self._lessons.answered(call, len(done), now)
            self._hand.end_call(call, done, [], now)
        else:
            done = self._finished_with_errors(call, results, now)
        if done:
            batch = self._ledger.open
            batch.done += done
            if not done[-1].fresh:
                batch.frees_rows = True
            if self._keeps_timings:
                batch.calls.append(Acknowledged(done, call.started, now))

    def outcomes(self) -> Batch:
        """The same batch until `settled`, so that one whose answer is lost is sent again."""
        return self._ledger.begin_settle()

    def settled(self) -> None:
        self._ledger.end_settle()

    def _take(self, answer: Claimed, sent_at: float, now: float) -> dict[Flow, int]:
        ledger, rows = self._ledger, answer.rows
        if not rows:
            return {}
        ledger.add(rows, answer.oversize, sent_at, now)
        is_void = rows[0].claim < ledger.first_valid
        # If a row failed while this claim was on its way, the database still saw it as ours.
        # So the claim may have brought later rows of that key, and they must not go first.
        stopped_keys = ledger.open.returned_keys
        if not is_void and not stopped_keys:
            return self._hand.take(rows)
        usable = []
        for row in rows:
            if is_void or row.key_hash in stopped_keys:
                ledger.give_back(Returned(row, "ready" if is_void else "behind"))
            else:
                usable.append(row)
        return self._hand.take(usable)

    def _move_cursors(self, lines: Iterable[Line]) -> dict[Flow, None]:
        moved: dict[Flow, None] = {}
        for topic, tenant, state, first, *_ in lines:
            assert first is not None
            moved[flow := self._flows.get(topic, tenant)] = None
            flow.cursors[state] = min(first, flow.cursors.get(state, first))
        return moved

    def _finished_with_errors(
        self, call: Call, results: Sequence[Exception | None], now: float
    ) -> list[Row]:
        """Returns the rows that were acknowledged."""
        done, failures, unsent = sort_results(call, results)
        if done or any(isinstance(failure.error, Discard) for failure in failures):
            self._lessons.answered(call, len(done) or 1, now)
        self._lessons.failed(call, failures, now)
        ended, given_back = list(done), [back.row for back in unsent]
        for failure in failures:
            for row in failure.rows:
                (given_back if self._fates.decide(call, row, failure, now) else ended).append(row)
        for back in unsent:
            self._ledger.give_back(back)
        self._hand.end_call(call, ended, given_back, now)
        self._flows.file(call.flow, now)
        if call.flow.lane.standing is Standing.HANGING:
            self._hand.shed(call.flow, now)
        return done
