"""No publish starts after `expires_at`, wherever the delivery waits, and its key flows on."""

import asyncio
from datetime import UTC, datetime, timedelta

import asyncpg
import pytest

from aioutbox import Discard, Record, RetryPolicy, Status
from aioutbox.events import Expired
from tests.core.store import ManualRelay
from tests.life.steps import PATIENT, cancel, emptied, hold, in_state, outcomes, refuse, replace

SOON = timedelta(seconds=1)


def code(expires_at=SOON):
    return Record("t", "code", key="k", expires_at=expires_at)


def follower(topic="t"):
    return Record(topic, "follower", key="k")


async def test_a_waiting_record_expires_unsent_and_its_id_can_be_written_again(app):
    record, _ = await app.write(code(-SOON), follower())
    await app.start(**PATIENT)
    await emptied(app)
    assert (await app.status(record), await outcomes(app, record)) == (Status.DONE, ["expired"])
    assert await app.events.seen(Expired) == [Expired(1, "t")]
    assert await app.admin.requeue(status="done", key="k") == 1
    await emptied(app)
    assert await replace(app, Record("t", "new code", id=record.id))
    await emptied(app)
    assert app.broker.values == ["follower", "follower", "new code"]


async def test_a_record_that_is_in_time_is_sent(app):
    await app.write(code(timedelta(hours=1)))
    await app.start()
    await app.events.delivered(1)
    assert app.broker.values == ["code"]


async def test_a_scheduled_record_can_expire_before_it_is_due(app):
    await app.start(**PATIENT)
    await app.events.asleep()
    now = datetime.now(UTC)
    (record,) = await app.write(Record("t", 1, deliver_at=now + 600 * SOON, expires_at=now))
    await emptied(app)
    assert (app.broker.calls, await outcomes(app, record)) == ([], ["expired"])


@pytest.mark.parametrize(("error", "state"), [(OSError(), "due"), (None, "failed")])
async def test_a_retrying_or_failed_record_expires_and_cannot_be_replaced(app, error, state):
    refuse(app, "code", error)
    await app.start(**PATIENT, retry=RetryPolicy(delay=600, max_delay=600))
    record, _ = await app.write(code(), follower())
    await in_state(app, state)
    await emptied(app)
    assert [call.value for call in app.broker.calls] == ["code", "follower"]
    assert await outcomes(app, record) == ["expired"]
    assert not await replace(app, Record("t", "new code", id=record.id))
    assert not await cancel(app, record)


async def test_a_parked_record_expires(app):
    refuse(app, "head")
    await app.start(**PATIENT)
    (head,) = await app.write(Record("t", "head", key="k"))
    await in_state(app, "failed")
    record, _ = await app.write(code(), follower())
    await app.events.seen(Expired)
    assert (await outcomes(app, record), app.broker.values) == (["expired"], [])
    await app.admin.skip(head.id)
    await emptied(app)
    assert app.broker.values == ["follower"]


async def test_a_paused_record_expires(app):
    await app.admin.pause("t")
    await app.start(**PATIENT)
    record, _ = await app.write(code(SOON / 4), follower("other"))
    await emptied(app)
    assert (await outcomes(app, record), app.broker.values) == (["expired"], ["follower"])


async def test_a_record_expires_in_a_relays_hand_but_not_in_flight(app):
    release = hold(app, "head")
    await app.start(**PATIENT)
    head, record, _ = await app.write(
        Record("t", "head", key="k", expires_at=SOON), code(), follower()
    )
    await app.eventually("SELECT claim IS NOT NULL FROM aioutbox.queue WHERE id = $1", record.id)
    await asyncio.sleep(SOON.total_seconds())
    release.set()
    await emptied(app)
    assert [call.value for call in app.broker.calls] == ["head", "follower"]
    assert [await outcomes(app, each) for each in (head, record)] == [["delivered"], ["expired"]]


async def test_a_discarded_record_holds_no_key(app):
    refuse(app, "code", Discard("The user has left."))
    record, _ = await app.write(code(None), follower())
    await app.start(**PATIENT)
    await emptied(app)
    assert (await outcomes(app, record), app.broker.values) == (["discarded"], ["follower"])


async def test_a_claim_passes_the_expired_backlog_of_a_flow_in_bounded_steps(app):
    relay = await ManualRelay.started(await app.stack.enter_async_context(app.pool.acquire()))
    await app.write(*(Record("t", n, expires_at=-SOON) for n in range(25_000)), Record("t", "new"))
    assert await relay.claim(1) == []
    assert relay.last.may_find_more
    assert [row.payload for row in await relay.claim(1)] == [b"new"]


async def test_time_that_the_relay_waited_for_a_connection_does_not_count(app):
    async with (
        asyncpg.create_pool(app.dsn, min_size=1, max_size=1) as pool,
        app.outbox(database=pool, listen=False, lease=30),
    ):
        await app.write(Record("t", "shows that the relay runs"))
        await app.events.delivered(1)
        async with pool.acquire():
            await asyncio.sleep(4)
            await app.write(Record("t", "in time", expires_at=timedelta(seconds=3)))
        await app.events.until(lambda: app.events.delivered_count == 2 or app.events.of(Expired))
    assert app.broker.values[1:] == ["in time"]
    assert app.events.of(Expired) == []
