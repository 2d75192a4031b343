"""`Router` and `broker_from_url`. Nothing here connects."""

import subprocess
import sys
from unittest.mock import AsyncMock

import pytest
from redis.asyncio import Redis

from aioutbox import ConfigurationError, NoRouteError, RoutingBroker
from aioutbox.brokers import Router, broker_from_url
from tests.brokers.rigs import delivery
from tests.support.marks import inspects_an_async_mock


class Plain:
    def __init__(self):
        self.calls = []

    async def publish(self, topic, payload):
        self.calls.append((topic, payload))


class Managed(Plain):
    async def publish(self, topic, payload, *, record):
        self.calls.append((topic, payload, record))

    async def __aenter__(self):
        self.calls.append("enter")

    async def __aexit__(self, *exc_info):
        self.calls.append("exit")


def test_an_exact_topic_wins_and_then_the_first_pattern():
    orders, audit, rest = Plain(), Plain(), Plain()
    router = Router({"orders.*": orders, "*": Router({"*": rest}), "orders.audit": audit})
    assert isinstance(router, RoutingBroker)
    topics = ["orders.eu.created", "orders.audit", "Orders.created", "orders"]
    assert list(map(router.broker_for, topics)) == [orders, audit, rest, rest]


@inspects_an_async_mock
def test_a_mock_is_not_taken_for_another_router():
    broker = AsyncMock()
    assert Router({"*": broker}).broker_for("orders") is broker


async def test_a_router_publishes_to_and_manages_its_brokers():
    plain, managed, record = Plain(), Managed(), delivery()
    async with Router({"a": plain, "b": managed, "c": managed}) as router:
        await router.publish("a", b"1", record=record)
        await router.publish("b", b"2", record=record)
        with pytest.raises(NoRouteError, match=r"'d'.*a, b, c"):
            await router.publish("d", b"3", record=record)
    assert plain.calls == [("a", b"1")]
    assert managed.calls == ["enter", ("b", b"2", record), "exit"]


@pytest.mark.parametrize("routes", [{}, [Plain()], {"": Plain()}, {"a": "text"}, {"a": Redis()}])
def test_unusable_routes_are_refused(routes):
    with pytest.raises(ConfigurationError):
        Router(routes)


@pytest.mark.parametrize(
    ("url", "adapter"),
    [
        (" NATS://localhost\n", "NatsBroker"),
        ("kafka+ssl://app:p%40ss@a:9093,b:9093?sasl_mechanism=scram-sha-512", "KafkaBroker"),
        ("AMQPS://app:pass@localhost/vhost?heartbeat=5", "RabbitMQBroker"),
        ("Rediss://:pass@localhost:6380/2", "RedisBroker"),
        ("unix:///run/redis.sock?db=1", "RedisBroker"),
        ("https://sqs.eu-west-1.amazonaws.com/123456789012/orders.fifo", "SqsBroker"),
        ("sqs+http://localhost:4566/000000000000/orders", "SqsBroker"),
        ("arn:aws:sns:eu-west-1:123456789012:orders", "SnsBroker"),
        ("https://sqs.cn-north-1.amazonaws.com.cn/123456789012/orders", "SqsBroker"),
        ("https://sqs.eu-west-1.amazonaws.com.invalid/hooks/orders", "WebhookBroker"),
        ("https://abc.execute-api.eu-west-1.amazonaws.com/hook", "WebhookBroker"),
    ],
)
def test_a_url_names_its_adapter(url, adapter):
    assert type(broker_from_url(url)).__name__ == adapter


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [
        ("mqtt://app:hunter2@localhost", {}, "no known broker"),
        ("redis://app:hunter2/x@localhost", {}, "percent-encoded"),
        ("kafka://app:hunter2?x@localhost", {}, "percent-encoded"),
        ("amqp://app:hunter2@", {}, "host"),
        ("nats://localhost", {"pasword": "hunter2"}, "pasword"),
        ("redis://localhost", {"pasword": "hunter2"}, "pasword"),
        ("amqp://localhost", {"pasword": "hunter2"}, "pasword"),
        ("amqp://app:hunter2@localhost", {"password": "hunter2"}, "URL"),
        ("amqp://localhost", {"exchange": 7}, "exchange"),
        ("nats://localhost", {"ack_timeout": 0}, "ack_timeout"),
        ("redis://localhost", {"maxlen": 0}, "maxlen"),
        ("kafka://localhost?acks=1", {}, "acks"),
        ("kafka://localhost?enable_idempotence=False", {}, "enable_idempotence"),
        ("sqs+https://localhost", {}, "queue's URL"),
        ("arn:aws:sns:orders", {}, "ARN"),
        ("https://localhost", {"secret": "hunter2!"}, "base64"),
        ("https://localhost", {"secret": ""}, "empty"),
        ("https://localhost", {"headers": {"Content-Length": "0"}}, "for each record"),
        ("https://app:hunter2@localhost", {"headers": {"authorization": "x"}}, "Keep one"),
        ("https://app:hunter2@local\\host", {}, "host"),
        ("https://localhost", {"headers": {"Authorization": "hunter2\n"}}, "one line"),
    ],
)
def test_a_bad_setting_is_named_at_once_and_no_secret_with_it(url, options, cause):
    with pytest.raises(ConfigurationError, match=cause) as caught:
        broker_from_url(url, **options)
    assert "hunter2" not in str(caught.value)


def test_no_client_is_needed_until_its_adapter_is_and_then_the_extra_is_named():
    script = """
import importlib, sys
sys.modules.update(dict.fromkeys("nats redis confluent_kafka pika aiobotocore aiohttp".split()))
import aioutbox.brokers
for extra in sys.argv[1:]:
    try:
        importlib.import_module(f"aioutbox.brokers.{extra}")
    except ImportError as error:
        print(str(error).split()[-1])
"""
    extras = ["nats", "redis", "kafka", "rabbitmq", "aws", "webhook"]
    output = subprocess.check_output([sys.executable, "-c", script, *extras], text=True)
    assert output.split() == [f"aioutbox[{extra}]." for extra in extras]
