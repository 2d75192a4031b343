"""Redis Streams. Acknowledged means that the primary and `replicas` replicas have the entry."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from aioutbox import ConfigurationError, Delivery, PermanentError, TransientError
from aioutbox._extras import needs_extra
from aioutbox._loops import PerLoop
from aioutbox._options import Duration, count
from aioutbox._record import encode_headers
from aioutbox.brokers._adapter import (
    DEFAULT_ACK_TIMEOUT,
    Adapter,
    Result,
    cancellation_check,
    error_text,
    merged,
    too_large,
)
from aioutbox.brokers._settings import refuse_options, split_url

with needs_extra("redis"):
    from redis.asyncio import ConnectionPool, Redis, SentinelConnectionPool
    from redis.asyncio.connection import AbstractConnection
    from redis.exceptions import ResponseError

__all__ = ["RedisBroker"]

# The record's key, its text fields as the script unpacks them, and its payload.
_Message: TypeAlias = tuple[str | None, bytes, bytes]

# A script stops at its first error, which keeps a key's order, and has one answer to parse.
# It gives how many entries it added, how many replicas are online, how many of those still
# report to the primary, and Redis's complaint if there is one.
_ADD_ENTRIES = """
local maxlen, needed, max_lag = ARGV[1], ARGV[2], tonumber(ARGV[3])
local online, reporting = 0, 0
if needed ~= '0' then
    local info = redis.pcall('INFO', 'replication')
    if type(info) ~= 'string' then return {0, 0, 0, 'NOINFO'} end
    for lag in string.gmatch(info, 'state=online,offset=%d+,lag=(%d+)') do
        online = online + 1
        if tonumber(lag) <= max_lag then reporting = reporting + 1 end
    end
    if reporting < (tonumber(needed) or math.min(online, 1)) then
        return {0, online, reporting, ''}
    end
end

local words = {'XADD', KEYS[1], '*'}
if maxlen ~= '' then words = {'XADD', KEYS[1], 'MAXLEN', '~', maxlen, '*'} end
local start, added = #words, 0
for i = 4, #ARGV, 2 do
    local id, content_type, key, tenant, headers = struct.unpack('sssss', ARGV[i])
    words[start + 1], words[start + 2] = 'id', id
    words[start + 3], words[start + 4] = 'content_type', content_type
    local n = start + 4
    if key ~= '' then words[n + 1], words[n + 2], n = 'key', key, n + 2 end
    if tenant ~= '' then words[n + 1], words[n + 2], n = 'tenant', tenant, n + 2 end
    if headers ~= '' then words[n + 1], words[n + 2], n = 'headers', headers, n + 2 end
    words[n + 1], words[n + 2] = 'payload', ARGV[i + 1]
    local answer = redis.pcall(unpack(words, 1, n + 2))
    if type(answer) ~= 'string' then return {added, online, reporting, answer.err} end
    added = added + 1
end
return {added, online, reporting, ''}
"""
_TEXT_FIELDS = 5
# proto-max-bulk-len cannot be set lower.
_ALWAYS_FITS = 1024 * 1024
# A sound replica reports once a second, and Redis counts its lag in whole seconds.
_USUAL_LAG = 2
_MAX_CONNECTIONS = 16


class RedisBroker(Adapter[ConnectionPool, _Message]):
    """Adds each record to the Redis stream that its topic names.

    It needs the extra `redis`, and opens up to 16 connections as it needs them. Redis Cluster is
    not supported.

    Args:
        url: A URL, or your own `redis.asyncio.Redis`, such as Sentinel's `master_for(...)`. For
            Valkey, pass its URL, which may begin with `valkey://` or `valkeys://`.
        maxlen: Each stream is trimmed to about this many entries, whether or not they were read. By
            default nothing is trimmed.
        replicas: How many replicas must have an entry before it counts as delivered. While fewer
            are connected, the records wait. With 0, a failover can lose records. The default is 1
            with Sentinel. Otherwise it is 0 until the primary shows a replica, and then 1 until the
            process restarts.
        ack_timeout: How long the relay waits for an acknowledgement before it retries.
        **options: These are passed to the connection pool of redis-py.
    """

    _name = "Redis"
    keeps_order = True

    def __init__(
        self,
        url: str | Redis,
        *,
        maxlen: int | None = None,
        replicas: int | None = None,
        ack_timeout: Duration = DEFAULT_ACK_TIMEOUT,
        **options: Any,
    ) -> None:
        super().__init__(ack_timeout)
        self._maxlen = None if maxlen is None else count("maxlen", maxlen, most=2**63 - 1)
        self._replicas = None if replicas is None else count("replicas", replicas, least=0)
        self._wait_was_refused = False
        self._borrowed = isinstance(url, Redis)
        if isinstance(url, Redis):
            refuse_options(options)
            self._get_pool: Callable[[], ConnectionPool] = lambda: url.connection_pool
        elif isinstance(url, str):
            self._get_pool = partial(_new_pool, url, options)
        else:
            raise ConfigurationError(
                f"RedisBroker was given a {type(url).__name__}. Pass a URL or a "
                "redis.asyncio.Redis; blocking, cluster and Valkey clients are not supported."
            )
        pool = self._get_pool()
        if replicas is None and isinstance(pool, SentinelConnectionPool):
            self._replicas = 1
        self.max_concurrency = min(_MAX_CONNECTIONS, pool.max_connections)
        # The pool raises when it has no free connection. This makes a call wait instead.
        self._free_connections = PerLoop(partial(asyncio.Semaphore, self.max_concurrency))

    def _encode(self, topic: str, payload: bytes, record: Delivery) -> _Message:
        """Refuses nothing. `_unsendable` does that, because it also keeps each key's order."""
        key, tenant = record.key, record.tenant or ""
        headers = encode_headers(dict(record.headers)) if record.headers else ""
        text = f"{record.id}\0{record.content_type}\0{key or ''}\0{tenant}\0{headers}\0"
        return key, text.encode(), payload

    async def _connect(self) -> ConnectionPool:
        # Open the first connection now, because connecting has a longer deadline than a call.
        pool = self._get_pool()
        try:
            await pool.release(await _take(pool))
        except BaseException:
            await self._disconnect(pool)
            raise
        return pool

    async def _send(
        self, connection: ConnectionPool, topic: str, messages: list[_Message]
    ) -> Sequence[Result]:
        # We hold one connection and bypass the client's commands. The client would send a command
        # again after an error, which makes repeats, and WAIT covers only its connection's writes.
        async with self._free_connections.get():
            raise_if_cancelled = cancellation_check()
            conn = await _take(connection)
            try:
                raise_if_cancelled()
                unsent = await _unsendable(conn, messages)
                fitting = [one for n, one in enumerate(messages) if n not in unsent]
                return merged(unsent, await self._add(conn, topic, fitting) if fitting else [])
            except BaseException:
                # An answer may still be due, or a failover may have moved the primary.
                await conn.disconnect(nowait=True)
                raise
            finally:
                await connection.release(conn)

    async def _add(
        self, conn: AbstractConnection, stream: str, messages: list[_Message]
    ) -> list[Result]:
        needed = "" if self._replicas is None else self._replicas
        settings = self._maxlen or "", needed, max(self.publish_timeout, _USUAL_LAG)
        entries = [part for _, text, payload in messages for part in (text, payload)]
        if self._wait_was_refused:
            # Test WAIT before writing, or each retry would add a copy that we cannot confirm.
            await self._wait(conn, 0)
        try:
            added, online, reporting, complaint = await _ask(
                conn, "EVAL", _ADD_ENTRIES, 1, stream.encode(), *settings, *entries
            )
        except ResponseError as error:
            raise _refusal(error_text(error)) from None
        if online and self._replicas is None:
            self._replicas = 1
        if not added:
            raise _refusal(complaint.decode()) if complaint else self._too_few_replicas(reporting)
        if self._replicas:
            confirmed = await self._wait(conn, self._replicas)
            if confirmed < self._replicas:
                raise self._too_few_replicas(confirmed)
        return [None] * added + [_refusal(complaint.decode()) for _ in messages[added:]]

    async def _wait(self, conn: AbstractConnection, replicas: int) -> int:
        try:
            confirmed: int = await _ask(conn, "WAIT", replicas, 0)
        except ResponseError as error:
            self._wait_was_refused = True
            raise TransientError(
                f"Redis refused WAIT, which confirms its replicas: {_without_arguments(str(error))}"
                ". Allow it, or pass replicas=0 and risk losing records in a failover."
            ) from None
        self._wait_was_refused = False
        return confirmed

    def _too_few_replicas(self, found: int) -> TransientError:
        return TransientError(
            f"Redis has {found} of the {self._replicas} replicas that must store each record. "
            f"Bring a replica back, or pass replicas={found} and risk losing records in a failover."
        )

    async def _disconnect(self, connection: ConnectionPool) -> None:
        if not self._borrowed:
            await connection.disconnect()


def _new_pool(url: str, options: dict[str, Any]) -> ConnectionPool:
    parts = split_url(url, "redis", "rediss", "valkey", "valkeys", "unix")
    url = f"{parts.scheme.replace('valkey', 'redis')}://{parts.netloc}{parts.path}?{parts.query}"
    try:
        # No timeout here, because the relay times the call out.
        pool = ConnectionPool.from_url(url, **{"socket_timeout": None, **options})
        pool.connection_class(**pool.connection_kwargs)
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"Redis cannot use these settings: {error}") from None
    return pool


async def _take(pool: ConnectionPool) -> AbstractConnection:
    try:
        conn: AbstractConnection = await pool.get_connection()  # type: ignore[no-untyped-call]
    except ResponseError as error:
        raise ConnectionError(_without_arguments(str(error))) from None
    return conn


async def _ask(conn: AbstractConnection, *words: Any) -> Any:
    # The client would connect again, and on a new connection WAIT has nothing to wait for.
    if not conn.is_connected:
        raise ConnectionError("the connection was closed")
    raise_if_cancelled = cancellation_check()
    await conn.send_command(*words, check_health=False)
    raise_if_cancelled()
    return await conn.read_response(disable_decoding=True, timeout=math.inf)


async def _unsendable(conn: AbstractConnection, messages: list[_Message]) -> dict[int, Exception]:
    """The errors, by position, of bad records and of the later records of their keys."""
    any_large = any(len(payload) > _ALWAYS_FITS for _, _, payload in messages)
    limit = await _size_limit(conn) if any_large else math.inf
    unsent: dict[int, Exception] = {}
    refused_keys = set()
    for position, (key, text, payload) in enumerate(messages):
        error: Exception
        if key is not None and key in refused_keys:
            error = TransientError("Not sent, because an earlier record of its key was refused.")
        elif text.count(b"\0") != _TEXT_FIELDS:
            error = PermanentError("The key, tenant or content type holds a NUL. Leave it out.")
        elif len(payload) > limit:
            error = too_large("Redis", f"proto-max-bulk-len is {limit:,} bytes")
        else:
            continue
        unsent[position] = error
        refused_keys.add(key)
    return unsent


async def _size_limit(conn: AbstractConnection) -> float:
    """We must ask first: Redis hangs up on an oversized value before we can read its complaint."""
    # Hosted services forbid CONFIG, and leave the limit far above the largest payload.
    with contextlib.suppress(ResponseError):
        if answer := await _ask(conn, "CONFIG", "GET", "proto-max-bulk-len"):
            return int(next(iter(answer.values())) if isinstance(answer, dict) else answer[1])
    return math.inf


def _refusal(complaint: str) -> PermanentError | TransientError:
    if "invalid bulk length" in complaint:
        return too_large("Redis", "over proto-max-bulk-len")
    if complaint == "NOINFO":
        return TransientError(
            "Redis does not let this user run INFO, so its replicas cannot be counted. "
            "Grant +info, or pass replicas=0 if it has none."
        )
    return TransientError(f"Redis refused the record: {_without_arguments(complaint)}")


def _without_arguments(complaint: str) -> str:
    """An unknown command is quoted back with its arguments: a password, or a payload."""
    return complaint.partition(", with args")[0]
