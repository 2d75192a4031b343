"""Records that no subscription took go to every one that comes to match them within an hour."""

import asyncio
from datetime import timedelta

import pytest

from aioutbox import Record, Status, Writer
from tests.life.steps import cancel
from tests.support.harness import hang, numbered
from tests.support.history import end_the_hour_of_sharing
from tests.support.holds import holding_rows


@pytest.fixture(params=["a new outbox", "a new topic"])
async def outbox_age(app, request):
    """Unrouted records are kept in one way before the first subscription, and another after."""
    if request.param == "a new topic":
        await app.admin.subscribe("older", ["elsewhere"])


either_age = pytest.mark.usefixtures("outbox_age")
either_topics = pytest.mark.parametrize("topics", [None, ["t"]], ids=["all topics", "a pattern"])


@either_age
@either_topics
async def test_each_that_starts_gets_all_in_order_while_writers_go_on(app, reader, topics):
    records, readers = [], []
    for name in ("first", "second", "third"):
        records += await app.write(*numbered(10, keys=3, start=len(records)))
        readers.append(await reader(name, topics))
        await readers[0].events.delivered(len(records))
    records += await app.write(*numbered(10, keys=3, start=len(records)))

    for each in readers:
        await each.events.delivered(40)
        each.assert_each_once_in_key_order(records)


@either_age
@either_topics
async def test_each_that_drains_gets_all(app, drained, topics):
    records = []
    for name in ("first", "second", "third"):
        records += await app.write(*numbered(10, keys=3, start=len(records)))
        (await drained(name, topics)).assert_each_once_in_key_order(records)


@either_age
async def test_subscriptions_that_start_together_each_get_all(app, drained):
    records = await app.write(*numbered(30, keys=3))
    for each in await asyncio.gather(*(drained(f"s{n}", ["t"]) for n in range(4))):
        each.assert_each_once_in_key_order(records)


@either_age
@either_topics
async def test_they_are_shared_before_any_relay_has_run(app, drained, topics):
    records = []
    for name in ("first", "second"):
        records += await app.write(*numbered(10, keys=3, start=len(records)))
        await app.admin.subscribe(name, topics or ["*"])
    for name in ("second", "first"):
        (await drained(name)).assert_each_once_in_key_order(records)


async def test_a_release_whose_writers_start_first_reaches_each_that_gains_the_topic(app, drained):
    for name in ("first", "second"):
        await drained(name, ["old"])
    records = []
    for name in ("first", "second"):
        count = len(records)
        records += await app.write(*(Record("new", count + n, key=f"k{n % 2}") for n in range(6)))
        (await drained(name, ["old", "new"])).assert_each_once_in_key_order(records)


@either_age
async def test_a_key_that_crosses_shared_topics_keeps_its_order(app, drained):
    records = await app.write(*(Record("ab"[n % 2], n, key="k") for n in range(10)))
    await drained("first", ["a"])
    records += await app.write(*(Record("ab"[n % 2], n, key="k") for n in range(10, 20)))
    (await drained("second", ["a", "b"])).assert_each_once_in_key_order(records)


@either_age
async def test_only_the_topics_that_match_are_shared(app, drained):
    wanted = await app.write(*numbered(3, "a"))
    await app.write(*numbered(3, "b"))
    await drained("first")
    (await drained("second", ["a"])).assert_each_once_in_key_order(wanted)


@either_age
async def test_nothing_is_given_twice_as_patterns_keep_changing(app, drained):
    records = await app.write(*numbered(5, keys=1))
    for name in ("first", "second"):
        (await drained(name, ["t"])).assert_each_once_in_key_order(records)
    for topics in (["t", "u"], ["u"], ["*"]):
        for name in ("first", "second"):
            await app.admin.subscribe(name, topics)
            assert (await drained(name)).calls == []


@either_age
async def test_they_outlive_the_subscription_that_took_them(app, drained):
    records = await app.write(*numbered(5, keys=1))
    await drained("first", ["t"])
    await app.admin.unsubscribe("first")
    records += await app.write(*numbered(5, keys=1, start=5))
    (await drained("second", ["t"])).assert_each_once_in_key_order(records)


@either_age
@either_topics
async def test_cancelled_expired_erased_and_skipped_records_stay_out(app, drained, topics):
    first, cancelled, erased, skipped, erased_later = await app.write(*numbered(5, keys=1))
    await app.write(Record("t", "expired", expires_at=timedelta(microseconds=1)))
    (last,) = await app.write(*numbered(1, keys=1, start=5))
    assert await cancel(app, cancelled)
    assert await app.admin.erase(erased.id) == 1
    assert await app.admin.skip(skipped.id) == 1
    (await drained("first", topics)).assert_each_once_in_key_order([first, erased_later, last])
    assert await app.admin.erase(erased_later.id) == 1
    (await drained("second", topics)).assert_each_once_in_key_order([first, last])


@either_age
@either_topics
async def test_what_one_subscription_skips_still_reaches_another(app, drained, topics):
    await app.admin.pause("t")
    records = await app.write(*numbered(3, keys=1))
    await drained("first", topics)
    assert await app.admin.skip(records[0].id, subscription="first") == 1
    await app.admin.resume("t")
    (await drained("second", topics)).assert_each_once_in_key_order(records)


@either_age
async def test_a_scheduled_record_is_shared_and_keeps_its_time(app, drained):
    (record,) = await app.write(Record("t", 1, deliver_at=timedelta(hours=1)))
    for name in ("first", "second"):
        assert (await drained(name, ["t"])).calls == []
    for name in ("first", "second"):
        assert await app.admin.count(status=Status.PENDING, subscription=name) == 1
    assert await cancel(app, record)


@either_age
@either_topics
@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
async def test_a_transaction_that_spans_a_start_leaves_no_gap_and_holds_nothing_up(
    app, reader, open_transaction, topics, isolation
):
    records = numbered(5, keys=1)
    await app.write(records[0])
    first = await reader("first", topics)
    await first.events.delivered(1)
    late = await open_transaction(isolation)
    await Writer().write(late, records[1])

    second = await reader("second", topics and [*topics, "other"])
    others = await app.write(Record("t", "another key", key="k"), Record("other", "another topic"))
    await second.events.delivered(3)
    await Writer().write(late, records[2])
    await late.execute("COMMIT")
    await app.write(*records[3:])

    await second.events.delivered(7)
    second.assert_each_once_in_key_order([*records, *others])


@either_age
@either_topics
async def test_a_snapshot_from_before_a_start_leaves_no_gap(app, reader, open_transaction, topics):
    records = numbered(3, keys=1)
    await app.write(records[0])
    await (await reader("first", topics)).events.delivered(1)
    late = await open_transaction("REPEATABLE READ")
    second = await reader("second", topics)
    await second.events.delivered(1)
    await Writer().write(late, records[1])
    await late.execute("COMMIT")
    await app.write(records[2])

    await second.events.delivered(3)
    second.assert_each_once_in_key_order(records)


@either_age
@either_topics
async def test_an_unrouted_record_that_commits_after_both_starts_reaches_both(
    app, reader, open_transaction, topics
):
    late, records = await open_transaction(), numbered(3, keys=1)
    await Writer().write(late, records[0])
    readers = [await reader("first", topics), await reader("second", topics)]
    (probe,) = await app.write(Record("t", "probe"))
    for each in readers:
        await each.events.delivered(1)
    await late.execute("COMMIT")
    await app.write(*records[1:])

    for each in readers:
        await each.events.delivered(4)
        each.assert_each_once_in_key_order([probe, *records])


@either_age
async def test_a_start_does_not_wait_for_the_records_to_be_handed_over(app, reader, drained):
    records = await app.write(*numbered(5, keys=1))
    await drained("first", ["t"])
    async with holding_rows(app, "INSERT", "queue", "NEW.topic = 't'") as hold:
        second = await reader("second", ["t", "other"])
        await hold.reached()
        records += await app.write(Record("other", "flows"))
    await second.events.delivered(6)
    second.assert_each_once_in_key_order(records)


@either_age
async def test_a_stuck_first_subscription_holds_back_no_other(app, reader):
    records = await app.write(*numbered(5, keys=1))
    await (await reader("first", ["t"], script=hang)).called(1)
    second = await reader("second", ["t"])
    await second.events.delivered(5)
    second.assert_each_once_in_key_order(records)


@either_age
@either_topics
async def test_after_the_hour_they_are_no_longer_shared(app, drained, topics):
    await app.write(*numbered(3))
    assert len((await drained("first", topics)).acked) == 3
    left = await app.pool.fetchval("SELECT max(until) - now() FROM aioutbox.shared_topic")
    assert timedelta(minutes=58) < left <= timedelta(hours=1)
    await end_the_hour_of_sharing(app)
    assert (await drained("second", topics)).calls == []


@either_age
@either_topics
async def test_relays_prune_none_of_them_until_the_hour_is_over(app, drained, topics):
    records = await app.write(*numbered(3, keys=1))
    await drained("first", topics, retention=0)
    records += await app.write(*numbered(3, keys=1, start=3))
    await drained("first", topics, retention=0)
    (await drained("second", topics, retention=0)).assert_each_once_in_key_order(records)
    assert await app.admin.count(status=Status.DONE) == 6

    await end_the_hour_of_sharing(app)
    await drained("first", topics)
    assert await app.admin.count(status=Status.DONE) == 0


async def test_relays_go_on_pruning_for_a_subscription_that_has_no_shared_topic(app, drained):
    await drained("codes", ["codes"], retention=0)
    shared, code = await app.write(Record("t", 1), Record("codes", 2))
    await drained("first", ["t"], retention=0)
    await drained("codes")
    assert await app.admin.get(code.id) is None
    assert await app.status(shared) is Status.DONE


@either_age
@either_topics
async def test_an_operator_can_prune_them_within_the_hour(app, drained, topics):
    await app.write(*numbered(3))
    await drained("first", topics)
    assert await app.admin.prune(0) == 3
    later = await app.write(*numbered(2, start=3))
    (await drained("second", topics)).assert_each_once_in_key_order(later)


async def test_a_topic_that_a_subscription_already_took_is_not_shared(app, drained):
    await drained("first", ["taken"])
    await app.write(*numbered(3, "taken"))
    unrouted = await app.write(*numbered(3))
    await drained("first", ["taken", "t"])
    (await drained("second")).assert_each_once_in_key_order(unrouted)


async def test_the_sharing_begins_at_the_oldest_unrouted_record(app, drained):
    await drained("gone", ["t"])
    await app.write(*numbered(3))
    await drained("gone")
    await app.admin.unsubscribe("gone")
    unrouted = await app.write(*numbered(3, start=3))
    for name in ("first", "second"):
        (await drained(name, ["t"])).assert_each_once_in_key_order(unrouted)


async def test_a_pruned_delivery_is_not_shared_again_with_one_that_regains_the_topic(app, drained):
    records = await app.write(*numbered(3, keys=1))
    await app.admin.subscribe("keeper", ["t"])
    (await drained("first", ["t"])).assert_each_once_in_key_order(records)
    await app.admin.subscribe("first", ["other"])
    assert await app.admin.prune(0) == 0
    assert (await drained("first", ["t"])).calls == []


async def test_pruned_deliveries_of_another_topic_leave_no_gap(app, drained):
    for name in ("first", "keeper"):
        await app.admin.subscribe(name, ["old"])
    records = await app.write(*numbered(3, keys=1))
    await app.write(Record("old", "newer than those"))
    await drained("first")
    assert await app.admin.prune(0) == 0
    await app.admin.subscribe("keeper", ["old", "t"])
    (await drained("first", ["t"])).assert_each_once_in_key_order(records)


async def test_a_serializable_writer_is_over_when_it_commits(app, reader, open_transaction):
    """PostgreSQL keeps its predicate locks for as long as one that overlapped it is open."""
    records = numbered(3, keys=1)
    await app.write(records[0])
    await (await reader("first", ["t"])).events.delivered(1)
    late = await open_transaction("SERIALIZABLE")
    await Writer().write(late, records[1])
    second = await reader("second", ["t"])
    await second.events.delivered(1)
    await open_transaction("SERIALIZABLE")
    await late.execute("COMMIT; BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    await app.write(records[2])

    await second.events.delivered(2)
    assert second.values[:2] == [0, 1]
