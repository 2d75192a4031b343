"""What each relay's process runs."""

import asyncio
import logging
import random
import struct
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from aioutbox import Delivery, Outbox, TransientError
from aioutbox.brokers import broker_from_url

ROUTE = "chaos"
STAMP = struct.Struct("16sd")
LEASE_SECONDS = 2.0
_UNDER_FAULTS: dict[str, Any] = {
    "lease": LEASE_SECONDS,
    "iteration_rate": 1,
    "stop_timeout": 2,
    "retention": 5,
}
# On a busy machine a timeout or an expired lease would be a fault that nobody injected.
_WITHOUT_FAULTS: dict[str, Any] = {"lease": 60, "publish_timeout": 30, "retention": 5}


class StampingBroker:
    """Puts the record's id and the time before each payload, and sends it under a new id.

    JetStream drops a second message with the same id, which would hide repeats from the checker.
    All topics share one route, so that the broker shows a key's order across topics.
    """

    def __init__(self, adapter: Any, failure_rate: float) -> None:
        self._adapter = adapter
        self._failure_rate = failure_rate
        self.max_concurrency = getattr(adapter, "max_concurrency", None)

    async def publish(self, topic: str, payload: bytes, *, record: Delivery) -> None:
        # Uneven delays let any two records in flight swap, and give faults live claims to hit.
        await asyncio.sleep(random.uniform(0, 0.3 if random.random() < 0.01 else 0.004))
        if random.random() < self._failure_rate:
            raise TransientError("failing on purpose")
        stamp = STAMP.pack(record.id.bytes, time.time())
        await self._adapter.publish(ROUTE, stamp + payload, record=replace(record, id=uuid.uuid4()))


@asynccontextmanager
async def relay_job(dsn: str, broker_url: str, log: Path, *, faults: bool) -> AsyncIterator[None]:
    layout = "%(asctime)s [%(process)d] %(name)s %(levelname)s %(message)s"
    logging.basicConfig(filename=log, level=logging.INFO, format=layout)
    options = _UNDER_FAULTS if faults else _WITHOUT_FAULTS
    async with (
        broker_from_url(broker_url) as adapter,
        Outbox(StampingBroker(adapter, failure_rate=0.002 if faults else 0), dsn, **options),
    ):
        yield
