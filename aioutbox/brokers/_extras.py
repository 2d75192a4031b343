"""Turns a missing client library into an error that names its extra."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"This broker needs its client library ({error}): install aioutbox[{extra}].",
            name=error.name,
        ) from error
