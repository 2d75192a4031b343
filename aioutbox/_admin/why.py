"""Puts a record's situation into words."""

from typing import TypeAlias
from uuid import UUID

from aioutbox._admin.decoding import Situation
from aioutbox._admin.results import Explanation, Outcome, Reason, RecordInfo
from aioutbox._admin.wording import (
    REMEDIES,
    command,
    counted,
    resume_command,
    scope_of,
    sentence,
    spell_scope,
    start_a_relay,
    take_the_topic,
    when,
)
from aioutbox._record import Status
from aioutbox._redact import printable

MOST_AHEAD = 10_000
# The count at which the store fails a record for its relays' deaths.
_FATAL_DEATHS = 7

Verdict: TypeAlias = tuple[Reason, str, str]
"""The reason, the words that follow "It" in the summary, and the next step."""


def explain_unknown(id: UUID) -> Explanation:
    return Explanation(
        Reason.UNKNOWN,
        f"There is no record {id}. Its transaction rolled back or is still open, "
        "or it was delivered and has been pruned.",
        "Check the id, the database and the schema.",
        None,
    )


def explain_absent(record: RecordInfo, subscription: str) -> Explanation:
    return Explanation(
        Reason.UNKNOWN,
        printable(
            f"It has no delivery for the subscription {subscription!r}. Either that subscription "
            f"did not take the topic {record.topic!r} at the time, or its delivery has been pruned."
        ),
        "To give the subscription earlier records, subscribe it with `since`.",
        record,
        subscription=subscription,
    )


def explain(facts: Situation, blocker: Situation | None, schema: str) -> Explanation:
    record = facts.record
    reason, summary, next_step = _judge(facts, schema)
    # Only a pending record waits for its blocker. A failed record needs a person either way, and
    # a leased record is already being sent.
    if record.status is not Status.PENDING:
        blocker = None
    if blocker:
        reason, (_, summary, next_step) = Reason.BEHIND, _judge(blocker, schema)
        summary = (
            f"waits behind {blocker.record.id}, an earlier record of the key {record.key!r}. "
            f"That record {summary}"
        )
    subject = f"For the subscription {name!r} it" if (name := _named(record)) else "It"
    return Explanation(
        reason,
        printable(f"{subject} {summary}"),
        next_step,
        record,
        blocker.record if blocker else None,
        record.subscription,
        can_replay=bool(record.outcome) and facts.is_wanted and not record.erased,
    )


def _named(record: RecordInfo) -> str | None:
    return record.subscription if record.named else None


def _command(schema: str, verb: str, record: RecordInfo) -> str:
    return command(schema, verb, record.id, subscription=_named(record))


def _judge(facts: Situation, schema: str) -> Verdict:
    record = facts.record
    if record.outcome:
        return _ended(facts, record.outcome, schema)
    attempts = counted(record.attempts, "attempt") if record.attempts else ""
    requeue, skip = _command(schema, "requeue", record), _command(schema, "skip", record)
    if record.status is Status.FAILED:
        after = f" after {attempts}" if attempts else ""
        holds = " and holds its key" if record.key else ""
        fix = "Fix the cause"
        if facts.deaths >= _FATAL_DEATHS:
            after, fix = " because it killed its relays", "Find what in it crashes them, fix that"
        return (
            Reason.FAILED,
            f"failed{after}{holds}: {sentence(record.last_error)}",
            f"{fix} and run {requeue}, or give it up with {skip}.",
        )
    if record.status is Status.PROGRESS and facts.lease_until:
        holder = f"the relay {facts.holder}" if facts.holder else "a relay"
        earlier = f" It has failed {attempts}: {sentence(record.last_error)}" if attempts else ""
        takeover = when(facts.lease_until, facts.now)
        return (
            Reason.LEASED,
            f"is in progress with {holder}.{earlier}",
            f"Wait. If that relay has died, another takes over after {takeover}.",
        )
    if held_up := _held_up(facts, schema):
        return held_up
    if attempts:
        due = f"at {when(record.due_at, facts.now)}" if record.due_at else "now"
        return (
            Reason.RETRYING,
            f"has failed {attempts} and is due again {due}: {sentence(record.last_error)}",
            f"Wait, try at once with {requeue}, or give it up with {skip}.",
        )
    least = "at least " if facts.ahead >= MOST_AHEAD else ""
    ahead = f", with {least}{facts.ahead:,} older in the backlog" if facts.ahead else ""
    deaths = f" Relays have died {facts.deaths} times while they held it." * (facts.deaths > 1)
    return (
        Reason.WAITING,
        f"is due and waits for a relay to fetch it{ahead}.{deaths}",
        f"Wait. If the backlog does not shrink, run {command(schema, 'doctor')}.",
    )


def _ended(facts: Situation, outcome: Outcome, schema: str) -> Verdict:
    record = facts.record
    at = f" at {when(record.done_at, facts.now)}" if record.done_at else ""
    requeue = _command(schema, "requeue", record)
    if outcome is Outcome.CANCELLED:  # A requeue with any filter leaves a cancelled record out.
        requeue = command(schema, "requeue", record.id)
    if record.erased:
        earlier = f"was {outcome}{at}, and has since been erased."
        summary = f"was erased{at}." if outcome is Outcome.ERASED else earlier
        return Reason.ERASED, summary, "Its content is gone, so it can never be sent."
    again = "again" if outcome is Outcome.DELIVERED else "after all"
    next_step = f"To send it {again}: {requeue}."
    if not facts.is_wanted:
        who = f"the subscription {record.subscription!r}" if record.named else "the Outbox"
        next_step = printable(
            f"It cannot be sent {again}, because {who} was removed or no longer takes the topic "
            f"{record.topic!r}."
        )
    if outcome is Outcome.DELIVERED:
        summary = f"was delivered{at}: the broker acknowledged it."
        if record.replay:
            summary += " The record was replayed, and its history has the earlier times."
        return (
            Reason.DELIVERED,
            summary,
            f"If it has had no effect, look at the consumer. {next_step}",
        )
    summary = {
        Outcome.SKIPPED: f"was skipped by an operator{at}.",
        Outcome.CANCELLED: f"was cancelled by the application{at}.",
        Outcome.EXPIRED: f"expired{at}, before a broker had acknowledged it.",
    }.get(outcome, f"was {outcome}{at}.")
    if record.reason:
        label = "The reason" if outcome is Outcome.DISCARDED else "Its last error"
        summary += f" {label}: {sentence(record.reason)}"
    return Reason(outcome), summary, next_step


def _held_up(facts: Situation, schema: str) -> Verdict | None:
    """What holds up a pending record, other than its own failures."""
    record, flow = facts.record, facts.flow
    assert flow is not None
    if record.subscription is None and flow.filling:
        taker = "a subscription" if record.named else "the Outbox"
        summary = f"waits to be handed to {taker}, which has come to take its topic."
        return Reason.FILLING, summary, REMEDIES[Reason.FILLING]
    if record.subscription is None:
        nobody = "no subscription" if record.named else "no Outbox"
        summary = f"waits because {nobody} takes its topic {record.topic!r}."
        return Reason.UNROUTED, summary, take_the_topic(record.named)
    if pause := flow.pause:
        return (
            Reason.PAUSED,
            f"waits for {scope_of(pause)}, paused since {when(pause.paused_at, facts.now)}.",
            f"Run {resume_command(schema, pause)}.",
        )
    start = start_a_relay(schema, _named(record))
    if facts.scheduled and record.due_at:
        return (
            Reason.SCHEDULED,
            f"is scheduled for {when(record.due_at, facts.now)}.",
            f"Wait, or give it up with {_command(schema, 'skip', record)}."
            + ("" if flow.relays else f" No relay is running. {start}"),
        )
    if not flow.relays:
        return Reason.NO_RELAY, "waits because no relay is running.", start
    if flow.filling and record.key and not (flow.trouble or record.attempts):
        summary = "may wait for earlier records of its key, which are still being added."
        return Reason.FILLING, summary, REMEDIES[Reason.FILLING]
    if flow.trouble is None or flow.since is None:
        return None
    if flow.trouble is Reason.UNROUTED:
        summary = f"waits because no running relay has a route for its topic {record.topic!r}."
    else:
        rest = (
            f" and not tried again until {when(flow.rest_until, facts.now)}"
            if flow.rest_until
            else ""
        )
        summary = (
            f"waits for {spell_scope(record.topic, record.tenant, None)}, {flow.trouble} since "
            f"{when(flow.since, facts.now)}{rest}: {sentence(flow.error)}"
        )
    return flow.trouble, summary, REMEDIES[flow.trouble]
