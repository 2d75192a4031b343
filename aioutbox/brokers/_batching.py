"""What the adapters share: a lazy connection, and concurrent publishes gathered into batches.

A caller waits on a future and nothing else, so cancelling it never interrupts a connect or
leaves half a message on the wire. Only a batch pays for a task and a timeout.
"""

import asyncio
import contextlib
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Coroutine, Hashable
from datetime import timedelta
from typing import Any, ClassVar, Generic, Self, TypeVar

from aioutbox import ConfigurationError, Delivery, OutboxError, PermanentError, TransientError

Connection = TypeVar("Connection")
Message = TypeVar("Message")

DEFAULT_ACK_TIMEOUT = 10.0
CONNECT_TIMEOUT = 15.0
CLOSE_TIMEOUT = 2.0
_MAX_ABANDONED = 10_000


def reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    name, text = type(error).__name__, str(error)
    return text if name in text else f"{name}: {text}".removesuffix(": ")


def too_large(broker: str, limit: str, *, fixable: bool = True) -> PermanentError:
    way_out = "Raise the limit and requeue it" if fixable else "Send a reference instead"
    return PermanentError(f"The record is too large for {broker} ({limit}). {way_out}.")


class Send(Generic[Message]):
    """One message on its way. It outlives a caller that stops waiting."""

    __slots__ = ("acknowledged", "in_flight", "message", "waiter")

    def __init__(self, message: Message, waiter: asyncio.Future[None]) -> None:
        self.message = message
        self.waiter = waiter
        self.in_flight = False
        self.acknowledged = False

    def succeed(self) -> None:
        self.in_flight = False
        self.acknowledged = True
        del self.message
        if not self.waiter.done():
            self.waiter.set_result(None)

    def fail(self, error: OutboxError) -> None:
        self.in_flight = False
        del self.message
        if not self.waiter.done():
            self.waiter.set_exception(error)


class BatchingBroker(ABC, Generic[Connection, Message]):
    _name: ClassVar[str]
    _batch_size: ClassVar[int] = 256
    _max_batches: float = math.inf
    # Where the server drops repeats, sending again is safe and recovers a lost answer sooner.
    _server_deduplicates: ClassVar[bool] = False

    def __init__(self, ack_timeout: float | timedelta) -> None:
        seconds = ack_timeout.total_seconds() if isinstance(ack_timeout, timedelta) else ack_timeout
        if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
            raise ConfigurationError(
                f"ack_timeout={ack_timeout!r} is not usable. Pass seconds or a timedelta, above 0."
            )
        self._ack_timeout = seconds
        self._connection: Connection | None = None
        self._queue: deque[Send[Message]] = deque()
        self._abandoned: dict[Hashable, Send[Message]] = {}
        self._batches: dict[asyncio.Task[None], list[Send[Message]]] = {}
        self._connecting: asyncio.Task[None] | None = None
        self._closing: set[asyncio.Task[None]] = set()
        self._dispatch_due = False
        self._closed = False

    @abstractmethod
    def _encode(self, topic: str, payload: bytes, record: Delivery) -> Message:
        """Raises `PermanentError` for a record that the broker's protocol cannot carry."""

    @abstractmethod
    async def _connect(self) -> Connection:
        """Leaves nothing open if it fails or is cancelled."""

    @abstractmethod
    async def _send(self, connection: Connection, batch: list[Send[Message]]) -> None:
        """Ends each send once. Raising fails those left, and gives up the connection."""

    @abstractmethod
    async def _disconnect(self, connection: Connection) -> None:
        """Closes what `_connect` opened, and never a client that the application owns."""

    def _is_usable(self, connection: Connection) -> bool:
        return True

    async def __aenter__(self) -> Self:
        self._closed = False
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Fails the publishes still waiting, and disconnects within a deadline."""
        self._closed = True
        self._fail_queue(f"{type(self).__name__} was closed.")
        self._abandoned.clear()
        if self._connection is not None:
            self._drop(self._connection)
        running = [*self._batches, *filter(None, [self._connecting])]
        for task in running:
            task.cancel()
        if tasks := [*running, *self._closing]:
            await asyncio.wait(tasks, timeout=2 * CLOSE_TIMEOUT)

    async def publish(self, topic: str, payload: bytes, *, record: Delivery) -> None:
        """Returns once the broker has acknowledged the record."""
        if self._closed:
            raise TransientError(
                f"{type(self).__name__} was closed. Stop the outbox before its broker."
            )
        # A retry waits for the copy that is already on its way, so an outage piles none up.
        send = self._abandoned.pop(_identity(topic, record), None) if self._abandoned else None
        if send is not None and send.acknowledged:
            return
        if send is not None and send.in_flight:
            send.waiter = asyncio.Future()
        else:
            send = Send(self._encode(topic, payload, record), asyncio.Future())
            self._queue.append(send)
            if not self._dispatch_due:
                self._dispatch_due = True
                asyncio.get_running_loop().call_soon(self._dispatch)
        try:
            await send.waiter
        except asyncio.CancelledError:
            if (send.in_flight or send.acknowledged) and not self._server_deduplicates:
                self._abandoned[_identity(topic, record)] = send
                if len(self._abandoned) > _MAX_ABANDONED:
                    del self._abandoned[next(iter(self._abandoned))]
            raise

    def _dispatch(self) -> None:
        self._dispatch_due = False
        queue = self._queue
        if not queue:
            return
        if self._connection is not None and not self._is_usable(self._connection):
            self._drop(self._connection)
        if self._connection is None:
            if self._connecting is None:
                self._connecting = asyncio.create_task(self._open())
                self._connecting.add_done_callback(self._opened)
            return
        while queue and len(self._batches) < self._max_batches:
            batch: list[Send[Message]] = []
            while queue and len(batch) < self._batch_size:
                send = queue.popleft()
                if not send.waiter.done():
                    send.in_flight = True
                    batch.append(send)
            if batch:
                task = asyncio.create_task(self._run(self._connection, batch))
                self._batches[task] = batch
                task.add_done_callback(self._finished)

    async def _open(self) -> None:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                self._connection = await self._connect()
        except Exception as error:
            self._fail_queue(f"Cannot connect to {self._name}: {reason(error)}")
        if self._closed and self._connection is not None:
            self._drop(self._connection)

    def _opened(self, task: asyncio.Task[None]) -> None:
        self._connecting = None
        if task.cancelled():
            self._fail_queue(f"Connecting to {self._name} was interrupted.")
        self._dispatch()

    async def _run(self, connection: Connection, batch: list[Send[Message]]) -> None:
        deadline = asyncio.timeout(self._ack_timeout)
        try:
            async with deadline:
                await self._send(connection, batch)
        except Exception as error:
            _fail_rest(
                batch,
                f"No answer from {self._name} within ack_timeout={self._ack_timeout:g} s."
                if deadline.expired()
                else f"No acknowledgement from {self._name}: {reason(error)}",
            )
            self._on_failure(connection)

    def _on_failure(self, connection: Connection) -> None:
        self._drop(connection)

    def _finished(self, task: asyncio.Task[None]) -> None:
        # However the batch ended: every retry of a send left in flight would wait for it in vain.
        why = f"The connection to {self._name} closed before the acknowledgement."
        _fail_rest(self._batches.pop(task), why)
        if not self._dispatch_due:
            self._dispatch()

    def _fail_queue(self, why: str) -> None:
        while self._queue:
            self._queue.popleft().fail(TransientError(why))

    def _drop(self, connection: Connection) -> None:
        """Give up a connection with whatever it has buffered. The next publish opens another."""
        if connection is self._connection:
            self._connection = None
            task = asyncio.create_task(close_quietly(self._disconnect(connection)))
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)


async def close_quietly(closing: Coroutine[Any, Any, object]) -> None:
    """A broken client fails or hangs while it closes, and nothing more can be done for it."""
    with contextlib.suppress(Exception):
        async with asyncio.timeout(CLOSE_TIMEOUT):
            await closing


def _identity(topic: str, record: Delivery) -> Hashable:
    return topic, record.id, record.replay, record.created_at


def _fail_rest(batch: list[Send[Message]], why: str) -> None:
    for send in batch:
        if send.in_flight:
            send.fail(TransientError(why))
