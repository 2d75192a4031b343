"""Phrases and commands that explanations share."""

import shlex
from collections.abc import Mapping
from datetime import datetime

from aioutbox._admin.health import Pause
from aioutbox._admin.results import DeliveryInfo, Reason
from aioutbox._admin.times import spell_age, spell_time
from aioutbox._options import DEFAULT_SCHEMA
from aioutbox._record import Status
from aioutbox._redact import printable

START_A_RELAY = "Start the application's Outbox, or `aioutbox run module:factory`."
_BY_ITSELF = "Delivery resumes by itself."
_REPAIR = f"Fix what the error names: the handler, the broker or the destination. {_BY_ITSELF}"
REMEDIES = {
    Reason.DOWN: _REPAIR,
    Reason.FAILING: _REPAIR,
    Reason.THROTTLED: f"Wait, or have the destination's limit raised. {_BY_ITSELF}",
    Reason.UNROUTED: f"Add the route, or start a relay that has it. {_BY_ITSELF}",
    Reason.FILLING: "Wait. Any running relay finishes that by itself.",
}


def command(schema: str, verb: str, *arguments: object, **named: str | None) -> str:
    """A command to paste. A topic or key in it cannot become an option or shell syntax."""
    named = {"schema": None if schema == DEFAULT_SCHEMA else schema, **named}
    options = [f"--{name}={value}" for name, value in named.items() if value is not None]
    words = [str(argument) for argument in arguments]
    if any(word.startswith("-") for word in words):
        options.append("--")
    return f"`{printable(shlex.join(['aioutbox', verb, *options, *words]))}`"


def resume_command(schema: str, pause: Pause) -> str:
    topic = [pause.topic] if pause.topic else []
    return command(schema, "resume", *topic, tenant=pause.tenant, subscription=pause.subscription)


def start_a_relay(schema: str, subscription: str | None) -> str:
    """`subscription` is None for an outbox that names none."""
    if subscription is None:
        return START_A_RELAY
    run = command(schema, "run", broker="URL", subscription=subscription)
    return (
        f"Start its Outbox, or {run}. If it is no longer wanted, unsubscribe it: until then its "
        "records cannot be pruned."
    )


def take_the_topic(named: bool) -> str:
    taker = "a subscription" if named else "the Outbox"
    return f"Add the topic to the `topics` of {taker}, or skip the records. {_BY_ITSELF}"


def holding_up_backfill(writers: Mapping[str, int | None] | None) -> str:
    """`writers` maps each transaction that it waits for to its process, if it has one."""
    if not writers:
        return "a transaction keeps one of the records locked"
    who = {f"process {pid}" if pid else "a prepared one" for pid in writers.values()}
    return f"transactions that began earlier are still open ({', '.join(sorted(who))})"


def names(topic: str | None, tenant: str | None, subscription: str | None) -> str:
    """As in "the topic 'a' of the tenant 'b'"."""
    given = {"topic": topic, "tenant": tenant, "subscription": subscription}
    return " of ".join(f"the {what} {name!r}" for what, name in given.items() if name)


def state_of(delivery: DeliveryInfo) -> str:
    """One word that says more than its status, where there is one."""
    if delivery.status is not Status.PENDING:
        return delivery.outcome or delivery.status
    if delivery.subscription is None:
        return "unrouted"
    return "scheduled" if delivery.due_at and not delivery.last_error else delivery.status


def scope_of(pause: Pause) -> str:
    return printable(names(pause.topic, pause.tenant, pause.subscription))


def when(at: datetime, now: datetime) -> str:
    ahead = (at - now).total_seconds()
    distance = f"in {spell_age(ahead)}" if ahead > 0 else f"{spell_age(-ahead)} ago"
    return f"{spell_time(at)} ({distance})"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def sentence(error: str | None) -> str:
    return (error or "no error was recorded").removesuffix(".") + "."
