"""One run: random actions, then calm until everything has arrived, then the checks."""

import asyncio
from random import Random
from time import monotonic
from urllib.parse import urlsplit

import asyncpg

from tests.support.harness import PATIENCE
from tests.support.proxy import Proxy
from tests.system import actions, checks
from tests.system.actions.operating import operate
from tests.system.checks.fates import may_be_due
from tests.system.world import World

ACTIONS_IN_A_RUN = 80
ACTIONS_AT_ONCE = 8


async def run(seed, dsn):
    """Returns the history, and a sentence for each broken promise."""
    rng = Random(seed)
    async with (
        Proxy(urlsplit(dsn).port) as link,
        asyncpg.create_pool(dsn, min_size=0, max_size=2 * ACTIONS_AT_ONCE) as pool,
        asyncpg.create_pool(link.reroute(dsn), min_size=0, max_size=60) as relay_pool,
    ):
        world = World(rng, pool, relay_pool, link)
        try:
            await act(world, rng)
            breaches = await calm_down(world, rng)
        finally:
            await asyncio.gather(*(reader.stop() for reader in world.readers.values()))
        history = world.history
        for write in history.writes:
            history.stored[write.id] = await world.admin.get(write.id)
    return history, checks.breaches(history, checks.ALWAYS) + breaches


async def act(world, rng):
    mix = actions.ALWAYS | {
        action: weight for action, weight in actions.SOMETIMES.items() if rng.random() < 0.7
    }
    room = asyncio.Semaphore(ACTIONS_AT_ONCE)
    async with asyncio.TaskGroup() as tasks:
        for action in rng.choices(list(mix), list(mix.values()), k=ACTIONS_IN_A_RUN):
            await room.acquire()
            # Each has its own generator, so that timing does not change what the others choose.
            task = tasks.create_task(action(world, Random(rng.random())))
            task.add_done_callback(lambda _: room.release())
            await asyncio.sleep(rng.uniform(0, 0.025))


async def calm_down(world, rng):
    """The brokers recover, and an operator retries what failed. No relay is restarted."""
    for reader in world.readers.values():
        reader.destination.heal()
        # The others may have been given only some of the topics.
        reader.outboxes.append(outbox := reader.outbox(rng, None))
        await outbox.start()
    deadline = monotonic() + PATIENCE
    while True:
        await operate(world, "requeue", status="failed")
        breaches = await unfinished(world) or checks.breaches(world.history, checks.EVENTUALLY)
        if not breaches or monotonic() > deadline:
            return breaches
        await asyncio.sleep(0.1)


async def unfinished(world):
    """Deliveries that Admin shows as waiting, though nothing should hold them up."""
    later = {write.id for write in world.history.writes if not may_be_due(write)}
    for status in ("failed", "pending", "progress"):
        for record in await world.admin.list(status=status, limit=10_000):
            for delivery in record.deliveries:
                name = delivery.subscription
                if record.id not in later and not delivery.outcome and name in world.readers:
                    why = await world.admin.why(record.id, subscription=name)
                    return [f"unfinished: {name} still waits for {record.id}. {why}"]
    return []
