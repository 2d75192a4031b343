"""Puts a record's situation into words."""

import shlex
from datetime import datetime
from uuid import UUID

from aioutbox._admin.decoding import Situation
from aioutbox._admin.results import Explanation, Reason
from aioutbox._admin.times import spell_age, spell_time
from aioutbox._options import DEFAULT_SCHEMA
from aioutbox._record import Status
from aioutbox._redact import printable

MOST_AHEAD = 10_000
START_A_RELAY = "Start the application's Outbox, or `aioutbox run`."
_RETRIES_BY_ITSELF = "Delivery resumes by itself."


def command(schema: str, verb: str, *arguments: object) -> str:
    """A command to paste. A topic or key in it cannot become an option or shell syntax."""
    options = [] if schema == DEFAULT_SCHEMA else [f"--schema={schema}"]
    words = [str(argument) for argument in arguments]
    if any(word.startswith("-") for word in words):
        options.append("--")
    return f"`{printable(shlex.join(['aioutbox', verb, *options, *words]))}`"


def explain_unknown(id: UUID) -> Explanation:
    return Explanation(
        Reason.UNKNOWN,
        f"There is no record {id}. Its transaction rolled back or is still open, "
        "or it was delivered and has been pruned.",
        "Check the id, the database and the schema.",
        None,
    )


def explain(facts: Situation, blocker: Situation | None, schema: str) -> Explanation:
    reason, summary, next_step = _judge(facts, schema)
    # A failed record needs a person whatever is ahead of it, and a leased one is on its way.
    if blocker is None or facts.record.status is not Status.PENDING:
        return Explanation(reason, printable(f"It {summary}"), next_step, facts.record)
    _, summary, next_step = _judge(blocker, schema)
    summary = (
        f"It waits behind {blocker.record.id}, an earlier record of the key "
        f"{facts.record.key!r}. That record {summary}"
    )
    return Explanation(Reason.BEHIND, printable(summary), next_step, facts.record, blocker.record)


def _judge(facts: Situation, schema: str) -> tuple[Reason, str, str]:
    """The reason, a predicate for the record as its subject, and the next step."""
    record = facts.record
    requeue, skip = command(schema, "requeue", record.id), command(schema, "skip", record.id)
    attempts = (
        f"{record.attempts:,} attempt{'s' * (record.attempts != 1)}" if record.attempts else ""
    )

    def when(at: datetime) -> str:
        ahead = (at - facts.now).total_seconds()
        distance = f"in {spell_age(ahead)}" if ahead > 0 else f"{spell_age(-ahead)} ago"
        return f"{spell_time(at)} ({distance})"

    if record.skipped:
        return Reason.SKIPPED, "was skipped by an operator.", f"To send it after all: {requeue}."
    if record.status is Status.DONE:
        return (
            Reason.DELIVERED,
            "was delivered: the broker acknowledged it.",
            f"If it has had no effect, look at the consumer. To send it again: {requeue}.",
        )
    if record.status is Status.FAILED:
        after = f" after {attempts}" if attempts else ""
        holds = " and holds its key" if record.key else ""
        return (
            Reason.FAILED,
            f"failed{after}{holds}: {_sentence(record.last_error)}",
            f"Fix the cause and run {requeue}, or give it up with {skip}.",
        )
    if record.status is Status.PROGRESS and facts.lease_until:
        holder = f"the relay {facts.holder}" if facts.holder else "a relay"
        earlier = f" It has failed {attempts}: {_sentence(record.last_error)}" if attempts else ""
        return (
            Reason.LEASED,
            f"is leased by {holder} until {when(facts.lease_until)}.{earlier}",
            "Wait. If that relay has died, another takes over when the lease ends.",
        )
    if facts.paused_at:
        return (
            Reason.PAUSED,
            f"waits for its topic {record.topic!r}, paused since {when(facts.paused_at)}.",
            f"Run {command(schema, 'resume', record.topic)}.",
        )
    if facts.scheduled and record.due_at:
        return (
            Reason.SCHEDULED,
            f"is scheduled for {when(record.due_at)}.",
            f"Wait, or cancel it with {skip}."
            + ("" if facts.relays else f" No relay is running. {START_A_RELAY}"),
        )
    if not facts.relays:
        return Reason.NO_RELAY, "waits because no relay is running.", START_A_RELAY
    if facts.down_at:
        return (
            Reason.DOWN,
            f"waits for its topic {record.topic!r}, down since {when(facts.down_at)}: "
            + _sentence(facts.last_error),
            f"Repair the broker or the destination. {_RETRIES_BY_ITSELF}",
        )
    if facts.unrouted:
        return (
            Reason.UNROUTED,
            f"waits because no running relay has a route for its topic {record.topic!r}.",
            f"Add the route, or start a relay that has it. {_RETRIES_BY_ITSELF}",
        )
    if attempts:
        due = f"at {when(record.due_at)}" if record.due_at else "now"
        return (
            Reason.RETRYING,
            f"has failed {attempts} and is due again {due}: {_sentence(record.last_error)}",
            f"Wait, try at once with {requeue}, or give it up with {skip}.",
        )
    least = "at least " if facts.ahead >= MOST_AHEAD else ""
    ahead = f", with {least}{facts.ahead:,} older in the backlog" if facts.ahead else ""
    return (
        Reason.WAITING,
        f"is due and waits for a relay to claim it{ahead}.",
        f"Wait. If the backlog does not shrink, run {command(schema, 'doctor')}.",
    )


def _sentence(error: str | None) -> str:
    return (error or "no error was recorded").removesuffix(".") + "."
