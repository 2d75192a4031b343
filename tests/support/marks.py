"""Marks for tests that depend on the interpreter."""

import sys

import pytest

inspects_an_async_mock = pytest.mark.xfail(
    sys.version_info < (3, 11, 6),
    reason="In early releases of Python 3.11, inspect.signature fails on an AsyncMock.",
    raises=TypeError,
)
