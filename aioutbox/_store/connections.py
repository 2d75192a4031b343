"""Where connections come from: the application's pool, or a URL."""

import asyncio
import re
import ssl
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias, TypeVar, runtime_checkable

import asyncpg

from aioutbox._errors import ConfigurationError, DatabaseUnavailableError
from aioutbox._loops import PerLoop
from aioutbox._redact import describe
from aioutbox._store.backoff import Backoff
from aioutbox._store.dsn import ENCODING_ADVICE, Address, Host, read_url
from aioutbox._store.own_pool import OwnPool, Seat
from aioutbox._store.sql import template
from aioutbox._transient import is_transient

if TYPE_CHECKING:
    Pool: TypeAlias = asyncpg.Pool[Any]
    Connection: TypeAlias = asyncpg.Connection[Any] | asyncpg.pool.PoolConnectionProxy[Any]
else:
    Pool, Connection = asyncpg.Pool, asyncpg.Connection

T = TypeVar("T")
Access: TypeAlias = Callable[[], AbstractAsyncContextManager[object]]
"""Waits until the listening connection is free, and holds it for the block."""

CONNECT_TIMEOUT = 5.0
_RELEASE_TIMEOUT = 1.0
# How PostgreSQL and PgBouncer each refuse a setting that they do not know.
_UNKNOWN_SETTING = re.compile(
    r'(?:unrecognized configuration|unsupported startup) parameter:? "?([\w.-]+)'
)


@runtime_checkable
class EngineUrl(Protocol):
    """SQLAlchemy's `engine.url`."""

    def render_as_string(self, hide_password: bool = ...) -> str: ...


class NoFreeConnectionError(DatabaseUnavailableError):
    pass


class Source(Protocol):
    def lend(
        self, patience: float | None, *, vital: bool
    ) -> AbstractAsyncContextManager[Connection]:
        """Lend a connection for the block, or raise if none comes within `patience` seconds.

        A statement is `vital` if delivery depends on it. It does not queue behind the others.
        """

    def can_dedicate(self) -> bool: ...

    def dedicated(self) -> AbstractAsyncContextManager[tuple[Connection, Access]]:
        """Give a connection to listen on. Closing it afterwards releases its session's locks.

        If these connections keep failing, the pause before each new one grows.
        """

    def distrust(self, connection: Connection) -> None:
        """Replace a connection that was silent or refused a write, as after a failover."""

    def kept_open(self) -> AbstractContextManager[None]:
        """Keep our own connections open during the block. Otherwise each use closes them."""


def source_for(name: str, database: object) -> Source:
    if isinstance(database, asyncpg.Pool):
        return BorrowedPool(database)
    if isinstance(database, EngineUrl):
        database = database.render_as_string(hide_password=False)
    if isinstance(database, str):
        return OwnConnections(name, read_url(name, database))
    raise ConfigurationError(
        f"{name} is a {type(database).__name__}. Pass an asyncpg.Pool or a postgresql:// URL; "
        "for a SQLAlchemy engine, engine.url."
    )


def is_closed(connection: Connection) -> bool:
    try:
        return connection.is_closed()
    except asyncpg.InterfaceError:  # A pool has already taken it back, because it died.
        return True


def terminate(connection: Connection) -> None:
    with suppress(asyncpg.InterfaceError):
        connection.terminate()


async def is_behind_pooler(connection: Connection) -> bool:
    """A pooler makes up the process id that it gives to its clients."""
    return bool(await _ask(connection, "backend_pid") != connection.get_server_pid())


async def _ask(connection: Connection, name: str) -> object:
    # The statement has no name, because a pooler may not keep named statements.
    return await (await connection.prepare(template(name), name="")).fetchval()


async def _within(patience: float, connect: Callable[[], Awaitable[T]]) -> T:
    try:
        async with asyncio.timeout(patience):
            return await connect()
    except TimeoutError:
        raise NoFreeConnectionError(
            f"No connection to PostgreSQL within {patience:g} s: "
            "the server does not answer, or the pool is exhausted."
        ) from None
    except asyncpg.TooManyConnectionsError as error:
        raise NoFreeConnectionError(f"PostgreSQL has no connection to spare: {error}") from error


@asynccontextmanager
async def _paced(backoff: Backoff) -> AsyncIterator[None]:
    await backoff.wait()
    try:
        yield
    except Exception:
        backoff.begin_pause()
        raise


class BorrowedPool:
    # Several outboxes may share a pool, so the listeners are counted for each pool.
    _dedicated: ClassVar[Counter[int]] = Counter()

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._loop: asyncio.AbstractEventLoop | None = None
        self._replacements, self._dedications = Backoff(), Backoff()

    @asynccontextmanager
    async def lend(self, patience: float | None, *, vital: bool) -> AsyncIterator[Connection]:
        loop = asyncio.get_running_loop()
        self._loop = self._loop or loop
        if loop is not self._loop:
            raise ConfigurationError(
                "The pool belongs to another event loop. Pass the database's URL, which works in "
                "every loop, or make the pool inside the same asyncio.run."
            )
        connection = await _within(patience or CONNECT_TIMEOUT, self._pool.acquire)
        try:
            yield connection
        finally:
            # If the reset fails, the pool closes the connection; the statement still succeeded.
            with suppress(Exception):
                await self._pool.release(connection, timeout=_RELEASE_TIMEOUT)

    def can_dedicate(self) -> bool:
        """Listeners leave more than half of the pool to the application and to statements."""
        return 2 * (self._dedicated[id(self._pool)] + 1) < self._pool.get_max_size()

    @asynccontextmanager
    async def dedicated(self) -> AsyncIterator[tuple[Connection, Access]]:
        self._dedicated.update([id(self._pool)])
        try:
            async with _paced(self._dedications), self.lend(None, vital=True) as connection:
                lock = asyncio.Lock()
                try:
                    yield connection, lambda: lock
                finally:
                    terminate(connection)
        finally:
            self._dedicated.subtract([id(self._pool)])

    def distrust(self, connection: Connection) -> None:
        # The pool's other connections stay, because the application may still read through them.
        if self._replacements.begin_pause():
            terminate(connection)

    def kept_open(self) -> AbstractContextManager[None]:
        return nullcontext()


class OwnConnections:
    """Two connections, opened on demand, to whichever of the hosts takes writes."""

    def __init__(self, name: str, address: Address) -> None:
        self._name = name
        self._address = address
        self._hosts = list(address.hosts)
        self._host_timeout = address.connect_timeout or CONNECT_TIMEOUT / min(len(self._hosts), 2)
        self._pools = PerLoop(OwnPool)
        self._direct = True
        self._replacements, self._dedications = Backoff(), Backoff()

    @asynccontextmanager
    async def lend(self, patience: float | None, *, vital: bool) -> AsyncIterator[Connection]:
        async with self._seat(patience, vital=vital) as seat:
            assert seat.connection is not None
            yield seat.connection

    def can_dedicate(self) -> bool:
        return True

    @asynccontextmanager
    async def dedicated(self) -> AsyncIterator[tuple[Connection, Access]]:
        pool = self._pools.get()
        with pool.kept_open():
            async with _paced(self._dedications):
                async with self._seat(None, vital=True) as seat:
                    seat.listens = True
                try:
                    assert seat.connection is not None
                    yield seat.connection, partial(pool.access_to, seat)
                finally:
                    pool.retire(seat)

    def distrust(self, connection: Connection) -> None:
        if self._replacements.begin_pause():
            self._pools.get().distrust()

    def kept_open(self) -> AbstractContextManager[None]:
        return self._pools.get().kept_open()

    def _seat(self, patience: float | None, *, vital: bool) -> AbstractAsyncContextManager[Seat]:
        patience = patience or self._host_timeout * len(self._hosts)
        return self._pools.get().any_seat(partial(_within, patience, self._connect), vital=vital)

    async def _connect(self) -> "asyncpg.Connection[Any]":
        try:
            return await self._connect_to_any_host()
        except Exception as error:
            if not self._address.may_be_misread:
                raise
            kind = DatabaseUnavailableError if is_transient(error) else ConfigurationError
            cause = type(error).__name__
        # The first error may quote the password. Raising outside `except` does not chain it.
        raise kind(
            f"Cannot connect to PostgreSQL ({cause}). {self._name} has an '@' after its host, so "
            f"the details may quote its password. Write that '@' as %40, or {ENCODING_ADVICE}."
        )

    async def _connect_to_any_host(self) -> "asyncpg.Connection[Any]":
        # One host at a time: asyncpg would spend its whole timeout on a silent first host.
        failures: list[tuple[Host, Exception]] = []
        for host in self._hosts:
            try:
                async with asyncio.timeout(self._host_timeout):
                    return await self._connect_to(host)
            except BaseException as error:
                # Try this host last from now on, even if it was the caller who gave up.
                # Otherwise a silent host would stay first for ever.
                self._hosts = sorted(self._hosts, key=lambda each: each is host)
                if len(self._hosts) == 1 or not isinstance(error, Exception):
                    raise
                failures.append((host, error))
        for _, failure in failures:
            if not is_transient(failure) and not isinstance(failure, FileNotFoundError):
                raise failure
        answers = "; ".join(f"{host}: {describe(failure)}" for host, failure in failures)
        raise DatabaseUnavailableError(f"No host takes writes. {answers}")

    async def _connect_to(self, host: Host) -> "asyncpg.Connection[Any]":
        """Behind a pooler, connect again without a statement cache."""
        cached = self._direct
        # asyncpg tells a standby by what the server reports at login, and a pooler repeats that
        # report after a promotion. So we check the server ourselves, below. asyncpg chooses only
        # when the URL names no host, since it may then find several in a service file.
        wanted: Any = "read-write" if self._address.needs_primary and not host.name else "any"
        is_named = "application_name" in self._address.dsn
        try:
            connection = await asyncpg.connect(
                self._address.dsn,
                host=host.name,
                port=host.port,
                timeout=self._host_timeout,
                statement_cache_size=100 if cached else 0,
                target_session_attrs=wanted,
                server_settings=None if is_named else {"application_name": "aioutbox"},
            )
        except ssl.SSLCertVerificationError as error:
            raise ConfigurationError(
                f"The server's certificate was refused: {error.verify_message.rstrip('.')}. Give "
                f"{self._name} the host name that it was issued for, and your provider's "
                "certificate authority as sslrootcert=/path/to/ca.pem."
            ) from None
        except asyncpg.PostgresError as error:
            if unknown := _UNKNOWN_SETTING.search(str(error)):
                raise ConfigurationError(
                    f"{self._name} has the option {unknown[1]}, which neither aioutbox nor the "
                    "server knows. Remove it from the URL."
                ) from None
            raise
        try:
            self._direct = not await is_behind_pooler(connection)
            # A URL's only host is accepted even if it is read-only, so that Admin can still read.
            if self._address.needs_primary and await _ask(connection, "is_read_only"):
                raise DatabaseUnavailableError("The server is a standby, or read-only")
        except BaseException:
            connection.terminate()
            raise
        if self._direct == cached:
            return connection
        connection.terminate()
        return await self._connect_to(host)
