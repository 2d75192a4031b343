"""The loop that claims, and how long it rests in between."""

import asyncio
from collections.abc import Awaitable, Callable
from math import inf
from time import monotonic

from aioutbox._relay.expiry import Expiry
from aioutbox._relay.lease import Lease
from aioutbox._relay.reporter import Reporter
from aioutbox._relay.scheduler import Scheduler
from aioutbox._relay.settings import Settings
from aioutbox._relay.settler import Settler
from aioutbox._relay.signal import Signal
from aioutbox._relay.waker import Waker
from aioutbox._store.relay import RelayStore
from aioutbox._store.rows import Claimed, Demand, Line, Outcomes
from aioutbox.events import Claimed as ClaimedEvent
from aioutbox.events import Idle

Drain = Callable[[int, float], Awaitable[bool]]
"""Asked when a drain finds nothing: was a record up to this seq delivered elsewhere since then?"""

# The least time between claims. It gathers a stream of commits into batches.
_GAP = 0.007
# A relay that finds nothing polls ever more slowly, down to these: with a listener, and without.
# The first is also how soon a relay with rows in hand hears of another's throttle.
_LONGEST_POLL = 0.1
_LONGEST_DEAF_POLL = 0.5
# A claim can find any number of lines. The event loop gets a turn after this many.
_LINES_AT_ONCE = 1000
_MOST_ABOVE_FLOOR = 10_000


class Claimer:
    def __init__(
        self,
        settings: Settings,
        store: RelayStore,
        scheduler: Scheduler,
        lease: Lease,
        settler: Settler,
        expiry: Expiry,
        waker: Waker,
        reporter: Reporter,
        after_claim: Callable[[], None],
        drain: Drain | None,
    ) -> None:
        self.finished = False
        self.floor_lags = Signal()
        self.backfilling = Signal()
        self._settings = settings
        self._store = store
        self._scheduler = scheduler
        self._lease = lease
        self._settler = settler
        self._expiry = expiry
        self._waker = waker
        self._reporter = reporter
        self._after_claim = after_claim
        self._drain = drain
        self._asleep: bool | None = None
        self._top = -1
        self._written_at = self._found_at = monotonic()
        self._misses = self._above_floor = 0
        self._last_lines: list[Line] | None = None

    def finish(self) -> None:
        self.finished = True
        self._waker.work.set()

    def announce_idle(self) -> None:
        idle = self._asleep is not None and not self._scheduler.ledger.claims
        if idle and self._reporter.hooks and not self._waker.work.is_set():
            self._reporter.emit(Idle(bool(self._asleep)))

    async def step(self) -> None:
        await self._lease.held()
        # Claims that cannot be settled would only repeat.
        await self._settler.working()
        if self.finished:
            return
        was_armed, was_empty = self._waker.armed, not self._scheduler.ledger.claims
        self._asleep = None
        self._waker.work.clear()
        requested_at, floor = monotonic(), self._store.bookmark.floor
        demand = self._scheduler.demand(requested_at)
        waiting = self._scheduler.waiting_flows
        claimed = await self._claim(demand)
        self._reporter.succeeded("claim")
        if claimed.rows or claimed.stirred:
            self._found_at, self._misses = requested_at, 0
        elif was_armed:
            self._misses += 1
        self._watch_floor(claimed, floor)
        if claimed.top != self._top:
            self._top, self._written_at = claimed.top, requested_at
        if self.finished or self._has_more(demand, claimed, waiting):
            return
        if self._drain is None:
            await self._rest(claimed, was_armed, requested_at)
        elif self._scheduler.ledger.claims:
            await self._waker.work.wait_up_to(_LONGEST_POLL)
        elif await self._expiry.end_batch():
            return
        elif claimed.early:
            await asyncio.sleep(_GAP)
        elif was_empty and claimed.lines in ([], self._last_lines):
            # Lines that stay as they were are locked by another transaction.
            done = not await self._drain(self._store.last_seq, requested_at)
            self.finished = self.finished or done
        self._last_lines = claimed.lines

    async def _claim(self, demand: Demand) -> Claimed:
        scheduler = self._scheduler
        acknowledged = self._settler.hand_over()
        try:
            with self._lease.claiming(demand.token):
                async with self._waker.connected() as run:
                    # Lifetimes count down from here, so the wait for a connection shortens none.
                    sent_at = monotonic()
                    claimed, settled = await self._store.claim(
                        run, demand, len(scheduler.flows.by_name), acknowledged or Outcomes()
                    )
                scheduler.add(demand, claimed, sent_at, monotonic())
        except BaseException:
            if acknowledged:
                self._settler.take_back()
            raise
        finally:
            self._after_claim()
        for start in range(0, len(claimed.lines), _LINES_AT_ONCE):
            if start:
                await asyncio.sleep(0)
            scheduler.found(claimed.lines[start : start + _LINES_AT_ONCE], monotonic())
        to_park = scheduler.end_claim(demand, claimed, monotonic())
        if acknowledged:
            self._settler.settled(settled)
        if claimed.rows:
            self._reporter.debug("Claimed %d records", len(claimed.rows))
            self._reporter.emit(ClaimedEvent(len(claimed.rows)))
        self._expiry.next_in(claimed.expires_in)
        stirred = claimed.stirred
        if claimed.backfilling:
            self.backfilling.set()
            if self._drain is not None:
                # A drain must not end while its records are on their way.
                async with self._waker.connected() as run:
                    stirred = await self._store.step_backfill(run) is not False or stirred
        if to_park or claimed.locked_out:
            async with self._waker.connected() as run:
                stirred = await self._store.park(run, to_park) or stirred
        return claimed if stirred == claimed.stirred else claimed._replace(stirred=True)

    def _watch_floor(self, claimed: Claimed, old_floor: int) -> None:
        """Order checks step over the keyed rows that were delivered above the floor."""
        if claimed.rows and claimed.rows[-1].key_hash is not None:
            risen = self._store.bookmark.floor - old_floor
            self._above_floor = max(0, self._above_floor + len(claimed.rows) - risen)
            if self._above_floor > _MOST_ABOVE_FLOOR:
                self._above_floor = 0
                self.floor_lags.set()

    def _has_more(self, demand: Demand, claimed: Claimed, were_waiting: int) -> bool:
        """Whether to claim again without the usual gap."""
        if claimed.stirred or 2 * len(claimed.rows) >= self._settings.batch_size:
            return True
        # A flow that was only found. Those that were waiting, and not asked for, have no room.
        asked = demand.lines or demand.quota_of_new
        return not asked and self._scheduler.waiting_flows > were_waiting

    async def _rest(self, claimed: Claimed, was_armed: bool, requested_at: float) -> None:
        scheduler, waker, tick = self._scheduler, self._waker, self._settings.tick
        await asyncio.sleep(0)  # The workers start what they can.
        now = monotonic()
        if now - self._written_at > 5 * _GAP:
            waker.ask_for_gate()
        # Only a claim that began behind the gate has seen every commit that did not notify.
        busy = scheduler.unstarted or scheduler.waiting_flows or claimed.locked_out
        self._asleep = was_armed and waker.armed and not busy
        longest = _LONGEST_POLL if waker.mode == "listening" or busy else _LONGEST_DEAF_POLL
        poll = min((now - self._found_at) / 4, longest, tick / 5)
        if was_armed and waker.armed and not scheduler.waiting_flows:
            poll = _LONGEST_POLL
        due_in = inf if claimed.due_in is None else claimed.due_in
        if due_in < 0:  # It fell due during the claim, or is locked, as by an open cancel.
            due_in = min(-due_in, _LONGEST_POLL)
        wait = min(tick if self._asleep else poll, due_in, scheduler.flows.next_rest_end - now)
        self.announce_idle()
        # Relays that keep waking for nothing hold off, so that many do not all race.
        gap = min(_GAP * 2 ** min(max(self._misses - 3, 0), 4), tick, max(wait, _GAP))
        if wait > gap:
            await waker.work.wait_up_to(wait - (now - requested_at if wait is poll else 0))
        if (too_soon := requested_at + gap - monotonic()) > 0:
            await asyncio.sleep(too_soon)
