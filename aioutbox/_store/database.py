"""Runs named statements, each with a deadline, whatever the connection's settings."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
import asyncpg

from aioutbox._errors import DatabaseUnavailableError
from aioutbox._options import quoted_schema
from aioutbox._store.connections import Connection, Source, is_closed, terminate
from aioutbox._store.sql import statement, template

Rows = list[asyncpg.Record]

MAX_TIMEOUT = 60.0
# A server that confirms no cancellation in this time counts as silent.
_CANCEL_WAIT = 1.0
_CANCEL_WAIT_AT_STOP = 0.2
_WRONG_ISOLATION = "AO001"
_STATEMENT_TIMEOUT = "57014"
_READ_ONLY_SERVER = "25006"


class Database:
    def __init__(self, source: Source, schema: str, *, timeout: float = 30.0) -> None:
        quoted_schema(schema)  # Raises if the name is not valid.
        self.source = source
        self.schema = schema
        self._timeout = timeout
        self._stretched_timeouts: dict[str, float] = {}
        self._own_transactions = False
        """The connection's settings did not suit a statement, so each now runs after `begin`."""

    async def run(
        self, name: str, *args: Any, patience: float | None = None, vital: bool = False
    ) -> Rows:
        """Run one statement in its own transaction. After an error it may still have committed.

        `Source.lend` explains the options.
        """
        async with self.connection(patience, vital=vital) as connection:
            return await self.run_on(connection, name, *args)

    async def value(self, name: str, *args: Any) -> Any:
        return (await self.run(name, *args))[0][0]

    @asynccontextmanager
    async def connection(
        self, patience: float | None = None, *, vital: bool = False
    ) -> AsyncIterator[Connection]:
        """Do not ask for a second connection inside the block, because there may be only one."""
        async with self.source.lend(patience, vital=vital) as connection:
            try:
                yield connection
            except BaseException as error:
                if not isinstance(error, asyncpg.PostgresError):
                    await _abandon_work(connection, error)
                was_silent = isinstance(error, TimeoutError) and is_closed(connection)
                if was_silent or sqlstate(error) == _READ_ONLY_SERVER:
                    self.source.distrust(connection)
                raise

    async def run_on(self, connection: Connection, name: str, *args: Any) -> Rows:
        timeout = self._stretched_timeouts.get(name, self._timeout)
        try:
            async with asyncio.timeout(timeout):
                rows = await self._fetch(connection, statement(name, self.schema), args)
        except asyncio.CancelledError as error:
            await _abandon_work(connection, error)
            raise
        except TimeoutError as error:
            await _abandon_work(connection, error)
            # The statement may only be slow, so give it twice as long next time.
            self._stretched_timeouts[name] = max(timeout, min(2 * timeout, MAX_TIMEOUT))
            raise TimeoutError(f"PostgreSQL did not answer within {timeout:g} s.") from None
        except (asyncpg.InterfaceError, asyncpg.InternalClientError) as error:
            if is_closed(connection):
                raise DatabaseUnavailableError("The connection to PostgreSQL closed.") from error
            raise
        self._stretched_timeouts.pop(name, None)
        return rows

    async def _fetch(self, connection: Connection, sql: str, args: tuple[Any, ...]) -> Rows:
        # The explicit timeouts and record class override those of a borrowed pool.
        async def fetch() -> Rows:
            return await connection.fetch(
                sql, *args, timeout=2 * MAX_TIMEOUT, record_class=asyncpg.Record
            )

        if not self._own_transactions:
            try:
                return await fetch()
            except asyncpg.PostgresError as error:
                if sqlstate(error) not in (_WRONG_ISOLATION, _STATEMENT_TIMEOUT):
                    raise
                self._own_transactions = True
        async with self.transaction(connection):
            return await fetch()

    @asynccontextmanager
    async def transaction(self, connection: Connection) -> AsyncIterator[None]:
        try:
            await connection.execute(statement("begin", self.schema), timeout=MAX_TIMEOUT)
            yield
            await connection.execute(statement("commit", self.schema), timeout=MAX_TIMEOUT)
        except BaseException as error:
            await _abandon_work(connection, error)
            raise


async def _abandon_work(connection: Connection, cause: BaseException) -> None:
    """Leave the connection idle, or else closed.

    Closing alone would leak the backend: one that waits for a lock or for a synchronous standby
    does not notice that its client has gone. asyncpg asks the server to cancel a statement that
    was cut short, and the next statement waits until that has happened.
    """
    stopping = not isinstance(cause, Exception)
    reusable = False
    try:
        with anyio.CancelScope(shield=True), suppress(Exception):
            async with asyncio.timeout(_CANCEL_WAIT_AT_STOP if stopping else _CANCEL_WAIT):
                await connection.execute(template("rollback"), timeout=MAX_TIMEOUT)
            reusable = not stopping
    finally:
        if not reusable:
            terminate(connection)


def sqlstate(error: BaseException) -> object:
    return getattr(error, "sqlstate", None)
