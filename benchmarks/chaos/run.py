"""One chaos run, from starting the servers to the verdict."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from uuid import UUID

from aioutbox import Admin
from aioutbox.admin import Stats
from benchmarks.chaos.application import Application
from benchmarks.chaos.checker import Arrival, Verdict, check
from benchmarks.chaos.cluster import Cluster
from benchmarks.chaos.faults import (
    FAULTS,
    LOSING_COMMITS,
    Node,
    Step,
    failovers,
    inject,
    restart_relay_gracefully,
    schedule,
)
from benchmarks.chaos.relay import STAMP, relay_job, route_of
from benchmarks.chaos.subscriptions import TOPICS, Subscriptions
from tests.support.consumers import Consumer, KafkaConsumer, consumer_for
from tests.support.proxy import Proxy
from tests.support.servers import KafkaMock, NatsServer, RabbitMQServer, RedisServer, Server

BROKERS: dict[str, type[Server]] = {
    "kafka": KafkaMock,
    "nats": NatsServer,
    "rabbitmq": RabbitMQServer,
    "redis": RedisServer,
}
RELAYS = 3
_CATCH_UP_SECONDS = 90
# The mock keeps 5 MB of each partition, and some keys run hot.
_RECORDS_PER_PARTITION = 4000


@dataclass(frozen=True)
class Plan:
    seed: int
    seconds: float
    log: Path
    faults: bool = True
    rate: float = 4000
    gap: float = 1.0
    failovers: int = 0
    """Promotions that are sure to happen, beside those that the schedule deals."""
    subscriptions: bool = False

    @property
    def others(self) -> list[str]:
        """The subscriptions beside the default."""
        return list(TOPICS) if self.subscriptions else []


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    others: dict[str, Verdict]
    """For each subscription beside the default."""
    faults: list[str]
    undelivered: int
    """Records still in the outbox long after the last fault."""
    failed: int
    """Those of them that are `FAILED`."""
    passed: bool


async def run_chaos(plan: Plan, broker: Server) -> Outcome:
    with Cluster() as cluster:
        application, finished = Application(cluster, plan.seed, plan.rate), asyncio.Event()
        await application.install()
        steps, subscriptions = _steps(plan), Subscriptions()
        if plan.subscriptions:
            await subscriptions.install(cluster.dsn)
            steps += subscriptions.steps(plan.seconds)
        names = ["default", *plan.others]
        async with consumer_for(broker) as consumer:
            for name in names:
                await _create_route(consumer, route_of(name), plan)
            async with _running_nodes(plan, cluster, broker) as nodes:
                async with asyncio.TaskGroup() as group:
                    group.create_task(application.write(until=finished))
                    faults = group.create_task(inject(steps, cluster, broker, nodes))
                    await asyncio.sleep(plan.seconds)
                    ended = await faults
                    finished.set()
                left = await _catch_up(cluster.dsn)
            arrivals = {name: await _read_arrivals(consumer, route_of(name)) for name in names}
        commits = await application.read_commits()
    lost_commits = any(fault in LOSING_COMMITS for fault, _ in ended)
    may_be_undone = application.meant_to_commit if lost_commits else ()
    verdict = check(
        commits, arrivals["default"], [end for _, end in ended], may_be_undone=may_be_undone
    )
    others = {}
    for name in plan.others:
        owed = subscriptions.owed(name, commits, {arrival.id for arrival in arrivals[name]})
        # A surviving record of a topic that it does not take is no undone one.
        undone = set(may_be_undone) - {commit.id for commit in commits}
        others[name] = check(owed, arrivals[name], may_be_undone=undone)
    faults_met = [fault.__name__.replace("_", " ") for fault, _ in ended]
    undelivered = left.pending + left.progress + left.failed
    passed = not undelivered and all(
        each.passes(repeats_allowed=plan.faults) for each in (verdict, *others.values())
    )
    return Outcome(verdict, others, faults_met, undelivered, left.failed, passed)


def _steps(plan: Plan) -> list[Step]:
    kinds = FAULTS if plan.faults else [restart_relay_gracefully]
    return [
        *schedule(plan.seed, kinds, seconds=plan.seconds, gap=plan.gap, nodes=RELAYS),
        *failovers(plan.seed, plan.failovers, seconds=plan.seconds),
    ]


async def _create_route(consumer: Consumer, route: str, plan: Plan) -> None:
    if isinstance(consumer, KafkaConsumer):
        partitions = 4 + int(plan.rate * plan.seconds / _RECORDS_PER_PARTITION)
        await consumer.create_route(route, partitions)
    else:
        await consumer.create_route(route)


async def _read_arrivals(consumer: Consumer, route: str) -> list[Arrival]:
    received = await consumer.count(route)
    messages = await consumer.read(route)
    if len(messages) < received:
        raise RuntimeError(
            f"The broker kept {len(messages):,} of {received:,} messages, so nothing can be "
            "checked. Lower the rate."
        )
    stamps = (STAMP.unpack_from(message.payload) for message in messages)
    return [Arrival(str(UUID(bytes=id)), at) for id, at in stamps]


@asynccontextmanager
async def _broker_proxy(broker: Server, number: int) -> AsyncIterator[Proxy]:
    if not isinstance(broker, KafkaMock):
        async with Proxy(broker.port) as proxy:
            yield proxy
        return
    # All relays dial the addresses that the cluster announces. So each proxy stands before one of
    # the three brokers, and its faults hit every relay.
    async with Proxy(broker.port_of(number)) as proxy:
        with broker.advertised(number, proxy.port):
            yield proxy


@asynccontextmanager
async def _running_nodes(plan: Plan, cluster: Cluster, broker: Server) -> AsyncIterator[list[Node]]:
    nodes = []
    async with AsyncExitStack() as stack:
        for number in range(1, RELAYS + 1):
            to_database = await stack.enter_async_context(cluster.proxy())
            to_broker = await stack.enter_async_context(_broker_proxy(broker, number))
            dsn, url = to_database.reroute(cluster.dsn), to_broker.reroute(broker.url)
            job = partial(
                relay_job,
                dsn,
                url,
                plan.log,
                cluster.loses_commits_until,
                faults=plan.faults,
                others=plan.others,
            )
            nodes.append(Node(job, to_database, to_broker))
            stack.push_async_callback(nodes[-1].kill)
        await asyncio.gather(*(node.start() for node in nodes))
        yield nodes
        await asyncio.gather(*(node.stop() for node in nodes))


async def _catch_up(dsn: str) -> Stats:
    """Wait while the outbox empties, and return what is left in the end."""
    fewest, progress_at = float("inf"), time.monotonic()
    async with Admin(dsn) as admin:
        while True:
            stats = await admin.stats(exact=True)
            left = stats.pending + stats.progress
            if left < fewest:
                fewest, progress_at = left, time.monotonic()
            if not left or time.monotonic() > progress_at + _CATCH_UP_SECONDS:
                return stats
            await asyncio.sleep(0.25)
