"""Runs a coroutine until it ends, or the process is told to stop."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any


def run_until_signalled(work: Coroutine[Any, Any, None]) -> bool:
    """SIGTERM or Ctrl-C cancels `work` and lets it clean up. True if that is how it ended."""
    signalled = False

    async def supervise() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work)

        def stop(*_: object) -> None:
            nonlocal signalled
            signalled = True
            loop.call_soon_threadsafe(task.cancel)

        usual = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            await task
        except asyncio.CancelledError:
            if not signalled:
                raise
        finally:
            for number, handler in usual.items():
                signal.signal(number, handler)

    asyncio.run(supervise())
    return signalled
