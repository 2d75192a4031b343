"""Limits on publishes in flight, for each broker and each topic."""

from collections import deque
from collections.abc import Iterator
from math import inf
from typing import NoReturn

from aioutbox._broker import BrokerTraits, inspect_broker, is_router
from aioutbox._relay.settings import Settings
from aioutbox._store.leases import Row, topic_of

_REMEMBERED_TOPICS = 50_000
# So many timeouts at once mean a slow broker, however wide the window is.
_CROWD = 16
# As a share of the publish timeout.
_QUICK = 0.25


def _without_reserve(slots: int) -> int:
    """Busy topics, and a router's brokers, leave an eighth of a wide window to the others."""
    return slots - slots // 8 if slots >= 64 else slots


class Gate:
    def __init__(self) -> None:
        self.busy = 0
        self.waiting: deque[Row] = deque()
        self.crowding: set[str] = set()
        """Topics that claims leave alone until nothing waits here."""
        self.ok_at = -inf
        self.failures = 0
        """Since `ok_at`."""

    @property
    def room(self) -> int:
        raise NotImplementedError


class BrokerGate(Gate):
    """The window shrinks on timeouts and grows on answers, so a slow broker is not buried."""

    def __init__(self, traits: BrokerTraits, slots: int) -> None:
        super().__init__()
        self.publish = traits.publish
        self.takes_record = traits.takes_record
        self.widest = min(slots, traits.max_concurrency or slots)
        self._resize(self.widest)
        self.ok_started = -inf
        """When the publish that ended at `ok_at` began."""
        self._shrunk_at = -inf
        self._credit = 0.0

    @property
    def room(self) -> int:
        return self.limit - self.busy

    def timed_out(self, started: float, now: float) -> None:
        if self.ok_started > started and self.ok_at - self.ok_started < _QUICK * (now - started):
            return  # A later publish was answered quickly, so the broker has no queue.
        in_flight = self.busy + 1
        # Once for publishes that were in flight together, and not for a few records that hang.
        if started > self._shrunk_at and (in_flight > self.limit / 2 or in_flight >= _CROWD):
            self._shrunk_at = now
            self._resize(max(1, min(in_flight, self.limit) // 2))

    def answered(self, share_of_timeout: float) -> None:
        """Doubles the window each round trip while answers are quick, then adds one."""
        if share_of_timeout < 0.9:
            self._credit += 1 if share_of_timeout < _QUICK else 1 / self.limit
        if self._credit >= 1:
            self._credit = 0
            self._resize(self.limit + 1)

    def _resize(self, limit: int) -> None:
        self.limit = limit
        self.share = _without_reserve(limit)


class TopicGate(Gate):
    def __init__(self, name: str, broker: BrokerGate) -> None:
        super().__init__()
        self.name = name
        self.broker = broker
        self.ailing = False
        """There are failures to forget, or a probe to report, when a publish succeeds."""
        self.probed = False
        self.halted = False
        self.failed_seqs: frozenset[int] = frozenset()
        self.last_error = ""
        self.tolerance = 1
        self.back_at = -inf

    @property
    def room(self) -> int:
        """In the broker's reserve, a topic may have only as many slots as it leaves free."""
        broker = self.broker
        return (
            0
            if self.halted
            else max(broker.share - broker.busy, (broker.room - self.busy + 1) // 2)
        )


class Gates:
    def __init__(self, settings: Settings) -> None:
        self.topics: dict[str, TopicGate] = {}
        self.congested: set[Gate] = set()
        """The gates at which rows wait."""
        self._root = settings.broker
        self._routed = is_router(settings.broker)
        self._slots = settings.concurrency
        self._brokers: dict[int, tuple[object, BrokerGate]] = {}
        self._forget_at = _REMEMBERED_TOPICS

    def of_topic(self, topic: str) -> TopicGate:
        if (gate := self.topics.get(topic)) is not None:
            return gate
        if len(self.topics) >= self._forget_at:
            self._forget_quiet_topics()
        try:
            gate = self.topics[topic] = TopicGate(topic, self._broker_gate(topic))
        except Exception as error:
            gate = TopicGate(topic, _failing_gate(error))
        return gate

    @property
    def narrowest_window(self) -> int:
        return min((gate.limit for _, gate in self._brokers.values()), default=self._slots)

    def has_room_for_another_topic(self) -> bool:
        return self._routed or all(gate.room > 0 for _, gate in self._brokers.values())

    def admit(self, ready: deque[Row]) -> bool:
        """Move waiting rows to `ready` where there is room. True if a topic stopped crowding."""
        relieved = False
        for gate in list(self.congested):
            count = min(gate.room, len(gate.waiting))
            ready.extendleft(reversed([gate.waiting.popleft() for _ in range(count)]))
            if not gate.waiting:
                self.congested.remove(gate)
                relieved = relieved or bool(gate.crowding)
                gate.crowding.clear()
        return relieved

    def mark_crowded(self) -> None:
        for gate in self.congested:
            gate.crowding.update(map(topic_of, gate.waiting))

    def crowded(self) -> Iterator[Gate]:
        return (gate for gate in self.congested if gate.crowding)

    def _broker_gate(self, topic: str) -> BrokerGate:
        broker = self._root
        while is_router(broker):
            broker = broker.broker_for(topic)
        if id(broker) not in self._brokers:
            slots = _without_reserve(self._slots) if self._routed else self._slots
            self._brokers[id(broker)] = broker, BrokerGate(inspect_broker(broker), slots)
        return self._brokers[id(broker)][1]

    def _forget_quiet_topics(self) -> None:
        for name, gate in list(self.topics.items()):
            if not (gate.busy or gate.waiting or gate.probed):
                del self.topics[name]
        self._forget_at = len(self.topics) + _REMEMBERED_TOPICS


def _failing_gate(error: Exception) -> BrokerGate:
    """Stands in for a broker that a router would not give, so that its error is a publish's."""

    async def publish(topic: str, payload: bytes) -> NoReturn:
        raise error

    return BrokerGate(BrokerTraits(publish, False, None), 1)
