"""The rows that a relay has claimed and not yet published, and which call starts next."""

from collections import Counter, deque
from collections.abc import Iterable
from operator import attrgetter

from aioutbox._relay.scheduler.flow import Call, Flow, Lane
from aioutbox._relay.scheduler.flows import Flows
from aioutbox._relay.scheduler.keys import Keys
from aioutbox._relay.scheduler.ledger import Ledger
from aioutbox._relay.scheduler.shares import Standing
from aioutbox._relay.scheduler.window import LONGEST_TIMEOUT
from aioutbox._store.rows import Returned, ReturnState, Row

_CALL_BYTES = 4 * 1024 * 1024
# After so many relays died while they held a row, it is published alone. SQL's release() agrees.
_SUSPECT_DEATHS = 4

_flow_name = attrgetter("topic", "tenant")


class Hand:
    def __init__(self, flows: Flows, ledger: Ledger) -> None:
        self.calls = 0
        self.unstarted = 0
        self._flows = flows
        self._ledger = ledger
        self._keys = Keys()
        self._suspects: deque[Row] = deque()
        self._on_trial = False

    def take(self, rows: list[Row]) -> dict[Flow, int]:
        """Takes rows in seq order, and returns how many each flow got. The caller files those."""
        by_name = Counter(map(_flow_name, rows))
        counts = {self._flows.get(*name): count for name, count in by_name.items()}
        for flow, count in counts.items():
            flow.unstarted += count
        self.unstarted += len(rows)
        self._line_up(self._keys.add(rows))
        return counts

    def next_call(self, now: float) -> Call | None:
        if self._on_trial:
            return None
        if self._suspects:
            return self._next_trial(now)
        lanes = self._flows.lanes_to_start
        to_try = list(lanes)
        for lane in to_try:
            if flow := self._next_flow(lane, now):
                lane.to_start.send_to_back(flow)
                lanes.move_to_end(lane)
                return self._start(flow, self._batch_of(flow), now)
            if lane.standing is Standing.ANSWERING:
                # Some of its flows may just have been found quiet.
                to_try.append(lane.link.lanes[Standing.QUIET])
        return None

    def end_call(self, call: Call, ended: list[Row], given_back: list[Row], now: float) -> None:
        """The keys of the `ended` rows flow on, and those of the rows `given_back` stop."""
        flow = call.flow
        flow.lane.link.occupy(call, -1)
        flow.in_flight -= len(call.rows)
        self.calls -= 1
        self._on_trial = False
        for row in given_back:
            self._give_back(self._keys.drop(row), "behind", now)
        followers = self._keys.after(ended)
        for each in (flow, *self._line_up(followers)) if followers else (flow,):
            # Most calls change nothing about where their flow belongs.
            if (
                each.lane.standing is not Standing.ANSWERING
                or each not in each.lane.to_start.members
            ):
                self._flows.file(each, now)

    def shed(self, flow: Flow, now: float) -> None:
        """Give back the flow's unstarted keys, which another relay may be able to start."""
        rows, flow.first_rows = flow.first_rows, []
        self._give_back_keys(rows, now)
        self._flows.file(flow, now)

    def shed_all(self, now: float) -> None:
        self._give_back(self._keys.take_all_followers(), "ready", now)
        suspects, self._suspects = self._suspects, deque()
        self._give_back_keys(suspects, now)
        for flow in [flow for flow in self._flows.busy if flow.first_rows]:
            self.shed(flow, now)

    def has_expired(self, row: Row, now: float) -> bool:
        lifetime = row.expires_in
        return lifetime is not None and now >= self._ledger.claims[row.claim].sent_at + lifetime

    def _line_up(self, rows: list[Row]) -> set[Flow]:
        """These rows now follow no other. Returns their flows."""
        by_name, flows = self._flows.by_name, set()
        for row in rows:
            if row.deaths >= _SUSPECT_DEATHS:
                self._suspects.append(row)
            else:
                flows.add(flow := by_name[row.topic, row.tenant])
                flow.first_rows.append(row)
        return flows

    def _next_flow(self, lane: Lane, now: float) -> Flow | None:
        """The first in line that may start a call. A flow that may not loses its turn."""
        line, refused = lane.to_start, 0
        while refused < len(line.members):
            flow = line.first()
            if flow.breaker.rest_until > now:
                self.shed(flow, now)
            elif flow.breaker.standing(now) is not lane.standing:
                self._flows.file(flow, now)
            elif lane.link.admits(flow):
                return flow
            elif lane.link.free_slots(lane.standing) <= 0:
                break
            else:
                line.send_to_back(flow)
                refused += 1
        return None

    def _next_trial(self, now: float) -> Call | None:
        while self._suspects and not self.calls:
            row = self._suspects.popleft()
            if (flow := self._flows.by_name[row.topic, row.tenant]).breaker.rest_until <= now:
                call = self._start(flow, [row], now)
                call.alone = self._on_trial = True
                return call
            self._give_back_keys([row], now)
        return None if self._suspects else self.next_call(now)

    def _batch_of(self, flow: Flow) -> list[Row]:
        broker, first_rows = flow.lane.link.broker, flow.first_rows
        if broker.max_batch == 1 or flow.breaker.only_probes:
            return [first_rows.pop(0)]
        most = min(broker.max_batch, int(flow.window.size) - flow.in_flight)
        rows, room = first_rows[:1], _CALL_BYTES - first_rows[0].size
        for row in first_rows[1:most]:
            if (room := room - row.size) < 0:
                break
            rows.append(row)
        del first_rows[: len(rows)]
        if broker.keeps_order and len(rows) < most:
            rows += self._keys.runs_after(rows, most - len(rows), room, _SUSPECT_DEATHS)
        return rows

    def _start(self, flow: Flow, rows: list[Row], now: float) -> Call:
        link, count, is_probe = flow.lane.link, len(rows), flow.breaker.only_probes
        call = Call(flow, rows, flow.window.timeout, now, flow.lane.standing, is_probe)
        for row in rows:
            if row.timeouts and link.timeout_grows:
                call.timeout = max(
                    call.timeout, min(link.timeout * 2**row.timeouts, LONGEST_TIMEOUT)
                )
            if row.expires_in is not None and self.has_expired(row, now):
                call.has_expired_rows = True
        link.occupy(call, 1)
        link.started.count += count
        flow.started.count += count
        flow.unstarted -= count
        flow.in_flight += count
        self.unstarted -= count
        self.calls += 1
        if is_probe:
            flow.breaker.await_next_probe(self._flows.longest_probe_wait(flow), now)
        if is_probe or not flow.first_rows or flow.in_flight + 1 > flow.window.size:
            self._flows.file(flow, now)
        return call

    def _give_back_keys(self, first_rows: Iterable[Row], now: float) -> None:
        for row in first_rows:
            self._give_back([row], "ready", now)
            self._give_back(self._keys.drop(row), "behind", now)

    def _give_back(self, unstarted: Iterable[Row], state: ReturnState, now: float) -> None:
        for row in unstarted:
            flow = self._flows.by_name[row.topic, row.tenant]
            flow.unstarted -= 1
            self.unstarted -= 1
            self._ledger.give_back(Returned(row, state))
            if not flow.unstarted:
                self._flows.file(flow, now)
