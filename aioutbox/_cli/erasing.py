"""`aioutbox erase`."""

import asyncio
from collections.abc import Callable
from typing import Any
from uuid import UUID

import typer

from aioutbox import ConfigurationError
from aioutbox._admin.admin import MAX_PAGE
from aioutbox._admin.filters import record_id
from aioutbox._admin.wording import counted
from aioutbox._cli import output
from aioutbox._cli.options import IdsArgument, Target, YesOption
from aioutbox.admin import Admin


def erase(
    target: Target,
    filters: dict[str, Any],
    ids: IdsArgument = None,
    yes: YesOption = False,
) -> None:
    """Remove the payloads, headers, keys and errors of records for good.

    Give ids, filters or both. The filters match records of every status, and an undelivered record
    that is erased is never sent. The command shows its count and asks first.
    """
    if not ids and not filters:
        raise ConfigurationError("erase needs ids or at least one filter, such as --key.")
    admin, chosen = target.admin(), [*{record_id(id) for id in ids or ()}]
    if not ids:
        with output.progress("Counting") as report:
            chosen, filters = asyncio.run(_not_yet_erased(admin, filters, report)), {}
    if chosen and not yes:
        output.confirm(
            f"About to erase {counted(len(chosen), 'record')}. That cannot be undone, and those "
            "not yet delivered are never sent."
        )
    with output.progress("Erased", len(chosen)) as report:
        erased = asyncio.run(admin.erase(*chosen, on_progress=report, **filters)) if chosen else 0
    target.answer({"changed": erased}, f"Erased {counted(erased, 'record')}.")
    if erased:
        output.note("Brokers, logs and backups keep their copies, and dead rows last until vacuum.")
    if ids and erased < len(chosen):
        output.complain(
            f"{len(chosen) - erased:,} of the ids are unknown, "
            f"{'left out by the filters, ' * bool(filters)}or were erased before."
        )
        raise typer.Exit(1)
    if not chosen:
        output.note("No record matches that is not erased already.")


async def _not_yet_erased(
    admin: Admin, filters: dict[str, Any], report: Callable[[int], None]
) -> list[UUID]:
    """Search from the newest record back, so that a busy writer cannot keep the search going."""
    found: list[UUID] = []
    cursor = None
    async with admin:
        while True:
            page = await admin.list(limit=MAX_PAGE, cursor=cursor, newest_first=True, **filters)
            found += (record.id for record in page if not record.erased)
            report(len(found))
            if (cursor := page.cursor) is None:
                return found
