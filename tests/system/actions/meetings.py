"""Actions aimed at one record or one moment, where chance alone would seldom bring them."""

import asyncio
from datetime import timedelta

from tests.system.actions.operating import operate
from tests.system.actions.subscribing import add_subscription, unsubscribe
from tests.system.actions.writing import some_record, transaction, write_burst
from tests.system.world import some_patterns


async def erase_during_commit(world, rng):
    record = some_record(world, rng)
    async with asyncio.TaskGroup() as tasks, transaction(world, rng) as session:
        await session.write(record)
        tasks.create_task(operate(world, "erase", record.id))
        await asyncio.sleep(rng.uniform(0, 0.004))


async def end_then_cancel(world, rng):
    """A record is cancelled after its deliveries have ended unsent. Then history is asked for."""
    record = some_record(world, rng, key=None, deliver_at=timedelta(seconds=0.5), expires_at=None)
    async with transaction(world, rng) as session:
        await session.write(record)
    await (operate(world, "skip", record.id) if rng.random() < 0.7 else unsubscribe(world, rng))
    async with transaction(world, rng) as session:
        await session.cancel(record.id)
    await add_subscription(world, rng, with_history=True)


async def subscribe_during_write(world, rng):
    """A transaction writes by the subscriptions as they were. The next one writes the same key."""
    alike = {"key": rng.choice(world.keys), "deliver_at": None, "expires_at": None}
    # The reader is taken first: whoever has it may be waiting for open transactions to end.
    async with world.some_reader(rng) as reader, transaction(world, rng) as session:
        await session.write(some_record(world, rng, **alike))
        if reader:
            await reader.start(rng, some_patterns(rng))
        await session.write(some_record(world, rng, **alike))
        await asyncio.sleep(rng.uniform(0, 0.1))
    async with transaction(world, rng) as session:
        await session.write(some_record(world, rng, **alike))


async def unsubscribe_then_erase(world, rng):
    """The removed subscription's relays may still hold the records."""
    await write_burst(world, rng)
    await asyncio.sleep(rng.uniform(0, 0.05))
    await unsubscribe(world, rng, lambda: operate(world, "erase", key=rng.choice(world.keys)))
