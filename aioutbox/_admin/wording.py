"""The phrases and commands that `Admin`, the command line and the dashboard share."""

import shlex
from collections.abc import Mapping, Sequence
from datetime import datetime

from aioutbox._admin.health import Pause
from aioutbox._admin.results import DeliveryInfo, Reason, RecordInfo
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
# How alarming each state is. A state that is missing here, such as "skipped", gets no colour.
TONES = {
    **dict.fromkeys(("ok", "alive", "delivered"), "good"),
    **dict.fromkeys(("pending", "progress", "scheduled"), "calm"),
    **dict.fromkeys(("warning", "paused", "throttled", "filling", "retrying", "behind"), "warn"),
    **dict.fromkeys(
        ("trouble", "failed", "failing", "down", "unrouted", "no relay", "dead"), "bad"
    ),
}
MOST_LISTED = 5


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
    """`subscription` is None if the outbox has only the default one."""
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
    """`writers` maps each open transaction to its process id, or to None if it is prepared."""
    if not writers:
        return "a transaction keeps one of the records locked"
    who = {f"process {pid}" if pid else "a prepared one" for pid in writers.values()}
    return f"transactions that began earlier are still open ({', '.join(sorted(who))})"


def spell_scope(topic: str | None, tenant: str | None, subscription: str | None) -> str:
    """As in "the topic 'a' of the tenant 'b'"."""
    given = {"topic": topic, "tenant": tenant, "subscription": subscription}
    return " of ".join(f"the {what} {name!r}" for what, name in given.items() if name)


def state_of(delivery: DeliveryInfo) -> str:
    """The most exact word for a delivery, such as "skipped" for done or "scheduled" for pending."""
    if delivery.status is not Status.PENDING:
        return delivery.outcome or delivery.status
    if delivery.subscription is None:
        return "unrouted"
    return "scheduled" if delivery.due_at and not delivery.last_error else delivery.status


def states_of(record: RecordInfo, *, of_all: bool = True) -> dict[str, list[str]]:
    """Map each state to the subscriptions that are in it, starting with the record's own state.

    With `of_all=False`, include only the delivery that the search asked for.
    """
    states: dict[str, list[str]] = {state_of(record): []}
    for delivery in record.deliveries if of_all else [record]:
        subscriptions = states.setdefault(state_of(delivery), [])
        if record.named and delivery.subscription:
            subscriptions.append(delivery.subscription)
    # These two describe the record itself, however its deliveries ended.
    if record.erased:
        states.setdefault("erased", [])
    if record.replay:
        states["replayed"] = []
    return states


def scope_of(pause: Pause) -> str:
    return printable(spell_scope(pause.topic, pause.tenant, pause.subscription))


def when(at: datetime, now: datetime) -> str:
    ahead = (at - now).total_seconds()
    distance = f"in {spell_age(ahead)}" if ahead > 0 else f"{spell_age(-ahead)} ago"
    return f"{spell_time(at)} ({distance})"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(names: Sequence[str]) -> str:
    """As in "a, b, c, d, e and 3 more"."""
    more = len(names) - MOST_LISTED
    return ", ".join(names[:MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def sentence(error: str | None) -> str:
    return (error or "no error was recorded").removesuffix(".") + "."
