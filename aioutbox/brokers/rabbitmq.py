"""RabbitMQ. Acknowledged means persistent, confirmed and not returned."""

import asyncio
import copy
import re
import ssl
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode

from aioutbox import ConfigurationError, Delivery, PermanentError, ThrottledError, TransientError
from aioutbox._extras import needs_extra
from aioutbox._options import Duration
from aioutbox._record import headers_size
from aioutbox.brokers import _headers
from aioutbox.brokers._adapter import DEFAULT_ACK_TIMEOUT, Adapter, Result, merged, too_large
from aioutbox.brokers._settings import split_url

with needs_extra("rabbitmq"):
    import pika
    from pika.connection import Parameters

    from aioutbox.brokers._rabbitmq_connection import Answers, Connection, Message

__all__ = ["RabbitMQBroker"]

_RESERVED = _headers.reserved_names(
    "(?-i:B?CC)", "x-(death|(first|last)-death-.*|delivery-count|deduplication-header)"
)
_PERSISTENT = 2
_MAX_NAME_BYTES = 128
_MAX_EXCHANGE_BYTES = 255
# What a header takes on the wire, beyond its name and value.
_ENTRY_BYTES = 6
# The most that the adapter's own properties and headers take.
_MAX_OWN_BYTES = 1800
_SIZE_LIMIT = re.compile(r"message size \d+ is larger than (?:configured )?max size (\d+)")
_OWN_SETTINGS = ("exchange", "allow_unrouted")


class RabbitMQBroker(Adapter[Connection, tuple[Message, int]]):
    """Publishes each record to an exchange, with its topic as the routing key.

    It needs the extra `rabbitmq`. On first use it opens one connection, with up to 32 channels. It
    declares no exchange or queue.

    Args:
        url: An `amqps://` URL, or an `amqp://` URL, which sends the password in plain text. Its
            query may hold `exchange`, `allow_unrouted=a.*,b`, and the settings of
            `pika.URLParameters`, such as `heartbeat=30`. For what a URL cannot say, such as logging
            in by certificate, pass `pika.ConnectionParameters` instead.
        exchange: The default is `amq.topic`. With `""`, the topic is the name of a queue.
        allow_unrouted: Topic patterns as in `Router`, such as `["audit.*"]`. A record normally
            waits until a queue is bound for it. If its topic matches, it counts as delivered even
            though no queue took it.
        ack_timeout: How long the relay waits for an acknowledgement before it retries.
        ssl_context: Pass one for a private authority or a client certificate. It needs `amqps://`.
            By default the system's authorities are trusted.
        client_properties: RabbitMQ shows these, as in `{"connection_name": "relay"}`.
        **unknown: Any other option is refused, with advice on where it belongs.
    """

    _name = "RabbitMQ"
    # Each call has a channel of its own.
    max_concurrency = 32

    def __init__(
        self,
        url: str | Parameters,
        *,
        exchange: str | None = None,
        allow_unrouted: str | Sequence[str] | None = None,
        ack_timeout: Duration = DEFAULT_ACK_TIMEOUT,
        ssl_context: ssl.SSLContext | None = None,
        client_properties: dict[str, Any] | None = None,
        **unknown: object,
    ) -> None:
        super().__init__(ack_timeout)
        if unknown:
            raise ConfigurationError(
                f"RabbitMQBroker has no option {min(unknown)!r}. Credentials and AMQP "
                "settings go in the URL, as in amqp://user:password@host/vhost?heartbeat=30."
            )
        parameters, settings = (
            (copy.copy(url), {}) if isinstance(url, Parameters) else read_url(url)
        )
        if ssl_context is not None:
            if parameters.ssl_options is None:
                raise ConfigurationError("ssl_context needs TLS. Begin the URL with amqps://.")
            parameters.ssl_options = pika.SSLOptions(ssl_context)
        if client_properties is not None:
            parameters.client_properties = client_properties
        self._parameters = parameters
        self._exchange = _checked_exchange(
            settings.get("exchange", "amq.topic") if exchange is None else exchange
        )
        self._may_go_unheard = _checked_patterns(
            settings.get("allow_unrouted", ()) if allow_unrouted is None else allow_unrouted
        )

    def _encode(self, topic: str, payload: bytes, record: Delivery) -> tuple[Message, int]:
        """The message, and at most how large its properties are on the wire."""
        headers: dict[str, str] = {}
        size = _MAX_OWN_BYTES
        if record.headers:
            headers = _headers.user_headers(record.headers, _RESERVED)
            for name in headers:
                if len(name.encode()) > _MAX_NAME_BYTES:
                    raise PermanentError(
                        f"The header name {name!r:.60} is over AMQP's limit of "
                        f"{_MAX_NAME_BYTES} bytes. Shorten it."
                    )
            size += headers_size(headers) + _ENTRY_BYTES * len(headers)
        if record.key is not None:
            headers[_headers.KEY] = record.key
        if record.tenant is not None:
            headers[_headers.TENANT] = record.tenant
        properties = pika.BasicProperties(
            content_type=record.content_type,
            headers=headers,
            delivery_mode=_PERSISTENT,
            message_id=str(record.id),
            timestamp=int(record.created_at.timestamp()),
        )
        return (payload, properties), size

    async def _connect(self) -> Connection:
        return await Connection.open(self._parameters)

    def _is_usable(self, connection: Connection) -> bool:
        return connection.is_open

    async def _send(
        self, connection: Connection, topic: str, messages: list[tuple[Message, int]]
    ) -> Sequence[Result]:
        if connection.alarm is not None:
            raise ThrottledError(_blocked(connection.alarm))
        # Properties must fit one frame, or the server closes the connection.
        frame_max = connection.frame_max
        oversized = {
            position: too_large("RabbitMQ", f"headers over frame_max, {frame_max:,}")
            for position, (_, size) in enumerate(messages)
            if size > frame_max
        }
        fitting = [message for message, size in messages if size <= frame_max]
        mandatory = not any(fnmatchcase(topic, pattern) for pattern in self._may_go_unheard)
        try:
            # We keep waiting if an alarm begins. RabbitMQ stores these messages when it ends.
            answers = await connection.publish(self._exchange, topic, fitting, mandatory=mandatory)
        except asyncio.CancelledError as cancelled:
            if connection.alarm is not None:
                cancelled.add_note(_blocked(connection.alarm))
            raise
        return merged(oversized, self._results(topic, fitting, answers))

    def _results(self, topic: str, messages: list[Message], answers: Answers) -> list[Result]:
        results: list[Result] = [None] * len(messages)
        for position in answers.refused:
            results[position] = TransientError(
                "RabbitMQ refused the record: a queue is full or down."
            )
        # The complaint is about the channel, whichever message caused it.
        limit = _SIZE_LIMIT.search(answers.complaint)
        for position in answers.unanswered.values():
            results[position] = (
                too_large("RabbitMQ", f"max_message_size is {int(limit[1]):,} bytes")
                if limit and len(messages[position][0]) > int(limit[1])
                else TransientError(f"No acknowledgement from RabbitMQ: {answers.complaint}")
            )
        if answers.returned:
            for position, (_, properties) in enumerate(messages):
                if properties.message_id in answers.returned:
                    results[position] = TransientError(
                        f"No queue is bound to the exchange {self._exchange!r} for the routing key "
                        f"{topic!r}. Bind one, or list the topic in allow_unrouted if it may go "
                        "unheard."
                    )
        return results

    def _on_failure(self, connection: Connection) -> None:
        # Keep a connection that knows of an alarm. A new one would hear of the alarm only after
        # it had published, which adds a copy of the record.
        if connection.alarm is None:
            self._drop(connection)

    async def _disconnect(self, connection: Connection) -> None:
        await connection.close()


def read_url(url: object) -> tuple[Parameters, dict[str, str]]:
    """pika's part of a URL, and the settings in its query that are ours."""
    parts = split_url(url, "amqp", "amqps")
    query = dict(parse_qsl(parts.query, keep_blank_values=True))
    settings = {name: query.pop(name) for name in _OWN_SETTINGS if name in query}
    try:
        parameters = pika.URLParameters(f"{parts.scheme}://{parts.netloc}/?{urlencode(query)}")
    except Exception:
        # pika's message quotes values, and one may be a password.
        raise ConfigurationError(
            f"A setting in the RabbitMQ URL is unknown or has a bad value: {', '.join(query)}. "
            "Use those of pika.URLParameters, and ssl_context= for certificates."
        ) from None
    # pika would cut the name at a slash, so that "//" gave an empty one.
    parameters.virtual_host = unquote(parts.path[1:]) or "/"
    return parameters, settings


def _checked_exchange(name: object) -> str:
    if not isinstance(name, str) or len(name.encode()) > _MAX_EXCHANGE_BYTES:
        raise ConfigurationError(
            f"exchange={name!r:.80} is not the name of an exchange. Pass its name."
        )
    return name


def _checked_patterns(given: object) -> list[str]:
    patterns = [one.strip() for one in given.split(",")] if isinstance(given, str) else given
    if not isinstance(patterns, list | tuple | set | frozenset) or not all(
        isinstance(pattern, str) for pattern in patterns
    ):
        raise ConfigurationError(
            f'allow_unrouted={given!r:.80} is not usable. Pass topic patterns, as in ["audit.*"].'
        )
    return list(patterns)


def _blocked(alarm: str) -> str:
    return f"RabbitMQ has an alarm and blocks all publishers: {alarm}. Free some, or drain queues."
