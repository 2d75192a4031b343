"""Tells errors that a retry can cure from those that it cannot."""

import errno
import socket

import asyncpg

from aioutbox._errors import PermanentError, TransientError

_TRANSIENT_TYPES = (
    TransientError,
    TimeoutError,
    ConnectionError,
    socket.gaierror,
    asyncpg.InvalidCachedStatementError,
    asyncpg.TargetServerAttributeNotMatched,
)
_NETWORK_ERRNOS = {
    None,  # asyncio's summary of several failed addresses
    errno.EADDRNOTAVAIL,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETRESET,
    errno.ENETUNREACH,
    errno.ENOTCONN,
}
_TRANSIENT_SQLSTATES = (
    "08",  # connection exceptions
    "53",  # insufficient resources, such as too many connections
    "25006",  # read-only: a demoted primary
    "25P03",  # idle in a transaction for too long
    "40001",  # serialization failure
    "40P01",  # deadlock
    "55P03",  # lock timeout
    "57014",  # statement timeout
    "57P01",  # shutdown
    "57P02",  # crash
    "57P03",  # starting up
    "57P05",  # idle for too long
)
# Their text may name a `timeout` argument, but they say that the call itself is wrong.
_MISTAKES = (
    PermanentError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    NameError,
    ArithmeticError,
    AssertionError,
    NotImplementedError,
)
_PHRASES = ("deadlock detected", "connection reset by peer", "too many connections", "timeout")
_MAX_CAUSES = 20


def is_transient(error: BaseException) -> bool:
    """Say whether a retry may cure the error, or the error that caused it.

    This is true for timeouts, connection errors and `TransientError`, and for PostgreSQL's
    deadlocks, serialization failures, lock timeouts, shutdowns and "too many connections". It is
    never true for "no rows", bad arguments, constraint violations or cancellation.

    The error's type and SQLSTATE decide. Only where they say nothing is its text searched, for
    "deadlock detected", "connection reset by peer", "too many connections" or "timeout".
    """
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and len(chain) < _MAX_CAUSES:
        if isinstance(link, ExceptionGroup):
            return all(map(is_transient, link.exceptions))
        verdict = _verdict_by_type(link)
        if verdict is not None:
            return verdict
        chain.append(link)
        # asyncpg reports a connection that died in a transaction while handling the real error.
        hides_cause = isinstance(link, asyncpg.InterfaceError)
        link = link.__cause__ or (link.__context__ if hides_cause else None)
    if any(isinstance(link, _MISTAKES) for link in chain):
        return False
    return any(phrase in str(link).lower() for link in chain for phrase in _PHRASES)


def _verdict_by_type(error: BaseException) -> bool | None:
    if not isinstance(error, Exception) or isinstance(error, PermanentError):
        return False
    if isinstance(error, _TRANSIENT_TYPES):
        return True
    sqlstate = getattr(error, "sqlstate", None)
    if isinstance(sqlstate, str):
        return sqlstate.startswith(_TRANSIENT_SQLSTATES)
    if type(error) is OSError:
        return error.errno in _NETWORK_ERRNOS
    # Clients such as redis-py define their own classes under the builtins' names.
    if any(base.__name__ in ("ConnectionError", "TimeoutError") for base in type(error).__mro__):
        return True
    return False if isinstance(error, FileNotFoundError | PermissionError) else None
