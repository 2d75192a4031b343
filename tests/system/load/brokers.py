"""Brokers that answer at once, except where a burden stands in the way of a topic."""

import asyncio

from tests.system.history import Answer, Publish, timed


class OneAtATime:
    def __init__(self, site, **declared):
        vars(self).update(declared)
        self.site = site
        self.hindered = []
        """A record of each call that is being kept waiting."""

    async def publish(self, topic, payload, *, record):
        await self._call(topic, [payload], [record])

    async def _call(self, topic, payloads, records):
        site, hindrance = self.site, self.site.hindrances.get(topic)
        with timed() as span:
            call = [
                Publish(site.subscription, topic, payload, record, span, place, relay=self)
                for place, (payload, record) in enumerate(zip(payloads, records, strict=True))
            ]
            for publish in call:
                publish.is_hindered = hindrance is not None
                site.history.add_publish(publish)
            if hindrance is None:
                await asyncio.sleep(0)
            else:
                self.hindered.append(call[0])
                try:
                    await hindrance()
                finally:
                    self.hindered.remove(call[0])
        for publish in call:
            publish.answer = Answer.ACKNOWLEDGED
            site.awaited.discard(publish.record.id)


class Batches(OneAtATime):
    async def publish_many(self, topic, payloads, *, records):
        await self._call(topic, payloads, records)


class OrderedBatches(Batches):
    keeps_order = True
