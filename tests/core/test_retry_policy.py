import asyncio
import errno
from datetime import timedelta

import asyncpg
import pytest
import tenacity

from aioutbox import (
    ConfigurationError,
    PermanentError,
    RetryPolicy,
    TransientError,
    is_transient,
    retry,
)


def caused(error, cause):
    error.__cause__ = cause
    return error


def failing(*errors):
    remaining = list(errors)

    async def call(*args, **kwargs):
        call.count += 1
        if remaining:
            raise remaining.pop(0)
        return args, kwargs

    call.count = 0
    return call


class ClientError(Exception):
    pass


@pytest.mark.parametrize(
    "error",
    [
        TimeoutError(),
        ConnectionResetError(),
        OSError(errno.EHOSTUNREACH, "No route to host"),
        TransientError(),
        asyncpg.DeadlockDetectedError(),
        asyncpg.SerializationError(),
        asyncpg.TooManyConnectionsError(),
        asyncpg.AdminShutdownError(),
        asyncpg.CannotConnectNowError(),
        asyncpg.ConnectionDoesNotExistError(),
        caused(RuntimeError("wrapped"), ConnectionRefusedError()),
        ExceptionGroup("both", [TimeoutError(), ConnectionError()]),
        Exception("ERROR: Deadlock detected"),
        ClientError("read: connection reset by peer"),
        Exception("too many connections"),
        Exception("i/o timeout"),
    ],
    ids=repr,
)
def test_transient_errors(error):
    assert is_transient(error)


@pytest.mark.parametrize(
    "error",
    [
        Exception("no rows in result set"),
        ValueError("timeout must be positive"),
        TypeError("unexpected keyword argument 'timeout'"),
        KeyError("timeout"),
        asyncpg.UniqueViolationError("duplicate key 'timeout'"),
        asyncpg.UndefinedColumnError('column "timeout" does not exist'),
        asyncpg.InterfaceError("another operation is in progress"),
        FileNotFoundError("timeout.conf"),
        caused(PermanentError(), TimeoutError()),
        caused(asyncio.CancelledError("timeout"), TimeoutError()),
        ExceptionGroup("mixed", [TimeoutError(), ValueError()]),
    ],
    ids=repr,
)
def test_lasting_errors(error):
    assert not is_transient(error)


def test_immediate_retries_come_before_the_backoff():
    policy = RetryPolicy(immediate_retries=3, backoff_retries=3, delay=1, jitter=False)
    waits = [policy.next_delay(OSError(), attempt) for attempt in range(1, 8)]
    assert waits == [0, 0, 0, 1, 2, 4, None]


@pytest.mark.parametrize("attempt", [64, 1100, 100_000, 2**31])
def test_the_wait_stays_within_max_delay_and_keeps_its_jitter(attempt):
    waits = {RetryPolicy().next_delay(OSError(), attempt) for _ in range(20)}
    assert len(waits) > 1
    assert all(30 <= wait <= 60 for wait in waits)


@pytest.mark.parametrize(
    ("retry_after", "wait"),
    [(2, 2), (timedelta(seconds=3), 3), (1e30, 60), (-5, 0), (float("nan"), 60)],
)
def test_retry_after_sets_the_wait_within_bounds(retry_after, wait):
    assert RetryPolicy().next_delay(TransientError(retry_after=retry_after), 1) == wait


def test_the_relay_retries_everything_but_permanent_errors():
    assert RetryPolicy().next_delay(ValueError(), 1000) is not None
    assert RetryPolicy().next_delay(PermanentError(), 1) is None


def test_tenacity_strategies_replace_the_schedule():
    policy = RetryPolicy(
        wait=tenacity.wait_incrementing(1, 2),
        stop=tenacity.stop_after_attempt(4) | tenacity.stop_after_delay(100),
    )
    assert [policy.next_delay(OSError(), attempt) for attempt in range(1, 5)] == [1, 3, 5, None]
    assert policy.next_delay(OSError(), 1, elapsed=101) is None


async def test_a_call_is_retried_twice_and_its_last_error_raised_as_itself():
    errors = [TimeoutError(n) for n in range(5)]
    call = failing(*errors)
    with pytest.raises(TimeoutError) as raised:
        await RetryPolicy(delay=0).call(call)
    assert raised.value is errors[2]


async def test_the_predicate_gates_immediate_retries_too():
    call = failing(TimeoutError())
    with pytest.raises(TimeoutError):
        await RetryPolicy(immediate_retries=3, is_transient=lambda error: False).call(call)
    assert call.count == 1


async def test_cancellation_is_never_retried():
    call = failing(asyncio.CancelledError())
    with pytest.raises(asyncio.CancelledError):
        await RetryPolicy(is_transient=lambda error: True).call(call)
    assert call.count == 1


async def test_a_policy_decorates_and_serves_many_tasks():
    policy = RetryPolicy(delay=0)
    calls = [policy(failing(*[TimeoutError()] * (n % 4)))(n, fn=n) for n in range(40)]
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert [isinstance(result, TimeoutError) for result in results] == [
        n % 4 == 3 for n in range(40)
    ]
    assert results[2] == ((2,), {"fn": 2})


async def test_retry_awaits_what_a_lambda_returns():
    call = failing(*[ConnectionError()] * 4)
    assert await retry(lambda: call(1), attempts=5, delay=0) == ((1,), {})
    assert call.count == 5


@pytest.mark.parametrize(
    "options",
    [
        {"immediate_retries": -1},
        {"backoff_retries": 1.5},
        {"delay": "soon"},
        {"backoff_factor": 0.5},
        {"max_delay": float("inf")},
        {"wait": 3},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        RetryPolicy(**options)
