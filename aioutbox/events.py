"""The typed events that `hooks` receive. None holds a payload or a credential."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias, runtime_checkable

from aioutbox._broker import Delivery
from aioutbox._topics import DEFAULT_SUBSCRIPTION


@dataclass(frozen=True, slots=True)
class Event:
    """The base of all events. Times are in seconds, and no event holds a payload or a credential.

    Events are not stored, so a crash can lose some. Ignore the types that you do not know.
    """

    subscription: str = field(default=DEFAULT_SUBSCRIPTION, kw_only=True, repr=False)
    """The subscription of the relay that sent the event."""


Hook: TypeAlias = Callable[[Event], Awaitable[object] | object]
"""A function that is called with each `Event`. Pass it as `Outbox(hooks=[...])`.

A plain function runs on the event loop, so it must not block. An async function gets its events in
order from a bounded queue, and each call has 5 seconds. When the queue is full, events are dropped.
A hook that raises never stops the relay. The log and `Outbox.health` report both faults.
"""


@runtime_checkable
class HeaderSource(Protocol):
    """A hook that also adds headers to each record as it is written, such as a trace context."""

    def write_headers(self) -> Mapping[str, str]:
        """Return the headers to add. It is called in the writer's own task or thread."""
        ...


@runtime_checkable
class HandlerWrapper(Protocol):
    """A hook that also surrounds each call of a handler, such as with a span of the trace."""

    def around_handler(self, topic: str, record: Delivery, /) -> AbstractContextManager[object]:
        """Return a context manager, inside which the handler is then called.

        The context manager sees the handler's error, but cannot suppress it. An error that it
        raises itself counts as the handler's.
        """
        ...


@dataclass(frozen=True, slots=True)
class Started(Event):
    """The relay with this name has started."""

    relay: str


@dataclass(frozen=True, slots=True)
class Stopped(Event):
    """The relay with this name has stopped."""

    relay: str


@dataclass(frozen=True, slots=True)
class Claimed(Event):
    """The relay fetched `count` records to publish."""

    count: int


@dataclass(frozen=True, slots=True)
class Idle(Event):
    """The relay has no record to publish, and found none in the database."""

    asleep: bool
    """True if the relay now waits to hear of a commit, and False if it polls."""


@dataclass(frozen=True, slots=True)
class Attempt:
    """One attempt to publish a record, which took `duration` seconds."""

    topic: str
    record: Delivery
    started_at: float
    """Seconds since the epoch, on this machine's clock."""
    duration: float


@dataclass(frozen=True, slots=True)
class Delivered(Event):
    """A batch of records was acknowledged by the broker and is now `DONE`.

    `topics`, `durations` and `lags` each have one item for each record, in the same order. You can
    also iterate over the event to get each record's `Attempt`, which is slower.
    """

    topics: Sequence[str] = field(repr=False)
    durations: Sequence[float] = field(repr=False)
    """How long each publish took."""
    lags: Sequence[float] = field(repr=False)
    """The time until the acknowledgement, from the write, the `deliver_at` or the replay."""
    _attempts: Callable[[], Iterator[Attempt]] = field(repr=False)

    def __len__(self) -> int:
        return len(self.topics)

    def __iter__(self) -> Iterator[Attempt]:
        return self._attempts()


@dataclass(frozen=True, slots=True)
class Retrying(Event):
    """A publish failed, and the record is due again in `wait` seconds."""

    attempt: Attempt
    error: str
    """The error in one line, without credentials."""
    error_type: str
    wait: float


@dataclass(frozen=True, slots=True)
class Failed(Event):
    """A record is now `FAILED`, and holds its key until it is requeued or skipped."""

    attempt: Attempt
    error: str
    error_type: str


@dataclass(frozen=True, slots=True)
class Discarded(Event):
    """A record is `DONE` unsent: the broker raised `Discard`, or the subscription gave up."""

    attempt: Attempt
    reason: str
    code: int | str | None = None
    """The `code` of the broker's error, such as a webhook's HTTP status."""


@dataclass(frozen=True, slots=True)
class Expired(Event):
    """Records are `DONE` unsent, because their `expires_at` or `give_up_after` has passed."""

    count: int
    topic: str
    tenant: str | None = None


@dataclass(frozen=True, slots=True)
class TopicDown(Event):
    """A topic keeps failing for this tenant, so the relay now tries only a record now and then.

    Each relay judges for itself, and sends its own event.
    """

    topic: str
    error: str
    tenant: str | None = None


@dataclass(frozen=True, slots=True)
class TopicUp(Event):
    """A topic that was down for this tenant takes records again."""

    topic: str
    tenant: str | None = None


@dataclass(frozen=True, slots=True)
class Listening(Event):
    """The relay gained or lost the connection on which it hears of commits."""

    active: bool
    """True if it now has that connection. Otherwise the relay polls."""


@dataclass(frozen=True, slots=True)
class TopicBacklog:
    """One topic's part of a `Backlog`. The fields are those of `TopicStats`."""

    subscription: str | None
    topic: str
    condition: str
    pending: int
    failed: int
    lateness: float
    troubled_tenants: int


@dataclass(frozen=True, slots=True)
class Backlog(Event):
    """The whole outbox's state, with fields as in `Stats`.

    It is sent every few seconds, but only if some hook has the attribute `wants_backlog = True`.
    """

    pending: int
    progress: int
    failed: int
    oldest_pending_age: float
    topics_down: int
    lateness: Mapping[str | None, float] = field(default_factory=dict, hash=False)
    """By subscription. The key None is for records that no subscription takes."""
    topics: Sequence[TopicBacklog] = field(default=(), repr=False)


@dataclass(frozen=True, slots=True)
class Pruned(Event):
    """`count` done records passed their retention, and were removed."""

    count: int


@dataclass(frozen=True, slots=True)
class Trouble(Event):
    """The relay's own work raised an error, and the relay will try again.

    `part` names the work, such as "claim" for fetching records or "settle" for storing outcomes.
    """

    part: str
    error: str
