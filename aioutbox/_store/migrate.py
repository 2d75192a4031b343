"""Creates, upgrades and verifies the schema."""

import asyncio
from importlib.resources.abc import Traversable
from itertools import chain
from typing import Any

import asyncpg

from aioutbox._errors import SchemaError
from aioutbox._options import DEFAULT_SCHEMA, count
from aioutbox._store.connections import Connection
from aioutbox._store.database import MAX_TIMEOUT, Database, sqlstate
from aioutbox._store.sql import SQL_FILES, VERSION, statement, template

_RENAMED = "AO003"
_OLDER_RELAYS_STOP = (
    " That stops the relays of older releases, and cannot be undone. So if your application is to"
    " stay on its release for now, use that release here too."
)


def _entries(folder: Traversable) -> list[Traversable]:
    return sorted(folder.iterdir(), key=lambda entry: entry.name)


def _texts(folder: Traversable) -> list[str]:
    return [file.read_text("utf-8") for file in _entries(folder)]


# A new outbox gets the current tables at once, and an existing one gets each migration that it
# lacks. The functions follow either, in their current form.
TABLES = (SQL_FILES / "schema.sql").read_text("utf-8")
MIGRATIONS = [_texts(folder) for folder in _entries(SQL_FILES / "migrations")]


def migration_sql(schema: str = DEFAULT_SCHEMA, *, from_version: int = 0) -> str:
    """Return the SQL that installs or upgrades the outbox. Run it in one transaction.

    The SQL changes nothing if it has been applied before, or if the schema is a later one.

    Args:
        schema: The PostgreSQL schema that holds the outbox.
        from_version: The version that is installed now, or 0 if there is no outbox yet.
    """
    count("from_version", from_version, least=0, most=VERSION)
    # One EXECUTE for each file, because PostgreSQL quotes the whole of a failed one in its error.
    steps = "\n\n".join(
        f"EXECUTE $step$\n{step}$step$;"
        for step in (*_table_steps(from_version), *_texts(SQL_FILES / "functions"))
    )
    block = statement("apply_steps", schema).format(from_version=from_version, steps=steps)
    begin, end = statement("begin_migration", schema), statement("end_migration", schema)
    return f"{begin}\n\n{block}\n\n{end}\n"


def _table_steps(from_version: int) -> list[str]:
    if from_version == 0:
        return [TABLES]
    # The first migration starts from version 1.
    pending = MIGRATIONS[from_version - 1 :]
    return [template("lock_tables"), *chain(*pending)] if pending else []


async def installed_version(database: Database) -> int:
    """Return the schema's version, or 0 if it holds no outbox. This locks no table."""
    if not await database.value("is_installed", database.schema):
        return 0
    return int(await database.value("schema_version"))


async def ensure_schema(database: Database, *, migrate: bool, upgrade: bool = True) -> bool:
    """Migrate if allowed, and raise unless the schema then serves this release. True if changed.

    Without `upgrade` it may create the schema, but leaves an older one as it is.
    """
    version = await installed_version(database)
    migrate = migrate and (upgrade or version in (0, VERSION))
    changed = False
    renamed = await _renamed(database) if version >= VERSION else None
    if migrate and (version < VERSION or (renamed and version == VERSION)):
        async with database.connection() as connection:
            changed = await _upgrade(database, connection, restate_functions=bool(renamed))
        version, renamed = await installed_version(database), None
    found = f"The schema {database.schema!r} is at version {version}"
    if version < VERSION:
        raise SchemaError(
            f"{found}, and this release needs {VERSION}. Run `aioutbox migrate`, "
            "apply `aioutbox migrate --sql`, or start an Outbox with migrate=True."
            + (_OLDER_RELAYS_STOP if version else "")
        )
    if version > VERSION and await database.value("oldest_served") > VERSION:
        raise SchemaError(f"{found}, which no longer serves this release. Upgrade aioutbox.")
    if renamed:
        raise SchemaError(renamed)
    if table := await database.value("guarded_table", database.schema):
        raise SchemaError(
            f"The table {table!r} of the schema {database.schema!r} has row-level security, which "
            "could hide records from this role. Connect as its owner, or as a role with BYPASSRLS."
        )
    return changed


async def _renamed(database: Database) -> str | None:
    """Return the error's text if the schema was renamed and its functions use the old name."""
    try:
        await database.run("require_home")
    except asyncpg.PostgresError as error:
        if sqlstate(error) != _RENAMED:
            raise
        return str(error)
    return None


async def _upgrade(database: Database, connection: Connection, *, restate_functions: bool) -> bool:
    schema = database.schema

    async def value(name: str, *args: object) -> Any:
        return (await connection.fetch(statement(name, schema), *args, timeout=MAX_TIMEOUT))[0][0]

    failure = f"The schema {schema!r} was not migrated, and nothing changed"
    try:
        async with asyncio.timeout(MAX_TIMEOUT), database.transaction(connection):
            await connection.execute(statement("begin_migration", schema), timeout=MAX_TIMEOUT)
            # Read the version again: another process may have migrated while we waited to lock.
            version = await value("schema_version") if await value("is_installed", schema) else 0
            if version > VERSION or (version == VERSION and not restate_functions):
                return False
            sql = migration_sql(schema, from_version=version)
            await connection.execute(sql, timeout=MAX_TIMEOUT)
    except asyncpg.LockNotAvailableError as error:
        raise SchemaError(
            f"{failure}: another session, such as a dump, holds a lock that it needs. "
            "Start again once that has finished."
        ) from error
    except asyncpg.InsufficientPrivilegeError as error:
        raise SchemaError(
            f"{failure}: {error}. Apply `aioutbox migrate --sql` as a role that may run DDL."
        ) from error
    except (asyncpg.DuplicateTableError, asyncpg.DuplicateObjectError) as error:
        raise SchemaError(f"{failure}: {error}. Give the outbox a schema of its own.") from error
    return True
