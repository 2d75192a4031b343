"""Records that have long been done, made without a relay so that nothing is stored or pruned."""

from datetime import timedelta

from aioutbox import Record


async def done_days_ago(app, *ages):
    """Returns each record by its age."""
    records = {age: Record("history", age, deliver_at=timedelta(days=1)) for age in ages}
    await app.write(*records.values())
    for record in records.values():
        assert await app.admin.skip(record.id) == 1
    async with app.pool.acquire() as conn, conn.transaction():
        for age, record in records.items():
            await conn.execute(
                "UPDATE aioutbox.done SET at = at - $1::interval WHERE $2 = ANY (ids)",
                timedelta(days=age),
                record.id,
            )
    return records


async def kept(app, records):
    return [age for age, record in records.items() if await app.admin.get(record.id)]


async def let_pass(app, **span):
    """Make every done delivery older by this much."""
    await app.pool.execute("UPDATE aioutbox.done SET at = at - $1::interval", timedelta(**span))


async def end_the_hour_of_sharing(app):
    await app.pool.execute("UPDATE aioutbox.shared_topic SET until = now()")


async def stored_no_retention(app):
    """The default subscription, as an upgrade leaves it if nobody had stored a retention."""
    await app.outbox().prepare()
    await app.pool.execute("UPDATE aioutbox.subscription SET retention = NULL")
