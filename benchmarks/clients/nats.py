"""nats-py, on JetStream."""

from collections.abc import Sequence

import nats

from benchmarks.clients import Client, batches, for_each


class NatsClient(Client):
    async def connect(self) -> None:
        client = await self.cleanup.enter_async_context(await nats.connect(self.address))
        self._jetstream = client.jetstream()

    async def publish(self, topic: str, payload: bytes) -> None:
        await self._jetstream.publish(topic, payload)

    async def publish_all(self, topic: str, payloads: Sequence[bytes]) -> None:
        async def send(batch: Sequence[bytes]) -> None:
            for ack in [await self._jetstream.publish_async(topic, each) for each in batch]:
                await ack

        await for_each(batches(payloads, 500), send, 2)
