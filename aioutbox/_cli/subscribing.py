"""The commands that list, declare and remove subscriptions."""

import asyncio
from typing import Annotated

import typer

from aioutbox._admin.times import spell_age
from aioutbox._admin.wording import counted
from aioutbox._cli import output
from aioutbox._cli.options import Target, YesOption, option
from aioutbox._cli.output import numbers

_NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The subscription's name.")]


def subscriptions(target: Target) -> None:
    """List the subscriptions, with their topics, relays and retention."""
    admin = target.admin()
    found = asyncio.run(admin.subscriptions())
    conditions = {one.name: one.condition for one in asyncio.run(admin.stats()).subscriptions}
    report = output.table(
        ["subscription", "topics", numbers("relays"), "retention", "gives up after", "state"],
        (
            (
                *(one.name, " ".join(one.topics), one.relays),
                "for ever" if one.retention is None else spell_age(one.retention),
                "never" if one.give_up_after is None else spell_age(one.give_up_after),
                output.state(conditions.get(one.name, "removed")),
            )
            for one in found
        ),
    )
    target.answer(found, report if found else "There is no subscription yet.")


def subscribe(
    target: Target,
    name: _NameArgument,
    topics: Annotated[
        list[str],
        typer.Argument(
            metavar="TOPIC", help="All of its topics. Quote a pattern, as in `'orders.*'`."
        ),
    ],
    since: Annotated[
        str | None,
        option("Also give it the retained records written since then, as in `2d`.", "TIME"),
    ] = None,
    yes: YesOption = False,
) -> None:
    """Create a subscription, or set its topics to exactly these.

    The command asks first if that takes a topic away from the subscription.
    """
    admin = target.admin()
    known = {one.name: one.topics for one in asyncio.run(admin.subscriptions())}
    dropped = [pattern for pattern in known.get(name, ()) if pattern not in topics]
    if dropped and "*" not in topics and not yes:
        output.confirm(
            f"About to take {_spell(dropped)} from {name!r}. From then on it gets only the "
            f"records of {_spell(topics)}."
        )
    with output.progress("Adding history") as report:
        added = asyncio.run(admin.subscribe(name, topics, since, on_progress=report))
    history = f" It was given {counted(added, 'earlier record')}." * (since is not None)
    target.answer({"added": added}, f"{name!r} now takes {_spell(topics)}.{history}")
    if name not in known:
        output.note("Its records are kept until a relay for it delivers them.")


def unsubscribe(target: Target, name: _NameArgument, yes: YesOption = False) -> None:
    """Remove a subscription, and give up what it has not delivered. The command asks first."""
    admin = target.admin()
    if not yes:
        left = asyncio.run(admin.stats(exact=True, subscription=name))
        count = counted(left.pending + left.progress + left.failed, "undelivered record")
        output.confirm(f"About to remove {name!r}, give up its {count}, and stop its relays.")
    changed = asyncio.run(admin.unsubscribe(name))
    target.answer(
        {"changed": changed},
        f"Removed {name!r}." if changed else f"There is no subscription {name!r}.",
    )


def _spell(patterns: list[str]) -> str:
    return ", ".join(map(repr, patterns))
