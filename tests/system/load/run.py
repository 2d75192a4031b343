"""One run under load: measure a healthy stream, bear some burdens beside others, measure again."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from random import Random

import asyncpg

from tests.system import checks
from tests.system.history import Reading
from tests.system.load.burdens import BURDENS, BUSY_KEYS, TENANTS
from tests.system.load.site import RELAY_ROLE, Site

# No check depends on this. It only ends a run that is stuck, within pytest's own timeout.
LONGEST_RUN = 100
READINGS = 13
RELAYS = [1, 2, 1, 3, 3]
HEALTHY_FLOWS = [(topic, tenant) for topic in ("steady", "quiet") for tenant in TENANTS]
COST_SO_FAR = """
    SELECT sum(calls)::bigint, sum(shared_blks_hit + shared_blks_read)::bigint
    FROM pg_stat_statements(false)
    WHERE userid = $1::text::regrole
      AND dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


async def run_under_load(seed, dsn):
    """Returns the history, and a sentence for each broken promise."""
    rng, stuck = Random(seed), []
    async with AsyncExitStack() as stack:
        pool = await stack.enter_async_context(asyncpg.create_pool(dsn, min_size=0, max_size=8))
        await pool.execute("CREATE EXTENSION pg_stat_statements")
        site = Site(rng, dsn, pool)
        stack.push_async_callback(site.stop)
        await add_relays(site, RELAYS[seed % len(RELAYS)])
        site.note(len(site.relays), "relays")
        if rng.random() < 0.7:
            site.note(old_snapshot)
            await stack.enter_async_context(old_snapshot(pool))
        # Each burden comes first in turn, so that a few seeds have them all.
        burdens = [BURDENS[seed % len(BURDENS)], *rng.sample(BURDENS, rng.choice([1, 1, 2]))]
        stack.callback(asyncio.create_task(site.count_rounds()).cancel)
        try:
            async with asyncio.timeout(LONGEST_RUN):
                await measure_cost(site)
                async with site.leftovers:
                    await bear(site, rng, dict.fromkeys(burdens))
                    await measure_cost(site)
        except TimeoutError:
            stuck = [f"unfinished: {len(site.awaited)} records wait after {LONGEST_RUN} s."]
    return site.history, checks.breaches(site.history, checks.UNDER_LOAD) + stuck


@asynccontextmanager
async def old_snapshot(pool):
    """As during pg_dump. Deleted rows then stay in every index."""
    async with pool.acquire() as conn, conn.transaction(isolation="repeatable_read"):
        await conn.execute("SELECT 1")
        yield


async def bear(site, rng, burdens):
    async def after_a_while(burden, rng):
        await site.rounds(rng.randrange(10))
        await burden(site, rng)

    async with asyncio.TaskGroup() as tasks:
        over = asyncio.Event()
        tasks.create_task(healthy_streams(site, Random(rng.random()), over))
        async with asyncio.TaskGroup() as bearing:
            for burden in burdens:
                bearing.create_task(after_a_while(burden, Random(rng.random())))
        over.set()
    await site.until(lambda: not site.awaited)


async def add_relays(site, count):
    """Promise 4 protects a flow that has been succeeding. So each relay first delivers alone."""
    for _ in range(count):
        relay = await site.add_relay()
        await site.write(site.record(topic, tenant=tenant) for topic, tenant in HEALTHY_FLOWS)
        while site.awaited:
            await asyncio.sleep(0.01)
        relay.may_claim.clear()
    for relay in site.relays:
        relay.may_claim.set()


async def healthy_streams(site, rng, over):
    """Some flows get a record in most rounds, some are quiet for long, and some are new."""
    while not over.is_set():
        chosen = [
            flow for flow in HEALTHY_FLOWS if rng.random() < (0.5 if "steady" in flow else 0.03)
        ]
        chosen += [(site.name("new"), None)] if rng.random() < 0.05 else []
        await site.write(
            site.record(topic, tenant=tenant, key=rng.choice([None, f"{topic} {tenant}"]))
            for topic, tenant in chosen
        )
        await site.rounds(1)


async def measure_cost(site):
    """The same few records go through an outbox that is otherwise at rest, several times."""
    site.history.readings.append(readings := [])
    for _ in range(READINGS):
        statements, buffers = await site.pool.fetchrow(COST_SO_FAR, RELAY_ROLE)
        records = await site.write(site.record("busy", key=key) for key in BUSY_KEYS)
        await site.arrival_of(records)
        await site.rounds(1)
        after = await site.pool.fetchrow(COST_SO_FAR, RELAY_ROLE)
        readings.append(Reading(len(records), after[0] - statements, after[1] - buffers))
