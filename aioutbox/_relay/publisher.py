"""The workers that call the broker."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from anyio.abc import TaskGroup

from aioutbox._errors import Discard, PermanentError, TransientError
from aioutbox._relay.reporter import Reporter
from aioutbox._relay.scheduler.failures import ExpiredError, NotSentError, PublishTimeoutError
from aioutbox._relay.scheduler.flow import Call
from aioutbox._relay.scheduler.scheduler import Results, Scheduler
from aioutbox._relay.signal import ends_this_task
from aioutbox._store.rows import MalformedRowError, Row, delivery_of

# Workers start calls for this long in one turn of the event loop, then let the application run.
_SLICE = 0.002
# A call that goes on this long after its timeout is cancelled again.
_CANCEL_AGAIN = 1.0
_NOT_SENT, _EXPIRED = NotSentError(), ExpiredError()


@dataclass(slots=True)
class _Worker:
    task: asyncio.Task[Any] | None = None
    call: Call | None = None
    timeout: asyncio.Timeout | None = None
    overdue: asyncio.Timeout | None = None
    """Its timeout, if that had expired at the last look."""


class Publisher:
    def __init__(
        self,
        scheduler: Scheduler,
        concurrency: int,
        group: TaskGroup,
        reporter: Reporter,
        put_on_trial: Callable[[int | None], Awaitable[None]],
        after_slice: Callable[[], None],
    ) -> None:
        self._scheduler = scheduler
        self._concurrency = concurrency
        self._group = group
        self._reporter = reporter
        self._put_on_trial = put_on_trial
        self._after_slice = after_slice
        self._loop = asyncio.get_running_loop()
        self._workers: list[_Worker] = []
        self._idle: list[asyncio.Future[None]] = []
        self._slice_end = 0.0
        self._started_in_slice = 0
        self._exhausted = False
        self._watch: asyncio.TimerHandle | None = None
        self._closed = False

    def wake(self, count: int = 1) -> None:
        """Call this when the scheduler may have calls to start."""
        for _ in range(min(count, self._scheduler.unstarted)):
            if self._idle:
                if not (woken := self._idle.pop()).cancelled():
                    woken.set_result(None)
            elif not self._closed and len(self._workers) <= self._concurrency:
                # With every slot taken, one more worker can still give back a resting flow's rows.
                self._workers.append(_Worker())
                self._group.start_soon(self._work, self._workers[-1], name="aioutbox publish")

    def close(self) -> None:
        """Cancel the calls in flight, and give their rows back uncharged."""
        self._closed = True
        if self._watch is not None:
            self._watch.cancel()
        for worker in self._workers:
            if (call := worker.call) is not None:
                worker.call = None
                self._scheduler.finished(call, _results_so_far(call), monotonic())
                if worker.timeout is not None and not worker.timeout.expired():
                    worker.timeout.reschedule(0)

    async def _work(self, worker: _Worker) -> None:
        scheduler = self._scheduler
        worker.task = asyncio.current_task()
        while True:
            now = self._now()
            while now < self._slice_end:
                call = worker.call = scheduler.next_call(now)
                self._exhausted = call is None
                if call is None:
                    break
                self._started_in_slice += 1
                if call.alone or call.has_expired_rows:
                    results = await self._publish_with_care(worker, call)
                else:
                    results = await self._publish(worker, call)
                if self._closed:
                    return
                worker.call = None
                if results is not None:
                    self._report_errors(results)
                now = monotonic() if self._slice_end else self._now()
                scheduler.finished(call, results, now)
                self._exhausted = False
            call = results = None  # An idle worker must not keep a payload alive.
            self._idle.append(woken := self._loop.create_future())
            await woken

    async def _publish(self, worker: _Worker, call: Call) -> Results:
        broker, topic, rows = call.flow.lane.link.broker, call.flow.topic, call.rows
        results: Any = None
        timeout = asyncio.timeout(call.timeout)
        try:
            async with timeout:
                worker.timeout = timeout
                if broker.publish_many is not None:
                    payloads = list(map(_payload_of, rows))
                    if broker.takes_records:
                        records = list(map(delivery_of, rows))
                        results = await broker.publish_many(topic, payloads, records=records)
                    else:
                        results = await broker.publish_many(topic, payloads)
                elif broker.takes_record:
                    await broker.publish(topic, _payload_of(rows[0]), record=delivery_of(rows[0]))
                else:
                    await broker.publish(topic, _payload_of(rows[0]))
        except BaseException as raised:
            if ends_this_task(raised):
                raise
            error = _as_error(raised, timeout, call)
        else:
            # A call that swallowed its cancellation and returned has acknowledged nothing.
            if timeout.expired():
                error = _as_error(None, timeout, call)
            elif results is None or _are_outcomes(results, len(rows)):
                return results  # type: ignore[no-any-return]
            else:
                error = TransientError(
                    f"publish_many returned neither None nor {len(rows)} outcomes, each None or "
                    "an exception, so nothing counts as acknowledged."
                )
        finally:
            worker.timeout = None
        if isinstance(error, PermanentError | Discard) and len(rows) > 1:
            return await self._publish_singly(worker, call)
        return [error] * len(rows)

    async def _publish_singly(self, worker: _Worker, call: Call) -> Results:
        """Finds the records at fault. It stops at an error that is the destination's."""
        results = call.one_by_one
        stopped_keys: set[int] = set()
        for row in call.rows:
            if row.key_hash in stopped_keys:
                continue
            error = (await self._publish_what_may_start(worker, call, [row]))[0]
            # The refused batch held this row, so it is given back as tried even if it has expired.
            results[row.seq] = _NOT_SENT if error is _EXPIRED else error
            if isinstance(error, PermanentError | ExpiredError) and row.key_hash is not None:
                stopped_keys.add(row.key_hash)
            elif not isinstance(error, PermanentError | Discard | ExpiredError | None):
                break
        return _results_so_far(call)

    async def _publish_with_care(self, worker: _Worker, call: Call) -> Results:
        if not call.alone:
            return await self._publish_what_may_start(worker, call, call.rows)
        # The database is told first, because a process that dies cannot say what killed it.
        await self._put_on_trial(call.rows[0].seq)
        results = await self._publish_what_may_start(worker, call, call.rows)
        await self._put_on_trial(None)
        return results

    async def _publish_what_may_start(
        self, worker: _Worker, call: Call, rows: list[Row]
    ) -> list[Exception | None]:
        now = monotonic()
        if self._closed or not self._scheduler.has_lease(now):
            return [_NOT_SENT] * len(rows)
        expired: list[bool] = []
        waiting_keys: set[int] = set()
        for row in rows:
            expired.append(row.key_hash in waiting_keys or self._scheduler.has_expired(row, now))
            # Our countdown runs early, so the row is given back and may be published after all.
            # Until then the later rows of its key must wait.
            if expired[-1] and row.key_hash is not None and not row.expired_when_claimed:
                waiting_keys.add(row.key_hash)
        live = replace(call, rows=[r for r, late in zip(rows, expired, strict=True) if not late])
        results = iter((live.rows and await self._publish(worker, live)) or ())
        return [_EXPIRED if late else next(results, None) for late in expired]

    def _report_errors(self, results: Sequence[Exception | None]) -> None:
        for error in results:
            if error is not None and not isinstance(error, Discard | NotSentError | ExpiredError):
                self._reporter.publish_failed(error)

    def _now(self) -> float:
        """Opens a slice if none is open."""
        now = monotonic()
        if not self._slice_end:
            self._slice_end = now + _SLICE
            self._loop.call_soon(self._close_slice)
        return now

    def _close_slice(self) -> None:
        """Runs in the event loop's next turn. It wakes more workers, and tells the relay once."""
        started, self._started_in_slice, self._slice_end = self._started_in_slice, 0, 0.0
        if self._closed:
            return
        if not self._exhausted:
            # Wake one worker for each call that waits, so their number doubles while there is work.
            # Wake no more than this slice started, since the next slice will have no time for more.
            self.wake(max(1, min(started, self._scheduler.calls)))
        self._keep_watch()
        # Each claim wakes a worker. If a slice that changed nothing woke the loop in turn, the
        # relay would claim without pause for as long as its calls hang.
        if started or self._scheduler.has_outcomes:
            self._after_slice()

    def _cancel_stubborn_calls(self) -> None:
        """Cancel calls found overdue twice. Once may only mean that the event loop was blocked."""
        self._watch = None
        for worker in self._workers:
            if worker.task and worker.timeout and worker.timeout is worker.overdue:
                # With uncancel(), asyncio.timeout takes this for its own cancellation. It then
                # raises TimeoutError, and the worker lives on.
                worker.task.cancel()
                worker.task.uncancel()
                self._reporter.mishap("a publish", "it ignores cancellation")
            worker.overdue = worker.timeout if worker.timeout and worker.timeout.expired() else None
        self._keep_watch()

    def _keep_watch(self) -> None:
        if self._scheduler.calls and self._watch is None:
            self._watch = self._loop.call_later(_CANCEL_AGAIN, self._cancel_stubborn_calls)


def _results_so_far(call: Call) -> list[Exception | None]:
    return [call.one_by_one.get(row.seq, _NOT_SENT) for row in call.rows]


def _payload_of(row: Row) -> bytes:
    if row.payload is None:
        raise MalformedRowError("It has a row in queue but none in log.")
    return row.payload


def _are_outcomes(results: object, count: int) -> bool:
    return (
        isinstance(results, Sequence)
        and len(results) == count
        and all(outcome is None or isinstance(outcome, Exception) for outcome in results)
    )


def _as_error(raised: BaseException | None, timeout: asyncio.Timeout, call: Call) -> Exception:
    error: Exception
    if timeout.expired():
        # The cancellation is the TimeoutError's context. Python 3.11.2 gives it no cause.
        raised = raised and (raised.__context__ or raised)
        # An adapter names the cause in a note on the cancellation, as that passes through it.
        notes = getattr(raised, "__notes__", ())
        error = PublishTimeoutError(
            " ".join([f"The broker did not acknowledge within {call.timeout:g} s.", *notes])
        )
    elif isinstance(raised, Exception):
        return raised
    else:
        error = TransientError(f"The broker raised {type(raised).__name__}.")
    # It shows where the call was waiting. Our own frame is left out, since it holds the error.
    frames = raised and raised.__traceback__
    return error.with_traceback(frames.tb_next if frames else None)
