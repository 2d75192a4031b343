"""`aioutbox requeue`, `skip`, `fail` and `prune`."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Annotated, Any, NamedTuple
from uuid import UUID

import typer

from aioutbox import ConfigurationError, Status
from aioutbox._admin.changing import CHANGEABLE, change_status, selection_to_change
from aioutbox._admin.filters import Selection, record_id
from aioutbox._admin.preview import Preview, preview
from aioutbox._admin.times import spell_age, spell_time
from aioutbox._admin.wording import command, counted
from aioutbox._cli import output
from aioutbox._cli.options import IdsArgument, Target, YesOption, option
from aioutbox._options import seconds
from aioutbox._store.admin import AdminStore, Changed, Verb
from aioutbox.admin import Admin, Matches, Reason


class _Words(NamedTuple):
    help: str
    past: str
    effect: str


VERBS: dict[Verb, _Words] = {
    "requeue": _Words(
        "Retry failed records now, or send done records again.\n\n"
        "A failed record keeps its place in its key's order. A done record goes out after its "
        "key's other records, with the same id.",
        "Requeued",
        "Requeued records are published",
    ),
    "skip": _Words(
        "Give records up without publishing them, so that later records of their keys go out.",
        "Skipped",
        "Skipped records are not published",
    ),
    "fail": _Words(
        "Stop trying pending records until someone requeues or skips them. Each holds up its key.",
        "Failed",
        "Failed records hold their keys until they are requeued or skipped",
    ),
}
_HOW_TO_CHOOSE = (
    "Give ids, filters or both. Filters alone match failed records, unless `--status` or "
    "`--outcome` says otherwise. A change by filters shows its count and asks first, and then "
    "changes only the records that it counted. Records that a relay holds are left alone."
)
_MOST_EXPLAINED = 20
_SKIPPED_TERMS = {
    "only": "only the skipped ones",
    "include": "the skipped ones too",
    "exclude": "not the skipped ones",
}


def status_command(verb: Verb) -> Callable[..., None]:
    def change(
        target: Target,
        filters: Any,
        ids: IdsArgument = None,
        yes: YesOption = False,
    ) -> None:
        admin, named = target.admin(), {record_id(id) for id in ids or ()}
        selection = asyncio.run(selection_to_change(admin, verb, [*named], filters))
        if selection.status not in {None, *CHANGEABLE[verb]}:
            choices = " or ".join(f"--status {one}" for one in sorted(CHANGEABLE[verb]))
            raise ConfigurationError(
                f"{verb} does not change {selection.status} records. Pass {choices}."
            )
        if named:
            _change_by_ids(target, verb, named, filters)
        else:
            _change_by_filters(target, verb, filters, ask=not yes)

    change.__doc__ = f"{VERBS[verb].help}\n\n{_HOW_TO_CHOOSE}"
    return change


def _change_by_filters(target: Target, verb: Verb, filters: dict[str, Any], *, ask: bool) -> None:
    admin = target.admin()
    with output.progress("Counting") as report:
        matches = asyncio.run(admin.select(on_progress=report, **filters))
    selection, expected = matches.selection, len(matches)
    if not matches:
        output.note(asyncio.run(_why_none(admin, filters)))
    elif ask:
        with output.progress("Counting deliveries"):
            taken = asyncio.run(preview(admin, matches))
        output.confirm(_question(verb, matches, taken))
    changed = _apply(admin, verb, [matches], {}, expected)
    _answer(target, verb, changed, _spell(changed.records, selection))
    if changed.records < expected:
        output.note(
            f"{expected - changed.records:,} of the {expected:,} did not change. Each is in "
            f"progress, is no longer {selection.status}, or has nothing to {verb}."
        )


def _question(verb: Verb, matches: Matches, taken: Preview) -> str:
    again = " again" if matches.selection.status is Status.DONE else ""
    effect = f"{VERBS[verb].effect}{again}."
    records = _spell(len(matches), matches.selection)
    if not taken.by_subscription:
        return f"About to {verb} {records}. {effect}"
    each = ", ".join(f"{count:,} for {name!r}" for name, count in taken.by_subscription.items())
    if taken.deliveries == len(matches):
        return f"About to {verb} {records}: {each}. {effect}"
    return (
        f"About to {verb} {records}, in {taken.deliveries:,} deliveries: {each}. {effect} "
        "To change only one subscription, pass --subscription."
    )


def _change_by_ids(target: Target, verb: Verb, ids: set[UUID], filters: dict[str, Any]) -> None:
    admin = target.admin()
    changed = _apply(admin, verb, [*ids], filters, len(ids))
    _answer(target, verb, changed, counted(changed.records, "record"))
    if not (unexplained := len(ids) - changed.records):
        return
    output.complain(f"{unexplained:,} of {len(ids):,} did not change.")
    for id in sorted(ids)[:_MOST_EXPLAINED]:
        why = asyncio.run(admin.why(id, subscription=filters.get("subscription")))
        if verb == "requeue" and why.reason is Reason.SCHEDULED:
            output.note(f"{id}: {why.summary} A requeue does not bring that time forward.")
            unexplained -= 1
        elif not changed.records:  # Otherwise we cannot tell whether this record changed.
            output.note(f"{id}: {why.summary} {why.next_step}")
            unexplained -= 1
    if filters:
        output.note("A record is left out by the filters unless it matches them all.")
    if unexplained > 0:
        output.note(
            f"A record is left alone if it is unknown, is in progress, or has nothing to {verb}. "
            f"See {command(target.schema, 'why', 'ID')}."
        )
    raise typer.Exit(1)


def _apply(admin: Admin, verb: Verb, chosen: list[Any], filters: Any, expected: int) -> Changed:
    with output.progress(VERBS[verb].past, expected) as report:
        return asyncio.run(
            change_status(admin, verb, chosen, filters, lambda so_far: report(so_far.records))
        )


def _answer(target: Target, verb: Verb, changed: Changed, records: str) -> None:
    if changed.deliveries > changed.records:
        records += f", in {changed.deliveries:,} deliveries"
    target.answer({"changed": changed.deliveries}, f"{VERBS[verb].past} {records}.")


async def _why_none(admin: Admin, filters: dict[str, Any]) -> str:
    """Say why nothing matched. Usually the records exist, but have another status."""
    others: Any = {
        name: filters[name] for name in filters.keys() - {"status", "outcome", "skipped"}
    }
    found = await admin.list(limit=1, patience=1, newest_first=True, **others)
    if not found:
        return "No record of any status was found. Check the filters with `aioutbox list`."
    state, choice = found[0].outcome or found[0].status, "outcome" if found[0].outcome else "status"
    return f"The newest record that matches is {state}. To choose those, pass --{choice} {state}."


def _spell(count: int, selection: Selection) -> str:
    terms = [
        f"{name} {repr(str(value)) if isinstance(value, str) else spell_time(value)}"
        for name, value in output.fields_of(replace(selection, status=None, skipped=None)).items()
        if isinstance(value, str | datetime)
    ]
    if selection.skipped:
        terms.append(_SKIPPED_TERMS[selection.skipped])
    return counted(count, f"{selection.status} record") + (f" ({', '.join(terms)})" * bool(terms))


def prune(
    target: Target,
    older_than: Annotated[
        str,
        option(
            "Delete records that have been done for this long, such as `7d`.",
            "DURATION",
            "--older-than",
            "--retention",
        ),
    ],
    yes: YesOption = False,
) -> None:
    """Delete done records now, skipped ones too, whatever the stored retention.

    Relays prune by themselves, so this is rarely needed. A pruned record cannot be sent again, and
    its id counts as new. The command shows its count and asks first.
    """
    admin, retention = target.admin(), seconds("--older-than", older_than, allow_zero=True)
    # The cutoff is fixed before the question, so a slow answer deletes no more than was counted.
    cutoff = asyncio.run(AdminStore(target.database()).time_ago(retention))
    expected = None
    if not yes:
        with output.progress("Counting"):
            expected = asyncio.run(admin.count_prunable(cutoff))
        if expected:
            output.confirm(
                f"About to delete up to {counted(expected, 'record')}, done for over "
                f"{spell_age(retention)}. They can no longer be replayed, and their ids will "
                "count as new."
            )
    pruned = 0
    if expected != 0:
        with output.progress("Pruned", expected) as report:
            pruned = asyncio.run(admin.prune(cutoff, on_progress=report))
    target.answer({"changed": pruned}, f"Pruned {counted(pruned, 'record')}.")
