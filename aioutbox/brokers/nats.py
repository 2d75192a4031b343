"""NATS JetStream. Acknowledged means that a stream has accepted the message."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from aioutbox import ConfigurationError, Delivery, PermanentError
from aioutbox._extras import needs_extra
from aioutbox._options import Duration
from aioutbox.brokers import _headers
from aioutbox.brokers._adapter import DEFAULT_ACK_TIMEOUT, Adapter, Result, close_quietly
from aioutbox.brokers._settings import check_options, refuse_options, split_url

with needs_extra("nats"):
    from nats.aio.client import Client
    from nats.errors import NoServersError

    from aioutbox.brokers._nats_session import Message, Session

__all__ = ["NatsBroker"]

# Subjects that start with "$" are the server's own API: one of them deletes a stream.
_SUBJECT = re.compile(r"(?!\$)(?:(?![*>]\.)[^\s\x00-\x20\x7f.]+\.)*(?![*>]\Z)[^\s\x00-\x20\x7f.]+")
_is_subject = functools.lru_cache(maxsize=1024)(_SUBJECT.fullmatch)
# Older servers find their control headers anywhere in the header block, even inside a value.
_RESERVED = _headers.reserved_names("nats-.*", "(?-i:.*Nats-.*|Status|KV-Operation)")
_CONTROL_HEADER = re.compile(r"Nats-[A-Za-z-]{1,60}:")
# What the client puts round the headers, and round each of them. The server's limit counts both.
_BLOCK_BYTES = len("NATS/1.0\r\n\r\n")
_LINE_BYTES = len(": \r\n")


class NatsBroker(Adapter[Session, Message]):
    """Publishes each record to JetStream, with its topic as the subject.

    It needs the extra `nats`, and connects on first use. Records wait until a stream covers their
    subject.

    Args:
        url: A URL, several URLs in a list or with commas between them, or your own connected
            client.
        ack_timeout: How long the relay waits for an acknowledgement before it retries.
        **options: These are passed to `nats.connect`, as in `tls=`, `user_credentials=` or
            `inbox_prefix=`. Options for reconnecting have no effect, because the adapter reconnects
            by itself.
    """

    _name = "NATS"

    def __init__(
        self,
        url: str | Sequence[str] | Client,
        *,
        ack_timeout: Duration = DEFAULT_ACK_TIMEOUT,
        **options: Any,
    ) -> None:
        super().__init__(ack_timeout)
        self._options = options
        self._previous: Session | None = None
        self._borrowed = url if isinstance(url, Client) else None
        if isinstance(url, Client):
            refuse_options(options)
            return
        urls = url.split(",") if isinstance(url, str) else url
        if not isinstance(urls, Sequence) or not urls:
            raise ConfigurationError("NatsBroker needs a URL, a list of URLs or a NATS client.")
        self._servers = [split_url(one, "nats", "tls", "ws", "wss").geturl() for one in urls]
        check_options(Client.connect, options)

    def _encode(self, topic: str, payload: bytes, record: Delivery) -> Message:
        if not _is_subject(topic):
            raise PermanentError(
                "The topic is not a NATS subject that can be published. Use words joined by "
                "dots, with no spaces, wildcards or leading '$'."
            )
        record_id = str(record.id)
        headers = {
            "Nats-Msg-Id": _headers.dedupe_id(record) if record.replay else record_id,
            _headers.ID: record_id,
            "Content-Type": _content_type(record.content_type),
        }
        if record.key is not None:
            headers[_headers.KEY] = _escaped(record.key)
        if record.tenant is not None:
            headers[_headers.TENANT] = _escaped(record.tenant)
        if record.headers:
            for name, value in _headers.user_headers(record.headers, _RESERVED).items():
                headers[name] = _checked(name, value)
        text = "".join([*headers, *headers.values()]).encode()
        size = _BLOCK_BYTES + _LINE_BYTES * len(headers) + len(text) + len(payload)
        return size, headers, payload

    async def _connect(self) -> Session:
        session = Session(self._borrowed or Client(), self._previous)
        try:
            if self._borrowed is None:
                await session.client.connect(self._servers, **self._connect_options(session))
            await session.listen()
        except BaseException as error:
            await close_quietly(self._disconnect(session))
            if isinstance(error, NoServersError) and session.last_error is not None:
                raise session.last_error from None
            raise
        self._previous = session
        return session

    def _connect_options(self, session: Session) -> dict[str, Any]:
        async def on_error(error: Exception) -> None:
            session.hear(error)
            if callback := self._options.get("error_cb"):
                await callback(error)

        # The client's own reconnection would buffer messages, and gives up in the end.
        return {
            **self._options,
            "allow_reconnect": False,
            "max_reconnect_attempts": 1,
            "reconnect_time_wait": 0,
            "pending_size": 0,
            "error_cb": on_error,
        }

    def _is_usable(self, connection: Session) -> bool:
        return connection.check()

    async def _send(
        self, connection: Session, topic: str, messages: list[Message]
    ) -> Sequence[Result]:
        return await connection.publish(topic, messages)

    async def _disconnect(self, connection: Session) -> None:
        connection.end()
        if self._borrowed is None:
            await connection.client.close()
        elif connection.subscription is not None:
            await connection.subscription.unsubscribe()


def _escaped(text: str) -> str:
    return _headers.percent_encoded(text).replace("Nats-", "Nats%2D")


def _checked(name: str, value: str) -> str:
    _headers.check_line(name, value)
    if _CONTROL_HEADER.search(value):
        raise PermanentError(
            f"The value of header {name!r:.60} spells a NATS control header, which the server "
            "might obey. Encode the value, or move it into the payload."
        )
    return value.strip()


@functools.lru_cache(maxsize=64)
def _content_type(value: str) -> str:
    return _checked("Content-Type", value)
