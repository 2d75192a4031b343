"""Cancelling, replacing and expiry, from each kind of connection and from SQL."""

from datetime import UTC, datetime, timedelta
from uuid import uuid4

import asyncpg
import psycopg
import pytest
from psycopg import sql

from aioutbox import (
    ConfigurationError,
    InvalidRecordError,
    NoTransactionError,
    Record,
    Writer,
    migration_sql,
)
from tests.writing.drivers import DRIVERS, open_driver, result_of

SCHEMA = 'O\'ut "box" %s $1'
DAY = timedelta(days=1)


@pytest.fixture(scope="module")
def shared_database(outbox_postgres):
    dsn = outbox_postgres.create_database()
    with psycopg.connect(dsn, autocommit=True) as observer:
        observer.execute(migration_sql(SCHEMA))
        observer.execute(sql.SQL("SET search_path = {}").format(sql.Identifier(SCHEMA)))
        yield dsn, observer
    outbox_postgres.drop_database(dsn)


@pytest.fixture
def queued(shared_database):
    observer = shared_database[1]
    observer.execute("DELETE FROM log; DELETE FROM queue; DELETE FROM done")
    query = "SELECT {} FROM queue JOIN log USING (seq, id) ORDER BY seq"
    return lambda column="payload": [row[0] for row in observer.execute(query.format(column))]


@pytest.fixture(params=DRIVERS)
def connect(request, shared_database, monkeypatch):
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
    return lambda **options: open_driver(request.param, shared_database[0], SCHEMA, **options)


async def test_cancel_and_replace_commit_and_roll_back_with_the_transaction(connect, queued):
    dropped, moved = Record("t", "dropped", deliver_at=DAY), Record("t", "old", key="k")

    async def change():
        new = Record("t", "new", id=moved.id, key="k")
        assert await result_of(driver.writer.cancel(driver.conn, str(dropped.id))) is True
        assert await result_of(driver.writer.cancel(driver.conn, uuid4())) is False
        assert await result_of(driver.writer.write(driver.conn, new, replace=True)) is True

    async def change_and_fail():
        async with driver.transaction():
            await change()
            raise ZeroDivisionError

    async with connect() as driver:
        async with driver.transaction():
            await driver.write_many([dropped, moved, Record("t", "later", key="k")])
        with pytest.raises(ZeroDivisionError):
            await change_and_fail()
        assert queued() == [b"dropped", b"old", b"later"]
        async with driver.transaction():
            await change()
    assert queued() == [b"later", b"new"]


async def test_they_need_a_transaction(connect, queued):
    async with connect(autocommit=True) as driver:
        with pytest.raises(NoTransactionError):
            await result_of(driver.writer.cancel(driver.conn, uuid4()))
        with pytest.raises(NoTransactionError):
            await result_of(driver.writer.write(driver.conn, Record("t", 1), replace=True))
    assert queued() == []


async def test_expires_at_is_stored_by_write_and_write_many(connect, queued):
    now = datetime.now(UTC)
    times = [now + DAY, None, DAY, -DAY]
    async with connect() as driver, driver.transaction():
        for when in times:
            await driver.write(Record("t", 1, expires_at=when))
        await driver.write_many(Record("t", 1, expires_at=when) for when in times)
    about = [pytest.approx((now + span).timestamp(), abs=30) for span in (DAY, -DAY)]
    for column in ("log.expires_at", "queue.expires_at"):
        stored = [when and when.timestamp() for when in queued(column)]
        assert stored == [times[0].timestamp(), None, *about] * 2


@pytest.mark.parametrize("payload", ["'1'", "'1'::bytea", "'1'::json", "'1'::jsonb"])
async def test_from_sql(conn, payload):
    id, expiry = uuid4(), datetime.now(UTC) + DAY
    stored = "SELECT l.topic, l.tenant, q.expires_at FROM aioutbox.log l, aioutbox.queue q"
    write = (
        f"SELECT aioutbox.write($1, {payload}, id => $2, tenant => 'acme', expires_at => $3, "
        "replace => $4)"
    )
    await conn.execute("SET DateStyle = 'SQL, DMY'; SET TimeZone = 'Asia/Kolkata'")
    assert await conn.fetchval(write, "first", id, None, True) is True
    assert await conn.fetchval(write, "ignored", id, None, False) is False
    assert await conn.fetchval(write, "second", id, expiry, True) is True
    assert list(map(tuple, await conn.fetch(stored))) == [("second", "acme", expiry)]
    for asked, answer in ((id, True), (uuid4(), False), (None, False)):
        assert await conn.fetchval("SELECT aioutbox.cancel($1)", asked) is answer
    assert await conn.fetch(stored) == []


async def test_bad_input_is_refused_with_its_cause(conn):
    for arguments, cause in {
        "replace => true": "needs the id",
        "expires_at => 'infinity'": "expires_at is more than 100 years",
    }.items():
        with pytest.raises(asyncpg.InvalidParameterValueError, match=cause):
            await conn.execute(f"SELECT aioutbox.write('t', 'x', {arguments})")
    with pytest.raises(InvalidRecordError, match="not a UUID"):
        await Writer().cancel(conn, "reminder-7")
    with pytest.raises(ConfigurationError, match="not a flag"):
        await Writer().write(conn, Record("t", 1), replace="no")
    for options, cause in (
        ({"expires_at": datetime(2030, 1, 1)}, "expires_at is a naive"),
        ({"expires_at": 300}, "expires_at has the type int"),
        ({"expires_at": timedelta.max}, "100 years"),
        ({"expires_at": timedelta(minutes=5), "deliver_at": DAY}, "counts from the write"),
    ):
        with pytest.raises(InvalidRecordError, match=cause):
            Record("t", 1, **options)
