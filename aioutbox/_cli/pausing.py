"""`aioutbox pause` and `resume`."""

import asyncio
from typing import Annotated

import typer

from aioutbox._admin.wording import command, scope_of, spell_scope
from aioutbox._cli import options, output
from aioutbox._cli.options import Target, flag

_TopicArgument = Annotated[
    str | None,
    typer.Argument(metavar="TOPIC", help="The topic's exact name. A pattern is refused."),
]


def pause(
    target: Target,
    topic: _TopicArgument = None,
    tenant: options.TenantFilter = None,
    subscription: options.SubscriptionFilter = None,
    force: Annotated[bool, flag("Pause even a name that looks misspelt.", "--force")] = False,
) -> None:
    """Stop all relays from publishing a topic, a tenant or a subscription.

    The pause holds the records that match all the names given. The application can still write
    records, and those that a relay already holds still go out.
    """
    admin, scope = target.admin(), options.given_filters(tenant=tenant, subscription=subscription)
    changed = asyncio.run(admin.pause(topic, force=force, **scope))
    what = spell_scope(topic, scope.get("tenant"), scope.get("subscription"))
    undo = command(target.schema, "resume", *filter(None, [topic]), **scope)
    target.answer(
        {"changed": changed},
        f"Paused {what}. Its records wait until {undo}." if changed else f"Already paused: {what}.",
    )
    if not asyncio.run(admin.has_seen(topic=topic, tenant=scope.get("tenant"))):
        output.note("No recent record has that name, so nothing is held yet. Check its spelling.")


def resume(
    target: Target,
    topic: _TopicArgument = None,
    tenant: options.TenantFilter = None,
    subscription: options.SubscriptionFilter = None,
) -> None:
    """End a pause. Give the same names that you gave to `pause`."""
    admin, scope = target.admin(), options.given_filters(tenant=tenant, subscription=subscription)
    what = spell_scope(topic, scope.get("tenant"), scope.get("subscription"))
    if asyncio.run(admin.resume(topic, **scope)):
        target.answer({"changed": True}, f"Resumed {what}.")
        return
    pauses = asyncio.run(admin.stats()).pauses
    paused = "; ".join(map(scope_of, pauses))
    target.answer({"changed": False}, f"Not paused: {what}." + f" Paused: {paused}." * bool(paused))
