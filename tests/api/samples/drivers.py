"""Calls on the other drivers. A checker must report the lines marked "wrong", and no others."""

import psycopg
from django.db import connection, connections  # type: ignore[import-untyped]
from sqlalchemy import Connection, Engine, orm
from sqlalchemy.ext import asyncio as aio

from aioutbox import Record, SyncWriter, Writer

record = Record("t", b"")
writer, blocking = Writer(), SyncWriter()


async def on_psycopg(conn: psycopg.AsyncConnection, sync: psycopg.Connection) -> None:
    await writer.write(conn, record)
    blocking.write(sync, record)
    await writer.write(sync, record)  # wrong
    await writer.write(conn.cursor(), record)  # wrong
    blocking.write(conn, record)  # wrong


async def on_async_sqlalchemy(
    engine: aio.AsyncEngine,
    conn: aio.AsyncConnection,
    session: aio.AsyncSession,
    scoped: aio.async_scoped_session[aio.AsyncSession],
) -> None:
    await writer.write(conn, record)
    await writer.write(session, record)
    await writer.write(scoped, record)
    await writer.write(engine, record)  # wrong
    await writer.write(aio.async_sessionmaker(engine), record)  # wrong
    blocking.write(session, record)  # wrong
    blocking.write(conn, record)  # wrong


async def on_sqlalchemy(
    engine: Engine, conn: Connection, session: orm.Session, scoped: orm.scoped_session[orm.Session]
) -> None:
    blocking.write(conn, record)
    blocking.write(session, record)
    blocking.write(scoped, record)
    blocking.write(engine, record)  # wrong
    blocking.write(orm.sessionmaker(engine), record)  # wrong
    await writer.write(session, record)  # wrong
    await writer.write(conn, record)  # wrong


def on_django() -> None:
    blocking.write(connection, record)
    blocking.write(connections["default"], record)
