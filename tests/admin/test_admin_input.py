import time
from datetime import UTC, date, datetime, timedelta
from uuid import uuid4

import pytest

from aioutbox import ConfigurationError, Status
from aioutbox._admin.filters import Selection, record_id
from aioutbox._admin.times import moment, spell_age, spell_time
from aioutbox._options import seconds

NOON = datetime(2026, 3, 1, 12, 0, tzinfo=UTC)


@pytest.fixture
def three_hours_east(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EAST-3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    "text", ["90m", "1h30m", "1h 30min", " 1.5H ", "1 hour, 30 minutes", "5400s", "90 MIN"]
)
def test_durations_as_people_type_them(text):
    assert seconds("age", text) == 5400
    for spelling in (text, f"{text} ago", f"-{text.strip()}"):
        assert NOON - moment("since", spelling, NOON) == timedelta(seconds=5400)


@pytest.mark.parametrize(
    "text",
    [
        "2026-03-01T12:00:00Z",
        "2026-03-01t12:00z",
        "2026-03-01 12:00 UTC",
        "2026/3/1 9:00 -03:00",
        "2026-03-01 14:00:00.000+02",
        "2026-03-01 15:00",
        "20260301T120000Z",
    ],
)
def test_times_as_people_type_them(text, three_hours_east):
    assert moment("since", text, NOON) == NOON


def test_days_begin_at_local_midnight_unless_a_zone_is_given(three_hours_east):
    midnight = NOON - timedelta(hours=15)
    assert (
        moment("since", "2026-03-01", NOON) == moment("since", date(2026, 3, 1), NOON) == midnight
    )
    assert moment("since", "2026-03-01 UTC", NOON) == NOON - timedelta(hours=12)
    assert moment("since", "Today", NOON) - moment("since", "yesterday", NOON) == timedelta(days=1)
    assert moment("since", "9:05", NOON) - moment("since", "today", NOON) == timedelta(
        hours=9, minutes=5
    )


def test_a_printed_time_reads_back(three_hours_east):
    assert moment("since", spell_time(NOON), NOON) == NOON


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("03/01/2026", "year first"),
        ("2026-13-01", "not a time"),
        ("7", "not a time"),
        (7, "not a time"),
        ("", "not a time"),
        ("1 month", "not a time"),
        ("1M", "minutes or months"),
        ("999999999999d", "100 years"),
        ("1" * 100_000, "not a time"),
        (datetime(2026, 3, 1), "naive"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unclear_time_is_refused_with_its_cause(value, cause):
    with pytest.raises(ConfigurationError, match=cause):
        moment("since", value, NOON)


@pytest.mark.parametrize(("text", "cause"), [("7", "unit"), ("3M", "months"), ("-1d", "unit")])
def test_an_unclear_duration_is_refused_with_its_cause(text, cause):
    with pytest.raises(ConfigurationError, match=cause):
        seconds("retention", text)


def test_a_range_that_runs_backwards_is_refused():
    with pytest.raises(ConfigurationError, match="Swap"):
        Selection.of({"since": "1h", "until": "2h"}, NOON)


def test_statuses_in_any_spelling():
    for text, status in {
        " FAILED ": Status.FAILED,
        "Status.PENDING": Status.PENDING,
        "in-progress": Status.PROGRESS,
        "delivered": Status.DONE,
    }.items():
        assert Selection.of({"status": text}).status is status
    with pytest.raises(ConfigurationError, match="pending, progress, done, failed"):
        Selection.of({"status": "stuck"})


def test_ids_as_they_are_pasted():
    id = uuid4()
    for text in (str(id).upper(), id.hex, f" {id}\n", f'"{id}",', f"{{{id}}}", id.urn):
        assert record_id(text) == id


def test_ages_show_their_two_largest_units():
    ages = [0.25, 59.7, 3725, 86400 * 3 + 5]
    assert list(map(spell_age, ages)) == ["0.2s", "1m", "1h 2m", "3d"]


@pytest.mark.parametrize("done", [{"status": "done"}, {"outcome": "skipped"}, {"skipped": "only"}])
def test_a_search_for_done_records_by_error_says_why_it_cannot_match(done):
    with pytest.raises(ConfigurationError, match="undelivered"):
        Selection.of({"error": "0a1b2c3d", **done})
