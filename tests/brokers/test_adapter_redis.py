import asyncio
import contextlib

import pytest
from redis.asyncio import Redis, Sentinel
from redis.exceptions import ResponseError

from aioutbox import ConfigurationError, PermanentError, TransientError
from aioutbox.brokers import Router, broker_from_url
from aioutbox.brokers.redis import RedisBroker
from tests.brokers.rigs import (
    Rig,
    delivery,
    new_topic,
    outcomes,
    publish_until_acknowledged,
    times_out,
)
from tests.support.consumers import RedisConsumer
from tests.support.harness import PATIENCE, poll
from tests.support.servers import HOST, RedisSentinel, RedisServer

pytestmark = pytest.mark.parametrize("kind", ["redis"])

SYNC_AT_ONCE = ("--repl-diskless-sync-delay", "0")


async def test_a_refused_stream_says_why_and_the_others_go_on(rig, adapter):
    async with rig.consumer.client() as client:
        await client.set(taken := new_topic(), "not a stream")
    (refused,), accepted = await asyncio.gather(
        outcomes(adapter, taken, [b"1"]), outcomes(adapter, rig.topic, [b"2"])
    )
    assert (type(refused), accepted) == (TransientError, [None])
    assert "WRONGTYPE" in str(refused)


async def test_a_call_is_one_command_and_nothing_is_trimmed(rig, adapter):
    async with rig.consumer.client() as client:
        await client.config_resetstat()
        assert await outcomes(adapter, rig.topic, [b"1"] * 1000) == [None] * 1000
        assert (await client.info("commandstats"))["cmdstat_eval"]["calls"] == 2
    assert await rig.consumer.count(rig.topic) == 1000


async def test_a_run_stops_where_redis_itself_refuses(rig, adapter):
    last = 2**64 - 1
    async with rig.consumer.client() as client:
        # That leaves the stream ids for two more entries.
        await client.xadd(rig.topic, {"payload": b"0"}, id=f"{last}-{last - 2}")
    records = [delivery(key="k") for _ in range(4)]
    results = await outcomes(adapter, rig.topic, [b"1", b"2", b"3", b"4"], records)
    assert list(map(type, results)) == [type(None)] * 2 + [TransientError] * 2
    assert await rig.consumer.count(rig.topic) == 3


async def test_an_entry_has_only_its_own_records_fields(rig, adapter):
    records = [delivery(key="k", tenant="t", headers={"a": "\0"}), delivery(), delivery(tenant="u")]
    await outcomes(adapter, rig.topic, [b"1"] * 3, records)
    always = {b"id", b"content_type", b"payload"}
    assert [one.native.keys() ^ always for one in await rig.read()] == [
        {b"key", b"tenant", b"headers"},
        set(),
        {b"tenant"},
    ]


async def test_a_nul_cannot_shift_the_fields_and_holds_back_only_its_key(rig, adapter):
    forged = delivery(key="k", tenant="t\0{}")
    records = [forged, delivery(key="other"), delivery(key="k"), delivery()]
    results = await outcomes(adapter, rig.topic, [b"1", b"2", b"3", b"4"], records)
    assert list(map(type, results)) == [PermanentError, type(None), TransientError, type(None)]
    assert await rig.payloads() == [b"2", b"4"]


async def test_more_calls_than_connections_wait_their_turn(rig):
    async with rig.broker(max_connections=2) as broker:
        await asyncio.gather(
            *[broker.publish(rig.topic, b"1", record=delivery()) for _ in range(20)]
        )
    assert await rig.consumer.count(rig.topic) == 20


async def test_a_client_with_a_socket_timeout_swallows_no_cancellation(rig):
    client = Redis.from_url(rig.server.url, socket_timeout=PATIENCE)
    async with client, RedisBroker(client) as broker:
        for steps in range(1, 8):
            await publish_until_acknowledged(broker, rig.topic, b"1", delivery())
            with rig.server.frozen():
                call = asyncio.create_task(broker.publish(rig.topic, b"1", record=delivery()))
                for _ in range(steps):
                    await asyncio.sleep(0)
                call.cancel()
                await asyncio.wait([call], timeout=PATIENCE / 2)
                assert call.cancelled()


async def test_maxlen_trims(rig):
    async with rig.broker(maxlen=10) as broker:
        await outcomes(broker, rig.topic, [b"1"] * 500)
    assert 10 <= await rig.consumer.count(rig.topic) < 500


async def test_a_topic_is_only_ever_a_name(rig, adapter):
    topic = f"{rig.topic} é\r\n*1\r\n$4\r\nPING\r\n"
    await adapter.publish(topic, b"1", record=delivery())
    assert await rig.consumer.count(topic) == 1


@pytest.mark.parametrize(("denied", "cause"), [("info", "replicas=0"), ("eval", "'eval'")])
async def test_a_command_that_the_user_may_not_run_is_named(rig, denied, cause):
    user = {"username": new_topic(), "password": "p"}
    async with rig.consumer.client() as client:
        rules = f"on >p ~* +@all -{denied}".split()
        await client.execute_command("ACL", "SETUSER", user["username"], *rules)
    async with rig.broker(**user) as broker:
        with pytest.raises(TransientError, match=cause):
            await broker.publish(rig.topic, b"1", record=delivery())
    assert await rig.payloads() == []


async def test_with_no_replicas_asked_for_a_user_needs_only_eval_and_xadd(rig):
    async with rig.consumer.client() as client:
        rules = ["on", ">p", "~*", "+eval", "+xadd"]
        await client.execute_command("ACL", "SETUSER", name := new_topic(), *rules)
    async with rig.broker(username=name, password="p", replicas=0) as broker:
        await broker.publish(rig.topic, b"1", record=delivery())
    assert await rig.payloads() == [b"1"]


@contextlib.asynccontextmanager
async def replica_of(primary):
    async def has_caught_up():
        return await client.execute_command("WAIT", 1, 50) == 1

    with RedisServer("--replicaof", HOST, str(primary.port), *SYNC_AT_ONCE) as replica:
        async with Redis.from_url(primary.url, single_connection_client=True) as client:
            await client.set("probe", 1)
            await poll(has_caught_up)
        yield replica


@pytest.fixture
def primary(kind):
    with RedisServer(*SYNC_AT_ONCE) as server:
        yield Rig(server, RedisConsumer(server))


async def test_once_a_replica_was_seen_nothing_is_sent_without_one(primary):
    async def has_no_replica():
        async with primary.consumer.client() as client:
            return (await client.info())["connected_slaves"] == 0

    async with primary.broker() as broker, primary.broker(replicas=0) as careless:
        await broker.publish(primary.topic, b"alone", record=delivery())
        async with replica_of(primary.server) as replica:
            await broker.publish(primary.topic, b"copied", record=delivery())
            assert await RedisConsumer(replica).count(primary.topic) == 2
        await poll(has_no_replica)
        with pytest.raises(TransientError, match=r"0 of the 1 replicas.*replicas=0"):
            await broker.publish(primary.topic, b"refused", record=delivery())
        await careless.publish(primary.topic, b"careless", record=delivery())
    assert await primary.payloads() == [b"alone", b"copied", b"careless"]


async def test_replicas_says_how_many(primary):
    async with replica_of(primary.server), primary.broker(replicas=2) as broker:
        with pytest.raises(TransientError, match="1 of the 2 replicas"):
            await broker.publish(primary.topic, b"1", record=delivery())
    assert await primary.payloads() == []


async def test_a_replica_that_hangs_acknowledges_nothing_and_is_then_named(primary):
    async def is_lagging():
        async with primary.consumer.client() as client:
            return (await client.info())["slave0"]["lag"] > 2

    async with replica_of(primary.server) as replica, primary.broker(ack_timeout=1) as broker:
        with replica.frozen():
            await times_out(broker.publish(primary.topic, b"1", record=delivery()))
            await poll(is_lagging)
            with pytest.raises(TransientError, match="replicas="):
                await broker.publish(primary.topic, b"2", record=delivery())
        await publish_until_acknowledged(broker, primary.topic, b"3", delivery())
    assert b"2" not in await primary.payloads()


@contextlib.asynccontextmanager
async def watched(primary):
    """Gives a client of a new Sentinel, and the application's client for its primary."""
    with RedisSentinel(primary) as server:
        sentinel = Sentinel([(HOST, server.port)])
        async with sentinel.sentinels[0] as watcher, sentinel.master_for(server.service) as client:
            yield watcher, client


async def test_with_sentinel_a_replica_is_needed_from_the_start(primary):
    async with watched(primary.server) as (_, client), RedisBroker(client) as broker:
        with pytest.raises(TransientError, match="replicas="):
            await broker.publish(primary.topic, b"1", record=delivery())
    assert await primary.payloads() == []


async def test_a_failover_loses_nothing_that_was_acknowledged(primary):
    acknowledged = []

    async def keep_publishing():
        while True:
            await publish_until_acknowledged(broker, primary.topic, b"1", record := delivery())
            acknowledged.append(record.id)

    async def more_are_acknowledged():
        wanted = len(acknowledged) + 50
        await poll(lambda: asyncio.sleep(0, len(acknowledged) > wanted))

    async def failover_starts():
        with contextlib.suppress(ResponseError):
            return await watcher.execute_command("SENTINEL", "FAILOVER", RedisSentinel.service)

    async def has_switched():
        state = (await watcher.sentinel_masters())[RedisSentinel.service]
        return state["port"] == replica.port

    async with (
        replica_of(primary.server) as replica,
        watched(primary.server) as (watcher, client),
        RedisBroker(client) as broker,
        primary.consumer.client() as old,
    ):
        publishing = asyncio.create_task(keep_publishing())
        try:
            await more_are_acknowledged()
            await poll(failover_starts)
            await poll(has_switched)
            # Until it is demoted the old primary takes writes. Sentinel would wait some 10 s.
            await old.execute_command("REPLICAOF", HOST, replica.port)
            await more_are_acknowledged()
        finally:
            publishing.cancel()
            await asyncio.wait([publishing])
        stored = {one.id for one in await RedisConsumer(replica).read(primary.topic)}
    assert stored >= set(acknowledged)


async def test_a_user_who_may_not_wait_piles_up_no_copies(primary):
    async def set_user(*rules):
        async with primary.consumer.client() as client:
            await client.execute_command("ACL", "SETUSER", "app", *rules)

    await set_user("on", ">p", "~*", "+@all", "-wait")
    async with replica_of(primary.server), primary.broker(username="app", password="p") as broker:
        for _ in range(5):
            with pytest.raises(TransientError, match="'wait'"):
                await broker.publish(primary.topic, b"1", record=delivery())
        await set_user("+wait")
        await broker.publish(primary.topic, b"2", record=delivery())
    assert await primary.payloads() == [b"1", b"2"]


async def test_a_server_with_a_replica_and_no_wait_names_the_way_out(kind):
    async def shows_replica():
        async with rig.consumer.client() as client:
            return (await client.info()).get("slave0", {}).get("state") == "online"

    with (
        RedisServer("--rename-command", "WAIT", "", *SYNC_AT_ONCE) as server,
        RedisServer("--replicaof", HOST, str(server.port)),
    ):
        rig = Rig(server, RedisConsumer(server))
        await poll(shows_replica)
        async with rig.broker() as broker, rig.broker(replicas=0) as advised:
            with pytest.raises(TransientError, match=r"unknown command 'WAIT'.*replicas=0"):
                await broker.publish(rig.topic, b"1", record=delivery())
            await advised.publish(rig.topic, b"2", record=delivery())


async def test_a_valkey_client_is_refused_with_advice_that_works(rig):
    client = type("Valkey", (), {"__module__": "valkey.asyncio.client"})()
    with pytest.raises(ConfigurationError, match=r"Give its URL to .*RedisBroker"):
        Router({"*": client})
    async with broker_from_url(rig.server.url.replace("redis:", "valkey:")) as broker:
        await broker.publish(rig.topic, b"1", record=delivery())
    assert await rig.payloads() == [b"1"]


@pytest.mark.parametrize(("command", "protocol"), [("HELLO", 3), ("AUTH", 2), ("EVAL", 2)])
async def test_an_unknown_command_is_named_without_its_arguments(kind, command, protocol):
    with RedisServer("--rename-command", command, "") as server:
        login = {} if command == "EVAL" else {"password": "hunter2"}
        async with RedisBroker(server.url, protocol=protocol, **login) as broker:
            with pytest.raises(TransientError, match=f"unknown command .{command}") as caught:
                await broker.publish("orders", b"1", record=delivery())
    assert "hunter2" not in str(caught.value)
    assert "with args" not in str(caught.value)
