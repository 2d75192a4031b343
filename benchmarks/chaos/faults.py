"""The faults, and the seeded schedule that injects them."""

import asyncio
import random
import signal
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.chaos.cluster import Cluster
from benchmarks.chaos.relay import LEASE_SECONDS
from benchmarks.process import Job, RelayProcess
from tests.support.proxy import Proxy
from tests.support.servers import Server


class Node:
    """A relay with its own network paths, so that a fault can hit it alone."""

    def __init__(self, job: Job, database: Proxy, broker: Proxy) -> None:
        self.database = database
        self.broker = broker
        self._job = job
        self._running = AsyncExitStack()

    async def start(self) -> None:
        self.process = await self._running.enter_async_context(RelayProcess(self._job))
        await self.process.start()

    async def stop(self) -> None:
        await self.process.stop()
        await self.kill()

    async def kill(self) -> None:
        await self._running.aclose()


@dataclass(frozen=True)
class Scene:
    """What one fault may act on."""

    cluster: Cluster
    broker: Server
    node: Node
    seconds: float


Fault = Callable[[Scene], Awaitable[None]]


async def restart_relay_gracefully(scene: Scene) -> None:
    """No fault, so it must cause no repeat."""
    await scene.node.stop()
    await scene.node.start()


async def kill_relay(scene: Scene) -> None:
    if not scene.node.process.alive:
        raise ChildProcessError("A relay's process died by itself.")
    await scene.node.kill()
    await scene.node.start()


async def freeze_relay(scene: Scene) -> None:
    scene.node.process.send_signal(signal.SIGSTOP)
    await asyncio.sleep(LEASE_SECONDS / 2 + scene.seconds)
    scene.node.process.send_signal(signal.SIGCONT)


async def crash_database(scene: Scene) -> None:
    await scene.cluster.crash()


async def crash_with_unflushed_commits(scene: Scene) -> None:
    await scene.cluster.crash_unflushed(lag=scene.seconds / 4)


async def promote_lagging_standby(scene: Scene) -> None:
    await scene.cluster.fail_over(lag=scene.seconds / 4)


async def stop_broker(scene: Scene) -> None:
    await asyncio.to_thread(scene.broker.stop)
    await asyncio.sleep(scene.seconds / 2)
    await asyncio.to_thread(scene.broker.start)


async def _silence(proxy: Proxy, seconds: float) -> None:
    proxy.silence()
    await asyncio.sleep(seconds)
    proxy.resume()


async def _lose_answer(proxy: Proxy) -> None:
    with suppress(TimeoutError):  # On a quiet connection, the trap stays set for later.
        await asyncio.wait_for(proxy.cut_after(b"").wait(), 2)


async def cut_database(scene: Scene) -> None:
    scene.node.database.cut()


async def cut_broker(scene: Scene) -> None:
    scene.node.broker.cut()


async def silence_database(scene: Scene) -> None:
    await _silence(scene.node.database, scene.seconds)


async def silence_broker(scene: Scene) -> None:
    await _silence(scene.node.broker, scene.seconds)


async def lose_database_answer(scene: Scene) -> None:
    await _lose_answer(scene.node.database)


async def lose_broker_answer(scene: Scene) -> None:
    await _lose_answer(scene.node.broker)


async def half_open_database(scene: Scene) -> None:
    scene.node.database.silence_existing()


async def half_open_broker(scene: Scene) -> None:
    scene.node.broker.silence_existing()


LOSING_COMMITS: list[Fault] = [promote_lagging_standby, crash_with_unflushed_commits]
# The first four come first in every run, so that even a short one has them.
FAULTS: list[Fault] = [
    stop_broker,
    kill_relay,
    crash_database,
    freeze_relay,
    cut_database,
    silence_database,
    lose_database_answer,
    half_open_database,
    cut_broker,
    silence_broker,
    lose_broker_answer,
    half_open_broker,
    *LOSING_COMMITS,
    restart_relay_gracefully,
]


class Step(NamedTuple):
    at: float
    fault: Fault
    node: int
    seconds: float
    required: bool = False
    """It waits for a server that another fault is busy with, where others are dropped."""
    by_operator: bool = False
    """A change, not a fault. PostgreSQL stays up meanwhile, so that the change is not lost."""


def schedule(
    seed: int, faults: Sequence[Fault], *, seconds: float, gap: float, nodes: int
) -> Iterator[Step]:
    """Deals the faults like a deck of cards, so that each kind comes up equally often."""
    chance = random.Random(seed)
    deck = [*faults[:4], *chance.sample(faults[4:], len(faults[4:]))]
    at = gap
    while True:
        for fault in deck:
            if at >= seconds:
                return
            yield Step(at, fault, chance.randrange(nodes), chance.uniform(0.3, 3))
            at += chance.uniform(0.2, 1.8) * gap
        chance.shuffle(deck)


def failovers(seed: int, count: int, *, seconds: float) -> Iterator[Step]:
    """`count` promotions, evenly spread. A crash that loses commits follows one in three."""
    chance = random.Random(f"{seed} failovers")
    for number in range(count):
        for half, fault in enumerate(LOSING_COMMITS[: 1 if number % 3 else 2]):
            at = seconds * (number + (1 + half) / 3) / count
            yield Step(at, fault, 0, chance.uniform(0.3, 3), required=True)


async def inject(
    steps: Iterable[Step], cluster: Cluster, broker: Server, nodes: list[Node]
) -> list[tuple[Fault, float]]:
    """Returns each fault and the time of its end. Faults on different targets overlap."""
    ended: list[tuple[Fault, float]] = []
    servers: dict[Fault, object] = {stop_broker: broker}
    servers |= dict.fromkeys([crash_database, *LOSING_COMMITS], cluster)
    locks = {target: asyncio.Lock() for target in (cluster, broker, *nodes)}

    async def run(step: Step) -> None:
        node = nodes[step.node]
        async with locks[cluster if step.by_operator else servers.get(step.fault, node)]:
            await step.fault(Scene(cluster, broker, node, step.seconds))
        if step.fault is not restart_relay_gracefully and not step.by_operator:
            ended.append((step.fault, time.time()))

    started = time.monotonic()
    async with asyncio.TaskGroup() as group:
        for step in sorted(steps, key=lambda step: step.at):
            await asyncio.sleep(started + step.at - time.monotonic())
            # A server that is slow to restart would otherwise never be up.
            busy = step.fault in servers and locks[servers[step.fault]].locked()
            if step.required or not busy:
                group.create_task(run(step))
    return ended
