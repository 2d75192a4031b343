"""Opens the broker that `--broker` names."""

import inspect
import os
import pkgutil
import re
import sys
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any

from aioutbox import Broker, ConfigurationError, OutboxError
from aioutbox._redact import describe
from aioutbox.brokers import broker_from_url

_FACTORY = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


@asynccontextmanager
async def open_broker(name: str) -> AsyncIterator[Broker]:
    """`name` is a URL or `module:factory`."""
    async with AsyncExitStack() as stack:
        if not _FACTORY.fullmatch(name.strip()):
            yield await stack.enter_async_context(broker_from_url(name))
            return
        try:
            broker = await _call_factory(name.strip(), stack)
        except OutboxError:
            raise
        except Exception as error:
            raise ConfigurationError(
                f"--broker gave no broker. {describe(error)}. Name a function that takes no "
                "arguments, as package.module:function, importable from this folder."
            ) from error
        yield broker


async def _call_factory(name: str, stack: AsyncExitStack) -> Any:
    sys.path.insert(0, os.getcwd())
    found = pkgutil.resolve_name(name)
    if inspect.isclass(found) or not hasattr(found, "publish"):
        found = found()
    if inspect.isawaitable(found):
        found = await found
    if isinstance(found, AbstractAsyncContextManager):
        return await stack.enter_async_context(found) or found
    return found
