"""The outbox takes few connections, and delivers with whatever it can get."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from unittest.mock import Mock
from urllib.parse import urlsplit

import asyncpg
import pytest

from aioutbox import Admin, DatabaseUnavailableError, Record
from aioutbox.events import Listening, Trouble
from tests.support.harness import numbered, poll
from tests.support.holds import holding_rows
from tests.support.pgbouncer import PgBouncer

OURS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'aioutbox'"
LEASE = 1.5


@pytest.fixture
async def limited(app):
    """Gives the URL of a role that may have so many connections."""
    url = urlsplit(app.dsn)
    role = f"limited_{url.path[1:]}"
    await app.pool.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'pw' IN ROLE {url.username}")

    async def limit(connections):
        await app.pool.execute(f"ALTER ROLE {role} CONNECTION LIMIT {connections}")
        return url._replace(netloc=f"{role}:pw@{url.hostname}:{url.port}").geturl()

    return limit


@pytest.fixture
def connect(monkeypatch):
    """Counts the attempts to connect."""
    monkeypatch.setattr(asyncpg, "connect", spy := Mock(wraps=asyncpg.connect))
    return spy


@asynccontextmanager
async def publishing_slowly(app):
    """The block starts a publish, which then outlasts two leases. No heartbeat may be missed."""
    release = asyncio.Event()
    app.broker.script = lambda call: release.wait()
    yield
    await app.broker.called(1)
    await leases_pass(app)
    release.set()
    await app.events.delivered(1)
    assert len(app.broker.calls) == 1


async def leases_pass(app, seconds=2 * LEASE):
    later = await app.pool.fetchval("SELECT now() + $1 * interval '1 s'", seconds)
    await app.eventually("SELECT min(seen_at) > $1 FROM aioutbox.relay", later)


@asynccontextmanager
async def slow_admin_calls(app, admin):
    """The calls are held until the block ends, and must then succeed."""
    async with asyncio.TaskGroup() as calls, holding_rows(app, "INSERT", "pause") as hold:
        for number in range(5):
            calls.create_task(admin.pause(f"other-{number}"))
        await hold.reached()
        yield


async def test_listeners_leave_most_of_a_borrowed_pool_to_the_application(app):
    pool = await app.stack.enter_async_context(asyncpg.create_pool(app.dsn, max_size=10))
    for number in range(8):
        await app.start(database=pool, subscription=f"s{number}")
    modes = "SELECT array_agg(wakeups) FROM aioutbox.relay WHERE wakeups <> 'connecting'"
    found = await poll(lambda: app.pool.fetchval(modes), lambda found: len(found or ()) == 8)
    assert sorted(found) == ["listening"] * 4 + ["small pool"] * 4
    async with AsyncExitStack() as held:
        for _ in range(5):
            await held.enter_async_context(pool.acquire(timeout=10))
        await app.write(Record("t", 1))
        await app.events.delivered(8)


@pytest.mark.parametrize("listen", [True, False])
async def test_one_connection_is_enough_for_everything(app, limited, listen):
    outbox = await app.start(database=await limited(1), listen=listen, lease=LEASE)
    records = await app.write(*numbered(300, keys=5))
    await asyncio.gather(outbox.drain(), *(outbox.admin.stats() for _ in range(5)))
    await app.events.delivered(len(records))
    await leases_pass(app)
    app.broker.assert_each_once_in_key_order(records)
    assert app.events.of(Trouble) == []


async def test_an_admin_call_on_the_listening_connection_wakes_the_relay(app, limited):
    await app.admin.pause("t")
    await app.write(Record("t", 1))
    outbox = await app.start(database=await limited(1), iteration_rate=600, lease=600)
    await app.events.asleep()
    await outbox.admin.resume("t")
    await app.events.delivered(1, within=4)


async def test_a_refused_second_connection_is_tried_again_but_not_for_each_statement(
    app, limited, connect
):
    outbox = await app.start(database=await limited(1), lease=LEASE)
    await app.events.asleep()
    for _ in range(100):
        await outbox.admin.relays()
    assert connect.call_count < 20
    async with slow_admin_calls(app, outbox.admin):
        await limited(2)
        await app.write(Record("t", 1))
        await app.events.delivered(1)


@pytest.mark.parametrize("borrowed", [True, False])
async def test_a_listener_that_has_the_last_slot_does_the_relays_work(app, limited, borrowed):
    url = await limited(-1)
    options = {"database": url + "?application_name=other", "listen": url}
    if borrowed:
        pool = asyncpg.create_pool(url, min_size=0)
        options = {"database": await app.stack.enter_async_context(pool)}
    outbox = await app.start(**options, lease=LEASE, publish_timeout=60)
    await app.events.asleep()
    await limited(1)
    await app.pool.execute(
        """SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = $1
           AND pid NOT IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory')""",
        urlsplit(url).username,
    )
    async with publishing_slowly(app):
        await app.write(Record("t", 1))
    assert outbox.health().ok


async def test_an_outbox_on_a_url_holds_at_most_two_connections(app):
    outbox = await app.start(retention=0)
    records = await app.write(*numbered(2000, keys=20))
    work = asyncio.gather(outbox.drain(), *(outbox.admin.stats() for _ in range(20)))
    seen = set()
    while not work.done() or app.events.delivered_count < len(records):
        seen.update(await app.pool.fetchval(f"SELECT array_agg(pid) {OURS}"))
    await work
    assert len(seen) == 2
    await outbox.stop()
    await app.eventually(f"SELECT count(*) = 0 {OURS}")


@pytest.mark.parametrize("listen", [True, False])
async def test_slow_admin_calls_wait_for_each_other_and_hold_up_no_delivery(app, listen):
    url = app.dsn + "?connect_timeout=1"
    outbox = await app.start(database=url, listen=listen, lease=LEASE, publish_timeout=60)
    await app.eventually("SELECT count(*) FROM aioutbox.relay")
    async with slow_admin_calls(app, outbox.admin), publishing_slowly(app):
        await app.write(Record("t", 1))
    assert app.events.of(Trouble) == []


async def test_a_drain_beside_the_relay_keeps_its_lease_during_a_slow_admin_call(app):
    release = asyncio.Event()
    app.broker.script = lambda call: release.wait()
    outbox = app.outbox(lease=LEASE, publish_timeout=60)
    await app.write(Record("t", 1))
    drain = asyncio.create_task(outbox.drain())
    await app.broker.called(1)
    async with outbox:
        await app.events.seen(Listening)
        async with slow_admin_calls(app, outbox.admin):
            await leases_pass(app)
            release.set()
            await app.events.delivered(1)
        assert await drain == 1
    assert len(app.broker.calls) == 1


async def test_a_stop_does_not_cut_off_an_admin_call_on_the_listening_connection(app, limited):
    outbox = await app.start(database=await limited(1))
    await app.events.asleep()
    async with slow_admin_calls(app, outbox.admin):
        await outbox.stop()
    await app.eventually(f"SELECT count(*) = 0 {OURS}")


async def test_without_a_relay_one_slow_admin_call_holds_up_no_other(app):
    admin = Admin(app.dsn)
    async with asyncio.TaskGroup() as calls, holding_rows(app, "INSERT", "pause") as hold:
        calls.create_task(admin.pause("t"))
        await hold.reached()
        async with asyncio.timeout(10):
            assert not await admin.relays()


async def test_calls_that_wait_for_a_silent_server_fail_together(app, proxy, connect):
    proxy.silence()
    admin = Admin(proxy.reroute(app.dsn) + "?connect_timeout=0.5")
    errors = await asyncio.gather(*(admin.relays() for _ in range(10)), return_exceptions=True)
    assert all(isinstance(error, DatabaseUnavailableError) for error in errors)
    assert connect.call_count == 1


@pytest.mark.parametrize(
    ("query", "variable", "name"),
    [
        ("", "", "aioutbox"),
        ("", "billing", "billing"),
        ("?application_name=shop", "billing", "shop"),
        ("?options=-c%20application_name%3Dshop", "", "shop"),
    ],
)
async def test_connections_are_named(app, limited, monkeypatch, query, variable, name):
    monkeypatch.setenv("PGAPPNAME", variable)
    url = await limited(2)
    await app.start(database=url + query)
    names = "SELECT array_agg(DISTINCT application_name) FROM pg_stat_activity WHERE usename = $1"
    await poll(lambda: app.pool.fetchval(names, urlsplit(url).username), [name].__eq__)


async def test_the_name_passes_through_pgbouncer(app):
    pooler = app.stack.enter_context(PgBouncer(app.dsn, pool_size=2))
    await app.write(Record("t", 1))
    await app.start(database=pooler.dsn)
    await app.events.delivered(1)
    await app.eventually(f"SELECT count(*) {OURS}")
