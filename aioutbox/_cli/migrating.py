"""`aioutbox migrate`."""

import asyncio
from typing import Annotated

from aioutbox import ConfigurationError, migration_sql
from aioutbox._cli import output
from aioutbox._cli.options import Target, flag, option
from aioutbox._store.migrate import ensure_schema
from aioutbox._store.sql import VERSION


def migrate(
    target: Target,
    sql: Annotated[bool, flag("Print the SQL and run nothing.", "--sql")] = False,
    from_version: Annotated[int, option("With --sql: the version in place.", "N")] = 0,
) -> None:
    """Create or upgrade the outbox's schema."""
    if sql:
        script = migration_sql(target.schema, from_version=from_version)
        if target.as_json:
            output.emit_json({"sql": script})
        else:
            print(f"BEGIN;\n\n{script}\nCOMMIT;")
        return
    if from_version:
        raise ConfigurationError("--from-version is only for --sql. Add --sql, or drop it.")
    changed = asyncio.run(ensure_schema(target.database(), migrate=True))
    target.answer(
        {"changed": changed, "version": VERSION},
        f"The schema {target.schema!r} is {'now' if changed else 'already'} at version {VERSION}.",
    )
