"""The check that an earlier release's records are delivered as they would have been."""

from aioutbox import Record, Status


async def assert_all_go_out_in_order(app, had, free):
    """Upgrade by starting a relay. Of the records in `had`, nothing holds up those in `free`."""
    await app.start(iteration_rate=0.2)
    later = await app.write(*(Record("later", 9, key=f"{name}-0") for name in vars(had)))
    held = {"failed-0", "retrying-0", "paused-0"}
    free = [*free, *(record for record in later if record.key not in held)]
    await app.events.delivered(len(free))
    await app.outbox().drain()
    app.broker.assert_each_once_in_key_order(free)

    await app.admin.resume("paused")
    assert await app.admin.requeue(had.failed[0].id, had.retrying[0].id) == 2
    released = [*had.failed, *had.retrying, *had.paused]
    released += [record for record in later if record.key in held]
    await app.events.delivered(len(free) + len(released))
    app.broker.assert_each_once_in_key_order([*free, *released])
    assert await app.status(had.scheduled[0]) is Status.PENDING
