"""When the loop goes round again: for a relay that keeps running, and for a drain."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from math import inf
from time import monotonic

from aioutbox._relay.reporter import Reporter
from aioutbox._relay.scheduler.scheduler import Scheduler
from aioutbox._relay.waker import Waker
from aioutbox._store.rows import Claimed, Line
from aioutbox.events import Idle

# The least time between rounds that find little. It gathers a stream of commits into batches.
_GAP = 0.007
# Most of a small claim's cost is fixed. So if a relay keeps up with a heavy stream, it waits this
# much for each row of its last claim, up to a limit. Below 2,000 rows a second, _GAP is the longer.
_GAP_FOR_A_ROW = 0.0005
_LONGEST_GAP = 0.025
# A relay that must poll does so ever more slowly, down to these: with a listener, and without.
_LONGEST_POLL = 0.1
_LONGEST_DEAF_POLL = 0.5
# A few acknowledgements wait this long for a claim that will take them along.
_LINGER = 0.25


@dataclass(slots=True)
class Round:
    began: float
    was_armed: bool
    """Writers were already sending NOTIFY when it began."""
    held_rows: bool
    answer: Claimed | None = None
    got_on: bool = False
    """It leased, parked or passed something, so polling starts again at its quickest."""
    has_more: bool = False
    """The next round should follow without a gap."""


class Pacing(ABC):
    def __init__(self, scheduler: Scheduler, waker: Waker) -> None:
        self.finished = False
        """Nothing more is claimed, and outcomes are settled at once."""
        self._scheduler = scheduler
        self._waker = waker

    def finish(self) -> None:
        self.finished = True
        self.wake()

    def wake(self) -> None:
        self._waker.work.set()

    def after_publishes(self) -> None:
        if self.finished or self._scheduler.waiting_flows or not self._scheduler.outcomes_can_wait:
            self.wake()

    def begin(self) -> Round:
        self._waker.work.clear()
        return Round(monotonic(), self._waker.armed, self._scheduler.holds_rows)

    async def wait_for_news(self) -> None:
        await self._waker.work.wait_up_to(_LINGER)

    @abstractmethod
    async def wait(self, last: Round) -> None:
        """Returns when the next round should begin."""


class RelayPacing(Pacing):
    def __init__(self, scheduler: Scheduler, waker: Waker, reporter: Reporter, tick: float) -> None:
        super().__init__(scheduler, waker)
        self._reporter = reporter
        self._tick = tick
        self._top = -1
        self._written_at = self._got_on_at = monotonic()

    async def wait(self, last: Round) -> None:
        scheduler, waker, answer = self._scheduler, self._waker, last.answer
        assert answer is not None
        if last.got_on:
            self._got_on_at = last.began
        if answer.top != self._top:
            self._top, self._written_at = answer.top, last.began
        if last.has_more or self.finished:
            return
        await asyncio.sleep(0)  # The workers start what they can.
        now = monotonic()
        if now - self._written_at > 5 * _GAP:
            waker.ask_for_gate()
        # Sleep only if writers were already sending NOTIFY when the last claim began. Otherwise we
        # could miss a commit. The end of a lock sends none, so rows that wait are polled for.
        next_time = min(inf if answer.due_in is None else answer.due_in, answer.expires_in)
        has_work = scheduler.waiting_flows or answer.has_rechecks or next_time <= 0
        is_asleep = last.was_armed and waker.armed and not has_work
        if is_asleep:
            until = now + self._tick
        else:
            longest = _LONGEST_POLL if has_work or waker.mode == "listening" else _LONGEST_DEAF_POLL
            until = last.began + min((now - self._got_on_at) / 4, longest, self._tick / 5)
        if scheduler.holds_rows:
            until = min(until, now + _LINGER)
        elif self._reporter.hooks and not waker.work.is_set():
            self._reporter.emit(Idle(is_asleep))
        until = min(until, now + next_time if next_time > 0 else inf, scheduler.next_rest_end(now))
        gathering = 0 if has_work else min(_GAP_FOR_A_ROW * len(answer.rows), _LONGEST_GAP)
        # The gap comes first. Under a steady load nothing is then left to wait for, which saves
        # the process a second waking.
        await asyncio.sleep(last.began + min(max(_GAP, gathering), self._tick) - now)
        await waker.work.wait_up_to(until - monotonic())


class DrainPacing(Pacing):
    """Finishes when a claim finds nothing, and nothing that it waits for is on its way."""

    def __init__(
        self,
        scheduler: Scheduler,
        waker: Waker,
        more_may_come: Callable[[Round], Awaitable[bool]],
    ) -> None:
        super().__init__(scheduler, waker)
        self._more_may_come = more_may_come
        self._last_lines: list[Line] = []
        self._was_paced = False
        """Rows waited for a rate limit when the round began, so its claim did not ask for them."""

    def begin(self) -> Round:
        this_round = super().begin()
        self._was_paced = self._scheduler.is_paced(this_round.began)
        return this_round

    def after_publishes(self) -> None:
        self.wake()

    async def wait(self, last: Round) -> None:
        scheduler, answer = self._scheduler, last.answer
        assert answer is not None
        # Lines that stay as they were are locked by another transaction.
        lines_moved = answer.lines not in ([], self._last_lines)
        self._last_lines = answer.lines
        if last.has_more or self.finished:
            return
        if scheduler.holds_rows:
            await self._waker.work.wait_up_to(_LONGEST_POLL)
        elif scheduler.is_paced(last.began):
            await self._waker.work.wait_up_to(scheduler.next_rest_end(last.began) - monotonic())
        elif answer.blocked or self._was_paced:
            await asyncio.sleep(_GAP)
        elif not (last.got_on or last.held_rows or lines_moved or await self._more_may_come(last)):
            self.finish()
