"""What a call that was not acknowledged whole means for each of its records."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from aioutbox._errors import (
    BrokerError,
    Discard,
    NoRouteError,
    OutboxError,
    ThrottledError,
    TransientError,
    first_leaf,
)
from aioutbox._places import place_of
from aioutbox._redact import describe, printable
from aioutbox._relay.scheduler.breaker import JUST_NOW
from aioutbox._relay.scheduler.flow import Call
from aioutbox._relay.scheduler.ledger import FailedPublish, Ledger
from aioutbox._store.rows import Dropped, Returned, Row

NextDelay: TypeAlias = Callable[[Exception, int, float], float | None]
"""As `RetryPolicy.next_delay`."""

_LONGEST_CODE = 64


class PublishTimeoutError(TimeoutError):
    pass


class NotSentError(Exception):
    """The relay did not try the row, or stopped before the answer. It is charged nothing."""


class ExpiredError(Exception):
    """The row's time may be up, or that of an earlier row of its key, so it was not published.

    The relay's countdown runs early by the time that the claim took to arrive. Only the database's
    clock ends a delivery.
    """


class Failure(NamedTuple):
    error: Exception
    text: str
    """The error's words, without any payload."""
    rows: list[Row]


class Sorted(NamedTuple):
    acknowledged: list[Row]
    failures: list[Failure]
    unsent: list[Returned]
    """Rows that followed a failed one in their key. They are charged nothing."""


def sort_results(call: Call, results: Sequence[Exception | None]) -> Sorted:
    texts = _texts(call.rows, results)
    outcomes = list(zip(call.rows, results, strict=True))
    acknowledged, unsent = [], []
    failures: dict[int, Failure] = {}
    stopped_keys: set[int | None] = set()
    # A broker that discards a row may not try the later rows of its key, and just repeat the error
    # for them. Their errors count only if each had a call of its own, or if a still later row of
    # the key was acknowledged, which shows that the broker went on.
    unsure_keys: set[int | None] = set()
    last_through = {row.key_hash: row.seq for row, error in outcomes if error is None}
    for row, error in outcomes:
        key = row.key_hash
        if key in stopped_keys or (key in unsure_keys and row.seq > last_through.get(key, 0)):
            # Whatever the broker says of a refused record's followers, they were not stored.
            unsent.append(Returned(row, "behind", tried=not isinstance(error, ExpiredError)))
        elif error is None:
            acknowledged.append(row)
        else:
            failures.setdefault(id(error), Failure(error, texts[id(error)], [])).rows.append(row)
            if key is None or _has_ended(row, error):
                continue
            if not isinstance(error, Discard):
                stopped_keys.add(key)
            elif not call.one_by_one:
                unsure_keys.add(key)
    return Sorted(acknowledged, list(failures.values()), unsent)


class Fates:
    """Puts each failed row in the ledger: to be retried, failed or dropped."""

    def __init__(self, ledger: Ledger, next_delay: NextDelay, gives_up: bool) -> None:
        """With `gives_up`, a record that would become `FAILED` is discarded."""
        self._ledger = ledger
        self._next_delay = next_delay
        self._gives_up = gives_up

    def decide(self, call: Call, row: Row, failure: Failure, now: float) -> bool:
        """True if the row is given back, and so stops its key. Otherwise its key flows on."""
        batch, (error, text, _) = self._ledger.open, failure
        if _has_ended(row, error):
            batch.dropped.append(Dropped(row, "expired"))
            return False
        back = None if isinstance(error, Discard) else self._return_of(call, row, failure, now)
        if back is None or (back.state == "failed" and self._gives_up):
            reason, attempt = text.removeprefix("Discard: "), back.failure if back else None
            batch.dropped.append(Dropped(row, "discarded", reason, _code_of(error), attempt))
            batch.discards.append((batch.dropped[-1], call.started, now))
            return False
        self._ledger.give_back(back)
        if back.charged or back.state == "failed":
            kind = type(error).__name__
            batch.failures.append(
                FailedPublish(back, kind, call.started, now, call.is_probe, place_of(error))
            )
        return True

    def _return_of(self, call: Call, row: Row, failure: Failure, now: float) -> Returned:
        error, text, _ = failure
        if isinstance(error, NotSentError | ExpiredError):
            return Returned(row, "ready", tried=isinstance(error, NotSentError))
        if isinstance(error, NoRouteError):
            # It costs no attempt, but a handler may have done its work before it met the router.
            return Returned(row, "ready", tried=True, error=text)
        charged = not isinstance(error, ThrottledError)
        wait = self._next_delay(error, row.attempts + charged, row.failing_for or 0.0)
        if wait is not None and not charged:
            # It comes back a little after the rest, so the flow's other keys go first.
            wait = call.flow.breaker.rest_until - now + JUST_NOW
        return Returned(
            row,
            "failed" if wait is None else "due",
            wait or 0.0,
            firm=not charged or (isinstance(error, TransientError) and bool(error.retry_after)),
            tried=True,
            charged=charged,
            timed_out=isinstance(error, PublishTimeoutError),
            error=text,
            code=_code_of(error),
            failure="failed" if charged else "throttled",
        )


def _has_ended(row: Row, error: Exception) -> bool:
    return isinstance(error, ExpiredError) and row.expired_when_claimed


def _code_of(error: Exception) -> int | str | None:
    """A broker may have given anything, and the settle must not fail over it."""
    code = error.code if isinstance(error, BrokerError) else None
    if isinstance(code, str):
        return printable(code[:_LONGEST_CODE])
    return int(code) if isinstance(code, int) and code.bit_length() <= 64 else None


def _texts(rows: list[Row], results: Sequence[Exception | None]) -> dict[int, str]:
    """Each error's text without payloads, by the error's id.

    A broker may give several records the same text, which quotes the payload of only one of them.
    So the payloads of all records with that text are taken out of it.
    """
    errors = {id(error): first_leaf(error) for error in results if error is not None}
    words = {each: describe(error) for each, error in errors.items()}
    payloads: defaultdict[str | None, list[bytes]] = defaultdict(list)
    for row, error in zip(rows, results, strict=True):
        payloads[words.get(id(error))].append(row.payload or b"")
    alike = {words[each]: error for each, error in errors.items()}
    safe = {said: describe(error, *payloads[said]) for said, error in alike.items()}
    return {each: safe[said] + _place_of_surprise(errors[each]) for each, said in words.items()}


def _place_of_surprise(error: BaseException) -> str:
    """Our own errors are raised on purpose, and their messages say enough."""
    return "" if isinstance(error, OutboxError) else place_of(error)
