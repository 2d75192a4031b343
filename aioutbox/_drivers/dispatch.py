"""Picks the driver by the names of a connection's classes, so that no other driver is imported."""

from functools import lru_cache
from importlib import import_module
from typing import Any

from aioutbox._drivers.base import Arguments, Statement, no_transaction
from aioutbox._errors import ConfigurationError

_ASYNC = {
    "asyncpg.Connection": "asyncpg",
    "asyncpg.PoolConnectionProxy": "asyncpg",
    "psycopg.AsyncConnection": "psycopg",
    "sqlalchemy.AsyncConnection": "sqlalchemy",
    "sqlalchemy.AsyncSession": "sqlalchemy",
    "sqlalchemy.async_scoped_session": "sqlalchemy",
}
_BLOCKING = {
    "psycopg.Connection": "psycopg",
    "sqlalchemy.Connection": "sqlalchemy",
    "sqlalchemy.Session": "sqlalchemy",
    "sqlalchemy.scoped_session": "sqlalchemy",
    "django.BaseDatabaseWrapper": "django",
    "django.ConnectionProxy": "django",
}
_POOLS = {
    "asyncpg.Pool",
    "psycopg_pool.BasePool",
    "sqlalchemy.AsyncEngine",
    "sqlalchemy.Engine",
    "sqlalchemy.async_sessionmaker",
    "sqlalchemy.sessionmaker",
}
_SUPPORTED = (
    "Writer and Inbox take an asyncpg connection, a psycopg 3 AsyncConnection, or a SQLAlchemy "
    "AsyncSession, async_scoped_session or AsyncConnection. SyncWriter and SyncInbox take a "
    "psycopg 3 Connection, a SQLAlchemy Session, scoped_session or Connection, or Django's "
    "connection."
)
# invalid_schema_name, undefined_function and undefined_table
_NOT_MIGRATED = ("3F000", "42883", "42P01")


def _class_names(kind: type) -> list[str]:
    return [f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__]


def is_async(conn: object) -> bool:
    return any(name in _ASYNC for name in _class_names(conn.__class__))


@lru_cache(maxsize=64)
def _driver(kind: Any, blocking: bool) -> Any:
    names = _class_names(kind)
    drivers, others = (_BLOCKING, _ASYNC) if blocking else (_ASYNC, _BLOCKING)
    for name in names:
        if name in drivers:
            return import_module(f"aioutbox._drivers.{drivers[name]}")
        if name in _POOLS:
            raise no_transaction(
                f"{kind.__name__} hands out connections and has no transaction of its own",
                "Pass the connection or session that makes those changes",
            )
        if name in others:
            style = "async" if blocking else "blocking"
            raise ConfigurationError(f"{name} is {style}. {_SUPPORTED}")
    raise ConfigurationError(f"{names[0]} is not a supported connection. {_SUPPORTED}")


def run(conn: Any, statement: Statement | None = None, arguments: Arguments = ()) -> int:
    """Run `statement` in the transaction of `conn`. With none, only check for a transaction."""
    try:
        result: int = _driver(conn.__class__, True).run(conn, statement, arguments)
    except Exception as error:
        _note_missing_schema(error, statement)
        raise
    return result


async def run_async(
    conn: Any, statement: Statement | None = None, arguments: Arguments = ()
) -> int:
    try:
        result: int = await _driver(conn.__class__, False).run_async(conn, statement, arguments)
    except Exception as error:
        _note_missing_schema(error, statement)
        raise
    return result


def _note_missing_schema(error: Exception, statement: Statement | None) -> None:
    # An error that does not name the schema comes from the application's own flush.
    if statement is None or statement.schema not in str(error):
        return
    # SQLAlchemy and Django wrap the driver's error, and psycopg2 calls the state pgcode.
    for candidate in (error, error.__cause__):
        if (getattr(candidate, "sqlstate", 0) or getattr(candidate, "pgcode", 0)) in _NOT_MIGRATED:
            error.add_note(
                "The aioutbox schema seems to be missing or out of date in this database. Start "
                "an Outbox once or run `aioutbox migrate`, and check that `schema=` matches."
            )
            return
