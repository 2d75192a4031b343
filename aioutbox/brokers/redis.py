"""Redis Streams. Acknowledged means that XADD returned the entry's id."""

import contextlib
import json
import math
from datetime import timedelta
from typing import Any

from aioutbox import ConfigurationError, Delivery, PermanentError, TransientError
from aioutbox._extras import needs_extra
from aioutbox.brokers._batching import DEFAULT_ACK_TIMEOUT, BatchingBroker, Send, reason, too_large
from aioutbox.brokers._settings import check_count, refuse_options, split_url

with needs_extra("redis"):
    from redis.asyncio import ConnectionPool, Redis
    from redis.asyncio.connection import AbstractConnection
    from redis.exceptions import ReadOnlyError, ResponseError

__all__ = ["RedisBroker"]

# Every value goes with its length, so none can be read as a command.
_XADD = (
    b"*%d\r\n$4\r\nXADD\r\n$%d\r\n%b\r\n%b$1\r\n*\r\n$2\r\nid\r\n$36\r\n%b\r\n"
    b"$12\r\ncontent_type\r\n$%d\r\n%b\r\n%b$7\r\npayload\r\n$%d\r\n%b\r\n"
)
_XADD_WORDS = 9
_KEY = b"$3\r\nkey\r\n$%d\r\n%b\r\n"
_HEADERS = b"$7\r\nheaders\r\n$%d\r\n%b\r\n"
_MAXLEN = b"$6\r\nMAXLEN\r\n$1\r\n~\r\n$%d\r\n%b\r\n"
# proto-max-bulk-len cannot be set lower.
_ALWAYS_FITS = 1024 * 1024

_encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class RedisBroker(BatchingBroker[ConnectionPool, tuple[bytes, int]]):
    """Adds each record to the stream named by its topic.

    `url` is a URL, or the application's `redis.asyncio.Redis`, which is never closed. `options`
    go to its connection pool. `maxlen` trims each stream to about that many entries, read or not.
    """

    _name = "Redis"
    # Enough for Redis to work on one pipeline while the next is packed.
    _max_batches = 4

    def __init__(
        self,
        url: str | Redis,
        *,
        maxlen: int | None = None,
        ack_timeout: float | timedelta = DEFAULT_ACK_TIMEOUT,
        **options: Any,
    ) -> None:
        super().__init__(ack_timeout)
        self._trim, self._words = b"", _XADD_WORDS
        if maxlen is not None:
            self._trim = _sized(_MAXLEN, str(check_count("maxlen", maxlen)))
            self._words += 3
        self._borrowed = isinstance(url, Redis)
        if isinstance(url, Redis):
            refuse_options(options)
            self._pool = url.connection_pool
        elif isinstance(url, str):
            self._pool = _pool_for(url, options)
        else:
            raise ConfigurationError(
                f"RedisBroker was given a {type(url).__name__}. Pass a URL or a "
                "redis.asyncio.Redis; blocking and cluster clients are not supported."
            )

    def _encode(self, topic: str, payload: bytes, record: Delivery) -> tuple[bytes, int]:
        # The client's own packing takes several times as long as this.
        words, optional = self._words, b""
        if record.key is not None:
            words += 2
            optional = _sized(_KEY, record.key)
        if record.headers:
            words += 2
            optional += _sized(_HEADERS, _encode_json(dict(record.headers)))
        stream, content_type, size = topic.encode(), record.content_type.encode(), len(payload)
        command = _XADD % (
            words,
            len(stream),
            stream,
            self._trim,
            str(record.id).encode(),
            len(content_type),
            content_type,
            optional,
            size,
            payload,
        )
        return command, size

    async def _connect(self) -> ConnectionPool:
        # The first connection is made here, where it has more time than a batch.
        await self._pool.release(await self._pool.get_connection())  # type: ignore[no-untyped-call]
        return self._pool

    async def _send(self, connection: ConnectionPool, batch: list[Send[tuple[bytes, int]]]) -> None:
        # Not `Redis.pipeline`: that sends everything again after an error, which makes repeats.
        link = await connection.get_connection()  # type: ignore[no-untyped-call]
        reusable = False
        try:
            reusable = await _pipeline(link, batch)
        finally:
            try:
                if not reusable:
                    await link.disconnect(nowait=True)
            finally:
                await connection.release(link)

    def _on_failure(self, connection: ConnectionPool) -> None:
        """The failed batch has closed its own connection, and the pool opens another."""

    async def _disconnect(self, connection: ConnectionPool) -> None:
        if not self._borrowed:
            await connection.disconnect()


def _sized(template: bytes, text: str) -> bytes:
    value = text.encode()
    return template % (len(value), value)


def _pool_for(url: str, options: dict[str, Any]) -> ConnectionPool:
    parts = split_url(url, "redis", "rediss", "unix")
    url = f"{parts.scheme}://{parts.netloc}{parts.path}?{parts.query}"
    try:
        # `ack_timeout` is the one deadline.
        pool = ConnectionPool.from_url(url, **{"socket_timeout": None, **options})
        pool.connection_class(**pool.connection_kwargs)
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"Redis cannot use these settings: {error}") from None
    return pool


async def _pipeline(link: AbstractConnection, batch: list[Send[tuple[bytes, int]]]) -> bool:
    """Sends the batch and reads each answer. Returns whether the connection may be used again."""
    commands = b"".join([send.message[0] for send in batch])
    if len(commands) > _ALWAYS_FITS and any(send.message[1] > _ALWAYS_FITS for send in batch):
        batch = await _without_oversized(link, batch)
        commands = b"".join([send.message[0] for send in batch])
    if batch:
        await link.send_packed_command(commands)
    reusable = True
    for send in batch:
        try:
            await link.read_response(disable_decoding=True, timeout=math.inf)
        except ResponseError as error:
            # After a failover the name may lead to the new primary.
            reusable &= not isinstance(error, ReadOnlyError)
            send.fail(_refusal(error))
        else:
            send.succeed()
    return reusable


async def _without_oversized(
    link: AbstractConnection, batch: list[Send[tuple[bytes, int]]]
) -> list[Send[tuple[bytes, int]]]:
    """Redis hangs up on an oversized value, often before its complaint can be read."""
    limit = math.inf
    # Hosted services forbid CONFIG, and leave the limit far above the largest payload.
    with contextlib.suppress(ResponseError):
        await link.send_command("CONFIG", "GET", "proto-max-bulk-len")
        if answer := await link.read_response():
            limit = int(next(iter(answer.values())) if isinstance(answer, dict) else answer[1])
    for send in batch:
        if send.message[1] > limit:
            send.fail(too_large("Redis", f"proto-max-bulk-len is {limit:,} bytes"))
    return [send for send in batch if send.in_flight]


def _refusal(error: ResponseError) -> PermanentError | TransientError:
    if "invalid bulk length" in str(error):
        return too_large("Redis", "over proto-max-bulk-len")
    # An unknown command is quoted back with its arguments.
    return TransientError(f"Redis refused the record: {reason(error).partition(', with args')[0]}")
