"""The calls that an application makes in its own transactions, against doing the same by hand."""

import itertools
from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from functools import partial
from inspect import isawaitable
from typing import Any
from uuid import UUID, uuid4

import asyncpg
import sqlalchemy
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from aioutbox import Admin, Inbox, Record, Writer
from aioutbox.sqlalchemy import Aggregate
from benchmarks.bench import Bench, connect
from benchmarks.drivers import DRIVERS, Driver, Values, on_asyncpg
from benchmarks.report import Row
from benchmarks.scenarios.writes import BesidePlainTable, Way
from benchmarks.stopwatch import Transaction, against, costs
from benchmarks.workload import TOPIC, WrongResultError, make_payload

_ACCOUNT = "CREATE TABLE account AS SELECT 0 AS balance"
_BUSINESS = "UPDATE account SET balance = balance + 1"
_ORDERS = "CREATE TABLE orders (id serial PRIMARY KEY, total integer)"
_SIZES = {"one record": (1, 250), "one of 100 KiB": (1, 100 * 1024), "100 records": (100, 250)}
_SQL_WRITE = """
    SELECT aioutbox.write(topic, payload, key => key, id => id)
    FROM unnest($1::uuid[], $2::text[], $3::text[], $4::bytea[]) AS u (id, topic, key, payload)
"""
_PLAIN_INBOX = """
    CREATE TABLE plain_inbox (
        consumer text, id uuid, accepted_at timestamptz DEFAULT now(), PRIMARY KEY (consumer, id)
    )
"""
_REMEMBER = """
    INSERT INTO {} (consumer, id) SELECT 'billing', gen_random_uuid() FROM generate_series(1, $1)
"""
_ACCEPT = "INSERT INTO plain_inbox VALUES ('billing', $1) ON CONFLICT DO NOTHING RETURNING true"
_numbers = itertools.count(1)


def _rows(count: int, size: int = 250) -> list[Values]:
    numbers = itertools.islice(_numbers, count)
    return [(UUID(int=n), TOPIC, f"order-{n}", make_payload(n, size=size)) for n in numbers]


def _after_business(driver: Driver, way: Way, count: int, size: int) -> Transaction:
    async def both(connection: Any, business: Any) -> None:
        await business
        await way(driver, _rows(count, size), connection)

    def work(connection: Any) -> Any:
        business = driver.execute(connection, _BUSINESS, ())
        if isawaitable(business):
            return both(connection, business)
        return way(driver, _rows(count, size), connection)

    return partial(driver.transact, work)


def _write_in_sql(driver: Driver, rows: list[Values], connection: Any) -> Any:
    return driver.execute(connection, _SQL_WRITE, tuple(zip(*rows, strict=True)))


async def write_cost(bench: Bench) -> AsyncIterator[list[Row]]:
    """The server's processor time for a transaction with one `write`, against a bare INSERT"""
    async with bench.database(BesidePlainTable()) as dsn:
        for waits in ("on", "off"):
            async with on_asyncpg(dsn, synchronous_commit=waits) as driver:

                async def transact(way: Way, driver: Driver = driver) -> None:
                    await driver.transact(partial(way, driver, _rows(1)))

                ways = {
                    way.__name__: partial(transact, way) for way in (Driver.write, Driver.insert)
                }
                ours, bare = (cost.server for cost in (await costs(bench, dsn, ways)).values())
            note = f"{ours:.0f} µs against {bare:.0f} µs"
            yield [Row(f"synchronous_commit={waits}", ours / bare, "x", note)]


async def business(bench: Bench) -> AsyncIterator[list[Row]]:
    """An UPDATE and a write, against the UPDATE and a bare INSERT"""
    async with bench.database(BesidePlainTable()) as dsn:
        async with connect(dsn) as connection:
            await connection.execute(_ACCOUNT)
        for name, open_driver in (DRIVERS | {"SQL": on_asyncpg}).items():
            async with open_driver(dsn) as driver:
                for shape, (count, size) in _SIZES.items():
                    ours: Way = Driver.write if count == 1 else Driver.write_many
                    bare = Driver.insert if count == 1 else Driver.insert_unnest
                    ways = (_write_in_sql if name == "SQL" else ours, bare)
                    both = (_after_business(driver, way, count, size) for way in ways)
                    yield [await against(bench, dsn, f"{name}: {shape}", *both)]


class _Base(DeclarativeBase):
    pass


class _Order(Aggregate, _Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    total: Mapped[int]


class _PlainEvent(_Base):
    __tablename__ = "plain_outbox"
    id: Mapped[UUID] = mapped_column(primary_key=True)
    topic: Mapped[str]
    key: Mapped[str]
    payload: Mapped[bytes]


async def aggregate(bench: Bench) -> AsyncIterator[list[Row]]:
    """Saving objects that each `emit` a record, against adding a mapped outbox row for each"""

    async def save(count: int, emits: bool) -> None:
        with session.begin():
            for id, topic, key, payload in _rows(count):
                session.add(order := _Order(total=1))
                if emits:
                    order.emit(Record(topic, payload, id=id, key=key))
                else:
                    session.add(_PlainEvent(id=id, topic=topic, key=key, payload=payload))

    async with bench.database(BesidePlainTable()) as dsn:
        async with connect(dsn) as connection:
            await connection.execute(_ORDERS)
        engine = sqlalchemy.create_engine(dsn.replace("postgresql:", "postgresql+psycopg:"))
        with Session(engine) as session:
            for count in (1, 10, bench.records(1000)):
                ways = (partial(save, count, emits) for emits in (True, False))
                yield [await against(bench, dsn, f"{count:,} a transaction", *ways)]
        engine.dispose()


async def inbox(bench: Bench) -> AsyncIterator[list[Row]]:
    """`Inbox.accept`, against a bare INSERT that ignores conflicts"""
    ours = Inbox()

    async def accept(by_hand: bool, repeated: UUID | None) -> None:
        async with connection.transaction():
            if by_hand:
                await connection.fetchval(_ACCEPT, repeated or uuid4())
            else:
                await ours.accept(connection, repeated or uuid4(), consumer="billing")

    async with bench.database(BesidePlainTable()) as dsn, connect(dsn) as connection:
        await connection.execute(_PLAIN_INBOX)
        for remembered in (0, bench.records(200_000)):
            for table in ("aioutbox.inbox", "plain_inbox"):
                await connection.execute(_REMEMBER.format(table), remembered)
            for name, repeated in (("a new id", None), ("a repeat", uuid4())):
                ways = (partial(accept, by_hand, repeated) for by_hand in (False, True))
                yield [await against(bench, dsn, f"{name}, among {remembered:,}", *ways)]


async def _schedule(connection: asyncpg.Connection, count: int) -> list[UUID]:
    """Put records for tomorrow in both outboxes, and give their ids."""
    rows = _rows(count)
    records = [Record(TOPIC, row[3], id=row[0], deliver_at=timedelta(days=1)) for row in rows]
    async with connection.transaction():
        await Writer().write_many(connection, records)
        await connection.copy_records_to_table(
            "plain_outbox", records=rows, columns=["id", "topic", "key", "payload"]
        )
    return [record.id for record in records]


async def cancel(bench: Bench) -> AsyncIterator[list[Row]]:
    """Cancelling or replacing a scheduled record, against a bare DELETE or UPDATE"""
    writer, payload = Writer(), make_payload(0)

    def replace(connection: asyncpg.Connection, id: UUID) -> Any:
        record = Record(TOPIC, payload, id=id, deliver_at=timedelta(days=2))
        return writer.write(connection, record, replace=True)

    def delete(connection: asyncpg.Connection, id: UUID) -> Any:
        return connection.fetchval("DELETE FROM plain_outbox WHERE id = $1 RETURNING true", id)

    def update(connection: asyncpg.Connection, id: UUID) -> Any:
        sql = "UPDATE plain_outbox SET payload = $2 WHERE id = $1 RETURNING true"
        return connection.fetchval(sql, id, payload)

    async def change(how: Any, ids: Iterator[UUID]) -> None:
        async with connection.transaction():
            if not await how(connection, next(ids)):
                raise WrongResultError("A scheduled record could not be changed.")

    few = 3000 * bench.runs  # More than the rounds can use up.
    for waiting, subscriptions in ((few, 1), (few + bench.records(100_000), 1), (few, 10)):
        async with bench.database(BesidePlainTable()) as dsn, connect(dsn) as connection:
            for number in range(1, subscriptions):
                await Admin(dsn).subscribe(f"s{number}", ["*"])
            ids = await _schedule(connection, waiting)
            case = f"{waiting:,} waiting, subscriptions: {subscriptions}"
            for ours, bare in ((replace, update), (writer.cancel, delete)):
                ways = partial(change, ours, iter(ids)), partial(change, bare, iter(ids))
                yield [await against(bench, dsn, f"{ours.__name__}: {case}", *ways)]


async def patterns(bench: Bench) -> AsyncIterator[list[Row]]:
    """`write_many` of 20, beside subscriptions of 20 patterns each, of which one takes a record"""
    writer = Writer()

    async def write() -> None:
        records = [Record(f"team{n % 10}.event{n}.v1", make_payload(n)) for n in range(20)]
        async with connection.transaction():
            await writer.write_many(connection, records)

    for ending in ("*", "v[0-9]"):
        async with (
            bench.database(BesidePlainTable()) as dsn,
            connect(dsn) as connection,
            asyncpg.create_pool(dsn, min_size=1, max_size=1) as pool,
        ):
            admin = Admin(pool)
            await admin.unsubscribe("default")
            for start, count in itertools.pairwise((0, 10, 30, 40, 200)):
                for team in range(start, count):
                    topics = [f"team{team}.event{n}.{ending}" for n in range(20)]
                    await admin.subscribe(f"team{team}", topics)
                (cost,) = (await costs(bench, dsn, {"write": write})).values()
                label = f"{count} subscriptions, patterns that end in `{ending}`"
                yield [Row(label, cost.elapsed / 1000, "ms", str(cost))]
