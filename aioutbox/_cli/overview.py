"""`aioutbox stats`: what is wrong first, then where the backlog is."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import nullcontext
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, TypeAlias

from rich.console import Group
from rich.live import Live
from rich.text import Text

from aioutbox import is_transient
from aioutbox._admin.times import spell_age, spell_time
from aioutbox._admin.wording import counted
from aioutbox._cli import options, output
from aioutbox._cli.options import Target, flag, option
from aioutbox._cli.output import Cell, Printable, ago, numbers, state, table, text
from aioutbox._cli.signals import run_until_signalled
from aioutbox._options import seconds
from aioutbox._redact import describe
from aioutbox.admin import (
    Admin,
    BlockedKey,
    RelayInfo,
    Stats,
    SubscriptionStats,
    TenantStats,
    TopicStats,
)

_RATE_WINDOW = 60
_SHOWN_PROBLEMS = 10
_COUNTS = ("pending", "progress", "failed", "oldest")

_Answer: TypeAlias = tuple[object, list[Printable]]
"""The answer for scripts, and the answer for people."""


def stats(
    target: Target,
    watch: Annotated[
        bool, flag("Refresh until Ctrl-C. With `--json`, print a line each time.", "--watch", "-w")
    ] = False,
    every: Annotated[
        str, option("How often `--watch` refreshes, such as `10s`.", "DURATION")
    ] = "2s",
    exact: Annotated[
        bool, flag("Count a large backlog in full, and do not estimate.", "--exact")
    ] = False,
    subscription: options.SubscriptionFilter = None,
) -> None:
    """Show what is wrong, worst first, and then the backlog, the blocked keys and the relays."""
    admin, interval = target.admin(), seconds("--every", every)
    look = partial(_look, admin, exact, options.once("subscription", subscription))
    if watch:
        run_until_signalled(_watch(target, admin, look, interval))
    else:
        for_scripts, for_people = asyncio.run(look())
        target.answer(for_scripts, *for_people)


async def _look(admin: Admin, exact: bool, subscription: str | None) -> _Answer:
    async with admin:
        backlog = await admin.stats(exact=exact, subscription=subscription)
        meant = {one.name for one in backlog.subscriptions}
        relays = [
            one for one in await admin.relays() if subscription is None or one.subscription in meant
        ]
        steps = await admin.throughput(_RATE_WINDOW, subscription=subscription)
    # The last step ends at the database's present.
    now = steps[-1].at + (steps[-1].at - steps[-2].at)
    rate = sum(step.count for step in steps) / _RATE_WINDOW
    for_scripts = output.fields_of(backlog) | {"relays": relays, "done_per_second": rate}
    for_people = [*_problems(backlog), *_totals(backlog, rate)]
    for part in _tables(backlog, relays, now):
        for_people += ["", part]
    return for_scripts, for_people


async def _watch(
    target: Target, admin: Admin, look: Callable[[], Awaitable[_Answer]], interval: float
) -> None:
    screen = output.console()
    redraws = screen.is_terminal and not target.as_json
    async with admin:
        for_scripts, for_people = await look()
        with Live(console=screen, auto_refresh=False) if redraws else nullcontext() as live:
            while True:
                stamp = text(spell_time(datetime.now(UTC)), "dim")
                if live:
                    live.update(Group(stamp, *for_people), refresh=True)
                else:
                    target.answer(for_scripts, stamp, *for_people, "")
                await asyncio.sleep(interval)
                try:
                    for_scripts, for_people = await look()
                except Exception as error:
                    # People often watch while the database restarts, so the command must survive.
                    if not is_transient(error):
                        raise
                    for_scripts = {"error": describe(error)}
                    for_people = [text(f"No answer: {describe(error)}", "red")]


def _problems(backlog: Stats) -> Iterator[Printable]:
    for problem in backlog.problems[:_SHOWN_PROBLEMS]:
        yield text(problem.summary, "bold red" if problem.urgent else "yellow")
        yield text(f"  {problem.next_step}", "dim")
    if rest := backlog.problems[_SHOWN_PROBLEMS:]:
        yield text(f"And {len(rest)} more, which --json lists.", "dim")
    if backlog.problems:
        yield ""


def _totals(backlog: Stats, rate: float) -> Iterator[Printable]:
    oldest = backlog.oldest_pending_age
    yield Text(", ").join(
        [
            text(f"{backlog.pending:,} pending", "bold")
            + (f" ({backlog.scheduled:,} scheduled)" if backlog.scheduled else ""),
            text(f"{backlog.progress:,} in progress"),
            text(f"{backlog.failed:,} failed", "bold red" if backlog.failed else ""),
            *([] if oldest is None else [text(f"oldest {spell_age(oldest)}")]),
            text(f"{rate:,.1f} done a second in the last minute"),
        ]
    )
    if backlog.estimated:
        yield text("The backlog is large, so these are estimates. --exact counts it.", "dim")


def _tables(backlog: Stats, relays: Sequence[RelayInfo], now: datetime) -> Iterator[Printable]:
    def whose(cell: Cell) -> list[Cell]:
        return [cell or "(none)"] if backlog.named else []

    named = ["subscription"] * backlog.named
    if backlog.named:
        yield table(
            ["subscription", "state", numbers("relays"), *map(numbers, _COUNTS)],
            (
                (one.name, state(one.condition), one.relays, *_counts(one))
                for one in backlog.subscriptions
            ),
        )
    if backlog.topics:
        yield table(
            [*named, "topic", "state", *map(numbers, _COUNTS)],
            (
                (*whose(one.subscription), one.topic, _topic_state(one), *_counts(one))
                for one in backlog.topics
            ),
        )
    if backlog.tenants:
        yield table(
            [*named, "tenant", "state", *map(numbers, _COUNTS)],
            (
                (*whose(one.subscription), one.tenant, state(one.condition), *_counts(one))
                for one in backlog.tenants
            ),
        )
    if keys := [key for key in backlog.blocked_keys if not key.symptom]:
        yield Text("\n").join([text("blocked keys", "bold"), *map(_blocked_key, keys)])
    if len(keys) < len(backlog.blocked_keys):
        yield text("Some keys wait only for the problems above, and are not listed.", "dim")
    if relays:
        yield table(
            [*named, "relay", "state", "wake-ups", "last seen"],
            (
                (
                    *(*whose(one.subscription), one.name, state("alive" if one.alive else "dead")),
                    *(one.wakeups, ago(one.seen_at, now)),
                )
                for one in relays
            ),
        )


def _blocked_key(blocked: BlockedKey) -> Text:
    """This is a line of text, because a table has no room for both an id and an error."""
    blocker = blocked.blocker
    whose = f" for {blocker.subscription}" * blocker.named
    waits = f"{blocked.key}  {blocked.waiting:,} behind {blocker.id}{whose}, "
    return text(waits) + state(blocked.cause) + text(f": {blocker.last_error}")


def _topic_state(topic: TopicStats) -> Text:
    if topic.condition == "ok" and topic.troubled_tenants:
        return text(f"ok but for {counted(topic.troubled_tenants, 'tenant')}", "yellow")
    return state(topic.condition)


def _counts(part: SubscriptionStats | TopicStats | TenantStats) -> tuple[Cell, ...]:
    age = None if part.oldest_pending_age is None else spell_age(part.oldest_pending_age)
    return part.pending, part.progress, part.failed, age
