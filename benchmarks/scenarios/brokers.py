"""From PostgreSQL to each real broker, against its bare client and against txoutbox."""

import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from aioutbox.brokers.aws import SnsBroker, SqsBroker
from aioutbox.brokers.kafka import KafkaBroker
from aioutbox.brokers.nats import NatsBroker
from aioutbox.brokers.rabbitmq import RabbitMQBroker
from aioutbox.brokers.redis import RedisBroker
from aioutbox.brokers.webhook import WebhookBroker
from benchmarks.bench import Bench
from benchmarks.clients import Client
from benchmarks.clients.aws import SnsClient, SqsClient
from benchmarks.clients.kafka import KafkaClient
from benchmarks.clients.nats import NatsClient
from benchmarks.clients.rabbitmq import RabbitMQClient
from benchmarks.clients.redis import RedisClient
from benchmarks.clients.webhook import WebhookClient, receive
from benchmarks.contenders.ours import Aioutbox
from benchmarks.contenders.with_txoutbox import Txoutbox
from benchmarks.drain import Drain, Drained, median_rate, rate_row
from benchmarks.process import RelayProcess
from benchmarks.report import Row
from benchmarks.sinks import Destination, new_journal, read_journal
from benchmarks.workload import LABEL, TOPIC, Workload, check_arrivals, make_payload
from tests.support import servers
from tests.support.consumers import Consumer, SnsConsumer, SqsConsumer, consumer_for
from tests.support.proxy import Proxy

# Takes the class of an adapter or of a bare client, and gives an empty route to publish to.
Route = Callable[[Callable[..., Any]], AbstractAsyncContextManager[Destination]]

KEYS = 1000
ROUND_TRIP_SECONDS = 0.002


async def _compare(
    bench: Bench,
    name: str,
    route: Route,
    adapter: Callable[..., Any],
    client: type[Client],
    count: int,
) -> list[Row]:
    """Every contender gets the same backlog."""
    workload = Workload(bench.records(count))

    async def bare() -> Drained:
        payloads = [make_payload(number) for number in workload.numbers]
        async with route(client) as destination:
            started = time.monotonic()
            async with destination.open_broker() as connected:
                await connected.publish_all(TOPIC, payloads)
                seconds = time.monotonic() - started
            check_arrivals(await destination.read_labels(), workload.numbers)
        return Drained(workload.count, seconds)

    peer, ours = Txoutbox(concurrency=client.concurrency), partial(route, adapter)
    runs: dict[str, list[Drained]] = await bench.interleave(
        {
            "aioutbox": Drain(bench, Aioutbox(), workload, ours),
            f"aioutbox, {KEYS:,} keys": Drain(
                bench, Aioutbox(), replace(workload, keys=KEYS), ours
            ),
            "bare client, no database": bare,
            peer.name: Drain(bench, peer, workload, partial(route, client)),
        }
    )
    keyless, keyed, ceiling, peers = map(median_rate, runs.values())
    return [
        *(rate_row(f"{name}: {label}", trial) for label, trial in runs.items()),
        Row(
            f"{name}: against txoutbox",
            keyless / peers,
            "x",
            note=f"the bare client is at {ceiling / peers:.2f}x",
        ),
        Row(f"{name}: against the bare client", keyless / ceiling, "x"),
        Row(f"{name}: {KEYS:,} keys against none", keyed / keyless, "x"),
    ]


async def _one_key(
    bench: Bench, name: str, distant: Route, adapter: Callable[..., Any], count: int
) -> list[Row]:
    """Without `keeps_order`, a key's records cannot beat one for each round trip."""
    workload = Workload(bench.records(count), keys=1)
    label = f"{name}: one key, {ROUND_TRIP_SECONDS * 1000:g} ms away"
    runs = await bench.interleave(
        {label: Drain(bench, Aioutbox(), workload, partial(distant, adapter))}
    )
    return [rate_row(label, runs[label])]


async def _read_labels(consumer: Consumer) -> Iterable[tuple[int, int]]:
    return [LABEL.unpack_from(arrival.payload) for arrival in await consumer.read(TOPIC)]


@asynccontextmanager
async def _route_on(
    server: servers.Server, kind: Callable[..., Any], **settings: Any
) -> AsyncIterator[Destination]:
    async with consumer_for(server) as consumer:
        await consumer.create_route(TOPIC, **settings)
        yield Destination(partial(kind, server.url), partial(_read_labels, consumer))


@asynccontextmanager
async def route_on_new(
    server_kind: type[servers.Server], kind: Callable[..., Any], **settings: Any
) -> AsyncIterator[Destination]:
    """Reading does not empty a stream, so each trial gets a server of its own."""
    with server_kind() as server:
        async with _route_on(server, kind, **settings) as destination:
            yield destination


@asynccontextmanager
async def _distant_redis(kind: Callable[..., Any]) -> AsyncIterator[Destination]:
    with servers.RedisServer() as server:
        async with (
            _route_on(server, kind) as direct,
            Proxy(server.port, delay=ROUND_TRIP_SECONDS / 2) as proxy,
        ):
            yield replace(direct, open_broker=partial(kind, proxy.reroute(server.url)))


@asynccontextmanager
async def _distant_kafka(kind: Callable[..., Any]) -> AsyncIterator[Destination]:
    # A client would go round a proxy, to the addresses that the brokers give for themselves.
    with servers.KafkaMock() as server:
        for broker in (1, 2, 3):
            server.delay_broker(broker, ROUND_TRIP_SECONDS)
        async with _route_on(server, kind) as destination:
            yield destination


async def nats(bench: Bench) -> AsyncIterator[list[Row]]:
    """To NATS JetStream, on files"""
    route = partial(route_on_new, servers.NatsServer)
    yield await _compare(bench, "NATS", route, NatsBroker, NatsClient, 80_000)


async def redis(bench: Bench) -> AsyncIterator[list[Row]]:
    """To Redis Streams, with an append-only file"""
    route = partial(route_on_new, servers.RedisServer)
    yield await _compare(bench, "Redis", route, RedisBroker, RedisClient, 100_000)
    yield await _one_key(bench, "Redis", _distant_redis, RedisBroker, 50_000)


async def rabbitmq(bench: Bench) -> AsyncIterator[list[Row]]:
    """To RabbitMQ, persistent and confirmed"""
    with servers.RabbitMQServer() as server:
        route = partial(_route_on, server)
        yield await _compare(bench, "RabbitMQ", route, RabbitMQBroker, RabbitMQClient, 30_000)


async def kafka(bench: Bench) -> AsyncIterator[list[Row]]:
    """To librdkafka's mock Kafka cluster"""
    # The mock keeps only 5 MB of each partition, and the check must read everything back.
    route = partial(route_on_new, servers.KafkaMock, partitions=16)
    yield await _compare(bench, "Kafka", route, KafkaBroker, KafkaClient, 80_000)
    yield await _one_key(bench, "Kafka", _distant_kafka, KafkaBroker, 1000)


async def webhook(bench: Bench) -> AsyncIterator[list[Row]]:
    """To an aiohttp server in another process"""

    @asynccontextmanager
    async def route(kind: Callable[..., Any]) -> AsyncIterator[Destination]:
        port = servers.free_port()
        async with (
            new_journal() as journal,
            RelayProcess(partial(receive, servers.HOST, port, journal)) as receiver,
        ):
            await receiver.start()
            url = f"http://{servers.HOST}:{port}/"
            yield Destination(partial(kind, url), partial(read_journal, journal))

    yield await _compare(bench, "webhook", route, WebhookBroker, WebhookClient, 20_000)


async def aws(bench: Bench) -> AsyncIterator[list[Row]]:
    """To moto's SQS and SNS, which are far slower than any client"""

    @asynccontextmanager
    async def route(
        reader: type[SqsConsumer], kind: Callable[..., Any]
    ) -> AsyncIterator[Destination]:
        async with reader(server) as consumer:
            await consumer.create_route(TOPIC)
            open_broker = partial(kind, consumer.address(TOPIC), **server.client_options)
            yield Destination(open_broker, partial(_read_labels, consumer))

    with servers.MotoServer() as server:
        yield await _compare(bench, "SQS", partial(route, SqsConsumer), SqsBroker, SqsClient, 300)
        yield await _compare(bench, "SNS", partial(route, SnsConsumer), SnsBroker, SnsClient, 300)
