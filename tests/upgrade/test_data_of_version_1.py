"""What release 0.1.0 stored is whole, and in order, after the upgrade."""

from datetime import timedelta

import asyncpg
import pytest

from aioutbox import Inbox, Status, Writer, migration_sql
from tests.support.harness import ids_by_key, numbered
from tests.upgrade import version_1
from tests.upgrade.delivery import assert_all_go_out_in_order


@pytest.fixture(autouse=True)
async def _installed(app):
    await app.pool.execute(version_1.SCHEMA)


async def upgrade(app):
    await app.pool.execute(migration_sql(from_version=1))


async def test_every_record_keeps_its_content_and_its_state(app):
    had = await version_1.fill(app.pool)
    await upgrade(app)

    for record in (record for group in vars(had).values() for record in group):
        found = await app.admin.get(record.id)
        for field in ("topic", "key", "payload", "content_type"):
            assert getattr(found, field) == getattr(record, field)
        assert dict(found.headers) == dict(record.headers)
    first = {name: await app.admin.get(group[0].id) for name, group in vars(had).items()}
    assert (first["done"].status, first["done"].skipped) == (Status.DONE, False)
    assert (first["skipped"].status, first["skipped"].skipped) == (Status.DONE, True)
    assert (first["failed"].status, first["failed"].last_error) == (Status.FAILED, "too large")
    assert (first["retrying"].attempts, first["retrying"].last_error) == (1, "timed out")
    assert first["retrying"].due_at - first["retrying"].created_at > timedelta(minutes=59)
    assert first["scheduled"].due_at - first["scheduled"].created_at > timedelta(hours=23)
    assert (first["replayed"].status, first["replayed"].replay) == (Status.PENDING, 1)
    stats = await app.admin.stats()
    assert (stats.pending + stats.progress, stats.failed, stats.scheduled) == (22, 1, 1)
    assert [topic.topic for topic in stats.topics if topic.paused] == ["paused"]


async def test_every_record_goes_out_when_it_should_and_in_order(app):
    had = await version_1.fill(app.pool)
    free = [*had.replayed, *had.down, *had.leased, *had.due, *had.fresh]
    await assert_all_go_out_in_order(app, had, free)


async def test_history_still_dedupes_replays_and_prunes(app):
    had, accepted = await version_1.fill(app.pool), await version_1.accept(app.pool, "billing")
    await upgrade(app)
    await app.write(*had.done, *had.skipped)
    assert await app.status(had.done[0]) is Status.DONE
    async with app.pool.acquire() as conn, conn.transaction():
        assert not await Inbox().accept(conn, accepted, consumer="billing")

    assert await app.admin.requeue(*(record.id for record in reversed(had.done))) == 2
    assert await app.admin.prune(0) == len(had.skipped)
    await app.outbox().drain()
    sent = ids_by_key(call.record for call in app.broker.acked)
    assert sent["done-0"] == [record.id for record in had.done]
    assert sent["replayed-0"] == [had.replayed[0].id]


async def test_no_history_is_deleted_until_a_retention_is_given(app):
    had = await version_1.fill(app.pool)
    await app.pool.execute("UPDATE aioutbox.done SET at = at - interval '30 days'")
    await app.outbox().drain()
    assert await app.status(had.done[0]) is Status.DONE

    await app.outbox(retention=timedelta(days=29)).drain()
    assert await app.admin.get(had.done[0].id) is None


async def test_a_new_writer_is_refused_until_the_upgrade_and_told_what_to_do(app):
    records = numbered(40, keys=1)
    async with app.pool.acquire() as conn:
        for write in (
            lambda: Writer().write(conn, records[0]),
            lambda: Writer().write_many(conn, records),
        ):
            with pytest.raises(asyncpg.PostgresError) as refusal:
                async with conn.transaction():
                    await write()
            assert refusal.match("aioutbox migrate")
        assert await app.outbox().drain() == 0
        async with conn.transaction():
            await Writer().write(conn, records[0])
            await Writer().write_many(conn, records[1:])
    assert await app.outbox().drain() == 40
    app.broker.assert_each_once_in_key_order(records)
