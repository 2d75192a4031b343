"""Tells the log, the hooks and `health()` what happens. Nothing that they raise gets out."""

import asyncio
import inspect
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from time import monotonic
from typing import Any, TypeAlias

from aioutbox._redact import describe
from aioutbox._relay.signal import Signal, ends_this_task
from aioutbox._topics import DEFAULT_SUBSCRIPTION
from aioutbox.events import Event, Expired, Hook, Trouble

Logger: TypeAlias = logging.Logger | logging.LoggerAdapter[Any]

_HOOK_TIMEOUT = 5.0
# What the events that wait for async hooks may keep alive, and the least that each counts for.
_QUEUE_BYTES = 64 * 1024 * 1024
_EVENT_BYTES = 4096
# A failure that is never retried, such as a hook's, has no success to clear it. So it stays in
# health for this long, and its repeats are not logged meanwhile.
_MISHAP_SECONDS = 60.0
_QUIET_SECONDS = 10.0
_MOST_KINDS = 10


class Reporter:
    def __init__(
        self,
        logger: Logger,
        hooks: Sequence[Hook],
        publish_failed: Callable[[Exception], None],
        *,
        debug: bool,
        subscription: str = DEFAULT_SUBSCRIPTION,
    ) -> None:
        self.hooks = hooks
        self.publish_failed = publish_failed
        """Is given each error that a publish raises, as it was raised."""
        self.debugging = debug
        self.troubles: dict[str, str] = {}
        """The parts of the relay whose last step failed, and why."""
        self.hook_task: asyncio.Task[Any] | None = None
        self.ends_relay: Callable[[BaseException], bool] = lambda _: False
        """Sees each failure of a part first. If it ends the relay, it reports that itself."""
        self._logger = logger
        self._subscription = None if subscription == DEFAULT_SUBSCRIPTION else subscription
        self._warned_at: dict[Hashable, float] = {}
        self._mishaps: dict[str, tuple[float, str]] = {}
        self._awaited: deque[tuple[Awaitable[object], int]] = deque()
        self._awaited_bytes = 0
        self._queued = Signal()
        self._progress = Signal()

    def log(self, level: int, message: str, *args: object) -> None:
        if self._subscription:
            message = f"[{self._subscription}] {message}"
        try:
            self._logger.log(level, message, *args)
        except Exception as error:
            self._mishaps["the logger"] = (monotonic(), describe(error))

    def warn_now_and_then(self, kind: Hashable, message: str, *args: object) -> None:
        """For what may happen to thousands of records at once. The first of a kind is logged."""
        now = monotonic()
        recent = {each: at for each, at in self._warned_at.items() if at > now - _QUIET_SECONDS}
        if kind in recent or len(recent) >= _MOST_KINDS:
            self.debug(message, *args)
        else:
            self._warned_at = recent | {kind: now}
            self.log(logging.WARNING, message, *args)

    def debug(self, message: str, *args: object) -> None:
        if self.debugging:
            self.log(logging.DEBUG, message, *args)

    def emit(self, event: Event, size: int = 0) -> None:
        if self._subscription and self.hooks:
            event = replace(event, subscription=self._subscription)
        for hook in self.hooks:
            try:
                result = hook(event)
                if result is not None and inspect.isawaitable(result):
                    self._queue(result, size + _EVENT_BYTES)
            except (Exception, asyncio.CancelledError, SystemExit) as error:
                self.mishap("a hook", describe(error))

    def expired(self, event: Expired) -> None:
        self.warn_now_and_then(
            "expired", "%d records of topic %r expired unsent", event.count, event.topic
        )
        self.emit(event)

    @contextmanager
    def watching(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failed(part, error)
            raise
        self.succeeded(part)

    def failed(self, part: str, error: BaseException) -> None:
        if self.ends_relay(error):
            return
        text = describe(error)
        if self.troubles.get(part) != text:
            self.log(logging.WARNING, "The relay's %s failed and will be retried: %s", part, text)
        self.troubles[part] = text
        self.emit(Trouble(part, text))

    def succeeded(self, part: str) -> None:
        if self.troubles.pop(part, None) is not None:
            self.log(logging.INFO, "The relay's %s works again", part)

    def mishap(self, culprit: str, text: str) -> None:
        """Report a failure of something that is not retried, such as a hook."""
        if culprit not in self.recent_mishaps():
            self._mishaps[culprit] = (monotonic(), text)
            self.log(logging.ERROR, "Delivery goes on, but %s failed: %s", culprit, text)

    def recent_mishaps(self) -> dict[str, str]:
        since = monotonic() - _MISHAP_SECONDS
        return {who: text for who, (at, text) in self._mishaps.items() if at > since}

    async def run_async_hooks(self) -> None:
        self.hook_task = asyncio.current_task()
        while True:
            await self._queued.wait_until(lambda: self._awaited, 3600)
            while self._awaited:
                call, size = self._awaited[0]
                try:
                    async with asyncio.timeout(_HOOK_TIMEOUT):
                        await call
                except BaseException as error:
                    if ends_this_task(error):
                        raise
                    self.mishap("a hook", describe(error))
                self._awaited.popleft()
                self._awaited_bytes -= size
                self._progress.set()

    def drop_queued(self) -> None:
        while self._awaited:
            _discard(self._awaited.pop()[0])
        self._awaited_bytes = 0

    async def flush(self, seconds: float) -> None:
        await self._progress.wait_until(lambda: not self._awaited, seconds)

    def _queue(self, call: Awaitable[object], size: int) -> None:
        if self._awaited_bytes > _QUEUE_BYTES:
            _discard(call)
            self.mishap("a hook", "an async hook is too slow, so events were dropped")
            return
        self._awaited.append((call, size))
        self._awaited_bytes += size
        self._queued.set()


def _discard(call: Awaitable[object]) -> None:
    if inspect.iscoroutine(call):
        call.close()
