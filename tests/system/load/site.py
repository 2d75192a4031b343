"""The application of a run under load: one subscription, its relays, and the count of rounds."""

import asyncio
import logging
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from itertools import count
from math import inf
from time import monotonic

import asyncpg

from aioutbox import Admin, Outbox, Record, RetryPolicy
from tests.system.actions.writing import transaction
from tests.system.history import HOUR, Change, History, Limits, Pause, Round, Span, Subscription
from tests.system.load.brokers import Batches, OneAtATime, OrderedBatches

# A relay has short waits that go by the clock. A fast machine must not fill those with rounds.
SHORTEST_ROUND = 0.01
RELAY_ROLE = "relay"


class Everything(frozenset):
    def __contains__(self, topic):
        return True


class Relay:
    """An `Outbox` on a pool of its own, so that its claims can be counted, the empty ones too."""

    def __init__(self, site, dsn):
        self.broker = site.kind(site, **site.declared)
        self.has_claimed = has_claimed = asyncio.Event()
        self.may_claim = may_claim = asyncio.Event()

        class Counting(asyncpg.Connection):
            async def fetch(self, query, *args, **options):
                if ".claim(" not in query:
                    return await super().fetch(query, *args, **options)
                await may_claim.wait()
                rows = await super().fetch(query, *args, **options)
                has_claimed.set()
                return rows

        self.pool = asyncpg.create_pool(
            dsn, user=RELAY_ROLE, min_size=0, max_size=4, connection_class=Counting
        )
        self.outbox = Outbox(self.broker, self.pool, **site.options)

    async def start(self):
        self.may_claim.set()
        await self.pool
        await self.outbox.start()

    async def stop(self):
        await self.outbox.stop()
        self.pool.terminate()
        self.has_claimed.set()


class Site:
    def __init__(self, rng, dsn, pool):
        self.dsn = dsn
        self.pool = pool
        self.admin = Admin(pool)
        self.history = History()
        self.relays = []
        self.hindrances = {}
        """For each topic that has one, what its calls must await."""
        self.awaited = set()
        """The ids of the records that have still to arrive."""
        self.leftovers = AsyncExitStack()
        """What the outbox still holds while the cost is measured again."""
        self.numbers = count(1)
        self._round_ended = asyncio.Condition()

        self.kind = rng.choice([OneAtATime, OneAtATime, Batches, OrderedBatches])
        self.declared = {
            "max_concurrency": rng.choice([None, None, 64]),
            "max_per_tenant": rng.choice([None, None, 4]),
        }
        self.options = {
            "concurrency": rng.choice([8, 64, 512, 512]),
            # Mostly no timeout ends a hang, so a record that waits for one is sure to be noticed.
            "publish_timeout": rng.choice([HOUR, HOUR, 0.5]),
            "give_up_after": rng.choice([None, None, HOUR]),
            **rng.choice([{}, {}, {}, {"rate_limit": 4000}, {"tenant_rate_limit": 1000}]),
        }
        self.note(self.kind, self.declared, self.options)
        self.options |= {
            "retry": RetryPolicy(delay=0.05, max_delay=0.2),
            "iteration_rate": 0.02,
            "lease": 60,
            "stop_timeout": 0.1,
            "logger": logging.getLogger("aioutbox.system"),
        }
        self.history.limits = Limits(
            min(self.options["concurrency"], self.declared["max_concurrency"] or inf),
            self.declared["max_per_tenant"],
            self.options.get("rate_limit"),
            self.options.get("tenant_rate_limit"),
        )
        takes_all = [Change(Span(0, 0), Everything())]
        self.subscription = Subscription("default", HOUR, self.options["give_up_after"], takes_all)
        self.history.subscriptions.append(self.subscription)

    async def add_relay(self):
        self.relays.append(relay := Relay(self, self.dsn))
        await relay.start()
        return relay

    async def stop(self):
        await asyncio.gather(*(relay.stop() for relay in self.relays))

    async def count_rounds(self):
        while True:
            span, relays = Span(), list(self.relays)
            hindered = {relay.broker: list(relay.broker.hindered) for relay in relays}
            for relay in relays:
                relay.has_claimed.clear()
            await asyncio.sleep(SHORTEST_ROUND)
            for relay in relays:
                await relay.has_claimed.wait()
            span.ended = monotonic()
            self.history.rounds.append(Round(span, hindered))
            async with self._round_ended:
                self._round_ended.notify_all()

    async def until(self, condition):
        """It is looked at after each round."""
        async with self._round_ended:
            await self._round_ended.wait_for(condition)

    async def rounds(self, number):
        last = len(self.history.rounds) + number
        await self.until(lambda: len(self.history.rounds) >= last)

    async def arrival_of(self, records, within=inf):
        """It waits no more than `within` rounds."""
        last, ids = len(self.history.rounds) + within, {record.id for record in records}
        await self.until(lambda: ids.isdisjoint(self.awaited) or len(self.history.rounds) >= last)

    def note(self, *choices):
        words = (getattr(choice, "__name__", str(choice)) for choice in choices)
        self.history.mix.append(f"From round {len(self.history.rounds)}: {' '.join(words)}")

    def name(self, kind):
        """A topic, tenant or key that nothing else uses."""
        return f"{kind}{next(self.numbers)}"

    def record(self, topic, size=0, **fields):
        return Record(topic, self.name("r").encode().ljust(size), **fields)

    async def write(self, records):
        records = list(records)
        self.awaited.update(record.id for record in records)
        async with transaction(self, None, "read_committed") as session:
            await session.write_many(records)
        return records

    @contextmanager
    def hindering(self, topic, hindrance):
        self.hindrances[topic] = hindrance
        yield
        del self.hindrances[topic]

    @asynccontextmanager
    async def paused(self, topic):
        self.history.pauses.append(pause := Pause(None, {"topic": topic}, Span()))
        await self.admin.pause(topic, force=True)
        pause.span.began = monotonic()
        yield
        pause.span.ended = monotonic()
        await self.admin.resume(topic)
