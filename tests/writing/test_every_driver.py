"""What a write promises, on each kind of connection."""

import traceback
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from enum import Enum
from uuid import uuid4

import psycopg
import pytest
from psycopg import sql

from aioutbox import NoTransactionError, Record, migration_sql
from aioutbox.testing import advance, clear, written
from tests.writing.drivers import DRIVERS, open_driver, result_of

# Each of these characters means something to SQL or to some driver's placeholders.
SCHEMA = 'O\'ut "box" %s %(a)s :b $1 $$ {é}'


class Abort(Exception):
    pass


@pytest.fixture(scope="module")
def shared_database(outbox_postgres):
    dsn = outbox_postgres.create_database()
    with psycopg.connect(dsn, autocommit=True) as observer:
        observer.execute(migration_sql(SCHEMA))
        observer.execute("CREATE TABLE orders (id integer PRIMARY KEY)")
        observer.execute(sql.SQL("SET search_path = {}, public").format(sql.Identifier(SCHEMA)))
        yield dsn, observer
    outbox_postgres.drop_database(dsn)


@pytest.fixture
def observer(shared_database):
    shared_database[1].execute("TRUNCATE log, queue, inbox, orders")
    return shared_database[1]


@pytest.fixture(params=DRIVERS)
def connect(request, shared_database, observer, monkeypatch):
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
    return lambda **options: open_driver(request.param, shared_database[0], SCHEMA, **options)


def queued(observer, columns="log.topic"):
    query = f"SELECT {columns} FROM queue FULL JOIN log USING (seq, id) ORDER BY seq"
    return observer.execute(query).fetchall()


async def test_a_record_appears_with_the_commit(connect, observer):
    async with connect() as driver, driver.transaction():
        await driver.execute("INSERT INTO orders VALUES (1)")
        assert await driver.write(Record("one", b"")) is True
        assert await driver.write_many([Record("many", b"")]) == 1
        assert queued(observer) == []
    assert queued(observer) == [("one",), ("many",)]
    assert observer.execute("SELECT id FROM orders").fetchall() == [(1,)]


@pytest.mark.parametrize("first", ["write", "write_many", "accept"])
async def test_a_rollback_undoes_even_the_first_statement(connect, observer, first):
    record = Record("t", b"")
    argument = {"write": record, "write_many": [record], "accept": record.id}[first]
    async with connect() as driver:
        with pytest.raises(Abort):  # noqa: PT012
            async with driver.transaction():
                assert await getattr(driver, first)(argument)
                raise Abort
    assert queued(observer) == []
    assert observer.execute("SELECT * FROM inbox").fetchall() == []


async def test_a_savepoint_undoes_only_its_own_records(connect, observer):
    async with connect() as driver, driver.transaction():
        await driver.write(Record("before", b""))
        with pytest.raises(Abort):  # noqa: PT012
            async with driver.transaction(nested=True):
                await driver.write(Record("inside", b""))
                await driver.write_many(Record("inside", b"") for _ in range(50))
                raise Abort
        await driver.write(Record("after", b""))
    assert queued(observer) == [("before",), ("after",)]


async def topics_written(driver, **options):
    records = await result_of(written(driver.conn, schema=SCHEMA, **options))
    return [record.topic for record in records]


async def test_written_shows_the_open_transactions_own_records(connect, observer):
    async with connect() as driver:
        async with driver.transaction():
            await driver.write(Record("earlier", b""))
        async with driver.transaction():
            assert await topics_written(driver) == []
            await driver.write(Record("first", b""))
            observer.execute("SELECT write('another session', 'x')")
            async with driver.transaction(nested=True):
                await driver.write_many(Record("released", b"") for _ in range(50))
            with pytest.raises(Abort):  # noqa: PT012
                async with driver.transaction(nested=True):
                    await driver.write(Record("undone", b""))
                    assert await topics_written(driver) == ["first", *["released"] * 50, "undone"]
                    raise Abort
            assert await topics_written(driver) == ["first", *["released"] * 50]
            everything = await topics_written(driver, committed=True)
            assert everything[:4] == ["earlier", "first", "another session", "released"]


@pytest.mark.parametrize("autocommit", [False, True])
async def test_clear_empties_the_outbox(connect, observer, autocommit):
    observer.execute("SELECT write('t', 'x')")
    async with connect(autocommit=autocommit) as driver:
        async with nullcontext() if autocommit else driver.transaction():
            assert await topics_written(driver, committed=True) == ["t"]
            await result_of(clear(driver.conn, schema=SCHEMA))
        assert queued(observer) == []


@pytest.mark.parametrize("autocommit", [False, True])
async def test_advance_moves_times_with_the_commit(connect, observer, autocommit):
    observer.execute("SELECT write('t', 'x', deliver_at => now() + interval '1 day')")
    async with connect(autocommit=autocommit) as driver:
        async with nullcontext() if autocommit else driver.transaction():
            await result_of(advance(driver.conn, "1d", schema=SCHEMA))
            await driver.execute("INSERT INTO orders VALUES (1)")
            assert queued(observer, "due <= now()") == [(autocommit,)]
        assert queued(observer, "due <= now()") == [(True,)]


async def test_autocommit_is_refused(connect, observer):
    async with connect(autocommit=True) as driver:
        for call, argument in [
            (driver.write, Record("t", b"")),
            (driver.write_many, [Record("t", b"")]),
            (driver.write_many, []),
            (driver.accept, uuid4()),
            (topics_written, driver),
        ]:
            with pytest.raises(NoTransactionError):
                await call(argument)
    assert queued(observer) == []


async def test_a_repeated_id_writes_nothing(connect, observer):
    first, second = Record("first", b""), Record("second", b"")
    others = [Record("other", b"") for _ in range(50)]
    async with connect() as driver, driver.transaction():
        assert await driver.write(first) is True
        assert await driver.write(Record("repeat", b"", id=first.id)) is False
        assert await driver.write_many([first, second, Record("repeat", b"", id=second.id)]) == 1
        assert await driver.write_many([*others, first, others[0]]) == 50
        assert await driver.write_many([]) == 0
    assert queued(observer) == [("first",), ("second",), *[("other",)] * 50]


async def test_the_inbox_accepts_an_id_once_for_each_consumer(connect):
    record_id = uuid4()
    async with connect() as driver:
        async with driver.transaction():
            assert await driver.accept(record_id) is True
        async with driver.transaction():
            assert await driver.accept(str(record_id).upper()) is False
            assert await driver.accept(str(record_id).encode(), "shipping") is True


class Topic(str, Enum):  # noqa: UP042
    CREATED = "orders.created"


@pytest.mark.parametrize("call", ["write", "write_many"])
async def test_every_field_is_stored_as_given(connect, observer, call):
    awkward = "'\"\\%s:a $1,{NULL}\x1f\n😀"
    due = datetime.now(UTC) + timedelta(days=1)
    records = [
        Record(awkward, bytes(range(256)), key=awkward, headers={awkward: ""}),
        Record(Topic.CREATED, b"", key=Topic.CREATED, content_type=awkward),
        Record("NULL", b'{"a" :1,  "a":2}', deliver_at=due),
    ]
    async with connect() as driver, driver.transaction():
        if call == "write":
            for record in records:
                await driver.write(record)
        else:
            await driver.write_many(records)
    columns = "id, log.topic, queue.topic, key, content_type, headers, payload, due"
    assert queued(observer, columns) == [
        (r.id, r.topic, r.topic, r.key, r.content_type, r.headers or None, r.payload, r.deliver_at)
        for r in records
    ]


@pytest.fixture(scope="module")
def many_records():
    return [Record("t", b"%d" % number, key=f"k{number % 7}") for number in range(100_000)]


async def test_a_hundred_thousand_records_keep_their_order(connect, observer, many_records):
    async with connect() as driver, driver.transaction():
        assert await driver.write_many(iter(many_records)) == 100_000
    assert queued(observer, "payload") == [(record.payload,) for record in many_records]


async def test_the_drivers_error_arrives_with_advice_and_no_payload(connect):
    record = Record("t", "top secret")
    async with connect() as driver:
        driver.schema = "never_created"
        with pytest.raises(driver.error) as raised:
            async with driver.transaction():
                await driver.write(record)
    text = "".join(traceback.format_exception(raised.value))
    assert "aioutbox migrate" in text
    assert "top secret" not in text
