"""A broker of each kind. Each notes its calls, and fails in each way that the manual allows."""

import asyncio

from aioutbox import Discard, Handlers, NoRouteError, PermanentError, ThrottledError, TransientError
from aioutbox.brokers import Router
from tests.system.history import Answer, Publish, timed

ERRORS = {
    "transient": lambda: TransientError("Not now."),
    "retry after": lambda: TransientError("Not now.", retry_after=0.05),
    "unexpected": lambda: ConnectionResetError("The link broke."),
    "throttled": lambda: ThrottledError("Less, please.", retry_after=0.03),
    "permanent": lambda: PermanentError("Malformed."),
    "no route": lambda: NoRouteError("Not through this relay."),
}
FAULTS = [*ERRORS, "hang", "wrong length"]
LISTED_AS = {TransientError: "failed", PermanentError: "failed", ThrottledError: "throttled"}


class Destination:
    """What all the brokers of one subscription send to."""

    def __init__(self, history, subscription, rng):
        self.history = history
        self.subscription = subscription
        self.rng = rng
        self.kind = rng.choice(
            [OneAtATime, Batches, OrderedBatches, OrderedBatches, routed, handled]
        )
        self.faults = rng.sample(FAULTS, rng.choice([0, 1, 3, len(FAULTS)]))
        self.fault_rate = rng.choice([0.03, 0.15])
        self.latency = rng.choice([0, 0.003, 0.03])
        self.is_picky = rng.random() < 0.6
        self.outages = []
        """Each is a fault, and the topic or tenant that has it."""

    def heal(self):
        self.faults, self.latency = [], 0

    def fault_for(self, publish):
        for fault, name in self.outages:
            if name in (publish.topic, publish.record.tenant):
                return fault
        if self.faults and self.rng.random() < self.fault_rate:
            return self.rng.choice(self.faults)
        return None

    def error_for(self, publish, fault):
        if self.is_picky and "unwanted" in publish.record.headers:
            return Discard("Nobody wants it.")
        return ERRORS[fault]() if fault in ERRORS else None


def answer_of(error):
    if error is None:
        return Answer.ACKNOWLEDGED
    known = {Discard: Answer.DISCARDED, PermanentError: Answer.REJECTED}
    return known.get(type(error), Answer.NOT_ACKNOWLEDGED)


class OneAtATime:
    def __init__(self, destination):
        self.destination = destination
        self.max_concurrency = destination.rng.choice([1, 4, 100])
        self.publish_timeout = 0.25

    async def publish(self, topic, payload, *, record):
        await self._call(topic, [payload], [record], raises=True)

    async def _call(self, topic, payloads, records, raises):
        to = self.destination
        with timed() as span:
            call = [
                Publish(to.subscription, topic, payload, record, span, place)
                for place, (payload, record) in enumerate(zip(payloads, records, strict=True))
            ]
            number = len(to.history.publishes) + 1
            for publish in call:
                publish.call = number
                to.history.add_publish(publish)
            faults = [to.fault_for(publish) for publish in call]
            if "hang" in faults:
                await asyncio.Event().wait()
            if to.latency:
                await asyncio.sleep(to.latency * to.rng.random())
        errors = [to.error_for(*each) for each in zip(call, faults, strict=True)]
        for error in filter(None, errors):
            error.code = number
        if raises and (error := next(filter(None, errors), None)):
            # An error for a call of several records does not say which one is at fault.
            if len(call) == 1:
                call[0].answer, call[0].listed_as = answer_of(error), LISTED_AS.get(type(error))
            raise error
        if not raises and "wrong length" in faults:
            return errors[1:]
        outcomes = self._store(call, errors)
        return None if raises else outcomes

    def _store(self, call, errors):
        for publish, error in zip(call, errors, strict=True):
            publish.answer = answer_of(error)
        return errors


class Batches(OneAtATime):
    def __init__(self, destination):
        super().__init__(destination)
        self.max_batch = destination.rng.choice([3, 500])
        self.raises = destination.rng.random() < 0.5
        """It raises for the whole call, in place of an answer for each record."""

    async def publish_many(self, topic, payloads, *, records):
        return await self._call(topic, payloads, records, self.raises)


class OrderedBatches(Batches):
    keeps_order = True

    def _store(self, call, errors):
        """Nothing is stored behind a refused record. After a Discard, it may go on or stop."""
        stopped, discarded, outcomes = {}, set(), []
        for publish, error in zip(call, errors, strict=True):
            key = publish.record.key
            if key in stopped:
                outcomes.append(stopped[key])
                continue
            outcomes.append(error)
            publish.answer = answer_of(error)
            publish.is_ambiguous = error is not None and key in discarded
            if error is None or key is None:
                continue
            if not isinstance(error, Discard):
                stopped[key] = self.destination.rng.choice([error, None])
            elif key in discarded or self.destination.rng.random() < 0.5:
                discarded.add(key)
            else:
                stopped[key] = error
        return outcomes


def routed(destination):
    kinds = {"a.*": OrderedBatches, "b.x": Batches, "*": OneAtATime}
    return Router({pattern: kind(destination) for pattern, kind in kinds.items()})


def handled(destination, patterns=None):
    """An `Outbox` takes its topics from `Handlers`. Behind a `Router` it does not."""
    one = OneAtATime(destination)
    handlers = Handlers(timeout=one.publish_timeout, max_concurrency=one.max_concurrency)

    @handlers.on(*patterns or ["*"])
    async def handle(text: str, topic, record):
        await one.publish(topic, text.encode(), record=record)

    return handlers if patterns else Router({"*": handlers})
