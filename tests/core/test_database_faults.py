"""Delivery goes on through whatever happens to the database or on the way to it."""

import asyncio
import json
import shutil
import subprocess
import time
from datetime import timedelta

import asyncpg
import pytest

from aioutbox import Record, RetryPolicy, Status
from aioutbox.events import Listening, Retrying, Trouble
from aioutbox.testing import ThrowawayPostgres
from tests.support.harness import ScriptedBroker, numbered
from tests.support.own_server import app_on
from tests.support.pgbouncer import PgBouncer
from tests.support.proxy import Proxy


@pytest.mark.parametrize("cut", ["cut_before", "cut_after"])
@pytest.mark.parametrize("statement", [b".claim(", b".settle("])
async def test_a_connection_that_drops_mid_statement_repeats_nothing(
    app, proxy, cut, statement, monkeypatch
):
    if statement == b".settle(":
        monkeypatch.setattr("aioutbox._relay.scheduler.scheduler._MOST_WITH_A_CLAIM", 0)
    app.broker.script = lambda call: asyncio.sleep(0.001)
    records = numbered(600, keys=5)
    await app.start(database=proxy.reroute(app.dsn), batch_size=20, lease=600, iteration_rate=600)
    await app.write(*records[:150])
    for written in (150, 300, 450):
        await app.events.delivered(written - 100)
        sprung = getattr(proxy, cut)(statement)
        await app.write(*records[written : written + 150])
        await sprung.wait()
    await app.events.delivered(len(records))
    app.broker.assert_each_once_in_key_order(records)
    assert app.events.of(Trouble)


async def test_a_repeated_settle_charges_one_attempt(app, proxy):
    async def fail(call):
        raise OSError

    app.broker.script = fail
    (record,) = await app.write(Record("t", 1))
    proxy.cut_after(b".settle(")
    await app.outbox(database=proxy.reroute(app.dsn), retry=RetryPolicy(delay=60)).drain()
    assert (await app.admin.get(record.id)).attempts == 1


@pytest.mark.parametrize("borrowed", [False, True])
async def test_the_relay_recovers_from_connections_that_went_silent(app, proxy, borrowed):
    database = proxy.reroute(app.dsn)
    if borrowed:
        database = await asyncpg.create_pool(database, min_size=5, max_size=5)
        app.stack.callback(database.terminate)
    outbox = await app.start(database=database, lease=3, iteration_rate=0.3)
    await app.events.asleep()
    proxy.silence_existing()
    await app.write(Record("t", 1))
    await app.events.delivered(1)
    await app.events.until(
        lambda: [e.active for e in app.events.of(Listening)][1:] == [False, True]
    )
    assert outbox.health().ok


@pytest.mark.parametrize("borrowed", [False, True])
async def test_stop_meets_its_deadline_on_a_silent_network(app, proxy, borrowed):
    async def silence(call):
        proxy.silence()

    database = proxy.reroute(app.dsn)
    if borrowed:
        database = await asyncpg.create_pool(database, min_size=0)
        app.stack.callback(database.terminate)
    app.broker.script = silence
    await app.write(Record("t", 1))
    outbox = await app.start(database=database, lease=600)
    await app.broker.called(1)
    async with asyncio.timeout(8):
        await outbox.stop()
    assert [task for task in asyncio.all_tasks() if task.get_name().startswith("aioutbox")] == []


async def test_a_half_open_listener_is_noticed_and_replaced(app, proxy):
    await app.start(listen=proxy.reroute(app.dsn), lease=3, iteration_rate=0.5)
    await app.events.asleep()
    assert proxy.silence_existing(that_sent=b"LISTEN") == 1
    await app.write(Record("t", 1))
    await app.events.delivered(1)
    listening = await app.events.seen(Listening, 3)
    assert [event.active for event in listening] == [True, False, True]


async def test_a_crash_of_postgresql_loses_nothing_and_health_says_so():
    with ThrowawayPostgres() as server:
        async with app_on(server.dsn) as app:
            app.broker.script = lambda call: asyncio.sleep(0.001)
            records = await app.write(*numbered(1500, keys=10))
            outbox = await app.start(iteration_rate=600)
            await app.events.delivered(100)
            await asyncio.to_thread(server.stop, "immediate")
            await app.events.until(lambda: not outbox.health().ok)
            await asyncio.to_thread(server.start)
            await app.pool.expire_connections()
            records += await app.write(*numbered(100, keys=10, start=1500))
            await app.eventually("SELECT NOT EXISTS (SELECT FROM aioutbox.queue)")
            first_arrivals = {call.record.id: call for call in app.broker.acked}
            app.broker.acked = list(first_arrivals.values())
            app.broker.assert_each_once_in_key_order(records)
            assert outbox.health().ok


async def test_after_a_failover_connections_to_the_old_primary_are_dropped():
    with ThrowawayPostgres({"fsync": "off"}) as old, ThrowawayPostgres({"fsync": "off"}) as new:
        async with app_on(old.dsn) as app, Proxy(old.port) as proxy:
            old.stop()
            new.stop()
            shutil.rmtree(new.data_dir)
            subprocess.run(["cp", "-a", old.data_dir, new.data_dir], check=True)
            old.start()
            new.start()
            await app.pool.expire_connections()
            outbox = await app.start(database=proxy.reroute(old.dsn), iteration_rate=1)
            # The new primary never gets these, so its sequence is behind the relay's bookmark.
            await app.write(*numbered(50))
            await app.events.delivered(50)
            await app.events.asleep()

            proxy.retarget(new.port)
            await app.pool.execute("ALTER SYSTEM SET default_transaction_read_only = on")
            await app.pool.execute("SELECT pg_reload_conf()")
            promoted = old.dsn.replace(str(old.port), str(new.port))
            async with asyncpg.create_pool(promoted, min_size=0) as app.pool:
                await app.write(*numbered(80, start=50))
                await app.events.delivered(130)
                await app.eventually(
                    "SELECT count(*) > 0 FROM pg_locks WHERE locktype = 'advisory'"
                )
            await outbox.stop()
            assert sorted(app.broker.values) == list(range(130))


async def test_a_silent_first_host_does_not_use_up_the_start(app, proxy):
    proxy.silence()
    both = app.dsn.replace("@", f"@127.0.0.1:{proxy.port},")
    await app.write(Record("t", 1))
    assert await app.outbox(database=both).drain() == 1


async def test_three_relays_behind_pgbouncer(app):
    pooler = app.stack.enter_context(PgBouncer(app.dsn, pool_size=3))
    pool = await asyncpg.create_pool(pooler.dsn, min_size=0, statement_cache_size=0)
    app.stack.callback(pool.terminate)
    for database in (pooler.dsn, pooler.dsn, pool):
        await app.start(database=database, iteration_rate=600, batch_size=50)
    await app.eventually("SELECT count(*) = 3 FROM aioutbox.relay WHERE wakeups = 'pooler'")
    records = numbered(1000, keys=20)
    for start in range(0, 1000, 100):
        await app.write(*records[start : start + 100])
    await app.events.delivered(len(records))
    app.broker.assert_each_once_in_key_order(records)
    assert app.events.of(Trouble) == []
    gates = "SELECT count(*) FROM pg_locks WHERE objid = aioutbox.gate() AND mode = 'ExclusiveLock'"
    assert await app.pool.fetchval(gates) == 0


async def test_a_direct_dsn_listens_past_pgbouncer(app):
    pooler = app.stack.enter_context(PgBouncer(app.dsn, pool_size=2))
    await app.start(database=pooler.dsn, listen=app.dsn, iteration_rate=600)
    await app.events.asleep()
    await app.write(Record("t", 1))
    await app.events.delivered(1)
    assert app.broker.values == [1]


async def own_codecs(conn):
    for name in ("json", "jsonb"):
        await conn.set_type_codec(name, encoder=json.dumps, decoder=json.loads, schema="pg_catalog")
    for name in ("uuid", "timestamptz", "interval"):
        await conn.set_type_codec(name, encoder=str, decoder=str, schema="pg_catalog")


class AttributeRecord(asyncpg.Record):
    def __getattr__(self, name):
        return self[name]


@pytest.mark.parametrize(
    "pool_options",
    [
        {"server_settings": {"default_transaction_isolation": "serializable"}},
        {"server_settings": {"default_transaction_isolation": "repeatable read"}},
        {"server_settings": {"statement_timeout": "15ms", "lock_timeout": "1ms"}},
        {"server_settings": {"search_path": "", "DateStyle": "SQL, DMY", "TimeZone": "Asia/Tokyo"}},
        {"server_settings": {"idle_in_transaction_session_timeout": "1ms"}},
        {"init": own_codecs},
        {"record_class": AttributeRecord},
        {"statement_cache_size": 0, "max_queries": 3},
        {"max_size": 1},
    ],
    ids=lambda options: str(options.get("server_settings", list(options))),
)
async def test_a_borrowed_pools_settings_do_no_harm(app, pool_options):
    async def fail_some_once(call):
        if call.value % 500 == 0 and call.record.attempt == 1:
            raise OSError

    app.broker.script = fail_some_once
    records = await app.write(*numbered(4000, keys=10))
    async with asyncpg.create_pool(app.dsn, min_size=0, **pool_options) as pool:
        outbox = app.outbox(database=pool, retry=RetryPolicy(delay=0.01), iteration_rate=600)
        async with outbox:
            await app.events.delivered(len(records))
            assert (await outbox.admin.get(records[0].id)).status is Status.DONE
    app.broker.assert_each_once_in_key_order(records)


async def test_leases_are_renewed_while_the_application_exhausts_the_pool(app):
    release = asyncio.Event()
    app.broker.script = lambda call: release.wait()
    await app.write(Record("t", 1))
    pool = await app.stack.enter_async_context(asyncpg.create_pool(app.dsn, min_size=0, max_size=3))
    await app.start(database=pool, lease=1, publish_timeout=60)
    await app.broker.called(1)
    await app.events.seen(Listening)
    async with pool.acquire(), pool.acquire():
        await app.start(iteration_rate=1)
        two_leases_on = await app.pool.fetchval("SELECT now() + interval '2 s'")
        await app.eventually("SELECT min(seen_at) > $1 FROM aioutbox.relay", two_leases_on)
        release.set()
        await app.events.delivered(1)
    assert len(app.broker.calls) == 1


@pytest.mark.parametrize("offset", [600, -600])
async def test_due_times_and_leases_follow_the_databases_clock(app, monkeypatch, offset):
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + offset)
    monkeypatch.setattr(time, "time_ns", lambda: int((true_time() + offset) * 1e9))
    seconds_left = []

    async def script(call):
        # Not now(), which may be earlier than a renewal that the statement sees.
        lease = "SELECT date_part('epoch', max(expires_at) - clock_timestamp()) FROM aioutbox.relay"
        seconds_left.append(await app.pool.fetchval(lease))
        if call.record.attempt == 1:
            raise OSError

    app.broker.script = script
    await app.write(Record("t", "now"), Record("t", "later", deliver_at=timedelta(minutes=5)))
    await app.start()
    await app.events.seen(Retrying)
    await app.events.delivered(1)
    assert app.broker.values == ["now"]
    assert all(0 < left <= 15 for left in seconds_left), seconds_left


async def test_a_read_only_database_is_not_flooded_with_connections(app):
    name = app.dsn.rpartition("/")[2]
    await app.pool.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    started = time.monotonic()
    outbox = await app.start()
    await app.events.until(lambda: sum(e.part == "listener" for e in app.events.of(Trouble)) >= 4)
    assert time.monotonic() - started > 0.3
    assert app.events.of(Listening) == []
    assert not outbox.health().ok


@pytest.mark.parametrize("outcome", [None, OSError()], ids=["acknowledged", "refused"])
async def test_a_relay_frozen_while_it_reads_a_large_claim_holds_up_no_settle(app, proxy, outcome):
    claims = "SELECT count(*) > 0 FROM pg_stat_activity WHERE query LIKE '%.claim(%' AND "
    answer = asyncio.Event()

    async def script(call):
        await answer.wait()
        if outcome:
            raise outcome

    app.broker.script = script
    (first,) = await app.write(Record("t", 0, key="k"))
    holder = asyncio.create_task(app.outbox(publish_timeout=600).drain())
    await app.broker.called(1)
    await app.admin.pause("t")
    await app.write(Record("t", 1, key="k"), *(Record("t", bytes(2**21)) for _ in range(12)))
    await app.start(ScriptedBroker(), proxy.reroute(app.dsn), lease=600)
    await app.events.asleep()
    async with app.pool.acquire() as conn, conn.transaction():
        await conn.execute("LOCK aioutbox.log")
        await app.admin.resume("t")
        await app.eventually(claims + "wait_event = 'relation'")
        proxy.silence()
    await app.eventually(claims + "wait_event = 'ClientWrite'")

    answer.set()
    assert await holder == (outcome is None)
    stored = await app.admin.get(first.id)
    assert stored.attempts == 1 if outcome else stored.status is Status.DONE
    assert await app.pool.fetchval(claims + "wait_event = 'ClientWrite'")
    assert app.events.of(Trouble) == []
    proxy.resume()
