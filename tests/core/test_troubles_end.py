"""A part of the relay that failed once must not stay in `health()` after its work is done."""

from aioutbox import Record
from aioutbox._store.relay import RelayStore
from aioutbox._store.rows import Claimed
from aioutbox.events import Trouble
from tests.support.harness import poll


async def test_a_settle_that_goes_along_with_a_claim_ends_the_trouble_of_an_earlier_one(app):
    outbox = await app.start(iteration_rate=600)
    await app.events.asleep()
    # As when a settle could not connect, and the next heartbeat was the first to get through.
    outbox._service.relay._reporter.failed("settle", OSError())
    assert not outbox.health().ok
    await app.write(Record("t", 1))
    await app.events.delivered(1)
    assert outbox.health().ok


async def test_a_backfill_step_that_failed_is_tried_again_though_the_backfill_is_over(
    app, monkeypatch
):
    outbox = await app.start(iteration_rate=600)
    await app.events.asleep()
    step, errors = RelayStore.step_backfill, [OSError()]

    async def fail_once(store, run):
        if errors:
            raise errors.pop()
        return await step(store, run)

    async def health():
        return outbox.health()

    monkeypatch.setattr(RelayStore, "step_backfill", fail_once)
    outbox._service.relay._upkeep.notice(Claimed([], [], 0, backfilling=True))
    (trouble,) = await app.events.seen(Trouble)
    assert trouble.part == "backfill"
    await poll(health, lambda found: found.reason is None)
