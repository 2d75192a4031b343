"""What an outbox may have to bear. A burden is `async def burden(site, rng)`. Several run at once.

Each goes by rounds, and not by the clock, so it is as heavy on a slow machine as on a fast one.
"""

import asyncio
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from itertools import cycle, islice
from time import monotonic

from aioutbox import ThrottledError, TransientError
from tests.system.actions.operating import operate
from tests.system.checks.progress import PATIENCE
from tests.system.history import Span

LONG = PATIENCE + 25
"""Enough rounds for the check to notice a record that is held up."""
TENANTS = [None, "acme", "zenith"]
"""Those of the healthy streams."""
BUSY_KEYS = [f"busy {n}" for n in range(20)]
"""Those of the stream whose cost is measured."""
MIB = 2**20


@asynccontextmanager
async def hanging(site, topic):
    over = asyncio.Event()
    with site.hindering(topic, over.wait):
        yield
    over.set()


@asynccontextmanager
async def slow(site, topic):
    """It answers one call in a round."""
    turn = asyncio.Lock()

    async def wait_for_turn():
        async with turn:
            if topic in site.hindrances:
                await site.rounds(1)

    with site.hindering(topic, wait_for_turn):
        yield


@asynccontextmanager
async def refusing(site, topic):
    async def refuse():
        raise TransientError("Not now.")

    with site.hindering(topic, refuse):
        yield


@asynccontextmanager
async def throttling(site, topic):
    async def throttle():
        raise ThrottledError("Less, please.", retry_after=0.1)

    with site.hindering(topic, throttle):
        yield


def paused(site, topic):
    return site.paused(topic)


TROUBLES = [hanging, slow, paused, refusing, throttling]
MOSTLY_HANGING = [hanging] * 10 + TROUBLES


async def held_keys(site, rng, troubles=(paused, slow, *TROUBLES)):
    """Half of a healthy flow's records wait for a record of their key in a flow that is behind."""
    mail, orders, tenant = site.name("mail"), site.name("orders"), rng.choice(TENANTS)
    await site.arrival_of(await site.write([site.record(orders, tenant=tenant)]))
    site.note(orders, "waits for", mail, trouble := rng.choice(troubles))
    async with trouble(site, mail):
        for _ in range(50):
            keys = [site.name("k") for _ in range(40)]
            its_orders = [site.record(orders, key=key, tenant=tenant) for key in keys]
            await site.write([site.record(mail, key=key) for key in keys[::2]] + its_orders)
            await site.rounds(1)
        await site.arrival_of(its_orders[1::2], within=3 * LONG)


async def crowd(site, rng):
    """Many tenants have one record each."""
    site.note(topic := site.name("crowd"))
    await site.arrival_of(
        await site.write(site.record(topic, tenant=site.name("t")) for _ in range(2000))
    )


async def vanishing_crowd(site, rng, ways=("pause", "skip", "expire")):
    """The relays have seen many flows, which are then paused, skipped or expired."""
    topic, how = site.name("crowd"), rng.choice(ways)
    site.note(topic, "vanishes by", how)
    lifetime = timedelta(seconds=0.5) if how == "expire" else None
    skip = partial(operate, site, "skip", topic=topic, status="pending")
    async with hanging(site, topic):
        records = await site.write(
            site.record(topic, tenant=site.name("t"), expires_at=lifetime) for _ in range(4000)
        )
        site.awaited.difference_update(record.id for record in records)
        await site.rounds(5)
        if how == "expire":
            await asyncio.sleep(0.5)
        elif how == "skip":
            await skip()
        else:
            await site.leftovers.enter_async_context(site.paused(topic))
            site.leftovers.push_async_callback(skip)
    await site.arrival_of(await site.write([site.record(site.name("new"))]))


async def large_records(site, rng, sizes=(16, 4, 1), troubles=MOSTLY_HANGING):
    """More than a relay's memory holds. The sizes are in MiB."""
    size = rng.choice(sizes)
    tenants, count = {16: (4, 8), 4: (1, 20), 1: (80, 80)}[size]
    names = [site.name("t") for _ in range(tenants)]
    await get_into_trouble(site, rng, site.name("large"), names, troubles, count, size * MIB)


async def troubled_flows(site, rng):
    """Some of them belong to the tenants of the healthy streams."""
    flows = rng.choice([1, 3, 6, 40])
    tenants = rng.sample(TENANTS, min(flows, 3)) + [site.name("t") for _ in range(flows - 3)]
    await get_into_trouble(site, rng, site.name("troubled"), tenants, MOSTLY_HANGING, 600)


async def get_into_trouble(site, rng, topic, tenants, troubles, count, size=0):
    """The flows are new, or they succeeded a moment ago, or earlier."""

    def records(count, size=0):
        return (site.record(topic, size, tenant=name) for name in islice(cycle(tenants), count))

    if (quiet_for := rng.choice([None, 0, 0.3])) is not None:
        await site.arrival_of(await site.write(records(400)))
        await asyncio.sleep(quiet_for)
    trouble = rng.choice(troubles)
    site.note(topic, trouble, f"in {len(tenants)} flows, {quiet_for} s after a success")
    async with trouble(site, topic):
        await site.write(records(count, size))
        await site.rounds(LONG)


async def busy_keys(site, rng):
    """A fast healthy stream over a few keys, for which the relays race."""
    site.note("busy")
    for _ in range(LONG):
        # Small commits let one relay meet a key whose last record another relay still holds.
        for _ in range(4):
            await site.write(site.record("busy", key=key) for key in BUSY_KEYS)
        await site.rounds(1)


async def backlog(site, rng):
    """Many records come at once. Their keys may cross topics."""
    topics = [site.name("backlog") for _ in range(rng.choice([1, 5]))]
    keys = rng.choice([[None], [site.name("k") for _ in range(200)]])
    site.note(*topics, len(keys), "keys")
    records = (site.record(rng.choice(topics), key=rng.choice(keys)) for _ in range(3000))
    await site.arrival_of(await site.write(records))


async def deploy(site, rng):
    """A relay that knows nothing takes the place of another."""
    await site.rounds(rng.randrange(LONG))
    site.note("deploy")
    await site.add_relay()
    site.subscription.abrupt_stops.append(stop := Span())
    await site.relays[0].stop()
    stop.ended = monotonic()
    del site.relays[0]


# Seeds take these in turn, and CI runs only the first eight. So three of those are fixed to their
# hardest form, each at a seed whose limits and number of relays do not soften it.
BURDENS = [
    crowd,
    partial(vanishing_crowd, ways=["pause"]),
    partial(large_records, sizes=[16], troubles=[hanging]),
    busy_keys,
    troubled_flows,
    partial(held_keys, troubles=[paused]),
    backlog,
    deploy,
    held_keys,
    vanishing_crowd,
    large_records,
]
