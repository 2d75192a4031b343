"""txoutbox: the only peer that keeps each key's order."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from datetime import timedelta
from typing import Any

import asyncpg
from txoutbox import Backoff, OutboxMessage, Relay, RelayConfig
from txoutbox.adapters.postgres import PostgresStorage

from benchmarks.contenders import RETRY_SECONDS, Peer
from benchmarks.workload import Workload


class Txoutbox(Peer):
    library = "txoutbox"
    write_sql = """
        INSERT INTO outbox (topic, key, payload, headers)
        SELECT topic, key, payload, coalesce(headers, '{}')::jsonb FROM source
    """
    last_unsettled_sql = "SELECT max(id) FROM outbox WHERE status = 'pending'"
    channel: str | None = None
    keeps_history = False

    def __init__(self, *, concurrency: int | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        self._concurrency = concurrency

    async def install(self, dsn: str) -> None:
        async with asyncpg.create_pool(dsn, min_size=1) as pool:
            await PostgresStorage(pool, notify_channel=self.channel).create_schema()

    @asynccontextmanager
    async def relay(self, dsn: str, broker: Any, workload: Workload) -> AsyncIterator[None]:
        async def publish(message: OutboxMessage) -> None:
            await broker.publish(message.topic, message.payload)

        async with asyncpg.create_pool(dsn, min_size=1) as pool:
            storage, config = PostgresStorage(pool, notify_channel=self.channel), RelayConfig()
            if self.tuned:
                storage = PostgresStorage(
                    pool, delete_on_ack=not self.keeps_history, strict_ordering=workload.keys > 0
                )
                config = RelayConfig(
                    batch_size=self.batch_size,
                    concurrency=self._concurrency or self.batch_size,
                    backoff=Backoff(base=timedelta(seconds=RETRY_SECONDS)),
                    poll_max=RelayConfig().poll_min,
                )
            async with (
                Relay(storage, publish, config=config) as relay,
                await storage.listen(relay.wake) if self.channel else nullcontext(),
            ):
                yield


class NotifiedTxoutbox(Txoutbox):
    library = "txoutbox with NOTIFY"
    channel = "outbox"

    def __init__(self) -> None:
        super().__init__(tuned=False)
