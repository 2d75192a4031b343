"""RabbitMQ. Acknowledged means persistent, mandatory, confirmed and not returned."""

import asyncio
import re
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeAlias, cast
from urllib.parse import parse_qs

from aioutbox import ConfigurationError, Delivery, PermanentError, TransientError
from aioutbox._extras import needs_extra
from aioutbox.brokers import _headers
from aioutbox.brokers._batching import (
    DEFAULT_ACK_TIMEOUT,
    BatchingBroker,
    Send,
    close_quietly,
    too_large,
)
from aioutbox.brokers._settings import refuse_options, split_url

with needs_extra("rabbitmq"):
    import aio_pika
    import aiormq
    from aio_pika.abc import AbstractChannel, AbstractConnection

__all__ = ["RabbitMQBroker"]

# Routing key, payload, properties, and at most how large those are on the wire.
_Message: TypeAlias = tuple[str, bytes, aiormq.spec.Basic.Properties, int]

_RESERVED = _headers.reserved_names(
    "(?-i:B?CC)", "x-(death|(first|last)-death-.*|delivery-count|deduplication-header)"
)
_PERSISTENT = 2
_NO_TAG = 0
# The client cuts longer names short.
_MAX_NAME_BYTES = 128
_ENTRY_BYTES = 6
_MAX_OWN_BYTES = 1500
_SIZE_LIMIT = re.compile(r"message size \d+ is larger than (?:configured )?max size (\d+)")


@dataclass(slots=True)
class _Session:
    connection: AbstractConnection
    channel: AbstractChannel
    wire: aiormq.abc.AbstractChannel
    frame_max: int
    unconfirmed: set[str | None] = field(default_factory=set)


class RabbitMQBroker(BatchingBroker[_Session, _Message]):
    """Publishes to `exchange` (`amq.topic` by default), with the topic as the routing key.

    `url` is a URL, which may end in `?exchange=name`, or the application's aio-pika connection,
    which is never closed. `ssl_context`, `client_properties` and `timeout` go to aio-pika.
    """

    _name = "RabbitMQ"
    # The client confirms each message in a coroutine of its own.
    _batch_size = 1

    def __init__(
        self,
        url: str | AbstractConnection,
        *,
        exchange: str | None = None,
        ack_timeout: float | timedelta = DEFAULT_ACK_TIMEOUT,
        **options: Any,
    ) -> None:
        super().__init__(ack_timeout)
        self._options = options
        self._borrowed = url if isinstance(url, AbstractConnection) else None
        query: dict[str, list[str]] = {}
        if self._borrowed is not None:
            refuse_options(options)
        else:
            parts = split_url(url, "amqp", "amqps")
            self._url, query = parts.geturl(), parse_qs(parts.query, keep_blank_values=True)
            # Given a URL, the client would silently ignore `login=` and the like.
            if ignored := options.keys() - {"ssl_context", "client_properties", "timeout"}:
                raise ConfigurationError(
                    f"RabbitMQBroker has no option {min(ignored)!r}. Credentials and AMQP "
                    "settings go in the URL, as in amqp://user:password@host/vhost?heartbeat=30."
                )
        self._exchange = query.get("exchange", ["amq.topic"])[0] if exchange is None else exchange
        try:
            aiormq.spec.Basic.Publish(exchange=self._exchange)
        except (TypeError, ValueError):
            raise ConfigurationError(
                f"exchange={self._exchange!r:.80} is not the name of an exchange. Pass its name."
            ) from None

    def _encode(self, topic: str, payload: bytes, record: Delivery) -> _Message:
        headers: dict[str, Any] = {}
        size = _MAX_OWN_BYTES
        if record.headers:
            headers = _headers.user_headers(record.headers, _RESERVED)
            for name, value in headers.items():
                if len(name.encode()) > _MAX_NAME_BYTES:
                    raise PermanentError(
                        f"The header name {name!r:.60} is over AMQP's limit of "
                        f"{_MAX_NAME_BYTES} bytes. Shorten it."
                    )
                size += len(name.encode()) + len(value.encode()) + _ENTRY_BYTES
        if record.key is not None:
            headers[_headers.KEY] = record.key
        properties = aiormq.spec.Basic.Properties(
            content_type=record.content_type,
            headers=headers,
            delivery_mode=_PERSISTENT,
            message_id=str(record.id),
            timestamp=record.created_at,
        )
        return topic, payload, properties, size

    async def _connect(self) -> _Session:
        connection = self._borrowed or await aio_pika.connect(self._url, **self._options)
        try:
            channel = await connection.channel(publisher_confirms=True, on_return_raises=True)
            wire = await channel.get_underlay_channel()
        except BaseException:
            if self._borrowed is None:
                await close_quietly(connection.close())
            raise
        return _Session(connection, channel, wire, wire.connection.connection_tune.frame_max)

    def _is_usable(self, connection: _Session) -> bool:
        return not connection.wire.is_closed

    async def _send(self, connection: _Session, batch: list[Send[_Message]]) -> None:
        (send,) = batch
        topic, payload, properties, header_bytes = send.message
        # Headers must fit one frame, or the server closes the connection.
        if 0 < connection.frame_max < header_bytes:
            send.fail(too_large("RabbitMQ", f"headers over frame_max, {connection.frame_max:,}"))
            return
        # The client matches a return by id: of two at once, a returned one would seem confirmed.
        while properties.message_id in connection.unconfirmed:
            await asyncio.sleep(0.005)
        connection.unconfirmed.add(properties.message_id)
        try:
            await connection.wire.basic_publish(
                payload,
                exchange=self._exchange,
                routing_key=topic,
                properties=properties,
                mandatory=True,
                wait=False,  # type: ignore[call-arg]
            )
        except aiormq.PublishError:
            send.fail(
                TransientError(
                    f"No queue is bound to the exchange {self._exchange!r} for the routing key "
                    f"{topic!r}. Bind one."
                )
            )
        except aiormq.DeliveryError:
            send.fail(TransientError("RabbitMQ refused the record: a queue is full or down."))
        except aiormq.ChannelPreconditionFailed as error:
            # Every publish on the channel gets this error, whichever of them caused it.
            limit = _SIZE_LIMIT.search(str(error))
            if limit is None or len(payload) <= int(limit[1]):
                raise
            send.fail(too_large("RabbitMQ", f"max_message_size is {int(limit[1]):,} bytes"))
        except asyncio.CancelledError:
            # The client logs a late return, payload and all, unless it finds a tag for the id.
            tags = cast(aiormq.Channel, connection.wire).message_id_delivery_tag
            tags[str(properties.message_id)] = _NO_TAG
            raise
        else:
            send.succeed()
        finally:
            connection.unconfirmed.discard(properties.message_id)

    async def _disconnect(self, connection: _Session) -> None:
        await (connection.channel if self._borrowed else connection.connection).close()
