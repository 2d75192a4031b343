"""What the adapters share: how they connect, and how a batch goes through a connection.

The caller owns the timeout and ends a call by cancelling it. Nothing here queues or retries.
"""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Self, TypeAlias, TypeVar

from aioutbox import Delivery, OutboxError, PermanentError, TransientError
from aioutbox._errors import first_leaf
from aioutbox._loops import AtLoopEnd, PerLoop
from aioutbox._options import Duration, seconds

Connection = TypeVar("Connection")
Message = TypeVar("Message")
Result: TypeAlias = Exception | None

DEFAULT_ACK_TIMEOUT = 10.0
# Connecting and closing go on without a caller, so they need deadlines of their own.
CONNECT_TIMEOUT = 15.0
CLOSE_TIMEOUT = 2.0


def error_text(error: BaseException) -> str:
    error = first_leaf(error)
    name, text = type(error).__name__, str(error)
    return text if name in text else f"{name}: {text}".removesuffix(": ")


def too_large(broker: str, limit: str, *, fixable: bool = True) -> PermanentError:
    way_out = "Raise the limit and requeue it" if fixable else "Send a reference instead"
    return PermanentError(f"The record is too large for {broker} ({limit}). {way_out}.")


def was_closed(broker: object) -> TransientError:
    return TransientError(f"{type(broker).__name__} was closed. Stop the outbox before its broker.")


def merged(unsent: Mapping[int, Exception], sent: Sequence[Result]) -> Sequence[Result]:
    """Put the results of the sent records and the errors of the unsent ones in the call's order."""
    if not unsent:
        return sent
    rest = iter(sent)
    return [unsent.get(position) or next(rest) for position in range(len(unsent) + len(sent))]


def cancellation_check() -> Callable[[], None]:
    """Return a function that raises if this task has been cancelled in the meantime.

    A client that uses `wait_for`, or catches `CancelledError`, can swallow the caller's timeout.
    """
    task = asyncio.current_task()
    assert task is not None
    earlier = task.cancelling()

    def check() -> None:
        if task.cancelling() > earlier:
            raise asyncio.CancelledError

    return check


async def close_quietly(closing: Coroutine[Any, Any, object]) -> None:
    """Close a client, and give up if it is so broken that closing fails or hangs."""
    with contextlib.suppress(Exception):
        async with asyncio.timeout(CLOSE_TIMEOUT):
            await closing


@dataclass(slots=True)
class _Link(Generic[Connection]):
    connection: Connection
    # Each running call has a timeout with no deadline. Closing the connection makes them expire.
    calls: set[asyncio.Timeout] = field(default_factory=set)
    answered_calls: int = 0


@dataclass(slots=True)
class _LoopState(Generic[Connection]):
    at_loop_end: AtLoopEnd
    link: _Link[Connection] | None = None
    connecting: asyncio.Task[_Link[Connection] | str] | None = None
    closing: set[asyncio.Task[None]] = field(default_factory=set)
    closed: bool = False


class LazyBroker(ABC, Generic[Connection]):
    """Connects on first use, once for each event loop, and again when the connection breaks."""

    _name: ClassVar[str]

    def __init__(self, ack_timeout: Duration) -> None:
        self.publish_timeout = seconds("ack_timeout", ack_timeout)
        self._state: PerLoop[_LoopState[Connection]] = PerLoop(
            lambda: _LoopState(AtLoopEnd(self.aclose))
        )

    @abstractmethod
    async def _connect(self) -> Connection:
        """Leaves nothing open if it fails or is cancelled."""

    @abstractmethod
    async def _disconnect(self, connection: Connection) -> None:
        """Closes what `_connect` opened, and never a client that the application owns."""

    def _is_usable(self, connection: Connection) -> bool:
        return True

    async def __aenter__(self) -> Self:
        self._state.get().closed = False
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Disconnect, within 4 seconds. Publishes that are still waiting fail.

        Leaving `async with broker` does the same. A client or session that you passed in is never
        closed.
        """
        state = self._state.get()
        state.closed = True
        await state.at_loop_end.disarm()
        if state.link is not None:
            self._drop(state.link.connection)
        if state.connecting is not None:
            state.connecting.cancel()
            await asyncio.wait([state.connecting], timeout=CLOSE_TIMEOUT)
        if state.closing:
            await asyncio.wait(state.closing, timeout=2 * CLOSE_TIMEOUT)

    async def _connected(self) -> _Link[Connection]:
        state = self._state.get()
        if state.closed:
            raise was_closed(self)
        if state.link is not None:
            if self._is_usable(state.link.connection):
                return state.link
            self._drop(state.link.connection)
        if state.connecting is None or state.connecting.done():
            await state.at_loop_end.arm()
            state.connecting = asyncio.create_task(self._open())
        connecting = state.connecting
        # Unlike a plain await, this leaves the task running when its caller is cancelled.
        await asyncio.wait([connecting])
        opened = None if connecting.cancelled() else connecting.result()
        if isinstance(opened, str):
            raise TransientError(f"Cannot connect to {self._name}: {opened}")
        if opened is None or opened is not state.link:
            raise TransientError(f"The connection to {self._name} closed as it was opening.")
        return opened

    async def _open(self) -> _Link[Connection] | str:
        """Returns a failure as text, because no caller may be left to catch an exception."""
        state = self._state.get()
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                link = state.link = _Link(await self._connect())
        except Exception as error:
            return error_text(error)
        if state.closed:
            self._drop(link.connection)
        return link

    def _drop(self, connection: Connection) -> None:
        """Gives up a connection, and the calls still on it. The next call opens another."""
        state = self._state.get()
        if state.link is not None and state.link.connection is connection:
            task = asyncio.create_task(self._close(state.link))
            state.link = None
            state.closing.add(task)
            task.add_done_callback(state.closing.discard)

    async def _close(self, link: _Link[Connection]) -> None:
        await close_quietly(self._disconnect(link.connection))
        for scope in link.calls:
            scope.reschedule(0)


class Adapter(LazyBroker[Connection], Generic[Connection, Message]):
    """A broker that sends batches. A subclass encodes each record, and sends the messages."""

    @abstractmethod
    def _encode(self, topic: str, payload: bytes, record: Delivery) -> Message:
        """Raises `PermanentError` for a record that the broker's protocol cannot carry."""

    @abstractmethod
    async def _send(
        self, connection: Connection, topic: str, messages: list[Message]
    ) -> Sequence[Result]:
        """One result for each message, of which there is at least one.

        An `OutboxError` reaches the caller as it is. Any other error is the connection's fault.
        """

    def _on_failure(self, connection: Connection) -> None:
        """Runs when a call raised, or timed out while the connection answered no other call."""
        self._drop(connection)

    async def publish(self, topic: str, payload: bytes, *, record: Delivery) -> None:
        """Send one record, and return once the broker has acknowledged it.

        The call has no timer. If you make it yourself, put `asyncio.timeout` around it.
        """
        (result,) = await self.publish_many(topic, [payload], records=[record])
        if result is not None:
            raise result

    async def publish_many(
        self, topic: str, payloads: Sequence[bytes], *, records: Sequence[Delivery]
    ) -> Sequence[Result]:
        """Return None for each record that the broker acknowledged, and the error for any other.

        This raises if the call failed as a whole. Like `publish`, it has no timer.
        """
        messages: list[Message] = []
        unsent: dict[int, Exception] = {}
        for position, (payload, record) in enumerate(zip(payloads, records, strict=True)):
            try:
                messages.append(self._encode(topic, payload, record))
            except PermanentError as error:
                unsent[position] = error
        return merged(unsent, await self._call(topic, messages) if messages else [])

    async def _call(self, topic: str, messages: list[Message]) -> Sequence[Result]:
        link = await self._connected()
        scope, answered_before = asyncio.timeout(None), link.answered_calls
        try:
            async with scope:
                link.calls.add(scope)
                results = await self._send(link.connection, topic, messages)
        except OutboxError:
            raise
        except asyncio.CancelledError:
            # One topic can hang on a sound connection, which the others still need.
            if link.answered_calls == answered_before:
                self._on_failure(link.connection)
            raise
        except Exception as error:
            self._on_failure(link.connection)
            raise TransientError(
                f"The connection to {self._name} closed before the acknowledgement."
                if scope.expired()
                else f"No acknowledgement from {self._name}: {error_text(error)}"
            ) from None
        finally:
            link.calls.discard(scope)
        link.answered_calls += 1
        return results
