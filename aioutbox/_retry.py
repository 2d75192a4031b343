"""Retry policies, built from tenacity's strategies."""

import functools
import inspect
import math
import random
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

import tenacity
from tenacity import RetryCallState

from aioutbox import _transient
from aioutbox._errors import ConfigurationError, PermanentError, TransientError
from aioutbox._options import Duration, count, flag, seconds

P = ParamSpec("P")
T = TypeVar("T")

_APPLICATION_BACKOFF_RETRIES = 2
_RETRYING = tenacity.AsyncRetrying()


class RetryPolicy:
    """Says which errors are retried, how far apart and how often.

    Pass it as `Outbox(retry=...)`. For your own async functions, use it as a decorator or through
    `call`. With `immediate_retries=2, backoff_retries=3, delay=1, jitter=False` there are six
    attempts, with waits of 0, 0, 1, 2 and 4 seconds between them.

    Args:
        immediate_retries: How many retries come first, with no wait.
        backoff_retries: How many retries follow, with a growing wait. By default the relay has no
            limit, and your own calls get 2.
        delay: The first of the growing waits.
        backoff_factor: Each later wait is the one before it times this factor.
        max_delay: No wait is longer than this, even if `wait` or the `retry_after` of a
            `TransientError` asks for more. The relay's wait after a `ThrottledError` is exempt.
        jitter: With True, each wait is shortened at random by up to half.
        is_transient: An error for which this function returns False is never retried. By default
            the relay retries all but `PermanentError`, because a broker may raise anything in an
            outage. Your own calls go by `aioutbox.is_transient`.
        wait: A tenacity strategy that replaces the growing waits.
        stop: A tenacity strategy that replaces the default number of retries. In the relay,
            `stop_after_delay` counts from the record's first failure.
    """

    def __init__(
        self,
        *,
        immediate_retries: int = 0,
        backoff_retries: int | None = None,
        delay: Duration = 0.2,
        backoff_factor: float = 2.0,
        max_delay: Duration = 60,
        jitter: bool = True,
        is_transient: Callable[[BaseException], bool] | None = None,
        wait: Callable[[RetryCallState], float] | None = None,
        stop: Callable[[RetryCallState], bool] | None = None,
    ) -> None:
        self._immediate_retries = count("immediate_retries", immediate_retries, least=0)
        if backoff_retries is not None:
            count("backoff_retries", backoff_retries, least=0, most=2**62)
        self._backoff_retries = backoff_retries
        self._max_delay = seconds("max_delay", max_delay, allow_zero=True)
        self._jitter = flag("jitter", jitter)
        if not isinstance(backoff_factor, int | float) or not 1 <= backoff_factor < math.inf:
            raise ConfigurationError(
                f"backoff_factor={backoff_factor!r} is not usable. Pass a number, 1 or more."
            )
        for name, given in (("is_transient", is_transient), ("wait", wait), ("stop", stop)):
            if given is not None and (not callable(given) or inspect.iscoroutinefunction(given)):
                raise ConfigurationError(
                    f"{name}={given!r} is not usable. Pass a plain function or a tenacity strategy."
                )
        self._backoff = tenacity.wait_exponential(
            multiplier=seconds("delay", delay, allow_zero=True),
            exp_base=float(backoff_factor),
            max=self._max_delay,
        )
        self._is_transient = is_transient
        self._wait = wait
        self._stop = stop

    async def call(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Await `fn` with `args` and `kwargs`, and retry it. The last error is raised as itself.

        Retry a whole transaction, and not a statement inside one. A call that lost its connection
        may have committed, so retry only what is safe to repeat.
        """
        accepts = self._is_transient or _transient.is_transient

        async def attempt() -> T:
            return await fn(*args, **kwargs)

        # A new one for each call: tenacity keeps the state of a call in it.
        result: T = await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(
                lambda error: isinstance(error, Exception) and accepts(error)
            ),
            wait=self._next_wait,
            stop=lambda state: self._gives_up(state, _APPLICATION_BACKOFF_RETRIES),
            reraise=True,
        )(attempt)
        return result

    def __call__(self, fn: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
        @functools.wraps(fn)
        async def with_retries(*args: P.args, **kwargs: P.kwargs) -> T:
            return await self.call(fn, *args, **kwargs)

        return with_retries

    def next_delay(self, error: Exception, attempt: int, elapsed: float = 0.0) -> float | None:
        """Return the relay's wait in seconds after an attempt failed, or None if it gives up.

        `attempt` counts from 1, and `elapsed` is the seconds since the record's first failure.
        """
        if not (
            self._is_transient(error)
            if self._is_transient
            else not isinstance(error, PermanentError)
        ):
            return None
        state = _state_at(attempt)
        state.start_time -= elapsed
        state.set_exception((type(error), error, None))
        state.upcoming_sleep = self._next_wait(state)
        return None if self._gives_up(state, None) else state.upcoming_sleep

    def _gives_up(self, state: RetryCallState, default_retries: int | None) -> bool:
        if self._stop is not None:
            if self._stop(state):
                return True
            default_retries = None
        retries = default_retries if self._backoff_retries is None else self._backoff_retries
        if retries is None:
            return False
        return tenacity.stop_after_attempt(1 + self._immediate_retries + retries)(state)

    def _next_wait(self, state: RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        backoff_attempt = state.attempt_number - self._immediate_retries
        if isinstance(error, TransientError) and error.retry_after is not None:
            wait = error.retry_after
        elif backoff_attempt < 1:
            wait = 0.0
        elif self._wait is not None:
            wait = self._wait(state)
        else:
            wait = self._backoff(_state_at(backoff_attempt))
            # Downward, so that there is jitter left at the cap.
            wait *= random.uniform(0.5, 1) if self._jitter else 1
        return float(max(0.0, min(self._max_delay, wait)))


def _state_at(attempt: int) -> RetryCallState:
    state = RetryCallState(_RETRYING, None, (), {})
    state.attempt_number = attempt
    return state


async def retry(fn: Callable[[], Awaitable[T]], attempts: int = 3, delay: Duration = 0.2) -> T:
    """Await `fn()` up to `attempts` times while it raises errors that `is_transient` accepts.

    The first wait is about `delay`, and each later wait is twice as long.
    """
    return await RetryPolicy(backoff_retries=count("attempts", attempts) - 1, delay=delay).call(fn)
