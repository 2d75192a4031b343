"""After the upgrade, the relays, pruning and Admin of release 0.2.0 change nothing, and say why."""

import asyncio

import asyncpg
import pytest

from aioutbox import Record, SchemaError, migration_sql
from aioutbox._cli.guest import GuestOutbox
from tests.support.harness import ids_by_key
from tests.upgrade import catalog, version_2
from tests.upgrade.version_2 import OldAdmin, OldRelay

NOT_SERVED, NO_SUCH_FUNCTION = "AO002", "42883"


async def test_every_call_is_refused_and_changes_nothing(app):
    await app.pool.execute(version_2.SCHEMA)
    had = await version_2.fill(app.pool)
    # One connection, so that the statements which have run before are prepared ones.
    async with app.pool.acquire() as conn:
        relay, admin = await OldRelay(conn).start(), OldAdmin(conn)
        first, second, third, *_ = await relay.claim()
        await relay.prune(3600.0)
        wanted = await admin.subscribe("half", since="yesterday")
        await app.pool.execute(migration_sql(from_version=2))
        before, answers = await catalog.contents(app.pool), {}
        for call, *args in [
            *([call] for call in (relay.start, relay.heartbeat, relay.claim, relay.park)),
            *([call] for call in (relay.adopt, relay.expire, relay.leave)),
            (relay.acknowledge, first),
            (relay.give_back, second, "failed"),
            (relay.discard, third, "unwanted"),
            (relay.prune, 0.0),
            (admin.prune,),
            (admin.health,),
            (admin.pause,),
            (admin.set_status, "skip", *had.failed),
            (admin.erase, had.done[0]),
            (admin.subscribe, "new"),
            (admin.fill, wanted),
            (admin.end_fill, wanted),
            (admin.unsubscribe, "default"),
            (admin.abandon,),
        ]:
            with pytest.raises(asyncpg.PostgresError) as refusal:
                await call(*args)
            answers[call.__qualname__] = refusal.value.sqlstate
    assert await catalog.contents(app.pool) == before
    # These three call functions that are gone. A relay's next heartbeat says why.
    gone = dict.fromkeys(("OldRelay.adopt", "OldAdmin.fill", "OldAdmin.end_fill"), NO_SUCH_FUNCTION)
    assert answers == dict.fromkeys(answers, NOT_SERVED) | gone


@pytest.mark.parametrize("old_relays", [0, 2])
async def test_an_upgrade_under_load_deadlocks_nobody_and_loses_nothing(app, old_relays):
    """Writers, cancellers and relays take their locks in different orders."""
    await app.pool.execute(version_2.SCHEMA)
    written, published, upgraded = {}, [], asyncio.Event()

    async def keep_writing(key, *, cancel):
        async with app.pool.acquire() as conn:
            while not upgraded.is_set():
                record = Record("t", 1, key=key)
                async with conn.transaction():
                    await version_2.write(conn, record, replace=key == "replaced")
                if not (cancel and await version_2.cancel(conn, record)):
                    written[record.id] = record

    async def keep_relaying(relay):
        with pytest.raises(asyncpg.PostgresError) as refusal:  # noqa: PT012
            while True:
                await relay.heartbeat(lease=3.0)
                published.extend(ids := await relay.claim())
                await relay.acknowledge(*ids)
                await relay.prune(3600.0)
        assert not isinstance(refusal.value, asyncpg.TransactionRollbackError)

    relays = [await OldRelay(app.pool).start() for _ in range(old_relays)]
    async with asyncio.TaskGroup() as old:
        for key in ("written", "replaced", "cancelled"):
            old.create_task(keep_writing(key, cancel=key == "cancelled"))
        for relay in relays:
            old.create_task(keep_relaying(relay))
        await app.eventually("SELECT count(*) > 100 FROM aioutbox.log")
        # While the upgrade waits for this transaction, the others pile up behind it.
        async with app.pool.acquire() as conn, conn.transaction():
            record = Record("t", 1)
            await version_2.write(conn, written.setdefault(record.id, record))
            starting = asyncio.create_task(app.start(iteration_rate=0.2))
            await app.eventually("SELECT count(*) >= 4 FROM pg_locks WHERE NOT granted")
        await starting
        await app.eventually("SELECT count(*) > $1 FROM aioutbox.log", 2 * len(written))
        upgraded.set()

    await app.eventually("SELECT NOT EXISTS (SELECT FROM aioutbox.queue)")
    arrived = list(dict.fromkeys([*published, *(call.record.id for call in app.broker.acked)]))
    assert sorted(arrived) == sorted(written)
    assert ids_by_key(map(written.get, arrived)) == ids_by_key(written.values())
    assert len(app.broker.acked) == len({call.record.id for call in app.broker.acked})


async def test_the_command_lines_own_relay_does_not_stop_them_by_an_upgrade(app):
    await app.pool.execute(version_2.SCHEMA)
    with pytest.raises(SchemaError, match="stops the relays of older releases"):
        await GuestOutbox(app.broker, app.dsn, one_broker=False).drain()
    async with app.pool.acquire() as conn:
        assert await (await OldRelay(conn).start()).claim() == []
