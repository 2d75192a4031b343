"""Turns a missing library into an error that names its extra."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(f"{error}: install aioutbox[{extra}].", name=error.name) from error
