"""What an operator does to records, and what befalls a destination."""

import asyncio
from time import monotonic

from tests.system.brokers import FAULTS
from tests.system.history import Operation, Pause, Span, timed
from tests.system.world import TENANTS, TOPICS


async def operate(world, verb, id=None, **filters):
    with timed() as span:
        operation = Operation(verb, id, filters, span)
        world.history.operations.append(operation)
        ids = [] if id is None else [id]
        operation.count = await getattr(world.admin, verb)(*ids, **filters)


def some_filters(world, rng):
    choices = {"topic": TOPICS, "tenant": TENANTS[1:], "key": world.keys}
    return {name: rng.choice(choices[name]) for name in rng.sample(list(choices), 2)}


async def change_status(world, rng, verb, status):
    """By id or by filters, and for one subscription or for all."""
    which = {"id": world.some_id(rng)} if rng.random() < 0.6 else some_filters(world, rng)
    if "id" not in which or rng.random() < 0.5:
        which["status"] = status
    if rng.random() < 0.5:
        await operate(world, verb, **which)
        return
    async with world.some_reader(rng) as reader:
        if reader:
            await operate(world, verb, subscription=reader.name, **which)


async def skip(world, rng):
    await change_status(world, rng, "skip", rng.choice(["pending", "failed"]))


async def fail(world, rng):
    await change_status(world, rng, "fail", "pending")


async def retry_failed(world, rng):
    await operate(world, "requeue", status="failed")


async def replay(world, rng):
    await change_status(world, rng, "requeue", "done")


async def resend(world, rng):
    """A customer's button, which may be pressed with another tenant's id."""
    async with world.some_reader(rng) as reader:
        if reader:
            theirs = {"tenant": rng.choice(TENANTS[1:]), "subscription": reader.name}
            await operate(world, "requeue", world.some_id(rng), **theirs)


async def send_given_up(world, rng):
    async with world.some_reader(rng) as reader:
        if reader:
            which = {"outcome": rng.choice(["expired", "discarded"]), "subscription": reader.name}
            which |= rng.choice([{}, {"tenant": rng.choice(TENANTS[1:])}])
            seen = {one.id: one.replay for one in await world.admin.list(**which)}
            with timed() as span:
                await operate(world, "requeue", **which)
            world.history.resends.append((reader.subscription, span, seen))


async def erase(world, rng):
    which = {"id": world.some_id(rng)} if rng.random() < 0.7 else some_filters(world, rng)
    await operate(world, "erase", **which)


async def prune(world, rng):
    await operate(world, "prune", retention=rng.choice([0, 0.3]))


async def pause(world, rng):
    choices = {"topic": rng.choice(TOPICS), "tenant": rng.choice(TENANTS[1:])}
    names = dict(rng.sample(list(choices.items()), rng.randint(1, 2)))
    # A second pause with the same names would end with the first one's resume.
    if (scope := frozenset(names.items())) in world.paused:
        return
    world.paused.add(scope)
    reader = rng.choice([None, *world.readers.values()])

    async def call(method, **options):
        if reader is None:
            await method(**names, **options)
            return
        async with reader.lock:
            if not reader.subscription.removed:
                await method(**names, **options, subscription=reader.name)

    await call(world.admin.pause, force=True)
    held = Pause(reader and reader.subscription, names, Span())
    await asyncio.sleep(rng.uniform(0.1, 0.7))
    held.span.ended = monotonic()
    world.history.pauses.append(held)
    await call(world.admin.resume)
    world.paused.remove(scope)


async def outage(world, rng):
    """One topic or tenant fails in one way for a while."""
    if world.readers:
        outages = rng.choice(list(world.readers.values())).destination.outages
        outages.append(trouble := (rng.choice(FAULTS), rng.choice(TOPICS + TENANTS[1:])))
        await asyncio.sleep(rng.uniform(0.1, 0.5))
        outages.remove(trouble)
