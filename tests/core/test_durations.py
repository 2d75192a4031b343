"""Text is a duration wherever one is taken."""

from datetime import timedelta

import pytest

from aioutbox import (
    ConfigurationError,
    Inbox,
    InvalidRecordError,
    Record,
    RetryPolicy,
    TransientError,
)


async def test_an_outbox_stores_durations_that_were_given_as_text(app):
    await app.outbox(retention="2 Days", give_up_after="1h 30m", lease="9s").prepare()
    (stored,) = await app.admin.subscriptions()
    assert (stored.retention, stored.give_up_after) == (2 * 86400, 90 * 60)


def test_a_policy_and_a_record_take_text():
    assert RetryPolicy(delay="250ms", jitter=False).next_delay(OSError(), 1) == 0.25
    assert TransientError("Later.", "2m").retry_after == 120
    record = Record("t", 1, deliver_at="1d", expires_at="1w")
    assert (record.deliver_at, record.expires_at) == (timedelta(1), timedelta(7))


@pytest.mark.parametrize(
    ("text", "cause"),
    [("30", "Give a unit"), ("3M", "minutes or months"), ("9" * 40 + "w", "100 years")],
)
def test_text_that_is_no_clear_duration_is_refused(text, cause):
    with pytest.raises(ConfigurationError, match=cause):
        Inbox(retention=text)
    with pytest.raises(InvalidRecordError, match=cause):
        Record("t", 1, expires_at=text)
