"""What release 0.2.0 stored is whole, and in order, after the upgrade."""

from datetime import timedelta
from uuid import uuid4

import pytest

from aioutbox import Inbox, Record, Status, Writer, migration_sql
from tests.support.harness import ScriptedBroker, numbered
from tests.upgrade import version_2
from tests.upgrade.delivery import assert_all_go_out_in_order
from tests.upgrade.version_2 import OldAdmin, OldRelay


@pytest.fixture(autouse=True)
async def _installed(app):
    await app.pool.execute(version_2.SCHEMA)


async def upgrade(app):
    await app.pool.execute(migration_sql(from_version=2))


async def test_every_record_keeps_its_content_and_its_state(app):
    had = await version_2.fill(app.pool)
    await upgrade(app)

    first = {name: await app.admin.get(group[0].id) for name, group in vars(had).items()}
    for record in (record for group in vars(had).values() for record in group):
        found = await app.admin.get(record.id)
        assert found.erased == (record in had.erased)
        if not found.erased:
            for field in ("topic", "tenant", "key", "payload", "content_type"):
                assert getattr(found, field) == getattr(record, field)
            assert dict(found.headers) == dict(record.headers)
    assert first["done"].outcome == "delivered"
    for outcome in ("skipped", "cancelled", "expired", "discarded"):
        assert (first[outcome].status, first[outcome].outcome) == (Status.DONE, outcome)
    assert first["discarded"].reason == "unwanted"
    assert (first["failed"].status, first["failed"].last_error) == (Status.FAILED, "too large")
    assert (first["retrying"].attempts, first["retrying"].last_error) == (1, "timed out")
    assert first["retrying"].due_at - first["retrying"].created_at > timedelta(minutes=59)
    assert first["scheduled"].due_at - first["scheduled"].created_at > timedelta(hours=23)
    assert (first["replayed"].status, first["replayed"].replay) == (Status.PENDING, 1)
    assert (await app.admin.get(had.fresh[-1].id)).expires_at is not None
    stats = await app.admin.stats()
    assert (stats.failed, stats.scheduled) == (1, 1)
    assert [topic.topic for topic in stats.topics if topic.paused] == ["paused"]


async def test_every_record_goes_out_when_it_should_and_in_order(app):
    had = await version_2.fill(app.pool)
    free = [*had.replayed, *had.leased, *had.returned, *had.due, *had.fresh]
    await assert_all_go_out_in_order(app, had, free)


async def test_ids_stay_known_and_only_unsent_records_can_be_cancelled(app):
    had, accepted = await version_2.fill(app.pool), uuid4()
    await version_2.accept(app.pool, accepted)
    await upgrade(app)
    async with app.pool.acquire() as conn, conn.transaction():
        assert not await Inbox().accept(conn, accepted, consumer="billing")
        for record, *_ in (had.done, had.failed, had.leased, had.discarded, had.erased):
            assert not await Writer().write(conn, record, replace=True), record.topic
        for record, *_ in (had.scheduled, had.fresh, had.cancelled):
            assert await Writer().cancel(conn, record.id), record.topic


async def test_a_record_that_was_cancelled_is_no_part_of_the_history(app):
    kept, cancelled, orphan = records = numbered(3, keys=1)
    await OldRelay(app.pool, "gone").start()
    await version_2.write_many(app.pool, records)
    assert await version_2.cancel(app.pool, cancelled)
    await OldAdmin(app.pool).unsubscribe("gone")
    await upgrade(app)
    await app.admin.subscribe("new", ["t"], since="1h")
    await app.outbox(subscription="new", topics=["t"]).drain()
    app.broker.assert_each_once_in_key_order([kept, orphan])


async def test_each_subscription_keeps_its_place_and_unrouted_records_wait(app):
    ahead = await OldRelay(app.pool, "ahead").start(["t"])
    await (await OldRelay(app.pool, "behind").start(["t"])).leave()
    early, late = numbered(2, keys=1), numbered(2, keys=1, start=2)
    await version_2.write_many(app.pool, early)
    await ahead.deliver()
    await ahead.leave()
    await version_2.write_many(app.pool, late + (unrouted := numbered(2, "u", keys=1)))
    for name, topic, records in [
        ("ahead", "t", late),
        ("behind", "t", early + late),
        ("new", "u", unrouted),
    ]:
        broker = ScriptedBroker()
        await app.outbox(broker, subscription=name, topics=[topic]).drain()
        broker.assert_each_once_in_key_order(records)


@pytest.mark.parametrize(("days", "kept"), [(20, True), (40, False)])
async def test_the_retention_that_was_in_force_still_holds(app, days, kept):
    await OldRelay(app.pool, "long").start(["u"], retention=30 * 86400.0)
    relay = await OldRelay(app.pool, "short").start(["t"], retention=60.0)
    await version_2.write(app.pool, record := Record("t", 1))
    await relay.deliver()
    await app.pool.execute("UPDATE aioutbox.done SET at = at - $1::interval", timedelta(days=days))
    await app.outbox(subscription="short", topics=["t"]).drain()
    assert (await app.admin.get(record.id) is not None) == kept


async def test_a_history_that_was_half_given_is_finished(app):
    relay, admin = await OldRelay(app.pool).start(), OldAdmin(app.pool)
    for record in (records := numbered(6, keys=1)):
        await version_2.write(app.pool, record)
    await relay.deliver()
    await admin.fill(await admin.subscribe("new", ["t"], since="yesterday"), reach=2)
    assert 0 < await app.pool.fetchval("SELECT count(*) FROM aioutbox.queue") < len(records)
    await app.outbox(subscription="new", topics=["t"]).drain()
    app.broker.assert_each_once_in_key_order(records)


async def test_unrouted_records_that_no_relay_had_adopted_yet_are_delivered(app):
    await version_2.write_many(app.pool, records := numbered(3, keys=1))
    await OldAdmin(app.pool).subscribe("new", ["t"])
    await version_2.write_many(app.pool, later := numbered(3, keys=1, start=3))
    await app.outbox(subscription="new", topics=["t"]).drain()
    app.broker.assert_each_once_in_key_order(records + later)
