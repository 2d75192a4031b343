"""Retention is stored with the subscription. Leaving it out means what is stored."""

from datetime import timedelta

import pytest

from aioutbox import ConfigurationError, Record
from aioutbox.events import Pruned
from tests.support.history import done_days_ago, kept, stored_no_retention


async def test_a_new_outbox_keeps_seven_days(app):
    await app.outbox().drain()
    records = await done_days_ago(app, 30, 8, 6)
    await app.outbox().drain()
    assert await kept(app, records) == [6]


@pytest.mark.parametrize(("retention", "ages"), [(timedelta(days=90), [30]), (None, [100, 30])])
async def test_leaving_it_out_means_what_was_stored_last(app, retention, ages):
    for stored in (timedelta(days=1), retention):
        async with app.outbox(retention=stored):
            pass
    records = await done_days_ago(app, 100, 30)
    await app.outbox().drain()
    assert await kept(app, records) == ages


async def test_a_running_relay_follows_what_is_stored_later(app):
    await app.start(iteration_rate=0.05)
    (record,) = await app.write(Record("t", 1))
    await app.events.delivered(1)
    await app.outbox(retention=0.5).drain()
    await app.events.seen(Pruned, within=10)
    assert await app.admin.get(record.id) is None


async def test_a_running_relay_stops_at_a_longer_retention_that_is_stored_later(app):
    await app.start(retention=timedelta(days=7), iteration_rate=0.01)
    async with app.outbox(retention=timedelta(days=90)):
        pass
    records = await done_days_ago(app, 100, 30)
    await app.events.seen(Pruned)
    assert await kept(app, records) == [30]


async def test_nothing_is_pruned_while_no_retention_is_stored(app, caplog):
    """As right after an upgrade from version 1, which stored nothing."""
    await stored_no_retention(app)
    records = await done_days_ago(app, 100, 30)
    await app.outbox().drain()
    assert await kept(app, records) == [100, 30]
    assert "Pass retention=" in caplog.text
    await app.outbox(retention=timedelta(days=90)).drain()
    assert await kept(app, records) == [30]


async def test_other_words_are_refused(app):
    with pytest.raises(ConfigurationError, match="retention"):
        app.outbox(retention="kept")
