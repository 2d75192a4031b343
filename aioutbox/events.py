"""The typed events that `hooks` receive. None holds a payload or a credential."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias, runtime_checkable

from aioutbox._broker import Delivery
from aioutbox._topics import DEFAULT_SUBSCRIPTION


@dataclass(frozen=True, slots=True)
class Event:
    """The base of all events."""

    subscription: str = field(default=DEFAULT_SUBSCRIPTION, kw_only=True, repr=False)
    """That of the relay which sent the event."""


Hook: TypeAlias = Callable[[Event], Awaitable[object] | object]
"""A function that is called with each event. A plain one runs on the event loop: do not block."""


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
        """Return a context manager, inside which the handler is then called."""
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
    """The relay holds no record and found none to claim."""

    asleep: bool
    """True if it now waits for a wake-up, false if it polls."""


@dataclass(frozen=True, slots=True)
class Attempt:
    """One call of `publish`."""

    topic: str
    record: Delivery
    started_at: float
    """Seconds since the epoch, on this machine's clock."""
    duration: float


@dataclass(frozen=True, slots=True)
class Delivered(Event):
    """A batch of records was acknowledged by the broker and is now `DONE`.

    Iterate for each record's `Attempt`. The parallel columns serve metrics at a lower cost.
    """

    topics: Sequence[str] = field(repr=False)
    durations: Sequence[float] = field(repr=False)
    """Seconds in `publish`."""
    lags: Sequence[float] = field(repr=False)
    """Seconds from the write, or from `deliver_at` or the replay, to the acknowledgement."""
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
    """That of the broker's error, such as a webhook's HTTP status."""


@dataclass(frozen=True, slots=True)
class Expired(Event):
    """Records are `DONE` unsent, because their time was up."""

    count: int
    topic: str
    tenant: str | None = None


@dataclass(frozen=True, slots=True)
class TopicDown(Event):
    """A flow keeps failing, so this relay sends it only probes."""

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
    """The connection for wake-ups came or went. Without it the relay polls."""

    active: bool


@dataclass(frozen=True, slots=True)
class TopicBacklog:
    """One topic's part of a `Backlog`. The fields are those of `admin.TopicStats`."""

    subscription: str | None
    topic: str
    condition: str
    pending: int
    failed: int
    lateness: float
    troubled_tenants: int


@dataclass(frozen=True, slots=True)
class Backlog(Event):
    """The whole outbox's state, every few seconds, if a hook has a true `wants_backlog`."""

    pending: int
    progress: int
    failed: int
    oldest_pending_age: float
    topics_down: int
    lateness: Mapping[str | None, float] = field(default_factory=dict, hash=False)
    """Each subscription's longest wait that is not excused. None is for records that have none."""
    topics: Sequence[TopicBacklog] = field(default=(), repr=False)


@dataclass(frozen=True, slots=True)
class Pruned(Event):
    """`count` done records passed their retention, and were removed."""

    count: int


@dataclass(frozen=True, slots=True)
class Trouble(Event):
    """A part of the relay, such as "claim" or "settle", raised. It will try again."""

    part: str
    error: str
