"""A broker that keeps order refuses whole calls for the sake of some of their records."""

import pytest

from aioutbox import Discard, PermanentError, Record
from aioutbox.events import Discarded
from tests.life.steps import emptied
from tests.support.harness import BatchBroker


def refusing_odd_values(error):
    async def script(calls):
        if any(call.value % 2 for call in calls):
            raise error("Nobody wants it")

    return BatchBroker(script, keeps_order=True)


@pytest.mark.parametrize("keys", [1, 3])
@pytest.mark.parametrize(
    ("error", "options"), [(Discard, {}), (PermanentError, {"give_up_after": 600})]
)
async def test_each_wanted_record_arrives_once_and_in_order(app, keys, error, options):
    broker = refusing_odd_values(error)
    await app.start(broker, **options)
    records = await app.write(*(Record("t", n, key=f"k{n % keys}") for n in range(200)))
    await emptied(app)
    broker.assert_each_once_in_key_order(records[::2])
    assert len(await app.events.seen(Discarded, 100)) == 100
