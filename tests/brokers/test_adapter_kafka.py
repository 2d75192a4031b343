"""What is particular to Kafka: partitions, refusals and options."""

import asyncio
import ssl

import confluent_kafka
import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.partitioner import DefaultPartitioner

from aioutbox import ConfigurationError, PermanentError, TransientError
from aioutbox.brokers.kafka import TOMBSTONE, KafkaBroker
from tests.brokers.rigs import (
    ACKNOWLEDGED,
    delivery,
    kinds,
    new_topic,
    no_task_left,
    publish_until_acknowledged,
)

STORED, SERVER_ERROR, UNKNOWN_TOPIC, SLOW_REPLICAS, TOO_LARGE = 0, -1, 3, 7, 10
FEW_REPLICAS, UNAUTHORISED, OUT_OF_SEQUENCE, OLD_EPOCH, INVALID_RECORD = 19, 29, 45, 47, 87
# With two partitions, these keys go to the first and the second.
KEYS_BY_PARTITION = ["a", "d"]


@pytest.fixture
def kind():
    return "kafka"


async def publish_keys(broker, topic, keys):
    """One call. Each payload is its position."""
    payloads = [b"%d" % position for position in range(len(keys))]
    return await broker.publish_many(topic, payloads, records=[delivery(key=key) for key in keys])


def topic_on(server, *brokers):
    """A new topic, with a partition on each of these brokers."""
    server.create_topic(topic := new_topic(), len(brokers))
    for partition, broker in enumerate(brokers):
        server.set_leader(topic, partition, broker)
    return topic


async def stored(rig, topic):
    return [one.payload for one in await rig.consumer.read(topic)]


async def test_a_key_goes_where_javas_producer_and_aiokafka_put_it(rig, adapter):
    keys, partitions = [f"ключ{number}" for number in range(40)], [0, 1, 2, 3]
    await publish_keys(adapter, rig.topic, keys)
    assert {one.key: one.native.partition() for one in await rig.read()} == {
        key: DefaultPartitioner()(key.encode(), partitions, partitions) for key in keys
    }


@pytest.mark.parametrize("compression", [None, "gzip", "snappy", "lz4", "zstd"])
async def test_a_call_of_many_batches_arrives_whole(rig, compression):
    async with rig.broker(max_batch_size=1000, compression_type=compression) as broker:
        assert not any(await publish_keys(broker, rig.topic, [None] * 300))
    assert sorted(map(int, await rig.payloads())) == list(range(300))


@pytest.mark.parametrize(
    ("code", "cause"), [(UNKNOWN_TOPIC, "does not exist"), (UNAUTHORISED, "not authorised")]
)
async def test_a_topic_without_metadata_says_why_and_holds_up_no_other(rig, adapter, code, cause):
    rig.server.set_topic_error(missing := new_topic(), code)
    waiting = asyncio.create_task(adapter.publish(missing, b"1", record=delivery()))
    await adapter.publish(rig.topic, b"2", record=delivery())
    with pytest.raises(TransientError, match=cause):
        await waiting
    assert await rig.payloads() == [b"2"]


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ([FEW_REPLICAS] * 2, "min.insync.replicas"),
        ([SLOW_REPLICAS] * 2, "did not confirm"),
        ([UNAUTHORISED], "not authorised"),
        ([SERVER_ERROR], "UNKNOWN"),
    ],
)
async def test_a_refusing_topic_is_named_and_costs_the_others_no_failure_or_repeat(
    rig, adapter, answers, cause
):
    sick, healthy = topic_on(rig.server, 1), topic_on(rig.server, 1)
    await adapter.publish(sick, b"before", record=delivery())
    rig.server.refuse_next_produce(*answers, topic=sick)
    refused = asyncio.create_task(adapter.publish(sick, b"refused", record=delivery()))
    count = 0
    while not refused.done():
        await adapter.publish(healthy, b"1", record=delivery())
        count += 1
    with pytest.raises(TransientError, match=f"{sick}.*{cause}"):
        await refused
    await publish_until_acknowledged(adapter, sick, b"after", delivery())
    assert await stored(rig, sick) == [b"before", b"after"]
    assert await rig.consumer.count(healthy) == count


@pytest.mark.parametrize(
    ("code", "cause"), [(TOO_LARGE, "max.message.bytes"), (INVALID_RECORD, "INVALID_RECORD")]
)
async def test_of_a_refused_batch_only_the_record_at_fault_fails(rig, code, cause):
    topic = topic_on(rig.server, 1)
    # The answers to all four, the first two, the first, and the second.
    rig.server.refuse_next_produce(code, code, STORED, code, topic=topic)
    async with rig.broker(linger_ms=50) as broker:
        outcomes = await publish_keys(broker, topic, ["a", "b", "c", "d"])
    assert kinds(outcomes) == [ACKNOWLEDGED, PermanentError, ACKNOWLEDGED, ACKNOWLEDGED]
    assert cause in str(outcomes[1])
    assert await stored(rig, topic) == [b"0", b"2", b"3"]


async def test_a_record_is_not_blamed_for_another_calls_record_in_its_batch(rig):
    topic = topic_on(rig.server, 1)
    async with rig.broker(linger_ms=50) as broker:
        await publish_keys(broker, topic, ["first"])
        # The answers to both records, and to whichever is then sent first.
        rig.server.refuse_next_produce(TOO_LARGE, TOO_LARGE, topic=topic)
        (a,), (b,) = await asyncio.gather(*(publish_keys(broker, topic, [key]) for key in "ab"))
    assert set(kinds([a, b])) == {ACKNOWLEDGED, PermanentError}


async def test_a_refused_batch_is_not_acknowledged_because_the_next_was_stored(rig):
    """The mock accepts any sequence number, as Kafka does from a producer that is new to it."""
    topic = topic_on(rig.server, 1)
    async with rig.broker(max_batch_size=1) as broker:
        await broker.publish(topic, b"before", record=delivery())
        rig.server.refuse_next_produce(FEW_REPLICAS, topic=topic)
        with rig.server.frozen():
            call = asyncio.create_task(publish_keys(broker, topic, ["a", "b", "c"]))
            await asyncio.wait([call], timeout=0.1)
        assert not any(await call)
    assert await stored(rig, topic) == [b"before", b"0", b"1", b"2"]


@pytest.mark.parametrize("code", [OUT_OF_SEQUENCE, OLD_EPOCH])
async def test_a_producer_that_failed_for_good_is_replaced(rig, code):
    topic = topic_on(rig.server, 1)
    async with no_task_left(), rig.broker() as broker:
        rig.server.refuse_next_produce(code, topic=topic)
        with pytest.raises(TransientError, match="will be replaced"):
            await broker.publish(topic, b"1", record=delivery())
        await publish_until_acknowledged(broker, topic, b"2", delivery())
    assert await stored(rig, topic) == [b"2"]


@pytest.mark.parametrize("creates", [False, True])
async def test_a_deleted_topic_comes_back_only_if_that_was_asked_for(rig, creates):
    deleted = topic_on(rig.server, 1)
    options = {"allow_auto_create_topics": True} if creates else {}
    async with rig.broker(metadata_max_age_ms=10, **options) as broker:
        await broker.publish(deleted, b"1", record=delivery())
        rig.server.delete_topic(deleted)
        for _ in range(5):
            await broker.publish(rig.topic, b"2", record=delivery())
            await asyncio.sleep(0.02)
    with confluent_kafka.Producer({"bootstrap.servers": rig.server.bootstrap_servers}) as other:
        assert (deleted in other.list_topics(timeout=30).topics) == creates


async def test_only_a_tombstone_has_no_value(rig, adapter):
    tombstone = {"content_type": TOMBSTONE}
    records = [
        delivery(key="k"),
        delivery(key="k", **tombstone),
        delivery(**tombstone),
        delivery(key="other", **tombstone),
    ]
    outcomes = await adapter.publish_many(rig.topic, [b"", b"", b"", b"1"], records=records)
    assert kinds(outcomes) == [ACKNOWLEDGED, ACKNOWLEDGED, PermanentError, PermanentError]
    assert await rig.payloads() == [b"", None]


async def test_a_leader_that_moves_is_followed_with_no_failed_attempt(rig, adapter):
    topic = topic_on(rig.server, 1)
    for leader in (2, 3, 1):
        await adapter.publish(topic, b"%d" % leader, record=delivery())
        rig.server.set_leader(topic, 0, leader)
    assert await stored(rig, topic) == [b"2", b"3", b"1"]


async def test_a_partition_with_no_leader_is_named_and_the_others_go_on(rig):
    topic = topic_on(rig.server, 1, -1)
    async with rig.broker(ack_timeout=2) as broker:
        outcomes = await publish_keys(broker, topic, KEYS_BY_PARTITION)
    assert kinds(outcomes) == [ACKNOWLEDGED, TransientError]
    assert "Partition 1 has no leader" in str(outcomes[1])


async def test_a_broker_that_is_down_fails_only_its_partitions(rig):
    topic = topic_on(rig.server, 1, 2)
    async with rig.broker(ack_timeout=2) as broker:
        assert not any(await publish_keys(broker, topic, KEYS_BY_PARTITION))
        rig.server.stop_broker(2)
        try:
            outcomes = await publish_keys(broker, topic, KEYS_BY_PARTITION)
        finally:
            rig.server.start()
    assert kinds(outcomes) == [ACKNOWLEDGED, TransientError]


async def test_a_topic_that_kafka_cannot_name_is_permanent(adapter):
    with pytest.raises(PermanentError, match="name"):
        await adapter.publish("orders/created", b"1", record=delivery())


async def test_settings_come_from_the_url_by_either_name(rig):
    settings = (
        "max_request_size=2000&compression_type=GZIP&acks=-1&linger_ms=5&enable_idempotence=True"
        "&client.id=relay&request_timeout_ms=40000&connections_max_idle_ms=9000&retry_backoff_ms=50"
    )
    async with KafkaBroker(f"KAFKA://{rig.server.bootstrap_servers}/?{settings}") as broker:
        await broker.publish(rig.topic, b"1", record=delivery())
        with pytest.raises(PermanentError, match="max_request_size"):
            await broker.publish(rig.topic, bytes(2000), record=delivery())


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"compression_type": "zip"}, "compression"),
        ({"security_protocol": "tls"}, "SASL_SSL"),
        ({"max_batch_size": 0}, "batch.size"),
        ({"sasl_pasword": "hunter2"}, "sasl.pasword"),
        ({"transactional_id": "t"}, "transactional_id"),
        ({"ssl_context": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}, "ssl_ca_location"),
        ({"ssl_ca_location": "ca.pem"}, r"kafka\+ssl://"),
        ({"sasl_plain_password": "hunter2", "security_protocol": "ssl"}, "needs SASL"),
        ({"sasl_oauth_token_provider": object()}, "oauth_cb"),
        ({"sasl_kerberos_domain_name": "example"}, "leave it out"),
        ({"partitioner": DefaultPartitioner()}, "Leave it out"),
        ({"value_serializer": bytes}, "value_serializer"),
        ({"metrics_collector": object()}, "leave it out"),
        ({"delivery.timeout.ms": 300_000}, "ack_timeout"),
        ({"request.required.acks": 1}, "acks"),
        ({"max_in_flight_requests_per_connection": 5}, "Leave the option out"),
        ({"error_cb": print}, "error_cb"),
    ],
)
def test_an_option_with_no_equivalent_is_refused_with_the_remedy(options, advice):
    with pytest.raises(ConfigurationError, match=advice) as caught:
        KafkaBroker("kafka://127.0.0.1", **options)
    assert "hunter2" not in str(caught.value)


async def test_the_applications_producer_is_refused_with_the_remedy(rig):
    async with AIOKafkaProducer(bootstrap_servers=rig.server.bootstrap_servers) as producer:
        with pytest.raises(ConfigurationError, match=r"AIOKafkaProducer.*Pass a URL"):
            KafkaBroker(producer)
