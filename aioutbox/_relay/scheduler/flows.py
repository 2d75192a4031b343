"""The flows that a relay knows: which lane each waits in, which rest, and which to forget."""

import heapq
from collections import OrderedDict
from collections.abc import Callable
from itertools import count
from math import inf

from aioutbox._broker import BrokerTraits, is_router
from aioutbox._relay.scheduler.breaker import State
from aioutbox._relay.scheduler.flow import Flow, Lane, Link
from aioutbox._relay.scheduler.shares import Shares, Standing
from aioutbox._relay.scheduler.window import Window
from aioutbox._relay.settings import DEFAULT_PUBLISH_TIMEOUT, Settings

MEMORY_SECONDS = 120.0
"""How long what was learnt of a flow with no rows is kept. Longer than a record's backoff."""
_MOST_IDLE = 10_000
# The flows that are down share this many probes a second, within these bounds on each one's wait.
_PROBES_A_SECOND = 20
_PROBE_WAITS = 1.0, 50.0
_TENANT_PROBE_WAIT = 300.0


class Flows:
    def __init__(self, settings: Settings, broker_for: Callable[[str], BrokerTraits]) -> None:
        """`broker_for` gives the same object for all topics of one broker."""
        self.by_name: dict[tuple[str, str], Flow] = {}
        self.busy: set[Flow] = set()
        """Those that have unstarted rows, here or in the database, or that rest."""
        self.troubled: dict[Flow, None] = {}
        """Those whose breaker is not sound, in the order of their last failures."""
        self.lanes: list[Lane] = []
        self.lanes_to_start: OrderedDict[Lane, None] = OrderedDict()
        """Those with rows that wait for a slot. They take turns too."""
        self._router_slots = [Shares(settings.concurrency)] if is_router(settings.broker) else []
        self._settings = settings
        self._broker_for = broker_for
        self._links: dict[int, Link] = {}
        self._idle_since: OrderedDict[Flow, float] = OrderedDict()
        self._rest_ends: list[tuple[float, int, Flow]] = []
        self._resting_until: dict[Flow, float] = {}
        self._tie_breaker = count()

    def get(self, topic: str, tenant: str) -> Flow:
        """The caller changes the flow, and then files it."""
        flow = self.by_name.get((topic, tenant))
        if flow is None:
            link = self._link(topic)
            lane, window = link.lanes[Standing.DOUBTFUL], Window(link.timeout)
            flow = self.by_name[topic, tenant] = Flow(
                topic, tenant, tenant or (topic,), lane, window
            )
        return flow

    def file(self, flow: Flow, now: float) -> None:
        """Put a flow where it belongs. Call this after any change to it."""
        lane = flow.lane.link.lanes[flow.breaker.standing(now)]
        if lane is not flow.lane:
            self._place(flow, to_claim=False, to_start=False)
            flow.lane = lane
        rest_end = max(flow.breaker.rest_until, flow.paced_until)
        rests = rest_end > now
        self._place(
            flow,
            to_claim=bool(flow.cursors) and not rests,
            to_start=bool(flow.first_rows) and flow.in_flight + 1 <= flow.window.size,
        )
        if rests and self._resting_until.get(flow) != rest_end:
            self._resting_until[flow] = rest_end
            heapq.heappush(self._rest_ends, (rest_end, next(self._tie_breaker), flow))
        self._idle_since.pop(flow, None)
        if flow.cursors or flow.unstarted or rests:
            self.busy.add(flow)
        else:
            self.busy.discard(flow)
            if not flow.in_flight:
                self._idle_since[flow] = now

    def note_state(self, flow: Flow) -> None:
        self.troubled.pop(flow, None)
        if flow.breaker.state is not State.SOUND:
            self.troubled[flow] = None

    def longest_probe_wait(self, flow: Flow) -> float:
        """A tenant's own destination may be gone for good, so it is probed less and less."""
        if flow.tenant and flow.lane.link.broker.max_per_tenant:
            return _TENANT_PROBE_WAIT
        return min(max(len(self.troubled) / _PROBES_A_SECOND, _PROBE_WAITS[0]), _PROBE_WAITS[1])

    @property
    def next_rest_end(self) -> float:
        return self._rest_ends[0][0] if self._rest_ends else inf

    def end_rests(self, now: float) -> None:
        while self.next_rest_end <= now:
            end, _, flow = heapq.heappop(self._rest_ends)
            if self._resting_until.get(flow) == end:
                del self._resting_until[flow]
                self.file(flow, now)

    def forget_idle(self, now: float) -> list[Flow]:
        forgotten = []
        while self._idle_since:
            flow, since = next(iter(self._idle_since.items()))
            if len(self._idle_since) <= _MOST_IDLE and now < since + MEMORY_SECONDS:
                break
            del self._idle_since[flow], self.by_name[flow.topic, flow.tenant]
            self.troubled.pop(flow, None)
            self._resting_until.pop(flow, None)
            forgotten.append(flow)
        return forgotten

    def _place(self, flow: Flow, *, to_claim: bool, to_start: bool) -> None:
        lane = flow.lane
        lane.to_claim.place(flow, to_claim)
        lane.to_start.place(flow, to_start)
        if lane.to_start.members:
            self.lanes_to_start[lane] = None
        else:
            self.lanes_to_start.pop(lane, None)

    def _link(self, topic: str) -> Link:
        broker, settings = self._broker_for(topic), self._settings
        if (link := self._links.get(id(broker))) is None:
            own = Shares(min(settings.concurrency, broker.max_concurrency or settings.concurrency))
            exact = settings.publish_timeout or broker.publish_timeout
            link = Link(
                broker, [own, *self._router_slots], exact or DEFAULT_PUBLISH_TIMEOUT, not exact
            )
            self._links[id(broker)] = link
            self.lanes += link.lanes
        return link
