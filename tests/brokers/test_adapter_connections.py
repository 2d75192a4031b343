"""Slow, dead and refused connections, and clients that the application owns."""

import asyncio
import contextlib
import ssl

import aiohttp
import nats
import pytest
from redis.asyncio import Redis

from aioutbox import TransientError
from aioutbox.brokers import broker_from_url
from aioutbox.brokers.aws import SqsBroker
from aioutbox.brokers.nats import NatsBroker
from aioutbox.brokers.redis import RedisBroker
from aioutbox.brokers.webhook import WebhookBroker
from tests.brokers.rigs import (
    MIB,
    delivery,
    no_task_left,
    outcomes,
    publish_until_acknowledged,
    times_out,
)
from tests.support.certificates import self_signed
from tests.support.harness import PATIENCE, poll
from tests.support.proxy import Proxy
from tests.support.servers import NatsServer


@pytest.mark.parametrize("kind", ["nats", "redis", "rabbitmq"])
async def test_a_slow_connect_is_shared_and_outlives_its_publishes(rig):
    async with Proxy(rig.server.port) as proxy:
        proxy.silence()
        async with broker_from_url(proxy.reroute(rig.server.url)) as broker:
            for _ in range(3):
                await times_out(broker.publish(rig.topic, b"0", record=delivery()), 0.03)
            proxy.resume()
            await broker.publish(rig.topic, b"1", record=delivery())
            assert len(proxy.connections) == 1
    assert await rig.payloads() == [b"1"]


@pytest.mark.parametrize("kind", ["nats", "redis", "rabbitmq", "webhook"])
async def test_a_half_open_connection_is_replaced(rig):
    async with (
        Proxy(rig.server.port) as proxy,
        broker_from_url(proxy.reroute(rig.server.url)) as broker,
    ):
        await publish_until_acknowledged(broker, rig.topic, b"1", delivery())
        proxy.silence_existing()
        await times_out(broker.publish(rig.topic, b"2", record=delivery()))
        async with asyncio.timeout(PATIENCE):
            await broker.publish(rig.topic, b"3", record=delivery())
        proxy.cut()
    assert list(dict.fromkeys(await rig.payloads())) == [b"1", b"3"]


@pytest.mark.parametrize("ending", ["cut", "closed"])
@pytest.mark.parametrize("kind", ["nats", "redis", "rabbitmq", "webhook"])
async def test_a_connection_that_ends_with_unsent_data_fails_it_and_leaks_nothing(rig, ending):
    async with (
        no_task_left(),
        Proxy(rig.server.port) as proxy,
        broker_from_url(proxy.reroute(rig.server.url)) as broker,
    ):
        await broker.publish(rig.topic, b"1", record=delivery())
        proxy.silence()
        # The first round fills the socket, so that the second stays in the client.
        rounds = []
        for payloads in ([bytes(MIB // 2)] * 40, [b"2"]):
            rounds.append(asyncio.create_task(outcomes(broker, rig.topic, payloads)))
            assert not (await asyncio.wait(rounds, timeout=0.2))[0]
        if ending == "cut":
            proxy.cut()
        else:
            await broker.aclose()
        async with asyncio.timeout(20):
            for results in await asyncio.gather(*rounds):
                assert set(map(type, results)) == {TransientError}


@pytest.mark.parametrize("kind", ["redis", "rabbitmq"])
async def test_a_wrong_password_is_transient_and_never_quoted(rig):
    url = f"{rig.server.url.partition(':')[0]}://app:hunter2@127.0.0.1:{rig.server.port}"
    async with broker_from_url(url) as broker:
        with pytest.raises(TransientError, match=r"(?i)password|refused") as caught:
            await broker.publish(rig.topic, b"1", record=delivery())
    assert "hunter2" not in f"{caught.value} {broker!r}"


async def test_tls_and_credentials_reach_the_client(tmp_path):
    certificate, key = self_signed(tmp_path)
    trust = ssl.create_default_context(cafile=certificate)
    arguments = f"--tls --tlscert {certificate} --tlskey {key} --user app --pass hunter2"
    with NatsServer(*arguments.split()) as server:
        for password, options, complaint in [
            ("hunter2", {}, "CERTIFICATE_VERIFY_FAILED"),
            ("hunter3", {"tls": trust}, "Authorization Violation"),
            ("hunter2", {"tls": trust}, "No JetStream stream"),
        ]:
            url = f"tls://app:{password}@127.0.0.1:{server.port}"
            async with broker_from_url(url, **options) as broker:
                with pytest.raises(TransientError, match=complaint) as caught:
                    await broker.publish("orders", b"1", record=delivery())
            assert password not in str(caught.value)


@pytest.mark.parametrize("kind", ["nats", "redis", "sqs", "webhook"])
async def test_the_applications_client_is_used_and_left_open(kind, rig):
    url = rig.server.url
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        match kind:
            case "nats":
                build, arguments = NatsBroker, {"url": await enter(await nats.connect(url))}
            case "redis":
                client = await enter(Redis.from_url(url, decode_responses=True))
                build, arguments = RedisBroker, {"url": client}
            case "sqs":
                queue_url = rig.consumer.address(rig.topic)
                build, arguments = SqsBroker, {"queue_url": queue_url, "client": rig.consumer.sqs}
            case _:
                session = await enter(aiohttp.ClientSession())
                build, arguments = WebhookBroker, {"url": url, "session": session}
        for payload in (b"1", b"2"):
            async with build(**arguments) as broker:
                await broker.publish(rig.topic, payload, record=delivery(key="k"))
    assert await rig.payloads() == [b"1", b"2"]


@pytest.mark.parametrize("kind", ["redis", "rabbitmq", "webhook"])
async def test_a_connection_closed_with_unsent_data_ends_once_its_server_reads_again(rig):
    async with Proxy(rig.server.port) as proxy:
        async with broker_from_url(proxy.reroute(rig.server.url)) as broker:
            await broker.publish(rig.topic, b"1", record=delivery())
            proxy.silence()
            rounds = []
            for payloads in ([bytes(MIB // 2)] * 40, [b"2"]):
                rounds.append(asyncio.create_task(outcomes(broker, rig.topic, payloads)))
                await asyncio.wait(rounds, timeout=0.2)
        await asyncio.gather(*rounds)
        proxy.resume()
        await poll(lambda: asyncio.sleep(0, not proxy.connections))
