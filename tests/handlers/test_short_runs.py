"""`drain(timeout=, raise_errors=)`, and `advance`. Its drivers are in test_every_driver."""

import asyncio
from contextlib import suppress
from time import monotonic

import pytest

from aioutbox import (
    ConfigurationError,
    DatabaseUnavailableError,
    Discard,
    Record,
    RetryPolicy,
    Status,
    ThrottledError,
    Writer,
    events,
)
from aioutbox.testing import advance, written
from tests.support.harness import hang, numbered, raising
from tests.support.holds import holding_rows


async def later(app, duration):
    async with app.pool.acquire() as conn:
        await advance(conn, duration)


async def test_a_drain_ends_in_time_and_hands_back_the_rest(app):
    async def script(call):
        await (hang() if call.topic == "stuck" else asyncio.sleep(0.02))

    app.broker.script = script
    records = await app.write(Record("stuck", 0), *numbered(500, keys=1))
    outbox = app.outbox(stop_timeout=60, publish_timeout=60)
    async with asyncio.timeout(3.5):
        delivered = await outbox.drain(timeout="3s", raise_errors=True)
    assert 0 < delivered == len(app.broker.acked) < 500
    left = await app.admin.list(status=Status.PENDING, limit=1000)
    assert [record.attempts for record in left] == [0] * (501 - delivered)
    app.broker.script = None
    assert await outbox.drain(timeout=600) == 501 - delivered
    app.broker.assert_each_once_in_key_order(records)


async def test_a_drain_ends_in_time_although_a_publish_ignores_cancellation(app):
    released = asyncio.Event()

    async def stubborn(call):
        while not released.is_set():
            with suppress(asyncio.CancelledError):
                await released.wait()

    app.broker.script = lambda call: stubborn(call) if call.value else asyncio.sleep(0)
    await app.write(*numbered(2))
    began = monotonic()
    delivered = await app.outbox(stop_timeout=60, publish_timeout=60).drain(timeout=2)
    released.set()
    assert (delivered, monotonic() - began < 2.5) == (1, True)


async def test_a_drain_ends_in_time_although_the_database_goes_silent(app, proxy, caplog):
    async def script(call):
        proxy.silence()

    app.broker.script = script
    await app.write(Record("t", 1))
    outbox, began = app.outbox(database=proxy.reroute(app.dsn)), monotonic()
    assert await outbox.drain(timeout=2) == 0
    assert "cut its stop short" in caplog.text
    with pytest.raises(DatabaseUnavailableError, match="could not begin"):
        await outbox.drain(timeout=0.5)
    assert monotonic() - began < 3


@pytest.mark.parametrize("options", [{"timeout": 0}, {"timeout": "soon"}, {"raise_errors": "yes"}])
async def test_a_bad_argument_is_named(app, options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        await app.outbox().drain(**options)


async def test_the_first_error_is_raised_after_everything_is_stored(app):
    errors = {0: Discard("unwanted"), 1: KeyError("first"), 2: ValueError("second")}

    async def script(call):
        if call.value in errors:
            raise errors[call.value]

    app.broker.script = script
    records = await app.write(*numbered(4))
    outbox = app.outbox(concurrency=1, retry=RetryPolicy(delay=60))
    with pytest.raises(KeyError) as raised:
        await outbox.drain(raise_errors=True)
    assert raised.value is errors[1]
    assert [await app.status(record) for record in records] == [
        "done",
        "pending",
        "pending",
        "done",
    ]
    assert await outbox.drain(raise_errors=True) == 0


async def test_a_timeout_is_an_error_that_shows_where_it_waited(app):
    app.broker.script = hang
    await app.write(Record("t", 1))
    with pytest.raises(TimeoutError, match="did not acknowledge") as raised:
        await app.outbox(publish_timeout=0.05).drain(raise_errors=True)
    assert "hang" in [entry.name for entry in raised.traceback]


async def test_an_error_in_the_running_relay_is_raised_too(app):
    draining = asyncio.Event()

    async def script(call):
        await draining.wait()
        raise KeyError("email")

    app.broker.script = script
    outbox = await app.start(retry=RetryPolicy(delay=60))
    await app.write(Record("t", 1))
    await app.broker.called(1)
    draining.set()
    with pytest.raises(KeyError):
        await outbox.drain(raise_errors=True)


async def test_advances_add_up_and_never_reach_into_the_past(app):
    brief, record = await app.write(
        Record("t", "missed", deliver_at="1h", expires_at="2h"),
        Record("t", "due", deliver_at="2d", expires_at="3d"),
    )
    await later(app, "1d")
    assert await app.outbox().drain() == 0
    assert (await app.admin.get(brief.id)).outcome == "expired"
    await later(app, "1d")
    assert await app.outbox().drain() == 1
    await later(app, "30d")
    async with app.pool.acquire() as conn:
        stored = (await written(conn, committed=True))[1]
    assert (await app.admin.get(record.id)).created_at < stored.deliver_at < stored.expires_at
    assert 0 <= app.events.of(events.Delivered)[0].lags[0] < 60


async def test_a_sleeping_relay_looks_again_after_the_commit(app):
    await app.admin.pause("codes", force=True)
    await app.write(Record("t", 1, deliver_at="1d"), Record("codes", 2, expires_at="1h"))
    await app.start(iteration_rate="1h")
    await app.events.asleep()
    await later(app, "1d")
    await app.events.delivered(1, within=10)
    await app.events.seen(events.Expired, within=10)


async def test_a_subscription_gives_up(app):
    app.broker.script = raising(OSError())
    outbox = app.outbox(give_up_after="3d")
    await outbox.prepare()
    (record,) = await app.write(Record("t", 1))
    await outbox.drain()
    await later(app, "3d")
    await outbox.drain()
    assert (await app.admin.get(record.id)).outcome == "expired"


async def test_a_running_relays_throttle_is_shortened(app):
    app.broker.script = raising(ThrottledError("Later.", retry_after="50m"))
    await app.start(iteration_rate="1h")
    (record,) = await app.write(Record("t", 1))
    await app.eventually("SELECT count(*) FROM aioutbox.rest")
    app.broker.script = None
    await later(app, "30m")
    assert await app.outbox().drain() == 0
    assert await app.status(record) is Status.PENDING
    await later(app, "30m")
    await app.events.delivered(1, within=10)


async def test_a_stored_rest_does_not_shorten_a_throttle_that_is_not_yet_stored(app):
    throttle = asyncio.Event()

    async def script(call):
        await throttle.wait()
        raise ThrottledError("Later.", retry_after="50m")

    app.broker.script = script
    await app.write(Record("t", 1))
    await app.start(publish_timeout=60)
    await app.broker.called(1)
    async with holding_rows(app, "INSERT", "claim") as hold:
        async with app.pool.acquire() as conn, conn.transaction():
            await advance(conn, "1s")
            await Writer().write(conn, Record("t", 2))
        # The claim of that record will bring the ended rest, after the throttle has begun.
        await hold.reached()
        throttle.set()
    await app.eventually("SELECT count(*) FROM aioutbox.rest WHERE until > now()")
    assert len(app.broker.calls) == 1


@pytest.mark.parametrize("limit", ["rate_limit", "tenant_rate_limit"])
async def test_a_running_relays_rate_limit_allows_the_next_record(app, limit):
    await app.write(*(Record("t", n, tenant="acme") for n in range(2)))
    await app.start(iteration_rate="1h", **{limit: 1 / 3600})
    await app.events.delivered(1)
    await later(app, "1h")
    await app.events.delivered(2, within=10)


async def test_a_busy_relay_is_not_disturbed(app):
    await app.start()
    for lap in range(5):
        await app.write(*numbered(200, keys=3), Record("t", lap, deliver_at="1d", expires_at="9d"))
        await later(app, "1d")
    await app.events.delivered(5 * 201)
    assert (len(app.broker.calls), app.events.of(events.Trouble)) == (5 * 201, [])
