"""Subscriptions and their relays come, change and go."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from time import monotonic

from aioutbox import DatabaseUnavailableError
from tests.system.history import HOUR, Span, timed
from tests.system.world import some_patterns

MOST_RELAYS = 3


async def subscribe(world, rng, reader, patterns, age=None):
    """With `age`, it asks for that many seconds of history. The call may be interrupted."""
    since = None if age is None else datetime.now(UTC) - timedelta(seconds=age)
    with reader.changing(patterns, None if age is None else monotonic() - age):
        if rng.random() < 0.2:
            with suppress(TimeoutError):
                async with asyncio.timeout(rng.uniform(0, 0.05)):
                    await world.admin.subscribe(reader.name, patterns, since)
        await world.admin.subscribe(reader.name, patterns, since)


async def add_subscription(world, rng, with_history=False):
    if reader := world.new_reader(rng):
        async with reader.lock:
            if with_history:
                await subscribe(world, rng, reader, ["*"], HOUR)
            elif rng.random() < 0.5:
                await subscribe(world, rng, reader, some_patterns(rng), rng.choice([None, HOUR]))
            else:
                await reader.start(rng, some_patterns(rng))
            if rng.random() < 0.8:
                await reader.start(rng)


async def add_relay(world, rng):
    async with world.some_reader(rng) as reader:
        if reader and len(reader.outboxes) < MOST_RELAYS:
            await reader.start(rng)


async def restart(world, rng):
    async with world.some_reader(rng) as reader:
        if reader and reader.outboxes:
            outbox = rng.choice(reader.outboxes)
            await outbox.stop()
            reader.outboxes.remove(outbox)
            await asyncio.sleep(rng.choice([0, 0.1]))
            await reader.start(rng)


async def stop_abruptly(world, rng):
    """A relay runs for a moment, and its stop waits for no publish."""
    async with world.some_reader(rng) as reader:
        if reader:
            async with reader.outbox(rng, None, stop_timeout=0):
                await asyncio.sleep(rng.uniform(0, 0.2))
                reader.subscription.abrupt_stops.append(stop := Span())
            stop.ended = monotonic()


async def cut_connections(world, rng):
    """The relays lose their statements, or the answers to them. No start or drain is under way."""
    if not any(reader.lock.locked() for reader in world.readers.values()):
        with timed() as span:
            world.link.cut()
        for reader in world.readers.values():
            reader.subscription.faults.append(span)


async def drain(world, rng):
    async with world.some_reader(rng) as reader:
        if reader:
            await reader.outbox(rng, None).drain()


async def drain_briefly(world, rng):
    """Its time may run out during a publish, or before it has begun."""
    async with world.some_reader(rng) as reader:
        if reader:
            reader.subscription.faults.append(span := Span())
            with suppress(DatabaseUnavailableError):
                await reader.outbox(rng, None, lease=3).drain(timeout=rng.choice([0.1, 0.5]))
            span.ended = monotonic()


async def widen(world, rng):
    """A deploy with a longer list of topics. The old relays go on running."""
    async with world.some_reader(rng) as reader:
        if reader:
            await reader.start(rng, some_patterns(rng))


async def set_topics(world, rng):
    async with world.some_reader(rng) as reader:
        if reader:
            await subscribe(world, rng, reader, some_patterns(rng))


async def give_history(world, rng):
    async with world.some_reader(rng) as reader:
        if reader:
            patterns = reader.patterns + rng.choice([[], some_patterns(rng)])
            await subscribe(world, rng, reader, patterns, rng.choice([0.3, HOUR]))


async def unsubscribe(world, rng, at_once=None):
    """Its relays may still be running. If so, `at_once()` is awaited before they are stopped."""
    async with world.some_reader(rng) as reader:
        if not reader:
            return
        if at_once is None and rng.random() < 0.5:
            await reader.stop()
        with reader.changing([]):
            assert await world.admin.unsubscribe(reader.name)
        reader.subscription.removed = True
        if at_once is not None:
            await at_once()
        await asyncio.sleep(rng.uniform(0, 0.1))
        await reader.stop()
        del world.readers[reader.name]
