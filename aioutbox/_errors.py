"""The errors that aioutbox raises, and those that a broker raises to steer the relay."""

from datetime import timedelta

from aioutbox._durations import Duration, is_duration, read_duration


class OutboxError(Exception):
    """The base of every error that aioutbox defines."""


class ConfigurationError(OutboxError, ValueError):
    """An option or argument cannot be used."""


class InvalidRecordError(OutboxError, ValueError):
    """A record cannot be stored. This is raised before any SQL, so the transaction stays usable."""


class NoTransactionError(OutboxError):
    """A writer or an inbox was given a connection with no open transaction, or a pool or engine."""


class SchemaError(OutboxError):
    """The database schema is missing, or is not the version that this release needs."""


class DatabaseUnavailableError(OutboxError, ConnectionError):
    """PostgreSQL could not be reached in time."""


class BrokerError(OutboxError):
    """The base of the errors with which a broker says why a record was not stored."""

    code: int | str | None = None

    def __init__(self, *args: object, code: int | str | None = None) -> None:
        super().__init__(*args)
        self.code = code


class TransientError(BrokerError):
    """A broker raises this when the destination is at fault. The record is retried.

    Args:
        message: What went wrong. Operators see it, so keep credentials and payloads out.
        retry_after: How long the record waits, up to the `max_delay` of the `RetryPolicy`. By
            default the policy decides.
        code: The destination's own name for its answer, such as an HTTP status. It is a whole
            number or up to 64 characters of text. The record's history keeps it apart from the
            message, so that you can show it to a customer.
    """

    def __init__(
        self,
        message: object = "",
        retry_after: Duration | None = None,
        *,
        code: int | str | None = None,
    ) -> None:
        super().__init__(message, code=code)
        if isinstance(retry_after, timedelta):
            retry_after = retry_after.total_seconds()
        elif isinstance(retry_after, str) and is_duration(retry_after):
            retry_after = read_duration("retry_after", retry_after, ConfigurationError)
        try:
            self.retry_after = None if retry_after is None else float(retry_after)
        except (TypeError, ValueError):
            raise ConfigurationError(
                f"The second argument of {type(self).__name__} is retry_after, and this "
                f"{type(retry_after).__name__} is no duration. Pass seconds or a timedelta."
            ) from None


class ThrottledError(TransientError):
    """A broker raises this when the destination asks for less. No attempt is counted.

    Every relay then holds back all records of the same topic and tenant. After the wait, they
    resume one at a time and speed up slowly.

    Args:
        message: What went wrong. Operators see it, so keep credentials and payloads out.
        retry_after: How long to hold the records back, up to an hour. By default the wait is 1
            second, and grows to 60 while the destination keeps refusing.
        code: The destination's own name for its answer, as in `TransientError`.
    """


class NoRouteError(TransientError):
    """A router raises this when it has no broker for the topic. No attempt is counted.

    The record waits for a relay that has a route. Operators see the `message`. The relay ignores
    `retry_after`, and `code` is as in `TransientError`.
    """


class PermanentError(BrokerError):
    """A broker raises this, with a message, when the record is at fault and no retry can help.

    The record becomes `FAILED`, and holds up its key until someone requeues or skips it.

    Args:
        code: The destination's own name for its answer, as in `TransientError`.
    """


class Discard(BrokerError):
    """A broker raises this when nobody wants the record. It is done unsent, and its key goes on.

    Args:
        reason: Why it was dropped. Operators see it, so keep credentials and payloads out.
        code: The destination's own name for its answer, as in `TransientError`.
    """

    def __init__(self, reason: str, *, code: int | str | None = None) -> None:
        super().__init__(reason, code=code)
        self.reason = reason


def first_leaf(error: BaseException) -> BaseException:
    """The error itself, or the first one in a group, whose own message says nothing."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
