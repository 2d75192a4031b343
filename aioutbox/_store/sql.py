"""Loads the named statements of `queries/*.sql`."""

import re
from functools import cache, lru_cache
from importlib.resources import files

from aioutbox._options import quoted_schema

SQL_FILES = files("aioutbox._store")
VERSION = 1 + len(list((SQL_FILES / "migrations").iterdir()))
"""The schema version that this release installs. Each migration adds one to version 1."""


@cache
def _templates() -> dict[str, str]:
    templates: dict[str, str] = {}
    for file in (SQL_FILES / "queries").iterdir():
        parts = re.split(r"^-- name: (\w+)\n", file.read_text("utf-8"), flags=re.MULTILINE)
        for name, body in zip(parts[1::2], parts[2::2], strict=True):
            templates[name] = re.sub(r"^\s*--.*\n", "", body, flags=re.MULTILINE).strip()
    return templates


def template(name: str) -> str:
    """The statement headed `-- name: <name>`, with `{schema}` still in it."""
    return _templates()[name]


@lru_cache(maxsize=1024)
def statement(name: str, schema: str) -> str:
    sql = template(name).replace("{version}", str(VERSION))
    return sql.replace("{schema}", quoted_schema(schema))


def integer_array(numbers: list[int]) -> str:
    """The array as PostgreSQL spells it."""
    return "{" + str(numbers)[1:-1] + "}"
