"""After a cancel has answered True, only an operator's replay of its id publishes the record."""

from datetime import timedelta

import pytest

from aioutbox import Record, Writer
from tests.life.steps import PATIENT, cancel, in_state
from tests.support.harness import poll
from tests.support.history import let_pass


async def unsubscribed(app, record):
    assert await app.admin.unsubscribe("first")


async def skipped(app, record):
    assert await app.admin.skip(record.id, subscription="first") == 1


async def given_up_on(app, record):
    async def expired():
        await app.outbox(subscription="first", give_up_after=0.01).drain()
        return await app.admin.count(outcome="expired", subscription="first")

    await poll(expired)


@pytest.fixture(params=[unsubscribed, skipped, given_up_on])
def cancelled_after_it_ended(app, request):
    """Writes a record, ends its delivery for the subscription "first" unsent, and cancels it."""

    async def run():
        gives_up = 0.01 if request.param is given_up_on else None
        await app.outbox(subscription="first", give_up_after=gives_up).drain()
        await app.admin.pause("t")
        (record,) = await app.write(Record("t", 1))
        await request.param(app, record)
        assert await cancel(app, record)
        await app.admin.resume("t")
        return record

    return run


async def test_the_history_leaves_it_out(app, cancelled_after_it_ended):
    record = await cancelled_after_it_ended()
    assert await app.admin.subscribe("new", ["t"], "1h") == 0
    assert await app.outbox(subscription="new").drain() == 0
    assert await cancel(app, record)


async def test_a_replay_by_filters_leaves_it_out(app, cancelled_after_it_ended):
    await cancelled_after_it_ended()
    assert await app.admin.requeue(status="done") == 0
    for outcome in ("skipped", "discarded"):
        assert await app.admin.requeue(outcome=outcome) == 0
    assert await app.outbox(subscription="first").drain() == 0


async def test_it_stays_out_when_the_cancelled_delivery_is_pruned_before_another(
    app, cancelled_after_it_ended
):
    await app.outbox(subscription="first", retention=timedelta(days=7)).drain()
    await app.outbox(subscription="brief", retention=60).drain()
    record = await cancelled_after_it_ended()
    await let_pass(app, hours=1)
    await app.outbox(subscription="brief").drain()
    assert await app.admin.get(record.id)
    assert await app.admin.subscribe("new", ["t"], "1d") == 0


async def test_a_replay_by_filters_does_not_count_it_after_a_later_skip(app):
    await app.outbox().drain()
    (record,) = await app.write(Record("t", 1, deliver_at=timedelta(hours=1)))
    assert await cancel(app, record)
    assert await app.admin.requeue(record.id) == 1
    assert await app.admin.skip(record.id) == 1
    assert len(await app.admin.select(skipped="only")) == 0
    assert await app.admin.requeue(skipped="only") == 0


async def test_a_scheduled_record_of_a_removed_subscription_stays_cancelled(app):
    await app.outbox(subscription="first").drain()
    (record,) = await app.write(Record("t", 1, deliver_at=timedelta(hours=1)))
    await app.admin.unsubscribe("first")
    assert await cancel(app, record)
    assert await app.admin.subscribe("new", ["t"], "1h") == 0


async def test_an_operator_can_still_replay_its_id(app):
    await app.outbox(subscription="first").drain()
    (record,) = await app.write(Record("t", 1, deliver_at=timedelta(hours=1)))
    await skipped(app, record)
    assert await cancel(app, record)
    assert await app.admin.requeue(record.id) == 1
    assert await app.outbox(subscription="first").drain() == 1
    assert not await cancel(app, record)


@pytest.mark.parametrize("isolation", ["repeatable_read", "serializable"])
@pytest.mark.parametrize("change", ["cancel", "replace"])
async def test_its_key_flows_though_its_snapshot_is_older_than_every_subscription(
    app, conn, isolation, change
):
    first, _ = await app.write(Record("held", "A", key="k"), Record("t", "B", key="k"))
    await app.admin.pause("held")
    async with conn.transaction(isolation=isolation):
        await conn.execute("SELECT 'takes the snapshot'")
        await app.start(**PATIENT)
        await in_state(app, "behind")
        if change == "cancel":
            assert await Writer().cancel(conn, first.id)
        else:
            moved = Record("held", "A", id=first.id)
            assert await Writer().write(conn, moved, replace=True)
    await app.events.delivered(1)
    assert app.broker.values == ["B"]
