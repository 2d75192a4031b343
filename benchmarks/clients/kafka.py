"""aiokafka, as an idempotent producer."""

from collections.abc import Sequence

from aiokafka import AIOKafkaProducer

from benchmarks.clients import Client, batches, for_each


class KafkaClient(Client):
    async def connect(self) -> None:
        producer = AIOKafkaProducer(
            bootstrap_servers=self.address.removeprefix("kafka://"),
            enable_idempotence=True,
            max_batch_size=256 * 1024,
        )
        self._producer = await self.cleanup.enter_async_context(producer)

    async def publish(self, topic: str, payload: bytes) -> None:
        await self._producer.send_and_wait(topic, payload)

    async def publish_all(self, topic: str, payloads: Sequence[bytes]) -> None:
        async def send(batch: Sequence[bytes]) -> None:
            for ack in [await self._producer.send(topic, payload) for payload in batch]:
                await ack

        await for_each(batches(payloads, 2000), send, 2)
