"""Every supported kind of connection behind one async interface, so that one suite tests all."""

import asyncio
import inspect
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import asyncpg
import django.conf
import django.db
import psycopg
import psycopg.rows
import sqlalchemy
import sqlmodel.ext.asyncio.session
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as sqlalchemy_async

from aioutbox import Inbox, SyncInbox, SyncWriter, Writer


async def result_of(value):
    return await value if inspect.isawaitable(value) else value


async def enter(stack, manager):
    if hasattr(manager, "__aenter__"):
        return await stack.enter_async_context(manager)
    return stack.enter_context(manager)


@dataclass
class Driver:
    conn: Any
    blocking: bool
    begin: Any
    begin_nested: Any
    run_sql: Any
    error: type[Exception]
    schema: str = "aioutbox"

    @asynccontextmanager
    async def transaction(self, nested=False):
        async with AsyncExitStack() as stack:
            await enter(stack, self.begin_nested() if nested else self.begin())
            yield

    async def execute(self, sql):
        await result_of(self.run_sql(sql))

    @property
    def writer(self):
        return (SyncWriter if self.blocking else Writer)(self.schema)

    async def write(self, record):
        return await result_of(self.writer.write(self.conn, record))

    async def write_many(self, records):
        return await result_of(self.writer.write_many(self.conn, records))

    async def accept(self, record_id, consumer="billing"):
        inbox = (SyncInbox if self.blocking else Inbox)(self.schema)
        return await result_of(inbox.accept(self.conn, record_id, consumer=consumer))


async def open_asyncpg(stack, dsn, autocommit):
    pool = await enter(stack, asyncpg.create_pool(dsn, min_size=1))
    conn = await enter(stack, pool.acquire())
    begin = conn.transaction
    return Driver(conn, False, begin, begin, conn.execute, asyncpg.PostgresError)


async def open_psycopg(kind, options, stack, dsn, autocommit):
    conn = await result_of(kind.connect(dsn, autocommit=autocommit, **options))
    await enter(stack, conn)
    begin = conn.transaction
    return Driver(conn, kind is psycopg.Connection, begin, begin, conn.execute, psycopg.Error)


async def open_sqlalchemy(dbapi, blocking, make, stack, dsn, autocommit):
    create = sqlalchemy.create_engine if blocking else sqlalchemy_async.create_async_engine
    engine = create(
        dsn.replace("postgresql:", f"postgresql+{dbapi}:"),
        poolclass=sqlalchemy.NullPool,
        isolation_level="AUTOCOMMIT" if autocommit else "READ COMMITTED",
    )
    conn = make(engine)
    if callable(conn):
        await enter(stack, conn())
    else:
        conn = await enter(stack, conn)

    def run_sql(sql):
        execute = getattr(conn, "exec", conn.execute)
        return execute(sqlalchemy.text(sql))

    return Driver(conn, blocking, conn.begin, conn.begin_nested, run_sql, sqlalchemy.exc.DBAPIError)


async def open_django(stack, dsn, autocommit):
    if not django.conf.settings.configured:
        django.conf.settings.configure(
            DATABASES={"default": {"ENGINE": "django.db.backends.postgresql"}}
        )
        django.setup()
    parts = psycopg.conninfo.conninfo_to_dict(dsn)
    conn = django.db.connection
    conn.settings_dict.update(NAME=parts.pop("dbname"), OPTIONS=parts)
    stack.callback(conn.close)

    def run_sql(sql):
        with conn.cursor() as cursor:
            cursor.execute(sql)

    atomic = django.db.transaction.atomic
    return Driver(conn, True, atomic, atomic, run_sql, django.db.Error)


def connect(engine):
    return engine.connect()


def scoped(engine):
    return orm.scoped_session(orm.sessionmaker(engine))


def async_scoped(engine):
    factory = sqlalchemy_async.async_sessionmaker(engine)
    return sqlalchemy_async.async_scoped_session(factory, asyncio.current_task)


AsyncSession = sqlalchemy_async.AsyncSession
SQLModelSession = sqlmodel.ext.asyncio.session.AsyncSession
RAW_DICTS = {"cursor_factory": psycopg.RawCursor, "row_factory": psycopg.rows.dict_row}

DRIVERS = {
    "asyncpg": open_asyncpg,
    "psycopg-async": partial(open_psycopg, psycopg.AsyncConnection, {}),
    "psycopg": partial(open_psycopg, psycopg.Connection, {}),
    "psycopg-unprepared": partial(
        open_psycopg, psycopg.AsyncConnection, {"prepare_threshold": None}
    ),
    "psycopg-raw-cursor": partial(open_psycopg, psycopg.Connection, RAW_DICTS),
    "AsyncSession-asyncpg": partial(open_sqlalchemy, "asyncpg", False, AsyncSession),
    "AsyncSession-psycopg": partial(open_sqlalchemy, "psycopg", False, AsyncSession),
    "AsyncConnection-asyncpg": partial(open_sqlalchemy, "asyncpg", False, connect),
    "AsyncConnection-psycopg": partial(open_sqlalchemy, "psycopg", False, connect),
    "async_scoped_session": partial(open_sqlalchemy, "asyncpg", False, async_scoped),
    "SQLModel": partial(open_sqlalchemy, "asyncpg", False, SQLModelSession),
    "Session": partial(open_sqlalchemy, "psycopg", True, orm.Session),
    "scoped_session": partial(open_sqlalchemy, "psycopg", True, scoped),
    "Connection": partial(open_sqlalchemy, "psycopg", True, connect),
    "django": open_django,
}


@asynccontextmanager
async def open_driver(name, dsn, schema, *, autocommit=False):
    async with AsyncExitStack() as stack:
        driver = await DRIVERS[name](stack, dsn, autocommit)
        driver.schema = schema
        yield driver
