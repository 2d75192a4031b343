"""Tells a type checker which connections are supported.

We cannot name the drivers' classes: if a driver is not installed, its class counts as `Any`, and
every argument passes. So each kind of connection is described by a method or two. We chose methods
that pools and engines lack, and that differ between a blocking connection and an async one.
"""

from typing import Any, Protocol, TypeAlias


class _AsyncpgConnection(Protocol):
    def is_in_transaction(self) -> bool: ...


class _AsyncPsycopgConnection(Protocol):
    async def set_deferrable(self, value: bool | None, /) -> None: ...


class _PsycopgConnection(Protocol):
    def set_deferrable(self, value: bool | None, /) -> None: ...


class _AsyncSqlalchemySessionOrConnection(Protocol):
    def begin_nested(self) -> object: ...
    async def commit(self) -> None: ...


class _SqlalchemySessionOrConnection(Protocol):
    def begin_nested(self) -> object: ...
    def commit(self) -> None: ...


class _DjangoConnection(Protocol):
    def get_autocommit(self) -> bool: ...


class _Proxy(Protocol):
    """All that pyright sees of asyncpg's pooled connection without asyncpg-stubs."""

    def __getattr__(self, name: str, /) -> Any: ...


class _DjangoProxy(_Proxy, Protocol):
    """All that pyright sees of Django's connection without django-stubs."""

    def __contains__(self, name: str, /) -> bool: ...


AsyncConnectionLike: TypeAlias = (
    _AsyncpgConnection | _AsyncPsycopgConnection | _AsyncSqlalchemySessionOrConnection | _Proxy
)
"""A connection that `Writer` and `Inbox` take. Use it to annotate your own functions.

It is an asyncpg connection, a psycopg 3 `AsyncConnection`, or a SQLAlchemy `AsyncSession`,
`async_scoped_session` or `AsyncConnection`. Pools and engines have no transaction, and do not fit.
"""

SyncConnectionLike: TypeAlias = (
    _PsycopgConnection | _SqlalchemySessionOrConnection | _DjangoConnection | _DjangoProxy
)
"""A connection that `SyncWriter` and `SyncInbox` take. Use it to annotate your own functions.

It is a psycopg 3 `Connection`, a SQLAlchemy `Session`, `scoped_session` or `Connection`, or
Django's `connection`.
"""
