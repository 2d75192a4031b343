"""What a call that was not acknowledged whole means for its records and for its flow."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from aioutbox._errors import Discard, NoRouteError, PermanentError, ThrottledError, TransientError
from aioutbox._redact import describe
from aioutbox._relay.flow import JUST_NOW, Call, Flow
from aioutbox._relay.flows import Flows
from aioutbox._relay.ledger import FailedPublish, Ledger
from aioutbox._store.rows import Dropped, FlowNote, Returned, Row

NextDelay: TypeAlias = Callable[[Exception, int, float], float | None]
"""As `RetryPolicy.next_delay`."""


class PublishTimeoutError(TimeoutError):
    pass


class NotSentError(Exception):
    """The relay did not try the row, or stopped before the answer. It is charged nothing."""


class ExpiredError(Exception):
    """The row's time may be up, or that of an earlier row of its key, so it was not published.

    The relay's countdown runs early by the time that the claim took to arrive. Only the database's
    clock ends a delivery.
    """


class Sorted(NamedTuple):
    acknowledged: list[Row]
    dropped: list[Row]
    """Done without being sent. Their keys flow on."""
    refused: list[Row]
    """Given back. Each stops its key."""


class Failures:
    def __init__(self, ledger: Ledger, flows: Flows, next_delay: NextDelay, gives_up: bool) -> None:
        """With `gives_up`, a record that would become `FAILED` is discarded."""
        self._ledger = ledger
        self._flows = flows
        self._next_delay = next_delay
        self._gives_up = gives_up

    def sort_out(self, call: Call, results: Sequence[Exception | None], now: float) -> Sorted:
        """Put each row that was not acknowledged in the ledger, and learn from the errors."""
        texts = _texts(call.rows, results)
        errors: dict[int, tuple[Exception, str, list[Row]]] = {}
        rows = Sorted([], [], [])
        stopped_keys: set[int | None] = set()
        # After a discarded row, an error for its follower may only mean that the run stopped there.
        # It did not if the follower had a call of its own, or a later row of the key got through.
        unsure_keys: set[int] = set()
        outcomes = list(zip(call.rows, results, strict=True))
        last_through = {row.key_hash: row.seq for row, error in outcomes if error is None}
        for row, error in outcomes:
            unsure = row.key_hash in unsure_keys and row.seq > last_through.get(row.key_hash, 0)
            if row.key_hash in stopped_keys or (unsure and not call.one_by_one):
                # Whatever the broker says of a refused record's followers, they were not stored.
                tried = not isinstance(error, ExpiredError)
                self._ledger.give_back(Returned(row, "behind", tried=tried))
                rows.refused.append(row)
                stopped_keys.add(row.key_hash)
            elif error is None:
                rows.acknowledged.append(row)
            else:
                _, text, its_rows = errors.setdefault(id(error), (error, texts[id(error)], []))
                its_rows.append(row)
                dropped = self._settle_fate(call, row, error, text, now)
                (rows.dropped if dropped else rows.refused).append(row)
                if row.key_hash is not None and not (dropped and isinstance(error, ExpiredError)):
                    (unsure_keys if isinstance(error, Discard) else stopped_keys).add(row.key_hash)
        if rows.acknowledged or any(isinstance(each[0], Discard) for each in errors.values()):
            self.answered(call, len(rows.acknowledged) or 1, now)
        self._learn(call, list(errors.values()), now)
        return rows

    def answered(self, call: Call, count: int, now: float) -> None:
        flow = call.flow
        flow.succeeded(count, now - call.started, now)
        flow.link.slots.answered(now)
        flow.link.failed_flows = 0
        # A call that began before a throttle did says nothing against it.
        if (flow.standing or flow.failing_since is not None) and not (
            flow.trouble == "throttled" and flow.rest_until > now
        ):
            if flow.trouble:
                note = FlowNote(flow.topic, flow.tenant, None, recovered=flow.trouble == "down")
                self._ledger.open.notes.append(note)
            standing = flow.standing
            flow.recovered()
            self._flows.move(flow, standing, now)

    def _settle_fate(self, call: Call, row: Row, error: Exception, text: str, now: float) -> bool:
        """True if the row is dropped."""
        batch = self._ledger.open
        if isinstance(error, ExpiredError) and row.expired_when_claimed:
            batch.dropped.append(Dropped(row, "expired"))
            return True
        returned = (
            None
            if isinstance(error, Discard)
            else self._return_of(call.flow, row, error, text, now)
        )
        if returned is None or (returned.state == "failed" and self._gives_up):
            batch.dropped.append(Dropped(row, "discarded", text.removeprefix("Discard: ")))
            batch.discards.append((batch.dropped[-1], call.started, now))
            return True
        self._ledger.give_back(returned)
        if returned.charged or returned.state == "failed":
            kind = type(error).__name__
            batch.failures.append(
                FailedPublish(returned, kind, call.started, now, call.flow.is_down)
            )
        return False

    def _return_of(self, flow: Flow, row: Row, error: Exception, text: str, now: float) -> Returned:
        if isinstance(error, NotSentError | ExpiredError):
            return Returned(row, "ready", tried=isinstance(error, NotSentError))
        if isinstance(error, NoRouteError):
            return Returned(row, "ready", error=text)
        charged = not isinstance(error, ThrottledError)
        wait = self._next_delay(error, row.attempts + charged, row.failing_for or 0.0)
        if wait is not None and isinstance(error, ThrottledError):
            # It comes back a little after the rest, so the flow's other keys go first.
            wait = flow.rest_for(error.retry_after, now) + JUST_NOW
        return Returned(
            row,
            "failed" if wait is None else "due",
            wait or 0.0,
            firm=not charged or (isinstance(error, TransientError) and bool(error.retry_after)),
            tried=True,
            charged=charged,
            timed_out=isinstance(error, PublishTimeoutError),
            error=text,
        )

    def _learn(
        self, call: Call, errors: list[tuple[Exception, str, list[Row]]], now: float
    ) -> None:
        flow: Flow = call.flow
        standing, trouble, was_sound = flow.standing, flow.trouble, flow.failing_since is None
        was_probe, rest = flow.is_down, 0.0
        for error, text, rows in errors:
            if isinstance(error, NotSentError | ExpiredError | Discard | PermanentError):
                continue
            flow.error = text
            if isinstance(error, ThrottledError):
                rest = max(rest, flow.throttled(error.retry_after, now))
            elif isinstance(error, NoRouteError):
                flow.found_no_route(now)
            else:
                timed_out = isinstance(error, PublishTimeoutError)
                flow.failed_on(rows, call.started, call.timeout if timed_out else None, now)

        if was_sound and flow.failing_since is not None:
            flow.link.failed_flows += 1
            flow.link.failed_at = now
        if flow.is_down and not was_probe:
            flow.await_next_probe(self._flows.longest_probe_wait, now)
        if flow.trouble != trouble or rest:
            note = FlowNote(flow.topic, flow.tenant, flow.trouble, flow.error, rest)
            self._ledger.open.notes.append(note)
        self._flows.move(flow, standing, now)


def _texts(rows: list[Row], results: Sequence[Exception | None]) -> dict[int, str]:
    """By each error's id. Records that fail in the same words may have each other's quoted."""
    errors = {id(error): error for error in results if error is not None}
    words = {each: describe(error) for each, error in errors.items()}
    payloads: defaultdict[str | None, list[bytes]] = defaultdict(list)
    for row, error in zip(rows, results, strict=True):
        payloads[words.get(id(error))].append(row.payload or b"")
    alike = {words[each]: error for each, error in errors.items()}
    safe = {said: describe(error, *payloads[said]) for said, error in alike.items()}
    return {each: safe[said] for each, said in words.items()}
