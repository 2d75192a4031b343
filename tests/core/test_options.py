import asyncio
import logging
import tracemalloc
from datetime import timedelta
from unittest.mock import AsyncMock

import asyncpg
import nats
import pytest
import redis.asyncio

import aioutbox
from aioutbox import ConfigurationError, Outbox, Record, Status
from aioutbox.events import Claimed, Idle, Listening, Pruned
from tests.support.harness import ScriptedBroker, numbered
from tests.support.marks import inspects_an_async_mock

DSN = "postgresql://nobody@127.0.0.1:1/none"


def test_the_defaults():
    assert (aioutbox.DEFAULT_ITERATION_RATE, aioutbox.DEFAULT_PUBLISH_TIMEOUT) == (5, 2)


@pytest.mark.parametrize(
    "options",
    [
        {"iteration_rate": 0},
        {"iteration_rate": "5"},
        {"publish_timeout": float("nan")},
        {"retry": 3},
        {"batch_size": 0},
        {"concurrency": True},
        {"lease": timedelta(seconds=-1)},
        {"stop_timeout": None},
        {"hooks": print},
        {"hooks": ["print"]},
        {"listen": None},
        {"listen": "yes"},
        {"retention": -1},
        {"schema": ""},
        {"schema": "x" * 64},
        {"migrate": "no"},
        {"logger": "aioutbox"},
        {"debug": 1},
    ],
    ids=str,
)
def test_a_bad_option_is_named_by_the_constructor(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        Outbox(ScriptedBroker(), DSN, **options)


@pytest.mark.parametrize(
    "database", [None, "mysql://me:hunter2@host/db", "postgresql://me:hunter2/x@host/db"]
)
def test_a_bad_database_is_refused_without_showing_its_password(database):
    with pytest.raises(ConfigurationError, match="database") as raised:
        Outbox(ScriptedBroker(), database)
    assert "hunter2" not in str(raised.value)


class Blocking:
    def publish(self, topic, payload): ...


class Mismatched:
    async def publish(self, message): ...


@pytest.mark.parametrize(
    ("broker", "advice"),
    [
        (object(), "no publish method"),
        (Blocking(), "not an async function"),
        (Mismatched(), "does not fit"),
        (redis.asyncio.Redis(), "RedisBroker"),
        (nats.NATS(), "NatsBroker"),
    ],
)
def test_what_is_not_a_broker_is_refused(broker, advice):
    with pytest.raises(ConfigurationError, match=advice):
        Outbox(broker, DSN)


@inspects_an_async_mock
async def test_a_mock_serves_as_a_broker(app):
    broker = AsyncMock()
    await app.write(Record("t", b"x"))
    await app.outbox(broker).drain()
    broker.publish.assert_awaited_once_with("t", b"x")


@pytest.mark.parametrize(
    "spell",
    [
        lambda dsn: dsn.replace("postgresql:", "postgresql+asyncpg:"),
        lambda dsn: dsn.replace("postgresql:", " POSTGRES:") + "\n",
        lambda dsn: dsn + "?ssl=false&prepared_statement_cache_size=0&connect_timeout=5",
    ],
)
async def test_urls_work_as_other_tools_spell_them(app, spell):
    await app.write(Record("t", 1))
    assert await app.outbox(database=spell(app.dsn)).drain() == 1


async def test_the_tick_finds_a_record_that_sent_no_wake_up(app):
    await app.write(Record("t", 1, deliver_at=timedelta(days=1)))
    await app.start(iteration_rate=timedelta(milliseconds=200))
    await app.events.asleep()
    await app.pool.execute(
        "UPDATE aioutbox.queue SET due = now(), turn = nextval('aioutbox.queue_seq')"
    )
    await app.events.delivered(1, within=4)
    assert app.broker.values == [1]


async def test_batch_size_bounds_a_claim(app):
    await app.write(*numbered(100))
    assert await app.outbox(batch_size=7).drain() == 100
    assert max(event.count for event in app.events.of(Claimed)) == 7


@pytest.mark.parametrize(("concurrency", "declared", "peak"), [(5, None, 5), (50, 3, 3), (2, 9, 2)])
async def test_publishes_in_flight_are_bounded(app, concurrency, declared, peak):
    app.broker.script = lambda call: asyncio.sleep(0.01)
    app.broker.max_concurrency = declared
    await app.write(*numbered(30, "a"), *numbered(30, "b"))
    assert await app.outbox(concurrency=concurrency).drain() == 60
    assert app.broker.peak == peak


async def test_a_publishs_timeout_starts_once_it_has_a_slot(app):
    app.broker.script = lambda call: asyncio.sleep(0.02)
    app.broker.max_concurrency = 1
    await app.write(*numbered(60))
    assert await app.outbox(publish_timeout=0.6).drain() == 60


async def test_memory_stays_near_the_byte_budget(app):
    class Sink:
        async def publish(self, topic, payload):
            await asyncio.sleep(0.02)

    for _ in range(3):
        await app.write(*(Record("t", bytes(2 * 2**20)) for _ in range(50)))
    tracemalloc.start()
    try:
        assert await app.outbox(Sink(), hooks=[]).drain() == 150
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100 * 2**20


async def test_without_listening_the_relay_polls_well_within_the_tick(app):
    await app.start(listen=False, iteration_rate=600)
    assert not (await app.events.next(Idle)).asleep
    await app.write(Record("t", 1))
    await app.events.delivered(1)
    assert app.events.of(Listening) == []


async def test_async_hooks_get_every_event_in_order(app):
    got = []

    async def hook(event):
        await asyncio.sleep(0)
        got.append(event)

    await app.write(*numbered(10))
    async with app.outbox(hooks=[app.events, hook]):
        await app.events.delivered(10)
    assert got == app.events.all[: len(got)]
    assert "Stopped" in [type(event).__name__ for event in got]


async def test_an_id_is_remembered_until_retention_after_its_delivery(app):
    await app.outbox().prepare()
    (record,) = await app.write(Record("t", 1))
    await app.pool.execute("UPDATE aioutbox.log SET created_at = now() - interval '1 year'")
    await app.outbox().drain()
    assert await app.admin.prune(3600) == 0
    await app.write(record)
    assert await app.outbox().drain() == 0
    await app.start(retention=0.1)
    await app.events.seen(Pruned)
    await app.write(record)
    await app.events.delivered(2)


async def test_pruning_takes_only_delivered_records_in_small_batches(app):
    async def script(call):
        if call.topic != "t":
            raise aioutbox.PermanentError() if call.topic == "failed" else OSError()

    app.broker.script = script
    await app.outbox().prepare()
    _, retrying, failed, replayed, *_ = await app.write(
        Record("pending", 1, deliver_at=timedelta(days=1)),
        Record("retrying", 1),
        Record("failed", 1),
        *numbered(6000),
    )
    patient = aioutbox.RetryPolicy(delay=3600, max_delay=3600)
    await app.outbox(retry=patient, batch_size=200).drain()
    await app.admin.pause("t")
    await app.admin.requeue(replayed.id)
    await app.pool.execute(
        "UPDATE aioutbox.log SET created_at = created_at - interval '1 year';"
        "UPDATE aioutbox.done SET at = at - interval '1 year'"
    )
    await app.start()
    await app.events.until(lambda: sum(event.count for event in app.events.of(Pruned)) == 5999)
    assert max(event.count for event in app.events.of(Pruned)) < 3000
    assert await app.pool.fetchval("SELECT count(*) FROM aioutbox.log") == 4
    statuses = [await app.status(record) for record in (retrying, failed, replayed)]
    assert statuses == [Status.PENDING, Status.FAILED, Status.PENDING]


async def test_no_retention_keeps_everything(app):
    await app.outbox().prepare()
    (record,) = await app.write(Record("t", 1))
    await app.outbox().drain()
    await app.pool.execute("UPDATE aioutbox.done SET at = at - interval '90 years'")
    await app.start(retention=None)
    await app.events.asleep()
    assert await app.status(record) is Status.DONE


async def test_outboxes_in_other_schemas_share_a_pool_and_nothing_else(app):
    names = ["Mixed Case", "a\"b'c; $$ %s :x {schema} __version__", "ünï"]
    async with asyncpg.create_pool(app.dsn, min_size=0, max_size=3) as pool:
        brokers = [ScriptedBroker() for _ in names]
        outboxes = [app.outbox(b, pool, schema=n) for b, n in zip(brokers, names, strict=True)]
        async with outboxes[0], outboxes[1], outboxes[2]:
            async with pool.acquire() as conn, conn.transaction():
                for number, outbox in enumerate(outboxes):
                    await outbox.writer.write(conn, Record("t", number))
            await app.events.delivered(3)
    assert [broker.values for broker in brokers] == [[0], [1], [2]]


@pytest.mark.parametrize("debug", [True, False])
async def test_debug_logs_each_claim_publish_and_settle(app, caplog, debug):
    caplog.set_level(logging.DEBUG, "mine")
    await app.write(Record("t", "a secret payload"))
    await app.outbox(logger=logging.getLogger("mine"), debug=debug).drain()
    words = {line.split()[0] for line in caplog.messages}
    assert words == ({"Claimed", "Published", "Settled:"} if debug else set())
    assert "secret" not in caplog.text
