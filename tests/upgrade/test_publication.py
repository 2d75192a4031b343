"""A publication of all tables, as Debezium makes, forbids changes to a table that has no key."""

from datetime import timedelta
from uuid import uuid4

import pytest

from aioutbox import Inbox, PermanentError, Record, ThrottledError, Writer, migration_sql
from aioutbox.testing import MemoryBroker, clear
from tests.support.harness import numbered
from tests.upgrade import version_1, version_2

PUBLISH = "CREATE PUBLICATION everything FOR ALL TABLES"


@pytest.mark.parametrize("release", [version_1, version_2], ids=["0.1.0", "0.2.0"])
async def test_a_release_can_be_upgraded(app, release):
    await app.pool.execute(release.SCHEMA)
    had = await release.fill(app.pool)
    await app.pool.execute(PUBLISH)
    await app.outbox().drain()
    assert {record.id for record in had.fresh} <= {call.record.id for call in app.broker.acked}


async def test_every_table_that_can_be_published_has_a_primary_key(app):
    await app.pool.execute(f"{PUBLISH}; {migration_sql()}")
    has_key = await app.pool.fetch(
        "SELECT tablename, EXISTS (SELECT FROM pg_index WHERE indisprimary"
        " AND indrelid = ('aioutbox.' || tablename)::regclass) FROM pg_publication_tables"
    )
    assert ("queue", True) in map(tuple, has_key)
    assert [table for table, keyed in has_key if not keyed] == []


async def test_a_new_outbox_can_do_everything(app):
    await app.pool.execute(PUBLISH)
    broker, writer, admin = MemoryBroker(), Writer(), app.admin
    assert await app.outbox(broker, topics=["t"], retention=3600).drain() == 0
    sent, cancelled, replaced, erased = await app.write(*numbered(4, keys=1))
    bad, _ = await app.write(Record("bad", 1), Record("t", 2, expires_at=timedelta(0)))
    async with app.pool.acquire() as conn, conn.transaction():
        assert await writer.cancel(conn, cancelled.id)
        assert await writer.write(conn, replaced, replace=True)
        assert await Inbox().accept(conn, uuid4(), consumer="billing")
        assert await Inbox(retention=1).prune(conn, consumer="billing", shorten=True) == 0
    assert await admin.erase(erased.id) == 1

    broker.fail(PermanentError("no"), topic="bad")
    broker.fail(ThrottledError("slower", 0.01), topic="t", times=1)
    async with app.outbox(broker, topics=["t", "bad"], rate_limit=1000):
        await app.events.delivered(2)
        await app.eventually("SELECT count(*) FROM aioutbox.queue WHERE state = 'failed'")
    assert await admin.pause("t")
    assert await admin.resume("t")
    assert await admin.skip(bad.id) == 1
    assert await admin.requeue(sent.id) == 1
    assert await app.outbox(broker).drain() == 1
    assert await admin.subscribe("second", ["t"], since="1h") == 2
    assert await admin.unsubscribe("second")
    assert await admin.prune(0) == 6
    async with app.pool.acquire() as conn:
        await clear(conn)
