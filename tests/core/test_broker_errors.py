"""The errors that a broker raises to steer the relay."""

import pickle
from datetime import timedelta

import pytest

from aioutbox import ConfigurationError, Discard, PermanentError, ThrottledError, TransientError


@pytest.mark.parametrize("kind", [TransientError, ThrottledError])
@pytest.mark.parametrize("wait", [5, 5.0, "5", timedelta(seconds=5)])
def test_the_second_argument_is_the_wait(kind, wait):
    error = kind("Not now.", wait)
    assert (str(error), error.retry_after) == ("Not now.", 5)


@pytest.mark.parametrize("kind", [TransientError, ThrottledError])
@pytest.mark.parametrize("wait", [OSError("secret"), "secret"])
def test_a_wait_that_is_no_duration_is_refused_where_it_is_given(kind, wait):
    with pytest.raises(ConfigurationError, match="retry_after") as refused:
        kind("Not now.", wait)
    assert "secret" not in str(refused.value)


@pytest.mark.parametrize("kind", [TransientError, ThrottledError, PermanentError, Discard])
def test_an_error_may_carry_the_destinations_code(kind):
    assert kind("No.").code is None
    error = pickle.loads(pickle.dumps(kind("No.", code=503)))
    assert (str(error), error.code) == ("No.", 503)
