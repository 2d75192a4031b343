"""NATS JetStream. Acknowledged means that a stream has stored the message."""

import asyncio
import contextlib
import functools
import json
import re
import time
from collections.abc import Sequence
from datetime import timedelta
from itertools import starmap
from typing import Any, TypeAlias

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
from aioutbox.brokers._settings import check_options, refuse_options, split_url

with needs_extra("nats"):
    from nats.aio.client import Client
    from nats.aio.msg import Msg
    from nats.aio.subscription import Subscription
    from nats.errors import NoServersError

__all__ = ["NatsBroker"]

# Subject, header block and payload.
_Message: TypeAlias = tuple[str, bytes, bytes]

# Subjects that start with "$" are the server's own API: one of them deletes a stream.
_SUBJECT = re.compile(r"(?!\$)(?:(?![*>]\.)[^\x00-\x20\x7f.]+\.)*(?![*>]\Z)[^\x00-\x20\x7f.]+")
_is_subject = functools.lru_cache(maxsize=1024)(_SUBJECT.fullmatch)
# Older servers find their control headers anywhere in the header block, even inside a value.
_RESERVED = _headers.reserved_names("nats-.*", "(?-i:.*Nats-.*|Status|KV-Operation)")
_CONTROL_HEADER = re.compile(r"Nats-[A-Za-z-]{1,60}:")
_TOO_LARGE_CODES = {10054, 10097}
# Spares parsing the usual answer.
_PLAIN_ACK = re.compile(rb'\{"stream":"[^"]+", ?"seq":[1-9]\d*\}')
_DENIED = re.compile(r'permissions violation for publish to "(.*)"', re.I)


class _Client(Client):
    """Discards what is unsent when it closes.

    The client would flush first. On a dead or full socket that raises or hangs before it has
    ended its tasks, closed the socket or called `closed_cb`. Every way of closing leads here.
    """

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        self._pending, self._pending_data_size = [], 0
        # A WebSocket has no such writer.
        if (writer := getattr(self._transport, "_io_writer", None)) and not writer.is_closing():
            writer.transport.abort()
        await super()._close(status, do_cbs)


class _Batch:
    __slots__ = ("answered", "unanswered")

    def __init__(self) -> None:
        self.unanswered = 0
        self.answered = asyncio.Event()


class _Session:
    """A client and an inbox for JetStream's answers.

    `js.publish` does the same exchange, but with a timer and a random token for each message.
    """

    subscription: Subscription

    def __init__(self, client: Client) -> None:
        self.client = client
        self.inbox = ""
        self.sent = 0
        self.waiting: dict[str, tuple[Send[_Message], _Batch]] = {}
        self.last_answer = 0.0
        self.last_error: Exception | None = None

    async def listen(self) -> None:
        self.inbox = f"{self.client.new_inbox()}."
        self.subscription = await self.client.subscribe(f"{self.inbox}*", cb=self._on_answer)

    def take(self, reply: str) -> Send[_Message] | None:
        entry = self.waiting.pop(reply, None)
        if entry is None:
            return None
        send, batch = entry
        batch.unanswered -= 1
        if not batch.unanswered:
            batch.answered.set()
        return send

    def fail_waiting(self, why: str, subject: str | None = None) -> None:
        for reply, (send, _) in list(self.waiting.items()):
            # The client lowers the case of the server's complaints.
            if subject is None or send.message[0].lower() == subject.lower():
                self.take(reply)
                send.fail(TransientError(why))

    async def on_error(self, error: Exception) -> None:
        self.last_error = error
        if denied := _DENIED.search(str(error)):
            self.fail_waiting("NATS does not permit this user to publish the subject.", denied[1])

    async def on_closed(self) -> None:
        self.fail_waiting("The connection to NATS closed before the acknowledgement.")

    async def _on_answer(self, answer: Msg) -> None:
        self.last_answer = time.monotonic()
        send = self.take(answer.subject)
        if send is None:
            return
        if _PLAIN_ACK.fullmatch(answer.data) or not (error := _refusal(send, answer.data)):
            send.succeed()
        else:
            send.fail(error)


class NatsBroker(BatchingBroker[_Session, _Message]):
    """Publishes to the JetStream stream that covers the subject named by the topic.

    `url` is a URL, several of them, or the application's connected client, which is never closed.
    `options` go to `nats.connect`, as in `tls=` or `user_credentials=`.
    """

    _name = "NATS"
    _server_deduplicates = True

    def __init__(
        self,
        url: str | Sequence[str] | Client,
        *,
        ack_timeout: float | timedelta = DEFAULT_ACK_TIMEOUT,
        **options: Any,
    ) -> None:
        super().__init__(ack_timeout)
        self._options = options
        self._borrowed = url if isinstance(url, Client) else None
        if isinstance(url, Client):
            refuse_options(options)
            return
        urls = url.split(",") if isinstance(url, str) else url
        if not isinstance(urls, Sequence) or not urls:
            raise ConfigurationError("NatsBroker needs a URL, a list of URLs or a NATS client.")
        self._servers = [split_url(one, "nats", "tls", "ws", "wss").geturl() for one in urls]
        check_options(Client.connect, options)

    def _encode(self, topic: str, payload: bytes, record: Delivery) -> _Message:
        if not _is_subject(topic):
            raise PermanentError(
                "The topic is not a NATS subject that can be published. Use words joined by "
                "dots, with no spaces, wildcards or leading '$'."
            )
        record_id = str(record.id)
        dedupe_id = _headers.dedupe_id(record) if record.replay else record_id
        lines = f"NATS/1.0\r\nNats-Msg-Id: {dedupe_id}\r\n{_headers.ID}: {record_id}\r\n"
        lines += _content_type_line(record.content_type)
        if record.key is not None:
            key = _headers.percent_encoded(record.key).replace("Nats-", "Nats%2D")
            lines += f"{_headers.KEY}: {key}\r\n"
        if record.headers:
            lines += "".join(
                starmap(_line, _headers.user_headers(record.headers, _RESERVED).items())
            )
        return topic, f"{lines}\r\n".encode(), payload

    async def _connect(self) -> _Session:
        if self._borrowed is not None:
            if not self._borrowed.is_connected:
                raise ConnectionError("the application's client is not connected")
            session = _Session(self._borrowed)
            await session.listen()
            return session
        session = _Session(_Client())
        try:
            await session.client.connect(self._servers, **self._connect_options(session))
            await session.listen()
        except BaseException as error:
            await close_quietly(session.client.close())
            if isinstance(error, NoServersError) and session.last_error is not None:
                raise session.last_error from None
            raise
        return session

    def _connect_options(self, session: _Session) -> dict[str, Any]:
        async def on_error(error: Exception) -> None:
            await session.on_error(error)
            if callback := self._options.get("error_cb"):
                await callback(error)

        async def on_closed() -> None:
            await session.on_closed()
            if callback := self._options.get("closed_cb"):
                await callback()

        # The client's own reconnection would buffer messages, and gives up in the end.
        return {
            **self._options,
            "allow_reconnect": False,
            "max_reconnect_attempts": 1,
            "reconnect_time_wait": 0,
            "pending_size": 0,
            "error_cb": on_error,
            "closed_cb": on_closed,
        }

    def _is_usable(self, connection: _Session) -> bool:
        return connection.client.is_connected

    async def _send(self, connection: _Session, batch: list[Send[_Message]]) -> None:
        client, waiting, progress = connection.client, connection.waiting, _Batch()
        limit = client.max_payload
        replies: list[str] = []
        frames: list[bytes] = []
        try:
            for send in batch:
                subject, headers, payload = send.message
                # The server hangs up on a message that is too large.
                if (size := len(headers) + len(payload)) > limit:
                    send.fail(
                        too_large("NATS", f"{size:,} bytes with headers, max_payload {limit:,}")
                    )
                    continue
                connection.sent += 1
                reply = f"{connection.inbox}{connection.sent}"
                replies.append(reply)
                waiting[reply] = send, progress
                progress.unanswered += 1
                command = f"HPUB {subject} {reply} {len(headers)} {size}\r\n"
                frames += command.encode(), headers, payload, b"\r\n"
            # Not `client.publish`, whose checks and framing take a quarter of a record's time.
            if not client.is_connected:
                raise ConnectionError("the client is not connected")
            await client._send_command(b"".join(frames))
            await client._flush_pending()
            # A full buffer makes the client wait, and there it swallows a cancellation.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError
            while progress.unanswered:
                progress.answered.clear()
                await progress.answered.wait()
        except BaseException:
            for reply in replies:
                waiting.pop(reply, None)
            raise

    def _on_failure(self, connection: _Session) -> None:
        # A subject with a plain subscriber and no stream is never answered, on a sound connection.
        if time.monotonic() - connection.last_answer >= self._ack_timeout:
            self._drop(connection)

    async def _disconnect(self, connection: _Session) -> None:
        await connection.on_closed()
        if self._borrowed is not None:
            await connection.subscription.unsubscribe()
        else:
            await connection.client.close()


def _line(name: str, value: str) -> str:
    _headers.check_line(name, value)
    if _CONTROL_HEADER.search(value):
        raise PermanentError(
            f"The value of header {name!r:.60} spells a NATS control header, which the server "
            "might obey. Encode the value, or move it into the payload."
        )
    return f"{name}: {value.strip()}\r\n"


@functools.lru_cache(maxsize=64)
def _content_type_line(content_type: str) -> str:
    return _line("Content-Type", content_type)


def _refusal(send: Send[_Message], data: bytes) -> PermanentError | TransientError | None:
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
        answer = json.loads(data)
        if error := answer.get("error"):
            if error.get("err_code") in _TOO_LARGE_CODES:
                return too_large("NATS", error["description"])
            return TransientError(f"JetStream refused the record: {error['description']}")
        if answer["stream"] and answer["seq"]:
            return None
    return TransientError(
        f"No JetStream stream answers for the subject {send.message[0]!r}. Create one for it."
    )
