"""aio-pika: persistent, mandatory and confirmed."""

import aio_pika

from benchmarks.clients import Client


class RabbitMQClient(Client):
    async def connect(self) -> None:
        connection = await self.cleanup.enter_async_context(await aio_pika.connect(self.address))
        channel = await connection.channel(on_return_raises=True)
        self._exchange = await channel.get_exchange("amq.topic")

    async def publish(self, topic: str, payload: bytes) -> None:
        message = aio_pika.Message(payload, delivery_mode=aio_pika.DeliveryMode.PERSISTENT)
        await self._exchange.publish(message, topic)
