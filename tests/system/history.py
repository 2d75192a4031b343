"""What a run did and saw, as a user could have noted it. Times are on the monotonic clock.

A call takes effect at some moment between its start and its return. So each fact has a span, and
a check relies on the order of two facts only when their spans do not overlap.
"""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from math import inf
from time import monotonic

from aioutbox import Delivery, Record

HOUR = 3600
"""Longer than any run."""


@dataclass
class Span:
    began: float = field(default_factory=monotonic)
    ended: float = inf


@contextmanager
def timed():
    span = Span()
    try:
        yield span
    finally:
        span.ended = monotonic()


@dataclass(eq=False)
class Transaction:
    isolation: str
    began: float = field(default_factory=monotonic)
    commit: Span | None = None
    """None unless it committed."""


@dataclass(eq=False)
class Step:
    """A write, a replace or a cancel in the application's transaction."""

    verb: str
    id: object
    transaction: Transaction
    span: Span
    answer: bool
    record: Record | None = None
    place: int = 0
    """Counts up through a transaction."""
    undone: bool = False
    """Its savepoint was rolled back."""

    @property
    def commit(self):
        return self.transaction.commit

    @property
    def took_effect(self):
        return self.answer and not self.undone and self.commit is not None

    def follows(self, other):
        if self.transaction is other.transaction:
            return self.place > other.place
        return self.span.began > other.commit.ended

    def __str__(self):
        if (record := self.record) is None:
            return str(self.id)
        name = record.payload[:20].decode().rstrip()
        return f"{name} ({record.topic}, {record.tenant}, {record.key})"


@dataclass(eq=False)
class Operation:
    """A call of Admin that changes records: requeue, skip, fail, erase or prune."""

    verb: str
    id: object
    filters: dict
    span: Span
    count: int | None = None
    """None if it raised."""

    def matches(self, write):
        named = self.filters.keys() & {"topic", "tenant", "key"}
        return self.id in (None, write.id) and all(
            getattr(write.record, name) == self.filters[name] for name in named
        )


@dataclass
class Pause:
    subscription: "Subscription | None"
    names: dict
    span: Span
    """From the return of `pause` to the call of `resume`."""


@dataclass
class Change:
    """A call that may have changed a subscription's topics, or given it the history."""

    span: Span
    topics: frozenset
    """What it takes afterwards: topics, and not patterns."""
    since: float | None = None


@dataclass(eq=False)
class Subscription:
    """One that is removed and created again under its name is another."""

    name: str
    retention: object
    give_up_after: float | None
    changes: list[Change] = field(default_factory=list)
    removed: bool = False
    faults: list[Span] = field(default_factory=list)
    """Whatever may make a relay lose an answer, so that the records that it held repeat."""
    abrupt_stops: list[Span] = field(default_factory=list)
    """A publish that is still running at one of these may repeat. One that has ended may not."""

    def terms(self, topic):
        """Each stretch for which it took the topic, as the spans that began and ended it."""
        gained = None
        for change in self.changes:
            if gained is None and topic in change.topics:
                gained = change.span
            elif gained is not None and topic not in change.topics:
                yield gained, change.span
                gained = None
        if gained is not None:
            yield gained, Span(inf, inf)

    def surely_took(self, topic, start, end):
        return any(got.ended <= start and end <= lost.began for got, lost in self.terms(topic))

    def may_have_taken(self, topic, start, end):
        return any(got.began < end and start < lost.ended for got, lost in self.terms(topic))


class Answer(Enum):
    """What a broker told the relay about one record."""

    ACKNOWLEDGED = "acknowledged"
    DISCARDED = "discarded"
    REJECTED = "rejected for good"
    NOT_ACKNOWLEDGED = "not acknowledged"


@dataclass(eq=False)
class Publish:
    """One record in one call of a broker. The records of a call share its span."""

    subscription: Subscription
    topic: str
    payload: bytes
    record: Delivery
    span: Span
    place: int
    answer: Answer = Answer.NOT_ACKNOWLEDGED
    call: int = 0
    """Numbers the calls. An error has its call's number as its code."""
    listed_as: str | None = None
    """What the record's history must call it, if it surely failed."""
    is_ambiguous: bool = False
    """An error behind a discarded record of its key may only mean that the broker stopped there."""
    relay: object = None
    is_hindered: bool = False
    """The broker kept its call waiting."""

    @property
    def is_final(self):
        return self.answer in (Answer.ACKNOWLEDGED, Answer.DISCARDED)


@dataclass
class Round:
    """A stretch in which every relay made a claim. A slow machine makes it longer, and no more."""

    span: Span
    hindered: dict[object, list[Publish]]
    """For each running relay, a record of each call that the broker kept waiting in this round."""


@dataclass
class Limits:
    """Those of each relay. The rates are in records a second, for all relays together."""

    calls: int
    calls_per_tenant: int | None = None
    rate: float | None = None
    tenant_rate: float | None = None


@dataclass
class Reading:
    """What the relays cost PostgreSQL while they delivered a few records."""

    records: int
    statements: int
    buffers: int


class History:
    def __init__(self):
        self.began = monotonic()
        self.steps = []
        self.operations = []
        self.pauses = []
        self.resends = []
        """The subscription and span of each requeue by outcome, and the `replay` of each id that
        was seen to have that outcome just before."""
        self.subscriptions = []
        self.publishes = []
        self.stored = {}
        """What `Admin.get` said of each id at the end."""
        self.mix = []
        """What the seed chose for a run under load, in words."""
        self.limits = None
        self.rounds = []
        self.readings = []
        """A list of readings for each time that the same healthy stream was measured."""
        self._steps_of = defaultdict(list)
        self._writes = {}
        self._publishes_of = defaultdict(list)

    def add_step(self, step):
        step.place = len(self.steps)
        self.steps.append(step)
        self._steps_of[step.id].append(step)
        if step.record is not None:
            self._writes[step.record.payload] = step

    def add_publish(self, publish):
        self.publishes.append(publish)
        self._publishes_of[publish.payload].append(publish)

    @property
    def writes(self):
        """The writes and replaces that took effect."""
        return [write for write in self._writes.values() if write.took_effect]

    def write_of(self, publish):
        """No two writes have the same payload, even if they have the same id."""
        return self._writes.get(publish.payload)

    def steps_of(self, id):
        return self._steps_of[id]

    def publishes_of(self, write, subscription=None):
        found = self._publishes_of[write.record.payload]
        return [publish for publish in found if subscription in (None, publish.subscription)]

    def changes_to(self, write, verb, subscription=None):
        """The calls of Admin that may have changed the record.

        A call finds ids first and changes them later. So it can meet the replacement of a match.
        """
        rivals = [step for step in self.steps_of(write.id) if step.record and step.took_effect]
        return [
            call
            for call in self.operations
            if call.verb == verb
            and call.count != 0
            and call.span.ended > write.commit.began
            and any(map(call.matches, rivals))
            and (not subscription or call.filters.get("subscription") in (None, subscription.name))
        ]
