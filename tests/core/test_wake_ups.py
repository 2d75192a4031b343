"""An idle relay hears of a commit at once; a busy one costs writers no NOTIFY."""

import asyncio
import subprocess
from datetime import timedelta

from aioutbox import Record, Writer
from aioutbox._store.rows import Demand, Outcomes
from aioutbox.events import Claimed, Idle
from aioutbox.testing import ThrowawayPostgres
from tests.core.store import ManualRelay
from tests.support.harness import PATIENCE, numbered
from tests.support.own_server import app_on


async def listen_in(app):
    heard = []
    conn = await app.stack.enter_async_context(app.pool.acquire())
    channel = await conn.fetchval("SELECT 'aioutbox_' || aioutbox.gate()")
    listener = lambda *notification: heard.append(notification[-1])  # noqa: E731
    await conn.add_listener(channel, listener)
    app.stack.push_async_callback(conn.remove_listener, channel, listener)
    return conn, heard


async def test_every_commit_wakes_relays_that_would_sleep_for_minutes(app):
    await app.start(iteration_rate=600)
    await app.start(iteration_rate=600)
    for count in range(1, 41):
        await app.write(Record("t", count))
        await app.broker.until(lambda count=count: len(app.broker.acked) == count, within=10)
        # Lands each commit at another step of going to sleep.
        await asyncio.sleep(count * 0.0005)
    await app.events.delivered(40)
    assert len(app.broker.calls) == 40


async def test_writers_do_not_notify_without_a_relay_that_listens(app):
    conn, heard = await listen_in(app)
    await app.write(Record("t", 0))
    await app.start(listen=False)
    for record in numbered(20):
        await app.write(record)
    await app.events.delivered(21)
    await conn.execute("SELECT")
    assert heard == []


async def test_under_a_light_load_every_commit_notifies(app):
    await app.start(iteration_rate=600)
    await app.events.asleep()
    conn, heard = await listen_in(app)
    for count in range(1, 41):
        await app.write(Record("t", count))
        await app.broker.called(count)
        await asyncio.sleep(0.015)
    await conn.execute("SELECT")
    assert heard == [""] * 40


async def test_under_a_heavy_load_writers_stop_notifying_until_it_ends(app):
    await app.start(iteration_rate=600)
    await app.events.asleep()
    _, heard = await listen_in(app)
    written = 0
    async with asyncio.timeout(PATIENCE), app.pool.acquire() as conn:
        while written < 100 + 2 * len(heard):
            written += await conn.fetchval("SELECT aioutbox.write('t', 'x')")
    assert "poll" in heard
    await app.events.delivered(written)
    await app.events.asleep()


async def test_commits_that_queue_behind_notify_make_the_relay_poll():
    """Each takes so long that they are too few to count as a heavy load."""

    async def keep_writing():
        async with app.pool.acquire() as conn:
            await conn.execute("SET commit_delay = 20000; SET commit_siblings = 0")
            while "poll" not in heard:
                written.append(await conn.fetchval("SELECT aioutbox.write('t', 'x')"))

    with ThrowawayPostgres({"fsync": "on"}) as server:
        async with app_on(server.dsn) as app:
            await app.start(iteration_rate=600)
            await app.events.asleep()
            (_, heard), written = await listen_in(app), []
            async with asyncio.timeout(PATIENCE):
                await asyncio.gather(*(keep_writing() for _ in range(4)))
            assert heard.index("poll") < 100
            await app.events.delivered(len(written))


async def test_a_relay_does_not_sleep_while_a_silent_writer_is_open(app):
    async with app.pool.acquire() as conn, conn.transaction():
        await Writer().write(conn, Record("t", 1))
        await app.start(iteration_rate=600)
        idle = await app.events.seen(Idle, 15)
        assert not any(event.asleep for event in idle)
    await app.events.delivered(1, within=10)


async def test_another_relay_takes_over_the_wake_ups_of_one_that_stops(app):
    first = await app.start(iteration_rate=600)
    await app.events.asleep()
    app.events.all.clear()
    await app.start(iteration_rate=600)
    await app.events.asleep()
    await first.stop()
    await app.write(Record("t", 1))
    await app.events.delivered(1, within=10)
    assert app.broker.values == [1]


async def test_an_idle_relay_sends_a_handful_of_statements_a_tick(app, proxy):
    await app.start(database=proxy.reroute(app.dsn), iteration_rate=1)
    await app.events.asleep()
    await app.events.next(Idle)
    before = proxy.statements
    for _ in range(2):
        assert (await app.events.next(Idle)).asleep
    assert proxy.statements - before <= 2 * 5


async def test_under_a_light_load_a_record_costs_one_statement(app, proxy):
    await app.start(database=proxy.reroute(app.dsn), iteration_rate=600)
    await app.events.asleep()
    before = proxy.statements
    for count in range(1, 21):
        await app.write(Record("t", count))
        await app.broker.called(count)
        await asyncio.sleep(0.03)  # Time for any claim too many.
    assert proxy.statements - before < 30


async def test_a_heavy_stream_is_gathered_into_fewer_claims(app, monkeypatch):
    monkeypatch.setattr("aioutbox._relay.pacing._GAP_FOR_A_ROW", 600)
    monkeypatch.setattr("aioutbox._relay.pacing._LONGEST_GAP", 1)
    await app.start()
    for count in range(10):
        await app.write(Record("t", count))
    await app.events.delivered(10)
    assert len(app.events.of(Claimed)) <= 3


async def test_wake_ups_outlast_a_restore_under_a_running_relay(app, outbox_postgres, tmp_path):
    async def run(program, *arguments):
        command = [outbox_postgres.bin_dir / program, f"--dbname={app.dsn}", *arguments]
        await asyncio.to_thread(subprocess.run, command, check=True)

    await run("pg_dump", "--format=custom", f"--file={tmp_path / 'dump'}")
    await app.start(iteration_rate=600)
    await app.events.asleep()
    await run("pg_restore", "--clean", "--single-transaction", tmp_path / "dump")
    for count in range(1, 4):
        app.events.all.clear()
        await app.write(Record("t", count))
        await app.events.delivered(count, within=10)
        await app.events.asleep()


async def test_a_due_record_under_an_open_cancel_is_polled_for_slowly(app, proxy, waits):
    await app.start(database=proxy.reroute(app.dsn), iteration_rate=600)
    async with app.pool.acquire() as conn:
        (record,) = await app.write(Record("t", 1, deliver_at=timedelta(seconds=1)))
        await conn.execute("BEGIN")
        assert await Writer().cancel(conn, record.id)
        await app.eventually("SELECT due < now() FROM aioutbox.queue")
        await waits.long_ones(2)
        before = proxy.statements
        await waits.long_ones(5)
        statements = proxy.statements - before
        await conn.execute("ROLLBACK")
    assert statements <= 3 * 5
    await app.events.delivered(1, within=10)


async def test_a_row_that_the_gates_holder_unparks_wakes_the_others(app):
    """Under a light load a claim settles too, on the connection that holds the gate."""
    conn, _ = await listen_in(app)
    holder = await ManualRelay.started(conn)
    assert (await holder.run("check_gate", True, False))[0][0] == "taken"
    await app.write(Record("t", "A", key="k"))
    (first,) = await holder.claim()
    await app.write(Record("t", "B", key="k"))
    await app.start(iteration_rate=600)
    await app.events.asleep()
    await asyncio.sleep(0.3)
    await holder.store.claim(holder.run, Demand(0, rows=0, bytes=0), Outcomes([first]))
    await app.events.delivered(1, within=5)
