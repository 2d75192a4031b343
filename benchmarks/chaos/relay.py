"""What each relay's process runs."""

import logging
import struct
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from aioutbox import Delivery, Outbox
from aioutbox.brokers import broker_from_url

ROUTE = "chaos"
STAMP = struct.Struct("16sd")
LEASE_SECONDS = 2.0
UNDER_FAULTS = {"lease": LEASE_SECONDS, "iteration_rate": 1, "stop_timeout": 2, "retention": 5}
# On a busy machine a timeout or an expired lease would be a fault that nobody injected.
WITHOUT_FAULTS = {"lease": 60, "publish_timeout": 30, "retention": 5}


class StampingBroker:
    """Puts the record's id and the time before each payload, and sends it under a new id.

    JetStream drops a second message with the same id, which would hide repeats from the checker.
    All topics share one route, so that the broker shows a key's order across topics.
    """

    def __init__(self, adapter: Any) -> None:
        self._adapter = adapter
        self.max_concurrency = getattr(adapter, "max_concurrency", None)

    async def publish(self, topic: str, payload: bytes, *, record: Delivery) -> None:
        stamp = STAMP.pack(record.id.bytes, time.time())
        await self._adapter.publish(ROUTE, stamp + payload, record=replace(record, id=uuid.uuid4()))


@asynccontextmanager
async def relay_job(
    dsn: str, broker_url: str, options: dict[str, Any], log: Path
) -> AsyncIterator[None]:
    layout = "%(asctime)s [%(process)d] %(name)s %(levelname)s %(message)s"
    logging.basicConfig(filename=log, level=logging.INFO, format=layout)
    async with (
        broker_from_url(broker_url) as adapter,
        Outbox(StampingBroker(adapter), dsn, **options),
    ):
        yield
