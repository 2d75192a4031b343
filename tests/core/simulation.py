"""Runs schedulers on a clock of events, so that an hour takes a moment and a seed repeats it.

Each relay goes round as the real loop does, and its answers come late and stale as real ones do.
"""

import heapq
import itertools
import random
from math import inf

from aioutbox import RetryPolicy
from aioutbox._broker import BrokerTraits
from aioutbox._relay.scheduler.failures import PublishTimeoutError
from aioutbox._relay.scheduler.scheduler import Scheduler
from aioutbox._relay.settings import Settings
from tests.core.simulated_queue import Queue

GAP = 0.007
LONGEST_POLL = 0.1
LINGER = 0.25


def percentile(records, share):
    return sorted(record.latency for record in records)[int(share * (len(records) - 1))]


class World:
    """`broker(relay, topic, record)` gives the seconds that a publish takes, and its error."""

    def __init__(self, broker, seed=0):
        random.seed(seed)
        self.dice = random.Random(seed)
        self.broker = broker
        self.now = 0.0
        self.relays = []
        self.calls = []
        """The start, the relay, the records and the results of each."""
        self.queue = Queue(self)
        self._events = []
        self._tie_breaker = itertools.count()

    def after(self, seconds, action, *args):
        heapq.heappush(self._events, (self.now + seconds, next(self._tie_breaker), action, args))

    def run(self, seconds):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, action, args = heapq.heappop(self._events)
            action(*args)
        self.now = end

    def start(self, count=1, **options):
        self.relays += [Relay(self, len(self.relays) + n, **options) for n in range(count)]
        for relay in self.relays:
            relay.scheduler.renewed(inf, has_peers=len(self.relays) > 1)
        return self.relays[-1]

    def write(self, count=1, topic="t", tenant="", key=None, size=100):
        return [self.queue.add(topic, tenant, key, size) for _ in range(count)]

    def stream(self, rate, seconds, **fields):
        """Records at random moments. The list fills as time goes by."""
        written, at = [], self.dice.expovariate(rate)
        while at < seconds:
            drawn = {name: v() if callable(v) else v for name, v in fields.items()}
            self.after(at, lambda drawn=drawn: written.extend(self.write(**drawn)))
            at += self.dice.expovariate(rate)
        return written


class Relay:
    def __init__(self, world, number, *, traits=None, round_trip=0.001, retry=None, **options):
        defaults = {"tick": 5, "publish_timeout": None, "rate_limit": None, "batch_size": 2000}
        defaults |= {"concurrency": 512, "lease": 15, "stop_timeout": 10, "retention": None}
        policy = retry or RetryPolicy()
        self.settings = Settings(broker=None, retry=policy, **defaults | options)
        broker = BrokerTraits(None, False, **traits or {})
        self.scheduler = Scheduler(self.settings, lambda topic: broker, policy.next_delay)
        self.world, self.number, self.round_trip = world, number, round_trip
        self.news = set(world.queue.lines)
        self.rests = []
        self.held_bytes = self.peak_bytes = self.peak_calls = self.peak_flows = 0
        self._began = self._got_on_at = 0.0
        self._is_woken = False
        self._sleep = None
        self._steps = self._loop()
        world.after(self._delay(), self._step)

    def wake(self):
        self._is_woken = True
        if self._sleep is not None:
            self._sleep_until(self.world.now + self._delay())

    def _delay(self):
        return self.round_trip * self.world.dice.uniform(0.2, 0.8)

    def _sleep_until(self, moment):
        moment = max(moment, self._began + GAP, self.world.now)
        if self._sleep is None or moment < self._sleep:
            self._sleep = moment
            self.world.after(moment - self.world.now, self._end_sleep, moment)

    def _end_sleep(self, moment):
        if moment == self._sleep:
            self._sleep = None
            self._step()

    def _step(self):
        if (seconds := next(self._steps)) is not None:
            self.world.after(seconds, self._step)

    def _loop(self):
        """Yields the seconds that a message is on its way, or None to sleep."""
        world, scheduler = self.world, self.scheduler
        while True:
            self._began, self._is_woken = world.now, False
            if scheduler.has_outcomes and not scheduler.outcomes_can_wait:
                batch = scheduler.outcomes()
                yield self._delay()
                self._settle(batch)
                yield self._delay()
                scheduler.settled()
            if (yield from self._claim()):
                continue
            until = scheduler.next_rest_end(world.now)
            if scheduler.waiting_flows:
                until = min(
                    until, self._began + min((world.now - self._got_on_at) / 4, LONGEST_POLL)
                )
            if scheduler.holds_rows:
                until = min(until, world.now + LINGER)
            self._sleep_until(world.now if self._is_woken else until)
            yield None

    def _claim(self):
        """Returns whether the next round should follow without a gap."""
        world, scheduler = self.world, self.scheduler
        batch = scheduler.outcomes() if scheduler.has_outcomes else None
        demand, sent_at = scheduler.demand(world.now), world.now
        were_waiting = scheduler.waiting_flows
        self.peak_flows = max(self.peak_flows, demand.known_flows)
        yield self._delay()
        if batch is not None:
            self._settle(batch)
        rests = [(*name, until - world.now) for *name, until in self.rests]
        news, self.news, self.rests = self.news, set(), []
        answer = world.queue.claim(demand, news, self.settings)._replace(rests=rests)
        self.held_bytes += (size := sum(row.size for row in answer.rows))
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)
        yield self._delay()
        parking = scheduler.claimed(demand, answer, sent_at, world.now)
        if batch is not None:
            scheduler.settled()
        self._work()
        if parking.old or parking.stuck:
            yield self._delay()
            world.queue.park(parking)
            yield self._delay()
        if answer.rows_met or scheduler.waiting_flows < were_waiting:
            self._got_on_at = self._began
        only_found = not any(demand.lane_rows) and scheduler.waiting_flows > were_waiting
        return only_found or 2 * len(answer.rows) >= demand.rows or 2 * size >= demand.enough_bytes

    def _settle(self, batch):
        self.world.queue.settle(batch)
        self.held_bytes -= sum(row.size for row in batch.rows())
        for note in batch.notes:
            for relay in self.world.relays if note.rest else ():
                relay.rests.append((note.topic, note.tenant, self.world.now + note.rest))
                relay.wake()

    def _work(self):
        world, scheduler = self.world, self.scheduler
        while call := scheduler.next_call(world.now):
            self.peak_calls = max(self.peak_calls, scheduler.calls)
            records = [world.queue.records[row.seq] for row in call.rows]
            answers = [world.broker(self.number, call.flow.topic, record) for record in records]
            seconds, results = max(took for took, _ in answers), [error for _, error in answers]
            if seconds > call.timeout:
                seconds, results = call.timeout, [PublishTimeoutError()] * len(records)
            world.calls.append((world.now, self.number, records, results))
            self._check_order(records)
            world.after(seconds, self._finish, call, records, results)
        if scheduler.has_outcomes and not scheduler.outcomes_can_wait:
            self.wake()

    def _check_order(self, records):
        for place, record in enumerate(records):
            record.calls += 1
            for earlier in self.world.queue.keys[record.key]:
                if earlier is record:
                    break
                assert earlier.arrived is not None or earlier in records[:place]

    def _finish(self, call, records, results):
        stopped = set()
        for record, error in zip(records, results, strict=True):
            if error is None and record.key not in stopped:
                record.arrived = record.arrived or self.world.now
            elif record.key is not None:
                stopped.add(record.key)
        self.scheduler.finished(call, results, self.world.now)
        self._work()
        if self.scheduler.waiting_flows:
            self.wake()
