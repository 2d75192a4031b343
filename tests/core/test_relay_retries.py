"""What the relay does with a publish that fails or times out."""

import asyncio
import contextlib
import itertools
import logging
import time
import uuid

import asyncpg
import pytest

from aioutbox import Discard, Record, RetryPolicy, Status, TransientError, is_transient
from aioutbox.events import Discarded, Failed, Retrying, TopicDown
from tests.support.harness import hang, numbered, raising


async def test_the_end_of_the_retries_fails_the_record(app):
    app.broker.script = raising(OSError("down"))
    (record,) = await app.write(Record("t", 1))
    await app.start(retry=RetryPolicy(immediate_retries=1, backoff_retries=2, delay=0.01))
    await app.events.seen(Failed)
    stored = await app.admin.get(record.id)
    assert (stored.status, stored.attempts, stored.last_error.partition(" (")[0]) == (
        Status.FAILED,
        4,
        "OSError: down",
    )
    assert [call.record.attempt for call in app.broker.calls] == [1, 2, 3, 4]


async def test_an_error_that_the_predicate_rejects_fails_at_once(app):
    app.broker.script = raising(ValueError("bad"))
    (record,) = await app.write(Record("t", 1))
    await app.outbox(retry=RetryPolicy(is_transient=is_transient)).drain()
    assert await app.status(record) is Status.FAILED


@pytest.mark.parametrize("attempts", [64, 1100, 100_000, 2**31 - 1])
async def test_a_huge_attempt_count_overflows_nothing(app, attempts):
    app.broker.script = raising(OSError())
    await app.write(Record("t", 1))
    await app.pool.execute("UPDATE aioutbox.queue SET attempts = $1", attempts)
    await app.outbox().drain()
    wait = await app.pool.fetchval("SELECT date_part('epoch', due - now()) FROM aioutbox.queue")
    assert 0 < wait <= 60


async def test_retry_after_is_stored_as_the_due_time(app):
    app.broker.script = raising(TransientError(retry_after=42))
    await app.write(Record("t", 1))
    await app.outbox().drain()
    assert (
        await app.pool.fetchval("SELECT (due - failed_at)::text FROM aioutbox.queue") == "00:00:42"
    )


async def test_six_relays_that_restart_keep_one_backoff_schedule(app):
    times = []

    async def script(call):
        times.append(time.monotonic())
        raise OSError

    app.broker.script = script
    policy = RetryPolicy(backoff_retries=5, delay=0.03, jitter=False)
    relays = [await app.start(retry=policy) for _ in range(6)]
    await app.write(Record("t", 1))
    await app.events.seen(Retrying, 2)
    for relay in relays:
        await relay.stop()
        await relay.start()
    await app.events.seen(Failed)
    assert [call.record.attempt for call in app.broker.calls] == [1, 2, 3, 4, 5, 6]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert all(gap >= 0.03 * 2**n for n, gap in enumerate(gaps))


async def test_a_publish_that_times_out_stays_pending_and_the_rest_go_on(app):
    app.broker.script = lambda call: hang() if call.value == 0 else asyncio.sleep(0)
    stuck, *_ = await app.write(*numbered(20))
    assert await app.outbox(publish_timeout=0.3, concurrency=1).drain() == 19
    stored = await app.admin.get(stuck.id)
    assert (stored.status, stored.attempts) == (Status.PENDING, 1)
    assert "did not acknowledge within 0.3 s" in stored.last_error


async def test_a_publish_that_swallows_its_timeout_is_not_done(app):
    async def swallow(call):
        try:
            await hang()
        except asyncio.CancelledError:
            return

    app.broker.script = swallow
    (record,) = await app.write(Record("t", 1))
    assert await app.outbox(publish_timeout=0.05).drain() == 0
    assert await app.status(record) is Status.PENDING


async def test_a_broken_predicate_fails_no_record(app):
    app.broker.script = raising(OSError())
    (record,) = await app.write(Record("t", 1))
    outbox = await app.start(retry=RetryPolicy(is_transient=lambda error: 1 / 0))
    await app.events.seen(Retrying)
    assert await app.status(record) is not Status.FAILED
    assert "ZeroDivisionError" in outbox.health().reason


async def test_a_brokers_error_brings_no_secret_or_escape_into_logs_or_the_store(app, caplog):
    async def blurt(call):
        raise OSError(
            f"amqp://me:hunter2@host refused {call.payload!r}, token=abc123 \0\x1b[2J\nFAKE \ud800"
        )

    caplog.set_level(logging.DEBUG, "aioutbox")
    app.broker.script = blurt
    (record,) = await app.write(Record("t", {"card": "4111-1111-1111-1111"}))
    await app.outbox(debug=True, retry=RetryPolicy(backoff_retries=0)).drain()
    for text in ((await app.admin.get(record.id)).last_error, caplog.text):
        assert "refused" in text
        for leak in ("hunter2", "4111", "abc123", "\x1b", "\nFAKE"):
            assert leak not in text


async def test_timeouts_shrink_the_window_for_a_slow_broker(app):
    one_at_a_time = asyncio.Lock()

    async def serial(call):
        async with one_at_a_time:
            await asyncio.sleep(0.003)

    app.broker.script = serial
    records = await app.write(*numbered(800))
    await app.start(publish_timeout=0.4, retry=RetryPolicy(delay=0.01))
    await app.events.delivered(len(records), within=60)
    # Without shrinking, most of every wave would time out.
    assert len(app.broker.calls) < 2 * len(records)


async def test_a_publish_that_outlives_one_cancellation_gets_another(app):
    async def stubborn(call):
        if call.record.attempt == 1:
            with contextlib.suppress(asyncio.CancelledError):
                await hang()
            await hang()

    app.broker.script = stubborn
    await app.write(Record("t", 1))
    outbox = await app.start(publish_timeout=0.1)
    await app.events.delivered(1)
    assert "ignores cancellation" in outbox.health().reason


async def test_records_that_hang_do_not_shrink_the_window_of_a_quick_broker(app):
    await app.start(publish_timeout=1, retry=RetryPolicy(delay=60), concurrency=4096)
    in_flight = await app.open_window(60)
    app.broker.script = lambda call: hang() if call.value < 30 else asyncio.sleep(0)
    await app.write(*numbered(31))
    await app.events.seen(Retrying, 30)
    app.broker.script, app.broker.peak = hang, 0
    await app.write(*numbered(in_flight, start=31))
    await app.broker.until(lambda: app.broker.peak == in_flight, within=10)
    assert len(app.events.of(Retrying)) == 30


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
async def test_an_error_that_the_databases_encoding_lacks_is_still_stored(app, encoding):
    name = f"narrow_{uuid.uuid4().hex}"
    await app.pool.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING '{encoding}'")
    dsn = f"{app.dsn.rpartition('/')[0]}/{name}"
    app.broker.script = raising(OSError("refused \u2603"))
    outbox = app.outbox(database=dsn)
    await outbox.drain()
    async with asyncpg.create_pool(dsn, min_size=0) as app.pool:
        (record,) = await app.write(Record("t", 1))
    await outbox.drain()
    assert (await outbox.admin.get(record.id)).last_error.startswith("OSError: refused ")


async def test_a_broker_that_refuses_a_lone_record_shows_in_health_and_the_log(app, caplog):
    app.broker.script = raising(ConnectionRefusedError("wrong port"))
    await app.write(Record("t", 1))
    outbox = await app.start(retry=RetryPolicy(delay=0.001, max_delay=0.01))
    await app.events.seen(Retrying, 10)
    assert "wrong port" in outbox.health().reason
    assert sum("wrong port" in line for line in caplog.messages) == 1
    app.broker.script = None
    await app.events.delivered(1)
    assert outbox.health().reason is None


async def test_a_discarded_record_is_done_unsent_and_holds_no_key(app, caplog):
    async def script(call):
        if call.value < 40:
            raise Discard("the customer has left")

    app.broker.script = script
    records = await app.write(*numbered(42, keys=2))
    outbox = await app.start(retry=RetryPolicy(backoff_retries=0))
    await app.events.delivered(2)
    discarded = await app.events.seen(Discarded, 40)
    assert {event.attempt.record.id for event in discarded} == {r.id for r in records[:40]}
    assert {event.reason for event in discarded} == {"the customer has left"}
    assert (len(app.broker.calls), app.events.delivered_count) == (42, 2)
    assert await app.status(records[0]) is Status.DONE
    assert app.events.of(Failed | Retrying | TopicDown) == []
    assert outbox.health().reason is None
    assert sum("discarded" in line for line in caplog.messages) == 1


async def test_a_discard_frees_what_was_parked_behind_the_record(app):
    app.broker.script = raising(OSError())
    await app.write(*numbered(3, keys=1))
    await app.outbox(retry=RetryPolicy(delay=0)).drain()

    async def script(call):
        if call.value == 0:
            raise Discard(f"nobody wants {call.payload!r}, token=abc123")

    app.broker.script = script
    assert await app.outbox(batch_size=1).drain() == 2
    assert "abc123" not in app.events.of(Discarded)[0].reason
