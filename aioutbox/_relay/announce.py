"""The log lines and events of a batch that has been settled."""

import logging
import time
from collections.abc import Iterator
from operator import sub
from uuid import UUID

from aioutbox._relay.holdings import Holdings
from aioutbox._relay.ledger import Batch, FailedPublish
from aioutbox._relay.reporter import Reporter
from aioutbox._store.leases import (
    AGE,
    ATTEMPTS,
    CLAIM,
    ID,
    SEQ,
    TOPIC,
    Row,
    Settled,
    best_delivery_of,
    size_of,
    topic_of,
)
from aioutbox.events import Attempt, Delivered, Failed, Retrying, TopicDown, TopicUp

# Earlier retries are routine.
_FIRST_LOGGED_ATTEMPT = 4


def announce(batch: Batch, settled: Settled, holdings: Holdings, reporter: Reporter) -> None:
    lost = set(settled.lost)
    if batch.starts:
        _delivered(batch, holdings, reporter)
    for failure in batch.failures:
        if failure.returned.row[SEQ] not in lost:
            _failed(failure, reporter)
    for topic in settled.changed:
        kind, error = batch.verdicts[topic]
        if kind == "up":
            reporter.log(logging.WARNING, "Topic %r is back, and its records flow again", topic)
            reporter.emit(TopicUp(topic))
        elif kind == "down":
            reporter.log(logging.WARNING, "Topic %r is down; its records wait: %s", topic, error)
            reporter.emit(TopicDown(topic, error or ""))
        else:
            reporter.log(logging.WARNING, "Topic %r waits for a relay with a route to it", topic)
    if lost:
        reporter.log(
            logging.WARNING,
            "%d records were no longer leased to this relay when it settled them; they may repeat",
            len(lost),
        )
    reporter.debug("Settled: %d done, %d given back", len(batch.done), len(batch.returned))


def _attempt(row: Row, started: float, ended: float) -> Attempt:
    started_at = time.time() - (time.monotonic() - started)
    return Attempt(row[TOPIC], best_delivery_of(row), started_at, ended - started)


def _delivered(batch: Batch, holdings: Holdings, reporter: Reporter) -> None:
    rows, starts, ends = batch.done, batch.starts, batch.ends

    def attempts() -> Iterator[Attempt]:
        return map(_attempt, rows, starts, ends)

    for row in rows if reporter.debugging else ():
        reporter.debug("Published record %s to topic %r", UUID(bytes=row[ID]), row[TOPIC])
    # The age is the database's and the rest is ours, so the two clocks need not agree.
    leases = holdings.leases
    lags = [
        row[AGE] + end - leases[row[CLAIM]].claimed_at for row, end in zip(rows, ends, strict=True)
    ]
    event = Delivered(list(map(topic_of, rows)), list(map(sub, ends, starts)), lags, attempts)
    reporter.emit(event, sum(map(size_of, rows)))


def _failed(failure: FailedPublish, reporter: Reporter) -> None:
    back = failure.returned
    row, error, number = back.row, back.error or "", back.row[ATTEMPTS] + 1
    about = UUID(bytes=row[ID]), row[TOPIC], number, error
    retrying = "Record %s of topic %r will be retried after attempt %d: %s"
    if back.state == "failed":
        reporter.log(logging.ERROR, "Record %s of topic %r failed at attempt %d: %s", *about)
    elif number >= _FIRST_LOGGED_ATTEMPT and not failure.was_probe:
        reporter.warn_now_and_then(retrying, *about)
    else:
        reporter.debug(retrying, *about)
    if reporter.hooks:
        attempt = _attempt(row, failure.started, failure.ended)
        reporter.emit(
            Failed(attempt, error, failure.error_type)
            if back.state == "failed"
            else Retrying(attempt, error, failure.error_type, back.wait)
        )
