"""The application of one run: its database, its subscriptions and their relays."""

import asyncio
import logging
from contextlib import asynccontextmanager, contextmanager
from fnmatch import fnmatchcase
from itertools import count
from uuid import UUID

from aioutbox import Admin, Outbox, RetryPolicy
from tests.system.brokers import Destination, handled
from tests.system.history import HOUR, Change, History, Subscription, timed

TOPICS = ["a.x", "a.y", "b.x", "c"]
PATTERNS = ["*", "a.*", "*.x", *TOPICS]
TENANTS = [None, "acme", "zenith"]
NAMES = ["default", "mail", "search", "audit"]


class Reader:
    """A subscription with its destination and its relays."""

    def __init__(self, world, name, rng):
        self.world = world
        self.name = name
        self.subscription = Subscription(
            name,
            retention=rng.choice(world.retentions),
            give_up_after=rng.choice([None, None, None, None, HOUR, 0.3]),
        )
        self.destination = Destination(world.history, self.subscription, rng)
        self.patterns = []
        self.outboxes = []
        self.lock = asyncio.Lock()
        """The checks need to know in which order one subscription's topics changed."""

    def outbox(self, rng, topics, stop_timeout=10, lease=15):
        if self.destination.kind is handled:
            broker, topics = handled(self.destination, topics), None
        else:
            broker = self.destination.kind(self.destination)
        return Outbox(
            broker,
            self.world.relay_pool,
            subscription=self.name,
            topics=topics,
            retention=self.subscription.retention,
            give_up_after=self.subscription.give_up_after,
            retry=RetryPolicy(delay=0.01, max_delay=0.05),
            iteration_rate=rng.choice([0.2, 1]),
            batch_size=rng.choice([5, 2000, 2000]),
            concurrency=rng.choice([8, 512]),
            rate_limit=rng.choice([None, None, None, 1000]),
            listen=rng.random() < 0.8,
            stop_timeout=stop_timeout,
            lease=lease,
            logger=logging.getLogger("aioutbox.system"),
        )

    @contextmanager
    def changing(self, patterns, since=None):
        """Round a call after which the subscription has these patterns."""
        topics = frozenset(t for t in TOPICS if any(fnmatchcase(t, p) for p in patterns))
        with timed() as span:
            self.subscription.changes.append(Change(span, topics, since))
            self.patterns = sorted(set(patterns))
            yield

    async def start(self, rng, added=()):
        """Start one more relay. With no patterns to add, it may go by those that are stored."""
        patterns = [*self.patterns, *added]
        outbox = self.outbox(rng, patterns if added or rng.random() < 0.5 else None)
        self.outboxes.append(outbox)
        with self.changing(patterns):
            await outbox.start()

    async def stop(self):
        await asyncio.gather(*(outbox.stop() for outbox in self.outboxes))
        self.outboxes.clear()


class World:
    def __init__(self, rng, pool, relay_pool, link):
        self.pool = pool
        self.relay_pool = relay_pool
        self.link = link
        """The proxy between the relays and PostgreSQL."""
        self.admin = Admin(pool)
        self.history = History()
        self.readers = {}
        self.paused = set()
        self.numbers = count(1)
        self.keys = [f"k{n}" for n in range(rng.choice([1, 3, 12]))]
        self.retentions = rng.choice([["stored", HOUR], ["stored", HOUR], ["stored", HOUR, 0.2]])

    def new_reader(self, rng):
        """None if every name is in use."""
        if not (free := [name for name in NAMES if name not in self.readers]):
            return None
        reader = Reader(self, rng.choice(free), rng)
        self.readers[reader.name] = reader
        self.history.subscriptions.append(reader.subscription)
        return reader

    @asynccontextmanager
    async def some_reader(self, rng):
        """A reader that nothing else changes meanwhile, or None if there is none."""
        if not self.readers:
            yield None
            return
        reader = rng.choice(list(self.readers.values()))
        async with reader.lock:
            yield None if reader.subscription.removed else reader

    def some_id(self, rng):
        """Mostly a recent one, so that several actions meet at one record. It may be unknown."""
        steps = self.history.steps[-rng.choice([3, 20, 1000]) :]
        if scheduled := [step for step in steps if step.record and step.record.deliver_at]:
            steps = rng.choice([steps, scheduled])
        return rng.choice(steps).id if steps else new_id(rng)


def new_id(rng):
    return UUID(int=rng.getrandbits(128), version=4)


def some_patterns(rng):
    return rng.sample(PATTERNS, rng.choice([1, 2]))
