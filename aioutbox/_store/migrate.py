"""Creates, upgrades and verifies the schema."""

from aioutbox._store.sql import SQL_FILES, statement


def _read_folder(name: str) -> list[str]:
    files = sorted((SQL_FILES / name).iterdir(), key=lambda file: file.name)
    return [file.read_text("utf-8") for file in files]


_MIGRATIONS = _read_folder("migrations")
SCHEMA_VERSION = len(_MIGRATIONS)


def migration_sql(schema: str = "aioutbox", *, from_version: int = 0) -> str:
    """The SQL that brings a schema at `from_version` up to date. Run it in one transaction."""
    steps = [statement("begin_migration", schema), *_MIGRATIONS[from_version:]]
    steps += _read_folder("functions")
    steps.append(statement("end_migration", schema).replace("__version__", str(SCHEMA_VERSION)))
    return "\n\n".join(steps) + "\n"
