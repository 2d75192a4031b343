"""Calls that need only asyncpg. A checker must report the lines marked "wrong", and no others."""

from collections.abc import Sequence
from typing import Any

import asyncpg

from aioutbox import (
    Admin,
    AsyncConnectionLike,
    BatchBroker,
    Broker,
    Delivery,
    Inbox,
    Outbox,
    Record,
    RoutingBroker,
    SyncInbox,
    SyncWriter,
    Writer,
)
from aioutbox.brokers import Router
from aioutbox.testing import MemoryBroker, written

URL = "postgresql://"
record = Record("t", b"")
writer = Writer()


async def connections(conn: asyncpg.Connection, pool: asyncpg.Pool) -> None:
    await writer.write(conn, record)
    async with pool.acquire() as pooled:
        await writer.write_many(pooled, [record])
        await Inbox().accept(pooled, record.id, consumer="c")
        await written(pooled)
    await writer.write(URL, record)  # wrong
    await writer.write(None, record)  # wrong
    await writer.write(pool, record)  # wrong
    await writer.write(pool.acquire(), record)  # wrong
    await writer.write(conn.transaction(), record)  # wrong
    await writer.write_many(pool, [record])  # wrong
    await writer.cancel(pool, record.id)  # wrong
    await Inbox().accept(pool, record.id, consumer="c")  # wrong
    await Inbox().prune(pool, consumer="c")  # wrong
    SyncWriter().write(conn, record)  # wrong
    SyncWriter().write_many(URL, [record])  # wrong
    SyncWriter().cancel(URL, record.id)  # wrong
    SyncInbox().accept(conn, record.id, consumer="c")  # wrong
    SyncInbox().prune(conn, consumer="c")  # wrong


async def own_wrapper(conn: AsyncConnectionLike) -> bool:
    return await writer.write(conn, record)


class Plain:
    async def publish(self, topic: str, payload: bytes) -> None: ...


class WithRecord:
    async def publish(self, topic: str, payload: bytes, *, record: Delivery) -> None: ...


class Blocking:
    def publish(self, topic: str, payload: bytes) -> None: ...


class OnlyRoutes:
    def broker_for(self, topic: str) -> Broker:
        return Plain()


class Batches(WithRecord, BatchBroker):
    async def publish_many(
        self, topic: str, payloads: Sequence[bytes], *, records: Sequence[Delivery]
    ) -> list[ValueError | None]:
        return [None for _ in records]


class ForgetsItsBatches(WithRecord, BatchBroker):
    pass


class ReturnsFlags(WithRecord, BatchBroker):
    async def publish_many(self, t: str, p: Any, *, records: Any) -> list[bool]:  # wrong
        return [True]


class BlockingBatches(WithRecord, BatchBroker):
    def publish_many(self, t: str, p: Any, *, records: Any) -> None: ...  # wrong


class ForgetsTheTopic(WithRecord):
    async def publish_many(self, payloads: list[bytes], *, records: list[Delivery]) -> None: ...


def brokers(routing: RoutingBroker, batches: BatchBroker) -> BatchBroker:
    Outbox(Plain(), URL)
    Outbox(WithRecord(), URL)
    Outbox(MemoryBroker(), URL)
    Outbox(Router({"*": Batches()}), URL)
    Outbox(OnlyRoutes(), URL)
    Outbox(routing, URL)
    Outbox(batches, URL)
    Outbox(Blocking(), URL)  # wrong
    Outbox(ForgetsItsBatches(), URL)  # wrong
    return ForgetsTheTopic()  # wrong


async def topics(admin: Admin, routes: dict[str, Broker], listed: Sequence[str]) -> None:
    Outbox(Plain(), URL, topics=["a"])
    Outbox(Plain(), URL, topics=("a", "b"))
    Outbox(Plain(), URL, topics={"a"})
    Outbox(Plain(), URL, topics=listed)
    Outbox(Plain(), URL, topics=routes.keys())
    Outbox(Plain(), URL, topics=(name for name in routes))
    Outbox(Plain(), URL, topics=routes)  # wrong
    Outbox(Plain(), URL, topics="orders.*")  # wrong
    Outbox(Plain(), URL, topics=[7])  # wrong
    await admin.subscribe("s", ["a"])
    await admin.subscribe("s", routes)  # wrong
    await admin.subscribe("s", "orders.*")  # wrong
