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
from aioutbox._admin.times import spell_age, spell_time
from aioutbox._admin.wording import command, counted
from aioutbox._cli import output
from aioutbox._cli.options import IdsArgument, Target, YesOption, option
from aioutbox._options import seconds
from aioutbox._store.admin import AdminStore, Verb
from aioutbox.admin import Admin, Reason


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
_MOST_EXPLAINED = 100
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
        named = {record_id(id) for id in ids or ()}
        admin = target.admin()
        selection = asyncio.run(selection_to_change(admin, verb, [*named], filters))
        if selection.status not in {None, *CHANGEABLE[verb]}:
            choices = " or ".join(f"--status {one}" for one in sorted(CHANGEABLE[verb]))
            raise ConfigurationError(
                f"{verb} does not change {selection.status} records. Pass {choices}."
            )
        if named:
            chosen: list[Any] = [*named]
            expected = len(named)
        else:
            with output.progress("Counting") as report:
                matches = asyncio.run(admin.select(on_progress=report, **filters))
            if not matches:
                output.note(asyncio.run(_why_none(admin, filters)))
            chosen, expected, filters = [matches], len(matches), {}
            if expected and not yes:
                again = " again" * (selection.status is Status.DONE)
                several = not selection.subscription and len(asyncio.run(admin.subscriptions())) > 1
                output.confirm(
                    f"About to {verb} {_spell(expected, selection)}. {VERBS[verb].effect}{again}."
                    + " That goes for every subscription; --subscription chooses one." * several
                )
        with output.progress(VERBS[verb].past, expected) as report:
            deliveries, records = asyncio.run(
                change_status(admin, verb, chosen, filters, lambda so_far: report(so_far.records))
            )
        summary = counted(records, "record") if named else _spell(records, selection)
        summary += f", in {deliveries:,} deliveries" * (deliveries > records)
        target.answer({"changed": deliveries}, f"{VERBS[verb].past} {summary}.")
        if not named and records < expected:
            output.note(
                f"{expected - records:,} of the {expected:,} did not change: under a lease, "
                f"no longer {selection.status}, or with nothing to {verb}."
            )
        unexplained = len(named) - records
        if unexplained > 0 and verb == "requeue":
            unexplained -= asyncio.run(_name_scheduled(admin, named, selection.subscription))
        if unexplained > 0:
            output.complain(
                f"{unexplained:,} of {len(named):,} did not change: unknown, "
                f"{'left out by the filters, ' * bool(filters)}under a lease, "
                f"or with nothing to {verb}. See "
                f"{command(target.schema, 'why', *named if len(named) == 1 else ['ID'])}."
            )
        if records < len(named):
            raise typer.Exit(1)

    change.__doc__ = f"{VERBS[verb].help}\n\n{_HOW_TO_CHOOSE}"
    return change


async def _name_scheduled(admin: Admin, ids: set[UUID], subscription: str | None) -> int:
    """Returns how many of the records are scheduled."""
    whys = {
        id: await admin.why(id, subscription=subscription) for id in sorted(ids)[:_MOST_EXPLAINED]
    }
    scheduled = {id: why for id, why in whys.items() if why.reason is Reason.SCHEDULED}
    for id, why in scheduled.items():
        output.complain(f"{id}: {why.summary} A requeue does not bring that time forward.")
    return len(scheduled)


async def _why_none(admin: Admin, filters: dict[str, Any]) -> str:
    """The usual cause is that the records are still pending."""
    others: Any = {
        name: filters[name] for name in filters.keys() - {"status", "outcome", "skipped"}
    }
    found = await admin.list(limit=1, patience=1, newest_first=True, **others)
    if not found:
        return "No record of any status was found. Check the filters with `aioutbox list`."
    state, choice = found[0].outcome or found[0].status, "outcome" if found[0].outcome else "status"
    return f"The latest that the other filters match is {state}. Choose with --{choice}."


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
