"""`aioutbox migrate`."""

import asyncio
from collections.abc import Mapping
from typing import Annotated

import typer

from aioutbox import ConfigurationError, migration_sql
from aioutbox._cli import output
from aioutbox._cli.factories import open_outboxes
from aioutbox._cli.options import Target, flag, option, refuse_beside_factory
from aioutbox._store.migrate import ensure_schema
from aioutbox._store.sql import VERSION


def migrate(
    target: Target,
    factory: Annotated[
        str | None,
        typer.Argument(
            metavar="MODULE:FACTORY",
            help="A function that gives the application's outboxes, as for `run`.",
        ),
    ] = None,
    sql: Annotated[
        bool, flag("Print the SQL as one transaction, and run nothing.", "--sql")
    ] = False,
    from_version: Annotated[
        int, option("With `--sql`, start from this version of the schema.", "N")
    ] = 0,
) -> None:
    """Create or upgrade the outbox's schema. It is safe to repeat.

    With a factory, the command migrates each of its outboxes, even one with `migrate=False`, and
    stores their subscriptions. Run that as the first step of a deploy.
    """
    if sql and factory is not None:
        raise ConfigurationError("--sql cannot store a factory's subscriptions. Drop one of them.")
    if sql:
        script = migration_sql(target.schema, from_version=from_version)
        if target.as_json:
            output.emit_json({"sql": script})
        else:
            print(f"BEGIN;\n\n{script}\nCOMMIT;")
        return
    if from_version:
        raise ConfigurationError("--from-version is only for --sql. Add --sql, or drop it.")
    if factory is not None:
        refuse_beside_factory(target.context)
        asyncio.run(_prepare(target, factory))
        return
    changed = asyncio.run(ensure_schema(target.database(), migrate=True))
    target.answer({"changed": changed, "version": VERSION}, _spell(target.schema, changed))


async def _prepare(target: Target, factory: str) -> None:
    prepared, lines, any_changed = [], [], False
    async with open_outboxes(factory) as given:
        for outbox in given.values() if isinstance(given, Mapping) else given:
            # Even with migrate=False, which leaves the migration to a step such as this one.
            changed = await ensure_schema(outbox._database, migrate=True)
            await outbox.prepare()
            schema, name = outbox._database.schema, outbox.subscription
            any_changed |= changed
            prepared.append({"schema": schema, "subscription": name})
            lines.append(f"{_spell(schema, changed)} The subscription {name!r} is stored.")
    target.answer({"changed": any_changed, "version": VERSION, "prepared": prepared}, *lines)


def _spell(schema: str, changed: bool) -> str:
    return f"The schema {schema!r} is {'now' if changed else 'already'} at version {VERSION}."
