import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from uuid import uuid4

import pytest

from aioutbox import Admin, ConfigurationError, InvalidRecordError, Record, RetryPolicy, Status
from aioutbox.events import Retrying
from tests.support.harness import hang, ids_by_key, numbered

VERBS = ["requeue", "skip", "fail"]


async def test_requeue_retries_a_failed_record_in_its_place(app, fail_on):
    records = await app.write(*numbered(5, keys=1))
    await fail_on({records[1].id: "bad"})
    app.broker.script = None

    assert await app.admin.requeue(key="t-0") == 1

    await app.events.delivered(5)
    app.broker.assert_each_once_in_key_order(records)


async def test_requeue_cuts_a_retrying_records_wait_short(app):
    async def fail_once(call):
        if call.record.attempt == 1:
            raise ConnectionError

    app.broker.script = fail_once
    (record,) = await app.write(Record("t", 0))
    await app.start(retry=RetryPolicy(delay=3600, max_delay=3600))
    await app.events.seen(Retrying)

    assert await app.admin.requeue(record.id) == 1
    await app.events.delivered(1)


async def test_skip_frees_the_key_and_publishes_nothing(app, fail_on):
    records = await app.write(*numbered(4, keys=1))
    await fail_on({records[0].id: "bad"})

    assert await app.admin.skip(records[0].id) == 1

    await app.events.delivered(3)
    assert app.broker.values == [1, 2, 3]
    skipped = await app.admin.get(records[0].id)
    assert (skipped.status, skipped.skipped) == (Status.DONE, True)


async def test_a_replay_goes_to_its_keys_tail(app):
    (first,) = await app.write(*numbered(1, keys=1))
    await app.outbox().drain()
    await app.write(*numbered(1, keys=1, start=1))

    assert await app.admin.requeue(first.id, str(first.id).upper()) == 1

    await app.outbox().drain()
    assert [(call.value, call.record.replay) for call in app.broker.acked] == [
        (0, 0),
        (1, 0),
        (0, 1),
    ]


@pytest.mark.parametrize("by", ["filter", "ids"])
async def test_a_bulk_replay_beside_a_relay_sends_each_once_in_key_order(app, by):
    # Random ids, and batches that share one time: only seq tells their order.
    records = [Record("t", n, key=f"k{n % 7}", id=uuid4()) for n in range(3500)]
    await app.write(*records[:2500])
    await app.write(*records[2500:])
    await app.start()
    await app.events.delivered(len(records))
    app.broker.acked.clear()
    totals = []

    if by == "filter":
        count = await app.admin.requeue(status="done", on_progress=totals.append)
    else:
        count = await app.admin.requeue(*(r.id for r in records[::-1]), on_progress=totals.append)

    assert count == totals[-1] == len(records)
    assert len(set(totals)) > 1
    await app.events.delivered(2 * len(records))
    assert ids_by_key(call.record for call in app.broker.acked) == ids_by_key(records)
    assert {call.record.replay for call in app.broker.acked} == {1}


async def test_a_change_reaches_more_failed_records_than_their_index_serves(app):
    await app.write(*numbered(20_500))
    await app.pool.execute("UPDATE aioutbox.queue SET state = 'failed' WHERE seq > 100")

    assert await app.admin.skip(topic="t") == 20_400
    assert (await app.admin.stats(exact=True)).pending == 100


async def test_filters_match_failed_records_unless_a_status_is_given(app):
    done, failed, pending = await app.write(*numbered(3))
    await app.admin.skip(done.id)
    await app.admin.fail(failed.id)

    assert await app.admin.skip(topic="t") == 1
    assert await app.admin.requeue(topic="t") == 0
    assert await app.status(pending) is Status.PENDING
    assert await app.admin.fail(topic="t", status="pending") == 1


async def test_a_status_beside_ids_keeps_a_second_click_from_replaying(app):
    (record,) = await app.write(Record("t", 0))
    await app.admin.fail(record.id)
    assert await app.admin.requeue(record.id, status="failed") == 1
    await app.outbox().drain()
    assert await app.admin.requeue(record.id, status="failed") == 0


async def test_two_operators_replay_a_record_once(app):
    (record,) = await app.write(Record("t", 0))
    await app.outbox().drain()
    assert sum(await asyncio.gather(*(app.admin.requeue(record.id) for _ in range(4)))) == 1


async def test_a_delivered_record_is_never_failed_or_skipped(app):
    (record,) = await app.write(Record("t", 0))
    await app.outbox().drain()
    for verb in (app.admin.fail, app.admin.skip):
        assert await verb(record.id, uuid4()) == await verb(status="done") == 0
    stored = await app.admin.get(record.id)
    assert (stored.status, stored.skipped) == (Status.DONE, False)


async def test_a_record_under_a_live_lease_is_left_alone(app):
    app.broker.script = hang
    (record,) = await app.write(Record("t", 0))
    await app.start(publish_timeout=100)
    await app.broker.called(1)
    for name in VERBS:
        verb = getattr(app.admin, name)
        assert await verb(record.id) == await verb(status="progress") == 0
    assert await app.status(record) is Status.PROGRESS


@pytest.mark.parametrize("name", VERBS)
async def test_a_change_that_does_not_say_which_records_is_refused(app, name):
    (record,) = await app.write(Record("t", 0))
    await app.admin.fail(record.id)
    verb = getattr(app.admin, name)
    with pytest.raises(ConfigurationError, match="ids or at least one filter"):
        await verb()
    with pytest.raises(ConfigurationError, match="ids or at least one filter"):
        await verb(topic=None)
    with pytest.raises(InvalidRecordError, match="empty"):
        await verb(topic="t", key="")
    with pytest.raises(TypeError, match="'keys' is not a filter"):
        await verb(topic="t", keys="k")
    assert await verb(record.id, topic="another") == 0
    with pytest.raises(InvalidRecordError, match="one by one"):
        await verb([record.id])
    with pytest.raises(InvalidRecordError, match="whole UUID"):
        await verb(record.id, "1234")
    assert await app.status(record) is Status.FAILED


async def test_a_paused_topic_waits_until_it_is_resumed(app):
    assert [await app.admin.pause("t") for _ in range(2)] == [True, False]
    await app.start()
    held = await app.write(*numbered(20, keys=2))
    free = await app.write(*numbered(3, "other"))
    await app.events.delivered(3)
    assert {call.topic for call in app.broker.calls} == {"other"}

    assert [await app.admin.resume("t") for _ in range(2)] == [True, False]

    await app.events.delivered(23)
    app.broker.assert_each_once_in_key_order([*held, *free])


async def test_prune_forgets_only_what_has_long_been_done(app):
    await app.write(*numbered(2500))
    await app.outbox(batch_size=500).drain()
    await app.pool.execute("UPDATE aioutbox.done SET at = at - interval '8 days'")
    recent, failed, pending = await app.write(*numbered(3))
    await app.admin.skip(recent.id)
    await app.admin.fail(failed.id)
    totals = []

    assert await app.admin.count_prunable("7d") == 2500
    assert await app.admin.prune(timedelta(days=7), on_progress=totals.append) == 2500

    assert len(totals) > 1
    assert await app.admin.count() == 3
    assert await app.admin.prune(0) == 1
    assert [record.id for record in await app.admin.list()] == [failed.id, pending.id]


@pytest.mark.parametrize("name", ["skip", "requeue"])
async def test_a_bulk_change_leaves_out_records_that_fail_while_it_runs(app, name):
    heads = await app.write(*numbered(2100, keys=2100))
    await app.admin.fail(status="pending")
    followers = await app.write(*numbered(50, keys=2100, start=2100))

    def fail_followers(_total):
        # As a relay would, once the first batch has freed their keys.
        with ThreadPoolExecutor() as thread:
            failing = Admin(app.dsn).fail(*(record.id for record in followers))
            thread.submit(asyncio.run, failing).result()

    assert await getattr(app.admin, name)(topic="t", on_progress=fail_followers) == len(heads)
    assert [record.id for record in await app.admin.list(status="failed")] == [
        record.id for record in followers
    ]


async def test_a_selection_is_changed_as_it_was_counted(app):
    kept, requeued, later = await app.write(*numbered(3))
    await app.admin.fail(kept.id, requeued.id)
    matches = await app.admin.select(topic="t")
    await app.admin.requeue(requeued.id)
    await app.admin.fail(later.id)

    assert list(matches) == [kept.id, requeued.id]
    assert list(await app.admin.select(topic="t", as_of=matches.as_of)) == [kept.id]
    assert await app.admin.skip(matches) == 1
    assert [await app.status(record) for record in (kept, requeued, later)] == [
        Status.DONE,
        Status.PENDING,
        Status.FAILED,
    ]
    assert await app.admin.requeue(matches) == 0
    assert await app.admin.skip(await app.admin.select(topic="other")) == 0
    with pytest.raises(ConfigurationError, match="by itself"):
        await app.admin.skip(matches, topic="t")


async def test_requeue_does_not_send_a_scheduled_record_early(app):
    (record,) = await app.write(Record("t", 0, deliver_at=timedelta(days=1)))
    due_at = (await app.admin.get(record.id)).due_at
    await app.admin.fail(topic="t", status="pending")

    assert await app.admin.requeue(topic="t") == 1

    assert await app.outbox().drain() == 0
    assert (await app.admin.get(record.id)).due_at == due_at


async def test_undoing_a_skip_in_bulk_does_not_send_a_scheduled_record_early(app):
    later, _ = await app.write(Record("t", 0, deliver_at=timedelta(days=1)), Record("t", 1))
    due_at = (await app.admin.get(later.id)).due_at
    await app.admin.skip(status="pending")

    assert await app.admin.requeue(skipped="only") == 2

    await app.outbox().drain()
    assert app.broker.values == [1]
    assert (await app.admin.get(later.id)).due_at == due_at
    assert (await app.admin.stats()).scheduled == 1

    await app.admin.skip(later.id)
    await app.admin.requeue(later.id)
    assert await app.outbox().drain() == 1
