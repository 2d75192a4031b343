"""Each driver's transaction, and its fastest ways to INSERT into a plain one-table outbox."""

import itertools
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit
from uuid import UUID

import django.conf
import django.db
import django.db.transaction
import psycopg
import sqlalchemy
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from aioutbox import Record, SyncWriter, Writer
from benchmarks.bench import connect

Values = tuple[UUID, str, str, bytes]
Work = Callable[[Any], Any]
"""Takes the connection. On an async driver it returns an awaitable."""

PLAIN_TABLE = """
    CREATE TABLE plain_outbox (
        id uuid PRIMARY KEY, topic text NOT NULL, key text, payload bytea NOT NULL,
        created_at timestamptz NOT NULL DEFAULT now()
    )
"""
_INSERT = "INSERT INTO plain_outbox (id, topic, key, payload) "
_UNNEST = _INSERT + "SELECT * FROM unnest({}::uuid[], {}::text[], {}::text[], {}::bytea[])"
_NUMBERED, _BINARY, _TEXT = "${}", "%b", "%s"


@cache
def _values_sql(placeholder: str, rows: int) -> str:
    tuples = ", ".join(["({}, {}, {}, {})"] * rows)
    return f"{_INSERT}VALUES {tuples.format(*map(placeholder.format, range(1, 4 * rows + 1)))}"


@dataclass(frozen=True)
class Driver:
    writer: Writer | SyncWriter
    transact: Callable[[Work], Awaitable[None]]
    execute: Callable[[Any, str, Sequence[Any]], Any]
    execute_many: Callable[[Any, str, Sequence[Values]], Any]
    placeholder: str

    def write(self, rows: Sequence[Values], connection: Any) -> Any:
        id, topic, key, payload = rows[0]
        return self.writer.write(connection, Record(topic, payload, id=id, key=key))

    def write_many(self, rows: Sequence[Values], connection: Any) -> Any:
        records = [Record(topic, payload, id=id, key=key) for id, topic, key, payload in rows]
        return self.writer.write_many(connection, records)

    def insert(self, rows: Sequence[Values], connection: Any) -> Any:
        return self.execute(connection, _values_sql(self.placeholder, 1), rows[0])

    def insert_each(self, rows: Sequence[Values], connection: Any) -> Any:
        return self.execute_many(connection, _values_sql(self.placeholder, 1), rows)

    def insert_values(self, rows: Sequence[Values], connection: Any) -> Any:
        sql = _values_sql(self.placeholder, len(rows))
        return self.execute(connection, sql, tuple(itertools.chain.from_iterable(rows)))

    def insert_unnest(self, rows: Sequence[Values], connection: Any) -> Any:
        columns = tuple(map(list, zip(*rows, strict=True)))
        sql = _UNNEST.format(*map(self.placeholder.format, range(1, 5)))
        return self.execute(connection, sql, columns)


@asynccontextmanager
async def on_asyncpg(dsn: str, **settings: str) -> AsyncIterator[Driver]:
    async def transact(work: Work) -> None:
        async with connection.transaction():
            await work(connection)

    async with connect(dsn, **settings) as connection:
        yield Driver(
            Writer(),
            transact,
            lambda on, sql, values: on.execute(sql, *values),
            lambda on, sql, rows: on.executemany(sql, rows),
            _NUMBERED,
        )


def _cursor_execute(on: Any, sql: str, values: Sequence[Any]) -> Any:
    return on.cursor().execute(sql, values)


def _cursor_execute_many(on: Any, sql: str, rows: Sequence[Values]) -> Any:
    return on.cursor().executemany(sql, rows)


@asynccontextmanager
async def _on_psycopg(dsn: str) -> AsyncIterator[Driver]:
    async def transact(work: Work) -> None:
        await work(connection)
        await connection.commit()

    async with await psycopg.AsyncConnection.connect(dsn) as connection:
        yield Driver(Writer(), transact, _cursor_execute, _cursor_execute_many, _BINARY)


@asynccontextmanager
async def _on_blocking_psycopg(dsn: str) -> AsyncIterator[Driver]:
    async def transact(work: Work) -> None:
        work(connection)
        connection.commit()

    with psycopg.connect(dsn) as connection:
        yield Driver(SyncWriter(), transact, _cursor_execute, _cursor_execute_many, _BINARY)


@asynccontextmanager
async def _on_async_session(dialect: str, dsn: str) -> AsyncIterator[Driver]:
    async def transact(work: Work) -> None:
        async with session.begin():
            await work(session)

    async def execute(on: AsyncSession, sql: str, values: Any) -> None:
        await (await on.connection()).exec_driver_sql(sql, values)

    engine = create_async_engine(dsn.replace("postgresql:", f"postgresql+{dialect}:"))
    async with AsyncSession(engine) as session:
        placeholder = _NUMBERED if dialect == "asyncpg" else _BINARY
        yield Driver(Writer(), transact, execute, execute, placeholder)
    await engine.dispose()


@asynccontextmanager
async def _on_session(dsn: str) -> AsyncIterator[Driver]:
    async def transact(work: Work) -> None:
        with session.begin():
            work(session)

    def execute(on: Session, sql: str, values: Any) -> None:
        on.connection().exec_driver_sql(sql, values)

    engine = sqlalchemy.create_engine(dsn.replace("postgresql:", "postgresql+psycopg:"))
    with Session(engine) as session:
        yield Driver(SyncWriter(), transact, execute, execute, _BINARY)
    engine.dispose()


@asynccontextmanager
async def _on_django(dsn: str) -> AsyncIterator[Driver]:
    async def transact(work: Work) -> None:
        with django.db.transaction.atomic():
            work(django.db.connection)

    url = urlsplit(dsn)
    database = {"NAME": url.path[1:], "USER": url.username, "PASSWORD": url.password}
    database |= {"ENGINE": "django.db.backends.postgresql", "HOST": url.hostname}
    if not django.conf.settings.configured:
        django.conf.settings.configure(DATABASES={"default": database})
        django.setup()
    django.db.connection.settings_dict.update(database, PORT=url.port)
    # Django refuses to block an event loop, but this one has nothing else to do.
    with patch.dict(os.environ, DJANGO_ALLOW_ASYNC_UNSAFE="true"):
        yield Driver(SyncWriter(), transact, _cursor_execute, _cursor_execute_many, _TEXT)
        django.db.connection.close()


DRIVERS: dict[str, Callable[[str], AbstractAsyncContextManager[Driver]]] = {
    "asyncpg": on_asyncpg,
    "psycopg, async": _on_psycopg,
    "psycopg, blocking": _on_blocking_psycopg,
    "SQLAlchemy AsyncSession on asyncpg": partial(_on_async_session, "asyncpg"),
    "SQLAlchemy AsyncSession on psycopg": partial(_on_async_session, "psycopg"),
    "SQLAlchemy Session on psycopg": _on_session,
    "Django": _on_django,
}
