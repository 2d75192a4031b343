"""The log lines and events of a batch that has been settled."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from uuid import UUID

from aioutbox._relay.reporter import Reporter
from aioutbox._relay.scheduler.ledger import Batch, FailedPublish, bytes_of
from aioutbox._store.rows import FlowNote, Row, Settled, best_delivery_of
from aioutbox.events import (
    Attempt,
    Delivered,
    Discarded,
    Expired,
    Failed,
    Retrying,
    TopicDown,
    TopicUp,
)


def announce(batch: Batch, settled: Settled, reporter: Reporter) -> None:
    if batch.calls:
        _delivered(batch, reporter)
    for failure in batch.failures:
        if failure.returned.row.seq in settled.given_back:
            _failed(failure, reporter)
    for (row, _, reason, code, _), started, ended in batch.discards:
        about = UUID(bytes=row.id), row.topic, reason
        reporter.warn_now_and_then("discarded", "Record %s of topic %r was discarded: %s", *about)
        reporter.emit(Discarded(_attempt(row, started, ended), reason or "", code))
    if batch.dropped:
        expired = (one.row for one in batch.dropped if one.outcome == "expired")
        for (topic, tenant), count in Counter((row.topic, row.tenant) for row in expired).items():
            reporter.expired(Expired(count, topic, tenant or None))
    for note in batch.notes:
        _noted(note, reporter)
    if lost := len(batch.done) - settled.acknowledged:
        reporter.log(
            logging.WARNING,
            "%d records were no longer leased to this relay when it settled them; they may repeat",
            lost,
        )
    reporter.debug("Settled: %d done, %d given back", len(batch.done), len(batch.returned))


def _attempt(row: Row, started: float, ended: float) -> Attempt:
    started_at = time.time() - (time.monotonic() - started)
    return Attempt(row.topic, best_delivery_of(row), started_at, ended - started)


def _delivered(batch: Batch, reporter: Reporter) -> None:
    calls, claimed_at = batch.calls, batch.claimed_at

    def attempts() -> Iterator[Attempt]:
        return (_attempt(row, call.started, call.ended) for call in calls for row in call.rows)

    for row in batch.done if reporter.debugging else ():
        reporter.debug("Published record %s to topic %r", UUID(bytes=row.id), row.topic)
    event = Delivered(
        topics=[row.topic for row in batch.done],
        durations=[ended - started for rows, started, ended in calls for _ in rows],
        # The age is the database's and the rest is ours, so the two clocks need not agree.
        lags=[row.age + ended - claimed_at[row.claim] for rows, _, ended in calls for row in rows],
        _attempts=attempts,
    )
    reporter.emit(event, bytes_of(batch.done))


def _failed(failure: FailedPublish, reporter: Reporter) -> None:
    back = failure.returned
    row, error, number = back.row, back.error or "", back.row.attempts + 1
    # The stored text may already end with the place.
    about = UUID(bytes=row.id), row.topic, number, error.removesuffix(failure.place) + failure.place
    retrying = "Record %s of topic %r will be retried after attempt %d: %s"
    if back.state == "failed":
        reporter.log(logging.ERROR, "Record %s of topic %r failed at attempt %d: %s", *about)
    elif failure.was_probe:
        reporter.debug(retrying, *about)
    else:
        kind = failure.error_type, failure.place or row.topic
        reporter.warn_now_and_then(kind, retrying, *about)
    if reporter.hooks:
        attempt = _attempt(row, failure.started, failure.ended)
        reporter.emit(
            Failed(attempt, error, failure.error_type)
            if back.state == "failed"
            else Retrying(attempt, error, failure.error_type, back.wait)
        )


def _noted(note: FlowNote, reporter: Reporter) -> None:
    tenant = note.tenant or None
    flow = f"Topic {note.topic!r}" + (f" of tenant {tenant!r}" if tenant else "")
    if note.recovered:
        reporter.log(logging.WARNING, "%s is back, and its records flow again", flow)
        reporter.emit(TopicUp(note.topic, tenant))
    elif note.kind == "down":
        reporter.log(logging.WARNING, "%s is down; its records wait: %s", flow, note.error)
        reporter.emit(TopicDown(note.topic, note.error, tenant))
    elif note.kind == "unrouted":
        reporter.log(logging.WARNING, "%s waits for a relay with a route to it", flow)
    elif note.rest:
        reporter.warn_now_and_then(
            "throttled", "%s is throttled for %g s: %s", flow, note.rest, note.error
        )
