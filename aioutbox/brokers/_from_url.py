"""Builds the adapter that a URL names. Only that adapter's client is imported."""

import re
from importlib import import_module
from typing import Any, Protocol, Self

from aioutbox import ConfigurationError
from aioutbox._broker import RecordBroker

# Each of AWS's partitions has a domain, and another for its dual-stack endpoints.
_AWS_DOMAIN = (
    r"amazonaws\.(com|com\.cn|eu)|api\.aws|api\.amazonwebservices\.(com\.cn|eu)"
    r"|(c2s|csp\.hci|api\.aws|api\.aws\.hci)\.ic\.gov|sc2s\.sgov\.gov|api\.aws\.scloud"
    r"|(cloud|api\.cloud-aws)\.adc-e\.uk"
)
_SQS_HOST = rf"([\w.-]+\.)?(sqs|sqs-fips|queue)\.([\w.-]+\.)?({_AWS_DOMAIN})\.?"
# The first match wins, so a queue's URL is not taken for a webhook.
_ADAPTERS = [
    (r"(nats|tls)://", "nats", "NatsBroker"),
    (r"kafka(\+ssl)?://", "kafka", "KafkaBroker"),
    (r"amqps?://", "rabbitmq", "RabbitMQBroker"),
    (r"(rediss?|valkeys?|unix)://", "redis", "RedisBroker"),
    (r"arn:aws[\w-]*:sns:", "aws", "SnsBroker"),
    (r"sqs\+https?://", "aws", "SqsBroker"),
    (rf"https?://({_SQS_HOST})[:/]", "aws", "SqsBroker"),
    (r"https?://", "webhook", "WebhookBroker"),
]


class _ClosingBroker(RecordBroker, Protocol):
    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *exc_info: object) -> None: ...

    async def aclose(self) -> None: ...


def broker_from_url(url: str, **options: Any) -> _ClosingBroker:
    """Return the adapter for a broker's URL or an SNS topic's ARN. It connects on first use.

    Use the adapter in `async with`, which closes it. The `options` are passed to it. The start of
    `url` picks the adapter:

    - `kafka://` or `kafka+ssl://` gives a `KafkaBroker`.
    - `nats://` or `tls://` gives a `NatsBroker`.
    - `amqp://` or `amqps://` gives a `RabbitMQBroker`.
    - `redis://`, `rediss://`, `valkey://`, `valkeys://` or `unix://` gives a `RedisBroker`.
    - `arn:aws:sns:` gives an `SnsBroker`.
    - A queue's URL at AWS gives an `SqsBroker`. For another host, use `sqs+http://` or
      `sqs+https://`.
    - Any other `http://` or `https://` URL gives a `WebhookBroker`.
    """
    for pattern, module, name in _ADAPTERS:
        if isinstance(url, str) and re.match(pattern, url.strip(), re.I):
            adapter = getattr(import_module(f"aioutbox.brokers.{module}"), name)
            broker: _ClosingBroker = adapter(url, **options)
            return broker
    raise ConfigurationError(
        "The broker's URL names no known broker. Start it with nats://, kafka://, amqp://, "
        "redis:// or https://, or pass an SQS queue's URL or an SNS topic's ARN."
    )
