"""Each subscription has its own retention. A record stays until all its deliveries are older."""

from datetime import timedelta

import pytest

from aioutbox import Record, Status
from tests.life.steps import cancel
from tests.support.history import let_pass

HOUR, DAY = 3600, 86400


async def retentions(app):
    return {each.name: each.retention for each in await app.admin.subscriptions()}


async def is_kept(app, record):
    return await app.admin.get(record.id) is not None


async def test_a_second_subscription_does_not_shorten_the_history_of_the_first(app, drained):
    await drained("default")
    (record,) = await app.write(Record("t", 1))
    await drained("default")
    await let_pass(app, days=6)
    await drained("second", retention=1)
    await drained("default")

    assert await app.status(record) is Status.DONE
    await app.write(record)
    assert (await drained("default")).calls == []


async def test_each_topic_is_kept_as_long_as_its_subscription_says(app, drained):
    await drained("audit", ["audit.*"], retention=timedelta(days=365))
    await drained("codes", ["login.codes"], retention=timedelta(hours=1))
    records = await app.write(Record("audit.login", 1), Record("login.codes", 2))
    for name in ("audit", "codes"):
        await drained(name)

    for passes, kept in [(0.9, [True, True]), (0.2, [True, False]), (365 * 24, [False, False])]:
        await let_pass(app, hours=passes)
        await drained("codes")
        assert [await is_kept(app, record) for record in records] == kept


async def test_a_record_stays_until_every_delivery_is_older_than_its_retention(app, drained):
    await drained("long", retention=10 * DAY)
    await drained("short", retention=2 * DAY)
    (record,) = await app.write(Record("t", 1))
    await drained("long")
    await let_pass(app, days=9)
    await drained("short")
    for passes, kept in [(1.5, True), (1, False)]:
        await let_pass(app, days=passes)
        await drained("long")
        assert await is_kept(app, record) == kept


async def test_a_long_history_does_not_hide_what_a_short_retention_lets_go(app, drained):
    await drained("audit", ["audit"], retention=None)
    await drained("codes", ["codes"], retention=HOUR)
    await app.write(*(Record("audit", n) for n in range(1200)))
    await drained("audit")
    (code,) = await app.write(Record("codes", 1))
    await drained("codes")
    await let_pass(app, days=1000)
    await drained("audit")
    assert not await is_kept(app, code)
    assert await app.admin.count(status=Status.DONE) == 1200


async def test_leaving_it_out_keeps_the_subscriptions_own(app, drained):
    for name, retention in [("a", 900), ("b", 100), ("a", 50)]:
        await drained(name, retention=retention)
    for name in "ab":
        await drained(name)
    assert await retentions(app) == {"a": 50, "b": 100}


@pytest.mark.parametrize("made_by", ["a start", "admin.subscribe"])
async def test_a_new_subscription_starts_with_the_longest_or_with_seven_days(app, drained, made_by):
    async def create(name):
        await (drained(name) if made_by == "a start" else app.admin.subscribe(name, ["*"]))
        return (await retentions(app))[name]

    assert await create("first") == 7 * DAY
    await drained("first", retention=HOUR)
    assert await create("second") == HOUR
    await drained("long", retention=30 * DAY)
    assert await create("third") == 30 * DAY
    await drained("long", retention=None)
    assert await create("fourth") is None
    assert (await retentions(app))["second"] == HOUR


@pytest.mark.parametrize(("its_own", "the_others"), [(30 * DAY, HOUR), (HOUR, 30 * DAY)])
async def test_a_removed_subscription_keeps_its_last_retention(app, drained, its_own, the_others):
    await drained("other", ["elsewhere"], retention=the_others)
    await drained("removed", ["t"], retention=its_own)
    (delivered,) = await app.write(Record("t", 1))
    await drained("removed")
    (abandoned,) = await app.write(Record("t", 2))
    await app.admin.unsubscribe("removed")

    for kept in (True, False):
        await let_pass(app, seconds=0.6 * its_own)
        await drained("other")
        assert [await is_kept(app, record) for record in (delivered, abandoned)] == [kept] * 2


@pytest.mark.parametrize("ending", ["cancelled", "skipped"])
async def test_a_record_that_none_took_is_kept_for_the_longest(app, drained, ending):
    await drained("short", ["a"], retention=HOUR)
    await drained("long", ["b"], retention=30 * DAY)
    (record,) = await app.write(Record("t", 1))
    assert await (cancel(app, record) if ending == "cancelled" else app.admin.skip(record.id))
    for kept in (True, False):
        await let_pass(app, days=20)
        await drained("short")
        assert await is_kept(app, record) == kept


async def test_an_operator_prunes_by_one_age_whatever_is_stored(app, drained):
    await drained("for-ever", retention=None)
    await app.write(Record("t", 1))
    await drained("for-ever")
    assert await app.admin.prune(0) == 1
