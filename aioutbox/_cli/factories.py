"""Opens what the command line names: the application's outboxes, or a broker."""

import inspect
import os
import pkgutil
import re
import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from typing import Any

from aioutbox import Broker, ConfigurationError, Outbox, OutboxError
from aioutbox._errors import first_leaf
from aioutbox._places import place_of
from aioutbox._redact import describe
from aioutbox.brokers import broker_from_url

_FACTORY = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
_HOW_TO_NAME = (
    "Name a function that takes no arguments, as package.module:function, importable from this "
    "folder."
)


@asynccontextmanager
async def open_broker(name: str) -> AsyncIterator[Broker]:
    """`name` is a URL or `module:factory`."""
    is_factory = _FACTORY.fullmatch(name.strip())
    async with _open_factory(name.strip()) if is_factory else broker_from_url(name) as broker:
        if isinstance(broker, Outbox):
            raise ConfigurationError(f"{name} gives an Outbox. Use `aioutbox run {name}`.")
        yield broker


@asynccontextmanager
async def open_outboxes(name: str) -> AsyncIterator[Any]:
    """Yields a list of outboxes, or a mapping of their names to them."""
    name = name.strip()
    if not _FACTORY.fullmatch(name):
        raise ConfigurationError(
            f"The argument is no factory. {_HOW_TO_NAME} A broker's URL goes after --broker."
        )
    async with _open_factory(name) as given:
        found = given if isinstance(given, Mapping | list | tuple) else [given]
        each = list(found.values() if isinstance(found, Mapping) else found)
        strays = [f"a {type(one).__name__}" for one in each if not isinstance(one, Outbox)]
        if strays or not each:
            raise ConfigurationError(
                f"{name} gave {strays[0] if strays else 'no outbox'}. Return or yield an Outbox, "
                "or a list or dict of them. A broker's factory goes after --broker."
            )
        yield found


@asynccontextmanager
async def _open_factory(name: str) -> AsyncIterator[Any]:
    sys.path.insert(0, os.getcwd())
    with _blaming(f"{name} cannot be imported", _HOW_TO_NAME):
        found = pkgutil.resolve_name(name)
    stack = AsyncExitStack()
    with _blaming(f"{name} failed", "It is called with no arguments."):
        found = await _call(found, stack)
    try:
        yield found
    finally:
        # We close the factory without passing it the cancellation or the error. Otherwise its code
        # after a bare `yield` would never run.
        with _blaming(f"{name} failed as it closed", "The relay has stopped.", OutboxError):
            await stack.aclose()


async def _call(found: Any, stack: AsyncExitStack) -> Any:
    if inspect.isasyncgenfunction(found):
        found = asynccontextmanager(found)
    if inspect.isclass(found) or (callable(found) and not hasattr(found, "publish")):
        found = found()
    if inspect.isawaitable(found):
        found = await found
    # Entering an Outbox would start it, which is the command's job.
    if isinstance(found, AbstractAsyncContextManager) and not isinstance(found, Outbox):
        entered = await stack.enter_async_context(found)
        return found if entered is None and hasattr(found, "publish") else entered
    return found


@contextmanager
def _blaming(
    what: str, advice: str, kind: type[OutboxError] = ConfigurationError
) -> Iterator[None]:
    """Report an error as one line with its place, since a traceback could print credentials."""
    try:
        yield
    except OutboxError:
        raise
    except Exception as error:
        cause = first_leaf(error)
        raise kind(f"{what}: {describe(cause)}{place_of(cause)}. {advice}") from error
