"""Runs a coroutine until it ends, or the process is told to stop."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from signal import SIGINT, SIGTERM
from typing import Any

import anyio


def run_until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """SIGTERM or Ctrl-C cancels `work` and lets it clean up. Each further Ctrl-C skips a wait."""
    asyncio.run(_supervise(work))


async def _supervise(work: Coroutine[Any, Any, None]) -> None:
    with anyio.open_signal_receiver(SIGINT, SIGTERM) as signals:
        # We cancel a task, because a cancel scope would also cancel each await of the clean-up.
        task = asyncio.create_task(work)
        receiver = asyncio.create_task(_cancel_on(signals, task))
        await asyncio.wait([task])
        receiver.cancel()
    if not task.cancelled():
        task.result()


async def _cancel_on(signals: AsyncIterator[int], task: asyncio.Task[None]) -> None:
    await anext(signals)
    task.cancel()
    async for number in signals:
        # SIGTERM often comes twice: to the process group, and again from a wrapper.
        if number == SIGINT:
            task.cancel()
