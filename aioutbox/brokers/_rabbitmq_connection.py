"""pika's callbacks as awaitables: a connection, and a channel for each call on it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Self

from pika import spec
from pika.adapters.asyncio_connection import AsyncioConnection
from pika.channel import Channel
from pika.connection import Parameters
from pika.exceptions import ChannelClosedByBroker, NoFreeChannels

from aioutbox import TransientError

Message = tuple[bytes, spec.BasicProperties]


@dataclass(slots=True)
class Answers:
    """What RabbitMQ said about one call's messages. It confirmed those not listed here."""

    unanswered: dict[int, int]
    """Positions, by delivery tag."""
    refused: list[int] = field(default_factory=list)
    """Positions."""
    returned: set[object] = field(default_factory=set)
    """Message ids. A returned message is confirmed too."""
    complaint: str = ""
    """Why the channel closed, which left some messages unanswered."""


class Connection:
    def __init__(self, parameters: Parameters) -> None:
        self.alarm: str | None = None
        """Why RabbitMQ has stopped reading from this connection, if it has."""
        self._idle: list[_Channel] = []
        self._error: BaseException | None = None
        self._opened_or_closed, self._closed = asyncio.Event(), asyncio.Event()
        self._pika = AsyncioConnection(
            parameters,
            on_open_callback=lambda _: self._opened_or_closed.set(),
            on_open_error_callback=self._on_close,
            on_close_callback=self._on_close,
            custom_ioloop=asyncio.get_running_loop(),
        )
        self._pika.add_on_connection_blocked_callback(self._on_blocked)
        self._pika.add_on_connection_unblocked_callback(self._on_unblocked)

    @classmethod
    async def open(cls, parameters: Parameters) -> Self:
        connection = cls(parameters)
        try:
            await connection._opened_or_closed.wait()
        except asyncio.CancelledError:
            _begin_close(connection._pika)
            raise
        if connection._error is not None:
            raise ConnectionError(repr(connection._error))
        return connection

    @property
    def is_open(self) -> bool:
        return self._pika.is_open

    @property
    def frame_max(self) -> int:
        return self._pika.params.frame_max

    async def close(self) -> None:
        """pika cannot cut a connection. One that stays silent ends when its heartbeats fail."""
        _begin_close(self._pika)
        await self._closed.wait()

    async def publish(
        self, exchange: str, routing_key: str, messages: list[Message], *, mandatory: bool
    ) -> Answers:
        """RabbitMQ refuses some messages by closing their channel, so calls never share one."""
        channel = self._take_channel()
        try:
            answers = await channel.publish(exchange, routing_key, messages, mandatory)
        except BaseException:
            channel.close()
            raise
        self._idle.append(channel)
        return answers

    def _take_channel(self) -> "_Channel":
        while self._idle:
            if (channel := self._idle.pop()).is_open:
                return channel
        try:
            return _Channel(self._pika)
        except NoFreeChannels:
            raise TransientError(
                f"All {self._pika.params.channel_max} channels to RabbitMQ are in use. "
                "Raise channel_max."
            ) from None

    def _on_close(self, _connection: object, error: BaseException) -> None:
        self._error, self.alarm = error, None
        self._opened_or_closed.set()
        self._closed.set()

    def _on_blocked(self, _connection: object, frame: Any) -> None:
        self.alarm = frame.method.reason

    def _on_unblocked(self, _connection: object, _frame: object) -> None:
        self.alarm = None


class _Channel:
    """Carries one call at a time."""

    def __init__(self, connection: AsyncioConnection) -> None:
        self._confirming = False
        self._last_tag = 0
        self._answers = Answers({})
        self._error: BaseException | None = None
        self._changed = asyncio.Event()
        self._pika = connection.channel(on_open_callback=self._on_open)
        self._pika.add_on_close_callback(self._on_close)
        self._pika.add_on_return_callback(self._on_return)

    @property
    def is_open(self) -> bool:
        return self._pika.is_open

    def close(self) -> None:
        _begin_close(self._pika)

    async def publish(
        self, exchange: str, routing_key: str, messages: list[Message], mandatory: bool
    ) -> Answers:
        await self._until(lambda: self._confirming)
        if self._error is not None:
            raise ConnectionError(repr(self._error))
        answers = self._answers = Answers({})
        for position, (body, properties) in enumerate(messages):
            self._pika.basic_publish(exchange, routing_key, body, properties, mandatory)
            self._last_tag += 1
            answers.unanswered[self._last_tag] = position
        await self._until(lambda: not answers.unanswered)
        if isinstance(self._error, ChannelClosedByBroker):
            answers.complaint = self._error.reply_text
        elif self._error is not None:
            answers.complaint = f"The connection closed: {self._error!r}"
        return answers

    async def _until(self, is_done: Callable[[], bool]) -> None:
        while self._error is None and not is_done():
            self._changed.clear()
            await self._changed.wait()

    def _on_open(self, _channel: object) -> None:
        self._pika.confirm_delivery(self._on_confirm, self._on_confirming)

    def _on_confirming(self, _frame: object) -> None:
        self._confirming = True
        self._changed.set()

    def _on_confirm(self, frame: Any) -> None:
        unanswered, last = self._answers.unanswered, frame.method.delivery_tag
        tags = takewhile(lambda tag: tag <= last, unanswered) if frame.method.multiple else [last]
        positions = [unanswered.pop(tag) for tag in list(tags) if tag in unanswered]
        if isinstance(frame.method, spec.Basic.Nack):
            self._answers.refused += positions
        if not unanswered:
            self._changed.set()

    def _on_return(
        self, _channel: object, _method: object, properties: spec.BasicProperties, _body: bytes
    ) -> None:
        self._answers.returned.add(properties.message_id)

    def _on_close(self, _channel: object, error: BaseException) -> None:
        self._error = error
        self._changed.set()


def _begin_close(opened: AsyncioConnection | Channel) -> None:
    if not (opened.is_closing or opened.is_closed):
        opened.close()
