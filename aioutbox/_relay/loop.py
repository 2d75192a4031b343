"""The one loop that talks to the database about rows: settle, claim, park, expire, wait."""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Protocol

from anyio.abc import TaskGroup

from aioutbox._relay.announce import announce
from aioutbox._relay.lease import Lease
from aioutbox._relay.pacing import Pacing, Round
from aioutbox._relay.reporter import Reporter
from aioutbox._relay.scheduler.ledger import Batch, bytes_of
from aioutbox._relay.scheduler.scheduler import Scheduler
from aioutbox._relay.waker import Waker
from aioutbox._store.relay import RelayStore, Runner
from aioutbox._store.rows import Claimed, Outcomes, Parking, Settled
from aioutbox.events import Claimed as ClaimedEvent
from aioutbox.events import Expired


class Listener(Protocol):
    def after_claim(self, answer: Claimed | None) -> None: ...

    def after_settle(self, batch: Batch) -> None: ...


class Loop:
    def __init__(
        self,
        store: RelayStore,
        scheduler: Scheduler,
        lease: Lease,
        waker: Waker,
        pacing: Pacing,
        reporter: Reporter,
        listener: Listener,
        group: TaskGroup,
        run_aside: Runner,
    ) -> None:
        """`run_aside` uses another connection than the loop's, if there is one."""
        self._store = store
        self._scheduler = scheduler
        self._lease = lease
        self._waker = waker
        self._pacing = pacing
        self._reporter = reporter
        self._listener = listener
        self._group = group
        self._run_aside = run_aside
        self._nothing_aside = asyncio.Event()
        self._nothing_aside.set()

    async def step(self) -> None:
        """One round. If the settle fails nothing is claimed, since that would only repeat."""
        await self._nothing_aside.wait()
        scheduler, this_round = self._scheduler, self._pacing.begin()
        batch_along = None
        if not scheduler.has_outcomes:
            if not self._may_claim():
                await self._pacing.wait_for_news()
                return
        elif not (self._may_claim() and scheduler.claim_can_pass_outcomes):
            with self._reporter.watching("settle"):
                async with self._waker.connected() as run:
                    batch = scheduler.outcomes()
                    settled = await self._store.settle(run, batch)
            self._end_settle(batch, settled)
            if not self._may_claim():
                return
        elif scheduler.outcomes_can_wait:
            batch_along = scheduler.outcomes()
        else:
            self._nothing_aside.clear()
            self._group.start_soon(self._settle_aside, scheduler.outcomes(), name="aioutbox settle")
        with self._reporter.watching("claim"):
            await self._claim(this_round, batch_along)
        await self._pacing.wait(this_round)

    async def _settle_aside(self, batch: Batch) -> None:
        """Settle many acknowledgements during the claim. After an error the next round does it."""
        with suppress(Exception), self._reporter.watching("settle"):
            self._end_settle(batch, await self._store.settle(self._run_aside, batch))
        self._nothing_aside.set()
        self._pacing.wake()

    def _may_claim(self) -> bool:
        return self._lease.is_held and not self._pacing.finished

    async def _claim(self, this_round: Round, batch: Batch | None) -> None:
        scheduler, store = self._scheduler, self._store
        demand, were_waiting = scheduler.demand(monotonic()), scheduler.waiting_flows
        try:
            async with self._waker.connected() as run:
                # Lifetimes count down from here, so the wait for a connection shortens none.
                sent_at = monotonic()
                answer, settled = await store.claim(run, demand, batch or Outcomes())
        except BaseException:
            scheduler.claim_failed()
            self._lease.doubt()
            self._listener.after_claim(None)
            raise
        parking = scheduler.claimed(demand, answer, sent_at, monotonic())
        if batch is not None:
            self._end_settle(batch, settled)
        self._listener.after_claim(answer)
        if answer.rows:
            self._reporter.debug("Claimed %d records", len(answer.rows))
            self._reporter.emit(ClaimedEvent(len(answer.rows)))
        for lines in answer.more_lines:
            await asyncio.sleep(0)
            scheduler.found(lines, monotonic())

        tidied = await self._tidy(answer, parking)
        this_round.answer = answer
        this_round.got_on = bool(
            answer.rows_met or tidied or scheduler.waiting_flows < were_waiting
        )
        # After a claim that was half full, more is likely to wait.
        this_round.has_more = (
            answer.may_find_more
            or 2 * len(answer.rows) >= demand.rows
            or 2 * bytes_of(answer.rows) >= demand.enough_bytes
            # The claim could serve nothing, but it found flows.
            or (not any(demand.lane_rows) and scheduler.waiting_flows > were_waiting)
        )

    async def _tidy(self, answer: Claimed, parking: Parking) -> bool:
        """Park blocked rows and end expired ones. True if that changed anything."""
        changed = False
        if parking.old or parking.stuck or answer.has_rechecks:
            async with self._waker.connected() as run:
                changed = await self._store.park(run, parking)
        if answer.expires_in <= 0:
            async with self._waker.connected() as run:
                for flow in await self._store.expire(run):
                    self._reporter.expired(Expired(*flow))
                    changed = True
        return changed

    def _end_settle(self, batch: Batch, settled: Settled) -> None:
        # A batch whose own settle failed may have gone along with a claim.
        self._reporter.succeeded("settle")
        try:
            announce(batch, settled, self._reporter)
        finally:
            self._scheduler.settled()
            self._listener.after_settle(batch)
