"""What a start does in the database before anything is claimed."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import tenacity

from aioutbox._errors import DatabaseUnavailableError, SchemaError
from aioutbox._redact import describe
from aioutbox._relay.reporter import Reporter
from aioutbox._retry import RetryPolicy
from aioutbox._store.database import Database
from aioutbox._store.migrate import ensure_schema
from aioutbox._transient import is_transient

T = TypeVar("T")


def _is_unreachable(error: BaseException) -> bool:
    return is_transient(error) and not isinstance(error, SchemaError)


# Long enough for a database that starts together with the application.
_START_POLICY = RetryPolicy(
    delay=0.1, max_delay=1, is_transient=_is_unreachable, stop=tenacity.stop_before_delay(5)
)


async def patiently(step: Callable[[], Awaitable[T]]) -> T:
    try:
        return await _START_POLICY.call(step)
    except Exception as error:
        if not _is_unreachable(error):
            raise
        raise DatabaseUnavailableError(
            f"PostgreSQL is not reachable ({describe(error)}). "
            "Check the database's address, and that it is running."
        ) from error


async def prepare_schema(
    database: Database, reporter: Reporter, *, migrate: bool, upgrade: bool
) -> None:
    if await patiently(partial(ensure_schema, database, migrate=migrate, upgrade=upgrade)):
        reporter.log(logging.INFO, "Migrated the schema %r", database.schema)
