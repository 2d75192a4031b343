"""confluent-kafka, as an idempotent producer that the event loop polls."""

import asyncio
from collections.abc import Sequence

from confluent_kafka import KafkaException, Producer

from benchmarks.clients import Client
from benchmarks.workload import TOPIC

_POLL_SECONDS = 0.001


class KafkaClient(Client):
    async def connect(self) -> None:
        self._producer = Producer(
            {
                "bootstrap.servers": self.address.removeprefix("kafka://"),
                "enable.idempotence": True,
                "batch.size": 256 * 1024,
                "linger.ms": 1,
                "queue.buffering.max.messages": 0,
                "sticky.partitioning.linger.ms": 1,
            }
        )
        self.cleanup.callback(self._producer.close)
        # As in our adapter, this spares a wait of half a second for the producer id.
        for _ in range(2):
            self._producer.list_topics(TOPIC, timeout=5)
        self.cleanup.callback(asyncio.create_task(self._keep_polling()).cancel)

    async def _keep_polling(self) -> None:
        while True:
            self._producer.poll(0)
            await asyncio.sleep(_POLL_SECONDS)

    async def publish(self, topic: str, payload: bytes) -> None:
        report = asyncio.get_running_loop().create_future()
        self._producer.produce(
            topic, payload, callback=lambda error, _: report.done() or report.set_result(error)
        )
        if error := await report:
            raise KafkaException(error)

    async def publish_all(self, topic: str, payloads: Sequence[bytes]) -> None:
        """It takes no reports, and the consumer's check shows that all were stored."""
        self._producer.produce_batch(topic, [{"value": payload} for payload in payloads])
        self._producer.flush()
