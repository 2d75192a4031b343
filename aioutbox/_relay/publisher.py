"""The workers that call `broker.publish`."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from itertools import chain
from time import monotonic

from anyio.abc import TaskGroup

from aioutbox._errors import TransientError
from aioutbox._relay.deadlines import Deadlines, Slot
from aioutbox._relay.failures import Failures, PublishTimeoutError
from aioutbox._relay.gates import Gates, TopicGate
from aioutbox._relay.holdings import Holdings
from aioutbox._relay.lanes import Lanes
from aioutbox._relay.ledger import Ledger
from aioutbox._relay.reporter import Reporter
from aioutbox._relay.settings import Settings
from aioutbox._relay.signal import ends_this_task
from aioutbox._store.leases import (
    CLAIM,
    KEY_HASH,
    PAYLOAD,
    SEQ,
    SIZE,
    TOPIC,
    Claimed,
    MalformedRowError,
    Returned,
    Row,
    delivery_of,
)

# Workers start publishes for this long in one turn of the event loop, then let the application run.
_SLICE = 0.002
_NO_SLICE = 0.0


class Publisher:
    def __init__(
        self,
        settings: Settings,
        holdings: Holdings,
        ledger: Ledger,
        reporter: Reporter,
        group: TaskGroup,
    ) -> None:
        self.lanes = Lanes(ledger)
        self.gates = Gates(settings)
        self.in_flight = 0
        self.after_slice: Callable[[bool], None] = lambda relieved: None
        """Told of progress, and whether a crowded topic can take rows again."""
        self._settings = settings
        self._holdings = holdings
        self._ledger = ledger
        self._group = group
        self._timed = bool(reporter.hooks) or reporter.debugging
        self._failures = Failures(settings, ledger, self.lanes, reporter)
        self._deadlines = Deadlines(settings.publish_timeout, reporter)
        self._loop = asyncio.get_running_loop()
        self._idle: list[asyncio.Future[None]] = []
        self._burst = 8
        self._slice_end = _NO_SLICE
        self._halted = False
        self._closed = False

    @property
    def unstarted(self) -> int:
        return self._holdings.rows - self._ledger.rows - self.in_flight

    @property
    def has_idle_slots(self) -> bool:
        """A row of another key and topic would start at once."""
        return (
            not self.lanes.ready
            and self.in_flight < self._settings.concurrency
            and self.gates.has_room_for_another_topic()
        )

    @property
    def latest_failure(self) -> str | None:
        return self._failures.latest

    def bytes_by_topic(self) -> Counter[str]:
        """Of the rows that are in flight or next in line."""
        sizes: Counter[str] = Counter()
        in_flight = (slot.row for slot in self._deadlines.slots if slot.row is not None)
        for row in chain(in_flight, *self._lines()):
            sizes[row[TOPIC]] += row[SIZE]
        return sizes

    def add(self, claimed: Claimed) -> None:
        for row in claimed.rows if claimed.probes else ():
            if row[SEQ] in claimed.probes:
                gate = self.gates.of_topic(row[TOPIC])
                gate.ailing = gate.probed = True
        self.lanes.add(claimed.rows)
        self._wake_workers()

    def halt(self) -> None:
        """Start nothing more, and give back what has not started."""
        self._halted = True
        self._wake_workers()

    def close(self) -> None:
        """Cancel the publishes in flight and give them back uncharged."""
        self._closed = True
        self._deadlines.close()
        self.halt()
        for slot in self._deadlines.slots:
            if slot.row is not None:
                slot.expire()
                self.lanes.give_back(Returned(slot.row, "due"), park_followers=False)
                slot.row = None

    async def _work(self, slot: Slot) -> None:
        """Runs once for each record, so it makes no call that it can do without."""
        ready, followers = self.lanes.ready, self.lanes.followers
        topics, leases, ledger = self.gates.topics, self._holdings.leases, self._ledger
        failure: BaseException | None
        slot.task = asyncio.current_task()
        now = self._open_slice()
        while True:
            if not ready or now > self._slice_end or self._halted:
                row = payload = failure = None  # An idle worker must not keep a payload alive.
                woken = self._loop.create_future()
                self._idle.append(woken)
                await woken
                now = self._open_slice()
                continue

            row = ready.popleft()
            if now > leases[row[CLAIM]].expires:
                self.lanes.give_back(Returned(row, "due"), park_followers=False)
                now = monotonic()
                continue
            gate = topics.get(row[TOPIC]) or self.gates.of_topic(row[TOPIC])
            broker = gate.broker
            if (broker.busy >= broker.share or gate.halted) and gate.room <= 0:
                full = gate if gate.halted or broker.room > 0 else broker
                full.waiting.append(row)
                self.gates.congested.add(full)
                continue

            gate.busy += 1
            broker.busy += 1
            self.in_flight += 1
            slot.row = row
            slot.started = started = now
            slot.timeout = timeout = asyncio.timeout(None)
            failure = None
            try:
                if (payload := row[PAYLOAD]) is None:
                    raise MalformedRowError("It has a row in queue but none in log.")
                async with timeout:
                    if broker.takes_record:
                        await broker.publish(gate.name, payload, record=delivery_of(row))
                    else:
                        await broker.publish(gate.name, payload)
            except BaseException as error:
                if ends_this_task(error):
                    raise
                failure = error
            if self._closed:
                return
            slot.row = None
            gate.busy -= 1
            broker.busy -= 1
            self.in_flight -= 1
            now = monotonic() if self._slice_end else self._open_slice()

            # A publish that swallowed its cancellation and returned has acknowledged nothing.
            if failure is not None or timeout.expired():
                self._failures.failed(row, gate, self._as_error(failure, timeout), started, now)
                now = monotonic()
                continue
            ledger.open.done.append(row)
            if self._timed:
                ledger.open.starts.append(started)
                ledger.open.ends.append(now)
            gate.ok_at = broker.ok_at = now
            broker.ok_started = started
            if gate.ailing or broker.failures or broker.limit < broker.widest:
                self._recover(gate, now - started)

            # The freed slot goes to the older of the key's next row and the next in line.
            line = broker.waiting or gate.waiting or ready
            if (key := row[KEY_HASH]) is not None:
                if not (lane := followers[key]):
                    del followers[key]
                elif line and line[0][SEQ] < lane[0][SEQ]:
                    line.append(lane.popleft())
                else:
                    ready.appendleft(lane.popleft())
                    continue
            if line is not ready:
                ready.appendleft(line.popleft())

    def _as_error(self, failure: BaseException | None, timeout: asyncio.Timeout) -> Exception:
        if timeout.expired():
            return PublishTimeoutError(
                f"The broker did not acknowledge within {self._settings.publish_timeout:g} s."
            )
        if isinstance(failure, Exception):
            return failure
        return TransientError(f"The broker raised {type(failure).__name__}.")

    def _recover(self, gate: TopicGate, duration: float) -> None:
        gate.broker.failures = 0
        if gate.broker.limit < gate.broker.widest:
            gate.broker.answered(duration / self._settings.publish_timeout)
        if gate.ailing:
            self._failures.succeeded(gate)

    def _open_slice(self) -> float:
        now = monotonic()
        if not self._slice_end:
            self._slice_end = now + _SLICE
            self._loop.call_soon(self._close_slice)
        return now

    def _close_slice(self) -> None:
        """Runs on the loop's turn after any worker ran, and does what they left to be done once."""
        slice_end, self._slice_end = self._slice_end, _NO_SLICE
        if self._closed:
            return
        if self.in_flight:
            self._deadlines.watch(slice_end - _SLICE)
        if self._failures.halted and (down := self._failures.topics_gone_down()):
            self._give_back_unstarted(down.__contains__)
        relieved = bool(self.gates.congested) and self.gates.admit(self.lanes.ready)
        # A broker that never waits needs one worker; more would wake only to find the slice used.
        used_up = monotonic() > slice_end
        self._burst = max(1, self._burst // 2) if used_up else min(128, 2 * self._burst)
        self._wake_workers()
        self.after_slice(relieved)

    def _wake_workers(self) -> None:
        if self._halted:
            self._give_back_unstarted(lambda topic: True)
        slots = self._deadlines.slots
        for _ in range(min(len(self.lanes.ready), self._burst)):
            if self._idle:
                if not (woken := self._idle.pop()).cancelled():
                    woken.set_result(None)
            elif len(slots) < self._settings.concurrency:
                slots.append(Slot())
                self._group.start_soon(self._work, slots[-1], name="aioutbox publish")

    def _lines(self) -> list[deque[Row]]:
        return [self.lanes.ready, *(gate.waiting for gate in self.gates.congested)]

    def _give_back_unstarted(self, of_topic: Callable[[str], bool]) -> None:
        for line in self._lines():
            for _ in range(len(line)):
                row = line.popleft()
                if of_topic(row[TOPIC]):
                    self.lanes.give_back(Returned(row, "due"), park_followers=not self._halted)
                else:
                    line.append(row)
