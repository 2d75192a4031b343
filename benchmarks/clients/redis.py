"""redis-py, with XADD."""

from collections.abc import Sequence

from redis.asyncio import Redis

from benchmarks.clients import Client, batches, for_each


class RedisClient(Client):
    concurrency = 64

    async def connect(self) -> None:
        self._redis = await self.cleanup.enter_async_context(Redis.from_url(self.address))

    async def publish(self, topic: str, payload: bytes) -> None:
        await self._redis.xadd(topic, {"payload": payload})

    async def publish_all(self, topic: str, payloads: Sequence[bytes]) -> None:
        async def send(batch: Sequence[bytes]) -> None:
            pipeline = self._redis.pipeline(transaction=False)
            for payload in batch:
                pipeline.xadd(topic, {"payload": payload})
            await pipeline.execute()

        await for_each(batches(payloads, 500), send, 2)
