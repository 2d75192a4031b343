"""Starting, stopping, and staying alive."""

import asyncio
import contextlib
import contextvars
import logging

import anyio
import asyncpg
import pytest

from aioutbox import DatabaseUnavailableError, Record, Status
from aioutbox._relay.loop import Loop
from aioutbox._relay.publisher import Publisher
from aioutbox.events import Delivered, Trouble
from tests.support.harness import hang, numbered
from tests.support.servers import free_port

NO_OTHER_SESSION = """
    SELECT count(*) = 0 FROM pg_stat_activity
    WHERE datname = current_database() AND application_name = 'relay'
"""


async def test_stop_settles_what_finished_and_frees_the_rest_uncharged(app):
    finishing = asyncio.Event()
    app.broker.script = lambda call: finishing.wait() if call.value == 0 else hang()
    finished, *rest = await app.write(*numbered(12, keys=3))
    tasks_before = asyncio.all_tasks()
    outbox = app.outbox(
        database=app.dsn + "?application_name=relay", publish_timeout=60, stop_timeout=0.5
    )
    await outbox.start()
    await app.broker.called(3)
    stopping = asyncio.create_task(outbox.stop())
    asyncio.get_running_loop().call_later(0.05, finishing.set)
    await stopping

    assert asyncio.all_tasks() <= tasks_before
    await app.eventually(NO_OTHER_SESSION)
    assert await app.status(finished) is Status.DONE
    stored = [await app.admin.get(record.id) for record in rest]
    assert {(record.status, record.attempts) for record in stored} == {(Status.PENDING, 0)}
    assert len(app.broker.calls) == 3
    app.broker.script = None
    assert await outbox.drain() == len(rest)


async def test_health_follows_the_life_cycle_and_a_stopped_outbox_restarts(app):
    outbox = app.outbox()
    assert (outbox.health().ok, outbox.health().reason) == (False, "not started")
    await outbox.stop()
    for round_ in (1, 2):
        await asyncio.gather(outbox.start(), outbox.start())
        assert (outbox.health().ok, outbox.health().reason) == (True, None)
        await app.write(Record("t", round_))
        await app.events.delivered(round_)
        await asyncio.gather(outbox.stop(), outbox.stop())
        assert (outbox.health().ok, outbox.health().reason) == (False, "stopped")


async def test_a_borrowed_pool_is_left_open_and_whole(app):
    async with app.outbox(database=app.pool):
        await app.events.asleep()
    assert app.pool.get_idle_size() == app.pool.get_size()
    await app.eventually(
        "SELECT count(*) = 0 FROM pg_locks l JOIN pg_database d ON d.oid = l.database "
        "WHERE locktype = 'advisory' AND datname = current_database()"
    )


async def test_the_bodys_error_leaves_the_block_as_itself(app):
    with pytest.raises(KeyError):
        async with app.outbox():
            raise KeyError


@pytest.mark.parametrize("library", ["asyncio", "anyio"])
async def test_cancelling_run_stops_gracefully(app, library):
    app.broker.script = lambda call: asyncio.sleep(0.1)
    (record,) = await app.write(Record("t", 1))
    outbox = app.outbox(stop_timeout=30)
    if library == "anyio":
        async with anyio.create_task_group() as group:
            group.start_soon(outbox.run)
            await app.broker.called(1)
            group.cancel_scope.cancel()
    else:
        task = asyncio.create_task(outbox.run())
        await app.broker.called(1)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    assert await app.status(record) is Status.DONE


async def test_cancelling_at_any_moment_leaves_nothing_behind(app):
    records = await app.write(*numbered(3000, keys=7))
    tasks_before = asyncio.all_tasks()
    for moment in range(30):
        outbox = app.outbox(database=app.dsn + "?application_name=relay", batch_size=20)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(moment * 0.003):
                await (outbox.drain() if moment % 2 else outbox.run())
        assert asyncio.all_tasks() <= tasks_before
    await app.eventually(NO_OTHER_SESSION)
    await app.outbox().drain()
    app.broker.assert_each_once_in_key_order(records)


async def test_start_raises_if_the_database_stays_unreachable(app):
    outbox = app.outbox(database=f"postgresql://me:hunter2@127.0.0.1:{free_port()}/db")
    with pytest.raises(DatabaseUnavailableError, match="not reachable") as raised:
        await outbox.start()
    assert "hunter2" not in str(raised.value)
    assert not outbox.health().ok


@pytest.mark.parametrize(
    "error", [asyncio.CancelledError(), SystemExit(1), BaseExceptionGroup("", [SystemExit()])]
)
async def test_no_error_of_a_broker_ends_the_relay(app, error):
    async def script(call):
        if call.record.attempt == 1:
            raise error

    app.broker.script = script
    await app.start()
    await app.write(Record("t", 1))
    await app.events.delivered(1)
    assert [call.record.attempt for call in app.broker.calls] == [1, 2]


async def test_a_broker_that_cancels_its_own_task_does_not_end_the_relay(app):
    async def script(call):
        app.broker.script = None
        asyncio.current_task().cancel()
        await hang()

    app.broker.script = script
    await app.write(Record("t", 1))
    outbox = await app.start(lease=0.5)
    await app.events.delivered(1)
    assert outbox.health().ok
    assert "restarted" in outbox.health().reason


async def test_stop_meets_its_deadline_although_a_publish_ignores_cancellation(app):
    give_in = asyncio.Event()

    async def stubborn(call):
        while not give_in.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await give_in.wait()

    app.broker.script = stubborn
    (record,) = await app.write(Record("t", 1))
    outbox = await app.start(stop_timeout=0)
    await app.broker.called(1)
    await outbox.stop()
    give_in.set()
    assert await app.status(record) is Status.PENDING


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_hook_that_raises_is_reported_once(app, caplog, is_async):
    def hook(event):
        raise RuntimeError("hook broke")

    async def async_hook(event):
        hook(event)

    outbox = await app.start(hooks=[async_hook if is_async else hook, app.events])
    await app.write(*numbered(5))
    await app.events.delivered(5)
    assert "hook broke" in outbox.health().reason
    assert sum("hook broke" in line for line in caplog.messages) == 1


async def test_a_logger_that_raises_does_not_stop_delivery(app):
    class Broken(logging.Logger):
        def log(self, *args, **kwargs):
            raise RuntimeError("logger broke")

    outbox = await app.start(logger=Broken("broken"), debug=True)
    await app.write(*numbered(5))
    await app.events.delivered(5)
    assert "logger broke" in outbox.health().reason


async def test_a_claim_loop_that_raises_is_reported_and_goes_on(app, monkeypatch, caplog):
    async def broken(*args):
        raise RuntimeError("claim broke")

    await app.write(Record("t", 1))
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_claim", broken)
        outbox = await app.start()
        await app.events.seen(Trouble, 3)
        assert not outbox.health().ok
        assert "claim broke" in outbox.health().reason
    await app.events.delivered(1)
    assert outbox.health().ok
    assert sum("claim broke" in line for line in caplog.messages) == 1


async def test_a_crash_of_the_relay_restarts_it(app, monkeypatch, caplog):
    async def crash(self, slot):
        monkeypatch.undo()
        raise RuntimeError("worker broke")

    monkeypatch.setattr(Publisher, "_work", crash)
    await app.write(Record("t", 1))
    outbox = await app.start(lease=0.5)
    await app.events.delivered(1)
    assert "worker broke" in outbox.health().reason
    assert "worker broke" in caplog.text


async def test_the_relay_holds_no_transaction_or_connection_while_it_publishes(app):
    app.broker.script = hang
    await app.write(Record("t", 1))
    await app.start(database=app.pool, publish_timeout=60)
    await app.broker.called(1)
    await app.eventually(
        "SELECT count(*) = 1 FROM pg_stat_activity "
        "WHERE datname = current_database() AND xact_start IS NOT NULL"
    )
    async with contextlib.AsyncExitStack() as held:
        for _ in range(app.pool.get_max_size() - 1):
            await held.enter_async_context(app.pool.acquire(timeout=10))


async def test_stop_waits_for_a_busy_pool_to_settle_what_was_published(app):
    pool = await app.stack.enter_async_context(asyncpg.create_pool(app.dsn, min_size=0, max_size=1))
    taken = asyncio.Future()

    async def take_the_connection(call):
        taken.set_result(await pool.acquire())

    app.broker.script = take_the_connection
    (record,) = await app.write(Record("t", 1))
    outbox = await app.start(database=pool, stop_timeout=30)
    connection = await taken
    stopping = asyncio.create_task(outbox.stop())
    await asyncio.wait([stopping], timeout=3.2)
    await pool.release(connection)
    await stopping
    assert await app.status(record) is Status.DONE


@pytest.mark.parametrize("turns", range(6))
async def test_a_publish_that_returns_just_as_the_stop_begins_is_settled(app, turns):
    stops = []

    async def stop_and_return(call):
        stops.append(asyncio.create_task(outbox.stop()))
        for _ in range(turns):
            await asyncio.sleep(0)

    app.broker.script = stop_and_return
    outbox = await app.start(lease=600)
    await app.events.asleep()
    (record,) = await app.write(Record("t", 1))
    await app.broker.called(1)
    await stops[0]
    assert await app.status(record) is Status.DONE


async def test_an_async_hook_can_stop_the_outbox(app, caplog):
    async def stop_after_a_delivery(event):
        if isinstance(event, Delivered):
            await outbox.stop()

    await app.write(Record("t", 1))
    outbox = app.outbox(hooks=[stop_after_a_delivery])
    await outbox.run()
    assert caplog.messages == []


@pytest.mark.parametrize("how", ["start", "drain"])
async def test_the_relay_inherits_no_context_from_whoever_started_it(app, how):
    """Trace spans, log fields and tenants all live in context variables."""
    request, seen = contextvars.ContextVar("request", default=None), []

    async def look(_):
        seen.append(request.get())

    app.broker.script = look
    await app.write(Record("t", 1))
    request.set("the starter's")
    hooks = [app.events, look, lambda _: seen.append(request.get())]
    await (app.start(hooks=hooks) if how == "start" else app.outbox(hooks=hooks).drain())
    await app.events.delivered(1)
    assert set(seen) == {None}
