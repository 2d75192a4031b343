"""Builds the adapter that a URL names. Only that adapter's client is imported."""

import re
from importlib import import_module
from typing import Any

from aioutbox import ConfigurationError
from aioutbox.brokers._batching import BatchingBroker

_SQS_HOST = (
    r"([\w.-]+\.)?(sqs|sqs-fips|queue)\.([\w.-]+\.)?amazonaws\.com(\.cn)?|sqs\.[\w-]+\.api\.aws"
)
# The first match wins, so a queue's URL is not taken for a webhook.
_ADAPTERS = [
    (r"(nats|tls)://", "nats", "NatsBroker"),
    (r"kafka(\+ssl)?://", "kafka", "KafkaBroker"),
    (r"amqps?://", "rabbitmq", "RabbitMQBroker"),
    (r"(rediss?|unix)://", "redis", "RedisBroker"),
    (r"arn:aws[\w-]*:sns:", "aws", "SnsBroker"),
    (r"sqs\+https?://", "aws", "SqsBroker"),
    (rf"https?://({_SQS_HOST})[:/]", "aws", "SqsBroker"),
    (r"https?://", "webhook", "WebhookBroker"),
]


def broker_from_url(url: str, **options: Any) -> BatchingBroker[Any, Any]:
    """The adapter for a URL or an SNS topic's ARN, not yet connected. `options` go to it."""
    for pattern, module, name in _ADAPTERS:
        if isinstance(url, str) and re.match(pattern, url.strip(), re.I):
            adapter = getattr(import_module(f"aioutbox.brokers.{module}"), name)
            broker: BatchingBroker[Any, Any] = adapter(url, **options)
            return broker
    raise ConfigurationError(
        "The broker's URL names no known broker. Start it with nats://, kafka://, amqp://, "
        "redis:// or https://, or pass an SQS queue's URL or an SNS topic's ARN."
    )
