"""What to claim: of each flow only what it can start soon, so that other relays get the rest.

The relay cannot know which lines are short or empty. So it offers the claim many flows in turn
order, each with a quota, and a total for each lane. The claim walks them until it has the total.
"""

import random
from collections import Counter
from itertools import islice
from math import inf
from typing import NamedTuple

from aioutbox._relay.scheduler.flow import Flow, Lane
from aioutbox._relay.scheduler.flows import Flows
from aioutbox._relay.scheduler.head_start import HeadStart
from aioutbox._relay.scheduler.shares import Shares, Standing
from aioutbox._relay.scheduler.window import FIRST_WINDOW
from aioutbox._relay.settings import RATE_BURST, Settings
from aioutbox._store.rows import Demand, Line

# Under a light load, a claim that takes the rows that it finds saves a second claim. But it would
# also find rows of flows that are full or resting, so the demand must list every such flow. That is
# done only while there are no more than this.
_FEW_FLOWS = 64


class _Room(NamedTuple):
    """How many more rows a lane may have in hand."""

    startable: int
    """How many its free slots could start now."""
    spare: int
    for_a_party: int
    """An equal part of the lane's hand. A party may have that even if nothing is spare."""
    held: Counter[object]
    """By party."""
    capped: set[Flow]
    """Flows that may start no more calls. Their rows are not subtracted from `spare`."""

    def is_open_to(self, flow: Flow) -> bool:
        is_below_its_part = self.held[flow.party] < self.for_a_party
        return is_below_its_part or (self.spare > 0 and flow not in self.capped)


class Planner:
    def __init__(self, settings: Settings, flows: Flows, head_start: HeadStart) -> None:
        self._flows = flows
        self._head_start = head_start
        self._batch_size = settings.batch_size
        self._rate = settings.rate_limit or inf
        self._tenant_rate = settings.tenant_rate_limit or inf
        self._concurrency = settings.concurrency
        self._claims = 0
        self._offers: dict[Lane, list[Flow]] = {}

    def fill(self, demand: Demand, memory: Shares, now: float) -> None:
        self._claims += 1
        lanes = [lane for lane in self._flows.lanes if lane.to_claim.members]
        # One lane may use up the whole batch, so each goes first in turn.
        first = self._claims % max(1, len(lanes))
        for lane in lanes[first:] + lanes[:first]:
            self._offer(lane, demand, memory, now)
        self._offer_new_flows(demand, memory, now)
        links = {lane.link for lane in self._flows.lanes}
        demand.followers = sum(link.started.at(self._claims) for link in links)

    def rotate(self, served: set[Flow], was_cut_short: bool) -> None:
        """Send the flows that a claim reached to the back, with those that got rows hindmost.

        The next claim is told of twice as many, so it soon gets past any number of empty flows.
        """
        for lane, offered in self._offers.items():
            places = [place for place, flow in enumerate(offered, 1) if flow in served]
            reached = offered[: max(places, default=0 if was_cut_short else len(offered))]
            for flow in sorted(reached, key=served.__contains__):
                lane.to_claim.send_to_back(flow)
            emptied = sum(not flow.cursors for flow in offered[len(reached) :])
            lane.reach = FIRST_WINDOW + min(2 * (len(reached) + emptied), self._batch_size)
        self._offers = {}

    def _offer(self, lane: Lane, demand: Demand, memory: Shares, now: float) -> None:
        """Add a quota for each of the lane's next flows to the demand, and the lane's total."""
        room = self._room_in(lane)
        total = int(min(max(room.spare, room.for_a_party), self._batch_size, _burst(self._rate)))
        if total <= 0:
            return
        offered = self._offers[lane] = list(islice(lane.to_claim.in_order(lane.reach), lane.reach))
        wanted: dict[Flow, int] = {}
        by_party: Counter[object] = Counter()
        for flow in offered:
            if room.is_open_to(flow) and memory.admits(flow.party, flow, lane.standing):
                wanted[flow] = self._rows_wanted_by(flow, room.startable)
                by_party[flow.party] += min(wanted[flow], 1 + flow.started.at(self._claims))
        if lane.standing < Standing.DOUBTFUL:
            equal_part = max(_water_level(list(by_party.values()), total), FIRST_WINDOW)
        else:
            # These flows may fail or hang, so a newcomer must not wait for many rows of each.
            equal_part = max(room.for_a_party, 1)
        for flow, rows in wanted.items():
            if rows > 0:
                self._ask(demand, flow, min(rows, equal_part) + flow.look_past, now)
                total += flow.look_past
        demand.lane_rows.append(total)

    def _room_in(self, lane: Lane) -> _Room:
        """A lane should hold enough for its free slots, and for those that free up meanwhile."""
        link, free_slots = lane.link, lane.link.free_slots(lane.standing)
        # Even with no slot free, one call's rows wait for the next.
        size = startable = (free_slots + 1) * link.broker.max_batch
        if lane.standing is not Standing.HANGING:
            size += min(link.started.at(self._claims), 2 * self._batch_size)
        held: Counter[object] = Counter()
        for flow in lane.to_start.members:
            held[flow.party] += len(flow.first_rows)
        parties = link.parties_with_calls() & held.keys() if free_slots > 0 else ()
        capped = {
            f for party in parties for f in lane.to_start.parties[party] if not link.admits(f)
        }
        spare = size - held.total() + sum(len(flow.first_rows) for flow in capped)
        return _Room(startable, spare, size // len(lane.to_claim.parties), held, capped)

    def _rows_wanted_by(self, flow: Flow, startable: int) -> int:
        if flow.breaker.only_probes:
            return 0 if flow.unstarted else 1
        startable = max(0, min(startable, int(flow.window.size) - flow.in_flight))
        until_next_claim = min(flow.started.at(self._claims), 2 * self._batch_size)
        # Its rows in hand may all wait for slow keys. It then still asks for a few, to find others.
        for_other_keys = min(startable - len(flow.first_rows), FIRST_WINDOW)
        rows = max(startable + until_next_claim - flow.unstarted, for_other_keys)
        # Rows that piled up for a stalled broker would reach it all at once afterwards.
        burst = _burst(min(self._rate, self._tenant_rate if flow.tenant else inf))
        return int(max(0, min(rows, flow.most_while_blocked, burst - len(flow.first_rows))))

    def _ask(self, demand: Demand, flow: Flow, quota: int, now: float) -> None:
        last, lane = self._head_start.last_turn(flow, now), len(demand.lane_rows) + 1
        cursors = list(flow.cursors.items())
        quotas = [quota]
        if len(cursors) == 2:
            # Neither line starves the other. Chance decides which goes first, and gets an odd row.
            random.shuffle(cursors)
            quotas = [(quota + 1) // 2, quota // 2]
        if flow.breaker.flip_probe_end() and (first := flow.cursors.get("fresh")) is not None:
            demand.newest.append(Line(flow.topic, flow.tenant, "fresh", first, last, 1, lane))
            quotas = [0] * len(cursors)
        for (state, first), its_quota in zip(cursors, quotas, strict=True):
            demand.lines.append(Line(flow.topic, flow.tenant, state, first, last, its_quota, lane))

    def _offer_new_flows(self, demand: Demand, memory: Shares, now: float) -> None:
        """Let the claim take rows of flows that it finds by itself, as a last lane."""
        flows, total = self._flows, 0
        if (
            len(flows.busy) + len(flows.troubled) <= _FEW_FLOWS
            and memory.free(Standing.DOUBTFUL) > 0
            and not any(self._head_start.doubts(lane.link, now) for lane in flows.lanes)
        ):
            total = int(min(self._concurrency, _burst(self._rate)))
            demand.quota_of_new = min(total, 4 * FIRST_WINDOW)
            for flow in flows.busy.union(flows.troubled):
                demand.lines += (Line(flow.topic, flow.tenant, s, None) for s in ("fresh", "ready"))
        demand.lane_rows.append(total)


def _water_level(wants: list[int], total: int) -> int:
    """The cap for each party that divides `total` fairly. What one leaves goes to the others."""
    for others, want in zip(range(len(wants), 0, -1), sorted(wants), strict=True):
        if want * others > total or others == 1:
            return total // others
        total -= want
    return total


def _burst(rate: float) -> float:
    """The most rows that a rate limit lets one claim lease. Locking more would be in vain."""
    return 2 + rate * RATE_BURST
