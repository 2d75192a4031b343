"""What the store says about subscriptions: their routing, and the errors of their statements."""

from collections.abc import Iterator
from contextlib import contextmanager

import asyncpg

from aioutbox._errors import ConfigurationError
from aioutbox._store.database import Database, sqlstate

_REFUSED = "AO012"
_REMOVED = "AO013"
_UNKNOWN = "AO014"


async def is_routed(database: Database, subscription: str) -> bool:
    """Whether topics go to different brokers. A relay that has only a URL cannot know that."""
    return bool(await database.value("stored_routing", subscription))


def is_removal(error: BaseException) -> bool:
    return sqlstate(error) == _REMOVED


def is_unknown(error: BaseException) -> bool:
    return sqlstate(error) == _UNKNOWN


@contextmanager
def refusals() -> Iterator[None]:
    """Raise `ConfigurationError` if the database refuses a subscription as it was described."""
    try:
        yield
    except asyncpg.PostgresError as error:
        if sqlstate(error) != _REFUSED:
            raise
        raise ConfigurationError(str(error)) from None
