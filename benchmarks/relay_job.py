"""What a relay's process runs, and what it can measure about itself."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import psutil

from benchmarks.contenders import Contender
from benchmarks.sinks import OpenBroker
from benchmarks.workload import Workload

Sampler = Callable[[], Awaitable[float]]


async def loop_lag() -> float:
    """How late the event loop runs a timer, in seconds."""
    due = time.monotonic() + 0.001
    await asyncio.sleep(0.001)
    return time.monotonic() - due


async def resident_bytes() -> float:
    await asyncio.sleep(0.05)
    return float(psutil.Process().memory_info().rss)


@asynccontextmanager
async def relay_job(
    contender: Contender,
    dsn: str,
    open_broker: OpenBroker,
    workload: Workload,
    sampler: Sampler | None = None,
) -> AsyncIterator[list[float]]:
    async def keep_sampling() -> None:
        while sampler:
            samples.append(await sampler())

    samples: list[float] = []
    logging.disable(logging.WARNING)  # Nobody pays for logging the failures that a run injects.
    async with open_broker() as broker, contender.relay(dsn, broker, workload):
        sampling = asyncio.create_task(keep_sampling())
        yield samples
        if sampler:
            samples.append(await sampler())
        sampling.cancel()
