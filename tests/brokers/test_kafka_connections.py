"""Kafka's producer on the wire: late requests, abandoned copies, quotas and logins."""

import asyncio
import contextlib
import ssl

import pytest

from aioutbox import Outbox, Record, ThrottledError, TransientError
from aioutbox.brokers.kafka import TOMBSTONE, KafkaBroker
from aioutbox.events import Retrying
from tests.brokers.rigs import (
    delivery,
    no_task_left,
    outcomes,
    publish_until_acknowledged,
    times_out,
)
from tests.support.certificates import self_signed
from tests.support.harness import Events
from tests.support.kafka_front import GET_PRODUCER_ID, PRODUCE, KafkaFront
from tests.support.proxy import Proxy
from tests.support.servers import HOST


@pytest.fixture
def kind():
    return "kafka"


@pytest.fixture
async def rig(unrouted_rig):
    await unrouted_rig.create_route(partitions=1)
    unrouted_rig.server.set_leader(unrouted_rig.topic, 0, 1)
    return unrouted_rig


@pytest.fixture
async def front(rig):
    async with KafkaFront(rig.server) as front:
        yield front


@pytest.mark.parametrize("ended_by", ["librdkafka", "the relay"])
async def test_kafka_can_tell_that_a_late_value_is_older_than_its_tombstone(rig, front, ended_by):
    """The mock checks no sequence numbers, so this checks what Kafka would be given."""
    value = delivery(key="k")
    async with KafkaBroker(front.address, ack_timeout=2) as broker:
        await broker.publish(rig.topic, b"before", record=delivery(key="k"))
        front.swallows = PRODUCE
        if ended_by == "the relay":
            await times_out(broker.publish(rig.topic, b"value", record=value))
        else:
            with pytest.raises(TransientError, match="No answer"):
                await broker.publish(rig.topic, b"value", record=value)
        front.swallows = None
        tombstone = delivery(key="k", content_type=TOMBSTONE)
        await publish_until_acknowledged(broker, rig.topic, b"", tombstone)
    _, (late_producer, *late_place), *_, (producer, *place) = front.batches
    assert producer == late_producer >= 0
    assert place > late_place
    assert await rig.payloads() == [b"before", None]


async def test_librdkafka_gives_up_before_ack_timeout_and_keeps_no_copy(rig):
    async with rig.broker(ack_timeout=6) as broker:
        await broker.publish(rig.topic, b"before", record=delivery())
        async with rig.outage(), asyncio.timeout(broker.publish_timeout):
            with pytest.raises(TransientError, match="Connection refused"):
                await broker.publish(rig.topic, b"erased", record=delivery())
        await publish_until_acknowledged(broker, rig.topic, b"after", delivery())
    assert await rig.payloads() == [b"before", b"after"]


async def test_a_cancelled_call_leaves_no_copy_and_costs_another_call_nothing(rig):
    async with rig.broker(ack_timeout=60) as broker:
        await broker.publish(rig.topic, b"before", record=delivery())
        async with rig.outage():
            other = asyncio.create_task(broker.publish(rig.topic, b"other", record=delivery()))
            await times_out(broker.publish(rig.topic, b"erased", record=delivery()))
        await other
        await broker.publish(rig.topic, b"after", record=delivery())
    assert await rig.payloads() == [b"before", b"other", b"after"]


async def test_a_cancelled_calls_request_is_not_sent_again_when_its_connection_breaks(rig, front):
    async with KafkaBroker(front.address, ack_timeout=60) as broker:
        await broker.publish(rig.topic, b"before", record=delivery())
        front.swallows = PRODUCE
        call = asyncio.create_task(broker.publish(rig.topic, b"erased", record=delivery()))
        await front.swallowed.wait()
        call.cancel()
        await asyncio.wait([call], timeout=1)
        await asyncio.sleep(0.1)
        front.swallows = None
        front.cut()
        await broker.publish(rig.topic, b"after", record=delivery())
    assert await rig.payloads() == [b"before", b"after"]


async def test_closing_sends_nothing_that_was_queued(rig):
    async with no_task_left(), rig.broker(linger_ms=5000) as broker:
        call = asyncio.create_task(broker.publish(rig.topic, b"1", record=delivery()))
        await asyncio.wait([call], timeout=0.5)
        await broker.aclose()
        with pytest.raises(TransientError, match="closed"):
            await call
    assert await rig.payloads() == []


async def test_a_dead_connection_is_replaced_even_if_every_call_is_cancelled_early(rig, front):
    async with KafkaBroker(front.address, ack_timeout=2) as broker:
        await broker.publish(rig.topic, b"1", record=delivery())
        front.swallows = PRODUCE
        await times_out(broker.publish(rig.topic, b"2", record=delivery()))
        front.swallows = None
        async with asyncio.timeout(30):
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(0.3):
                        await broker.publish(rig.topic, b"3", record=delivery())
                        break
    assert set(await rig.payloads()) == {b"1", b"3"}


async def test_a_connection_that_dies_before_the_first_record_is_replaced(rig, front):
    front.swallows = GET_PRODUCER_ID
    async with KafkaBroker(front.address, ack_timeout=1) as broker, asyncio.timeout(20):
        call = asyncio.create_task(publish_until_acknowledged(broker, rig.topic, b"1", delivery()))
        await front.swallowed.wait()
        front.swallows = None
        await call
    assert set(await rig.payloads()) == {b"1"}


async def test_nothing_is_sent_for_as_long_as_a_quota_asks(rig, front):
    front.throttle_ms = 60_000
    async with KafkaBroker(front.address) as broker:
        await broker.publish(rig.topic, b"1", record=delivery())
        with pytest.raises(ThrottledError, match="quota") as caught:
            await broker.publish(rig.topic, b"2", record=delivery())
    assert 30 < caught.value.retry_after <= 60
    assert len(front.batches) == 1


async def test_a_quota_costs_no_attempt_repeats_nothing_and_reorders_nothing(rig, front, app):
    front.throttle_ms = 50
    await app.write(*[Record(rig.topic, number, key=f"k{number % 10}") for number in range(40)])
    events = Events()
    async with KafkaBroker(front.address) as broker, Outbox(broker, app.dsn, hooks=[events]):
        await events.delivered(40)
    assert not events.of(Retrying)
    numbers = list(map(int, await rig.payloads()))
    for key in range(10):
        assert [number for number in numbers if number % 10 == key] == list(range(key, 40, 10))


async def test_no_request_is_larger_than_a_service_takes(unrouted_rig):
    rig = unrouted_rig
    await rig.create_route(partitions=16)
    for partition in range(16):
        rig.server.set_leader(rig.topic, partition, 1)
    records = [delivery(key=f"k{number}") for number in range(1000)]
    async with KafkaFront(rig.server) as front:
        front.max_request_bytes = 1_046_528
        async with KafkaBroker(front.address, max_request_size=1_000_000) as broker:
            payloads = [bytes(999_000), *[bytes(4000)] * 999]
            assert not any(await outcomes(broker, rig.topic, payloads, records))
    assert await rig.consumer.count(rig.topic) == 1000


async def test_a_wrong_password_is_named_but_not_quoted_and_floods_no_log(rig, front, caplog):
    front.login = "app", "secret"
    async with KafkaBroker(f"kafka://app:hunter2@{front.address}", ack_timeout=1) as broker:
        with pytest.raises(TransientError, match="Invalid username or password") as caught:
            await broker.publish(rig.topic, b"1", record=delivery())
    assert "hunter2" not in str(caught.value)
    assert not caplog.records


async def test_the_relays_own_timeout_is_told_the_cause(rig, front):
    front.login = "app", "secret"
    async with KafkaBroker(f"kafka://app:hunter2@{front.address}") as broker:
        with pytest.raises(TimeoutError) as caught:
            async with asyncio.timeout(1.5):
                await broker.publish(rig.topic, b"1", record=delivery())
    assert "Invalid username or password" in caught.value.__context__.__notes__[0]


async def test_a_session_that_must_log_in_again_fails_no_attempt(rig, front):
    front.login, front.session_ms = ("app", "p@ss€"), 500
    async with KafkaBroker(f"kafka://app:p%40ss%E2%82%AC@{front.address}") as broker:
        count = 0
        while front.logins < 6:
            await broker.publish(rig.topic, b"1", record=delivery())
            count += 1
    assert len(await rig.payloads()) == count


async def test_a_silent_bootstrap_host_fails_no_connect(rig):
    async with Proxy(rig.server.port) as silent:
        silent.silence()
        for _ in range(6):
            servers = [f"{HOST}:{silent.port}", rig.server.bootstrap_servers]
            async with KafkaBroker(servers) as broker:
                await broker.publish(rig.topic, b"1", record=delivery())
    assert len(await rig.payloads()) == 6


@pytest.mark.parametrize("trust", ["option", "environment", "none", "another name"])
async def test_tls_checks_the_certificate(rig, tmp_path, monkeypatch, trust):
    name = "DNS:other.invalid" if trust == "another name" else f"IP:{HOST}"
    certificate, key = self_signed(tmp_path, name)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    options = {"ssl_ca_location": certificate} if trust in ("option", "another name") else {}
    if trust == "environment":
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    is_trusted = trust in ("option", "environment")
    async with (
        KafkaFront(rig.server, tls) as front,
        KafkaBroker(
            f"kafka+ssl://{front.address}", ack_timeout=10 if is_trusted else 1, **options
        ) as broker,
    ):
        (outcome,) = await outcomes(broker, rig.topic, [b"1"])
    assert outcome is None if is_trusted else "certificate verify failed" in str(outcome)
