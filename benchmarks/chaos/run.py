"""One chaos run, from starting the servers to the verdict."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from uuid import UUID

from aioutbox.testing import ThrowawayPostgres
from benchmarks.bench import connect
from benchmarks.chaos.application import Application
from benchmarks.chaos.checker import Arrival, Verdict, check
from benchmarks.chaos.faults import FAULTS, Node, inject, restart_relay_gracefully, schedule
from benchmarks.chaos.relay import ROUTE, STAMP, relay_job
from tests.support.consumers import consumer_for
from tests.support.proxy import Proxy
from tests.support.servers import NatsServer, RabbitMQServer, RedisServer, Server

BROKERS: dict[str, type[Server]] = {
    "nats": NatsServer,
    "rabbitmq": RabbitMQServer,
    "redis": RedisServer,
}
RELAYS = 3
_CATCH_UP_SECONDS = 90
_UNDELIVERED = "SELECT count(*) FROM aioutbox.queue"


@dataclass(frozen=True)
class Plan:
    seed: int
    seconds: float
    log: Path
    faults: bool = True
    rate: float = 4000
    gap: float = 1.0


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    faults: list[str]
    undelivered: int
    """Records still in the outbox long after the last fault."""
    passed: bool


async def run_chaos(plan: Plan, broker: Server) -> Outcome:
    with ThrowawayPostgres() as postgres:
        application = Application(postgres.dsn, plan.seed, plan.rate)
        await application.install()
        async with consumer_for(broker) as consumer:
            await consumer.create_route(ROUTE)
            async with _running_nodes(plan, postgres, broker) as nodes:
                kinds = FAULTS if plan.faults else [restart_relay_gracefully]
                steps = schedule(plan.seed, kinds, seconds=plan.seconds, gap=plan.gap, nodes=RELAYS)
                async with asyncio.TaskGroup() as group:
                    group.create_task(application.write(plan.seconds))
                    faults = await inject(steps, postgres, broker, nodes)
                undelivered = await _catch_up(postgres.dsn)
            messages = await consumer.read(ROUTE)
        stamps = (STAMP.unpack_from(message.payload) for message in messages)
        arrivals = [Arrival(str(UUID(bytes=id)), at) for id, at in stamps]
        verdict = check(await application.read_commits(), arrivals, [end for _, end in faults])
    passed = verdict.passes(repeats_allowed=plan.faults) and not undelivered
    return Outcome(verdict, [name for name, _ in faults], undelivered, passed)


@asynccontextmanager
async def _running_nodes(
    plan: Plan, postgres: ThrowawayPostgres, broker: Server
) -> AsyncIterator[list[Node]]:
    nodes = []
    async with AsyncExitStack() as stack:
        for _ in range(RELAYS):
            to_database = await stack.enter_async_context(Proxy(postgres.port))
            to_broker = await stack.enter_async_context(Proxy(broker.port))
            dsn, url = to_database.reroute(postgres.dsn), to_broker.reroute(broker.url)
            job = partial(relay_job, dsn, url, plan.log, faults=plan.faults)
            nodes.append(Node(job, to_database, to_broker))
            stack.push_async_callback(nodes[-1].kill)
        await asyncio.gather(*(node.start() for node in nodes))
        yield nodes
        await asyncio.gather(*(node.stop() for node in nodes))


async def _catch_up(dsn: str) -> int:
    """Wait while the outbox empties, and return how many records are left in the end."""
    async with connect(dsn) as connection:
        fewest, progress_at = float("inf"), time.monotonic()
        while (left := await connection.fetchval(_UNDELIVERED)) and (
            time.monotonic() < progress_at + _CATCH_UP_SECONDS
        ):
            if left < fewest:
                fewest, progress_at = left, time.monotonic()
            await asyncio.sleep(0.25)
    return int(left)
