"""What to claim: of each flow only what it can start soon, so that other relays get the rest.

The relay cannot know which lines are short or empty. So it offers the claim many flows in turn
order, each with a quota, and a total for each lane. The claim walks them until it has the total.
"""

import random
from collections import Counter
from itertools import islice
from math import inf

from aioutbox._relay.scheduler.flow import Flow, Lane
from aioutbox._relay.scheduler.flows import Flows
from aioutbox._relay.scheduler.head_start import HeadStart
from aioutbox._relay.scheduler.shares import Shares, Standing
from aioutbox._relay.scheduler.window import FIRST_WINDOW
from aioutbox._relay.settings import RATE_BURST, Settings
from aioutbox._store.rows import Demand, Line

# A claim can serve flows that are new to the relay only if it is told all that must not be served.
# That saves a light load half its claims, and is done while there are no more than this.
_FEW_FLOWS = 64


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
        """After the claim: the flows that it reached go to the back, and those it served last.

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
        link, standing = lane.link, lane.standing
        free_slots = link.free_slots(standing)
        hand = startable = (free_slots + 1) * link.broker.max_batch
        if standing is not Standing.HANGING:
            hand += min(link.started.at(self._claims), 2 * self._batch_size)
        held: Counter[object] = Counter()
        for flow in lane.to_start.members:
            held[flow.party] += len(flow.first_rows)
        # The rows of a flow that has all the calls it may have are in nobody's way.
        capped = {f for f in lane.to_start.members if free_slots > 0 and not link.admits(f)}
        spare = hand - sum(len(flow.first_rows) for flow in lane.to_start.members - capped)
        # A party may have its equal part of the hand, even if others have filled that.
        part = hand // len(lane.to_claim.parties)
        total = int(min(max(spare, part), self._batch_size, _burst(self._rate)))
        if total <= 0:
            return

        offered = self._offers[lane] = list(islice(lane.to_claim.in_order(lane.reach), lane.reach))
        rooms: dict[Flow, int] = {}
        expected: Counter[object] = Counter()
        for flow in offered:
            may_hold_more = held[flow.party] < part or (spare > 0 and flow not in capped)
            if may_hold_more and memory.admits(flow.party, flow, standing):
                rooms[flow] = self._room_of(flow, startable)
                expected[flow.party] += min(rooms[flow], 1 + flow.started.at(self._claims))
        level = max(_water_level(list(expected.values()), total), FIRST_WINDOW)
        for flow, room in rooms.items():
            if room > 0:
                self._ask(demand, flow, min(room, level) + flow.look_past, now)
                total += flow.look_past
        demand.add_share(total, memory.free(standing) // 2)

    def _room_of(self, flow: Flow, startable: int) -> int:
        if flow.breaker.only_probes:
            return 0 if flow.unstarted else 1
        startable = max(0, min(startable, int(flow.window.size) - flow.in_flight))
        ahead = min(flow.started.at(self._claims), 2 * self._batch_size)
        # Rows that wait for slow keys may fill its hand. It then still looks for other keys.
        looking = min(startable - len(flow.first_rows), FIRST_WINDOW)
        room = max(startable + ahead - flow.unstarted, looking)
        # Rows that piled up for a stalled broker would reach it all at once afterwards.
        burst = _burst(min(self._rate, self._tenant_rate if flow.tenant else inf))
        return int(max(0, min(room, flow.in_step, burst - len(flow.first_rows))))

    def _ask(self, demand: Demand, flow: Flow, quota: int, now: float) -> None:
        last, share = self._head_start.last_turn(flow, now), demand.next_share
        cursors = list(flow.cursors.items())
        quotas = [quota]
        if len(cursors) == 2:
            # Neither line starves the other. Chance decides which goes first, and gets an odd row.
            random.shuffle(cursors)
            quotas = [(quota + 1) // 2, quota // 2]
        if flow.breaker.wants_newest() and (first := flow.cursors.get("fresh")) is not None:
            demand.newest.append(Line(flow.topic, flow.tenant, "fresh", first, last, 1, share))
            quotas = [0] * len(cursors)
        for (state, first), its_quota in zip(cursors, quotas, strict=True):
            demand.lines.append(Line(flow.topic, flow.tenant, state, first, last, its_quota, share))

    def _offer_new_flows(self, demand: Demand, memory: Shares, now: float) -> None:
        flows, total = self._flows, 0
        is_few = len(flows.busy) + len(flows.troubled) <= _FEW_FLOWS
        if is_few and not any(self._head_start.doubts(lane.link, now) for lane in flows.lanes):
            total = int(min(self._concurrency, _burst(self._rate)))
            demand.quota_of_new = min(total, 4 * FIRST_WINDOW)
            for flow in flows.busy.union(flows.troubled):
                demand.lines += (Line(flow.topic, flow.tenant, s, None) for s in ("fresh", "ready"))
        demand.add_share(total, memory.free(Standing.DOUBTFUL) // 2)


def _water_level(wants: list[int], total: int) -> int:
    """The most that any may have, if all get equal parts and share what others leave."""
    for others, want in zip(range(len(wants), 0, -1), sorted(wants), strict=True):
        if want * others > total or others == 1:
            return total // others
        total -= want
    return total


def _burst(rate: float) -> float:
    """The most rows that a rate limit lets one claim lease. Locking more would be in vain."""
    return 2 + rate * RATE_BURST
