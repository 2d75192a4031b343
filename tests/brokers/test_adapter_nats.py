import asyncio
import dataclasses

import nats
import pytest

from aioutbox import PermanentError, TransientError
from aioutbox.brokers.nats import NatsBroker
from tests.brokers.rigs import MIB, delivery, outcomes, publish_until_acknowledged
from tests.support.proxy import Proxy
from tests.support.servers import NatsServer, free_port

pytestmark = pytest.mark.parametrize("kind", ["nats"])


async def test_a_lost_ack_is_stored_once_and_a_replay_again(rig):
    record = delivery()
    async with Proxy(rig.server.port) as proxy, NatsBroker(proxy.reroute(rig.server.url)) as broker:
        await broker.publish(rig.topic, b"connect", record=delivery())
        proxy.cut_after(b"once")
        with pytest.raises(TransientError):
            await broker.publish(rig.topic, b"once", record=record)
        await broker.publish(rig.topic, b"once", record=dataclasses.replace(record, attempt=2))
        assert await rig.payloads() == [b"connect", b"once"]
        await broker.publish(rig.topic, b"once", record=dataclasses.replace(record, replay=1))
    assert [one.id for one in await rig.read()][1:] == [record.id] * 2


async def test_the_size_limit_counts_headers_to_the_byte(rig, adapter):
    fields = {"key": "é", "headers": {"a": " é "}, "replay": 12}
    await adapter.publish(rig.topic, b"", record=delivery(**fields))
    (probe,) = await rig.read()
    lines = "".join(f"{name}: {value}\r\n" for name, value in probe.native.headers.items())
    room = MIB - len(f"NATS/1.0\r\n{lines}\r\n".encode())
    with pytest.raises(PermanentError, match="max_payload"):
        await adapter.publish(rig.topic, bytes(room + 1), record=delivery(**fields))
    await adapter.publish(rig.topic, bytes(room), record=delivery(**fields))


async def test_a_streams_size_limit_is_permanent_and_a_full_stream_is_not(unrouted_rig):
    await unrouted_rig.create_route(max_msg_size=500, max_msgs=1, discard="new")
    async with unrouted_rig.broker() as broker:
        results = await outcomes(broker, unrouted_rig.topic, [bytes(501), b"1", b"2"])
    assert list(map(type, results)) == [PermanentError, type(None), TransientError]


@pytest.mark.parametrize("topic", ["a b", "a\r\nPING", "a.*", "*.a", "a.>", "a..b", "$JS.API.INFO"])
async def test_a_topic_that_is_no_plain_subject_is_refused(adapter, topic):
    with pytest.raises(PermanentError, match="subject"):
        await adapter.publish(topic, b"1", record=delivery())


async def test_no_header_rolls_a_stream_up(unrouted_rig):
    rig = unrouted_rig
    await rig.create_route(allow_rollup_hdrs=True)
    async with rig.broker() as broker:
        for name in ("Nats-Rollup", "X-Nats-Rollup", "nats-rollup"):
            await broker.publish(rig.topic, b"1", record=delivery(headers={name: "all"}))
        with pytest.raises(PermanentError, match="control header"):
            await broker.publish(
                rig.topic, b"1", record=delivery(headers={"a": "Nats-Rollup: all"})
            )
    assert len(await rig.read()) == 3


async def test_a_plain_subscribers_reply_or_silence_is_no_acknowledgement(unrouted_rig):
    async def reply(message):
        if message.data:
            await message.respond(message.data)

    rig = unrouted_rig
    async with await nats.connect(rig.server.url) as client, rig.broker(ack_timeout=0.5) as broker:
        await client.subscribe(rig.topic, cb=reply)
        await client.flush()
        results = await outcomes(broker, rig.topic, [b"ok", b"{}", b"[1]", b""])
    assert list(map(type, results)) == [TransientError] * 4


async def test_a_forbidden_subject_says_so(kind, tmp_path):
    config = tmp_path / "nats.conf"
    config.write_text("authorization {users: [{user: u, password: p, permissions: {publish: a}}]}")
    with NatsServer("--config", str(config)) as server:
        async with NatsBroker(server.url, user="u", password="p") as broker:
            with pytest.raises(TransientError, match="does not permit"):
                await broker.publish("Orders", b"1", record=delivery())


async def test_a_tls_url_never_falls_back_to_plain_text(rig):
    async with NatsBroker(rig.server.url.replace("nats://", "tls://")) as broker:
        with pytest.raises(TransientError, match="Cannot connect"):
            await broker.publish(rig.topic, b"1", record=delivery())
    assert await rig.payloads() == []


async def test_a_dead_server_among_several_is_passed_over(rig):
    urls = f"nats://127.0.0.1:{free_port()}, {rig.server.url}"
    async with NatsBroker(urls, dont_randomize=True) as broker:
        await broker.publish(rig.topic, b"1", record=delivery())
    assert await rig.payloads() == [b"1"]


async def test_a_borrowed_client_is_used_again_after_it_reconnects(rig):
    async with Proxy(rig.server.port) as proxy:
        client = await nats.connect(proxy.reroute(rig.server.url), reconnect_time_wait=0.05)
        async with client, NatsBroker(client, ack_timeout=1) as broker:
            await broker.publish(rig.topic, b"1", record=delivery())
            proxy.cut()
            await asyncio.sleep(0)
            await publish_until_acknowledged(broker, rig.topic, b"2", delivery())
    assert await rig.payloads() == [b"1", b"2"]
