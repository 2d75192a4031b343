"""A subscription gains a topic while other transactions are at work on its records."""

from contextlib import nullcontext
from datetime import timedelta

import pytest

from aioutbox import OutboxError, Record, Writer
from tests.support.harness import numbered
from tests.support.holds import holding_rows

ENDINGS = ["COMMIT", "ROLLBACK"]


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("change", ["cancel", "replace"])
async def test_an_open_cancel_holds_only_its_key(app, reader, open_transaction, change, ending):
    await app.admin.subscribe("s", ["old"])
    taken_back, follower = await app.write(*numbered(2, keys=1))
    free = await app.write(Record("t", "another key", key="k"), Record("t", "no key"))
    replacement = Record("t", "replacement", key=taken_back.key, id=taken_back.id)
    conn = await open_transaction()
    if change == "cancel":
        assert await Writer().cancel(conn, taken_back.id)
    else:
        assert await Writer().write(conn, replacement, replace=True)

    gained = await reader("s", ["old", "t"])
    free += await app.write(Record("old", "another topic"))
    await gained.events.delivered(3)
    gained.assert_each_once_in_key_order(free)

    await conn.execute(ending)
    (last,) = await app.write(*numbered(1, keys=1, start=2))
    if ending == "ROLLBACK":
        of_the_key = [taken_back, follower, last]
    else:
        of_the_key = [follower, *[replacement] * (change == "replace"), last]
    await gained.events.delivered(3 + len(of_the_key))
    gained.assert_each_once_in_key_order([*free, *of_the_key])
    assert (0 in gained.values) == (ending == "ROLLBACK")


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("since", ["1h", None])
@pytest.mark.parametrize("routed", [False, True], ids=["unrouted", "routed"])
async def test_nobody_misses_a_record_whose_cancel_was_open(
    app, drained, open_transaction, routed, since, ending
):
    if routed:
        await app.write(Record("t", "begins the sharing", expires_at=timedelta(microseconds=1)))
    await app.admin.subscribe("older", ["t" if routed else "elsewhere"])
    taken_back, follower = await app.write(*numbered(2, keys=1))
    free = await app.write(Record("t", "another key", key="k"))
    conn = await open_transaction()
    assert await Writer().cancel(conn, taken_back.id)
    for name in ("first", "second"):
        # With `since` the call gives up waiting for the cancel, and relays finish its work.
        with pytest.raises(OutboxError, match="still open") if since else nullcontext():
            await app.admin.subscribe(name, ["t"], since, patience=0.1)
    for name in ("first", "second"):
        (await drained(name)).assert_each_once_in_key_order(free)

    await conn.execute(ending)
    left = [taken_back, follower] if ending == "ROLLBACK" else [follower]
    for name in ("first", "second"):
        (await drained(name)).assert_each_once_in_key_order(left)


async def test_a_claim_that_began_before_the_pattern_was_added_keeps_the_order(app, proxy):
    await app.admin.subscribe("default", ["old"])
    (unrouted,) = await app.write(Record("new", "first", key="k"))
    await app.start()
    await app.write(Record("old", "shows that the relay runs"))
    await app.events.delivered(1)
    # A claim makes a scheduled record ready before it looks for others.
    falls_due = "OLD.state = 'due' AND NEW.state <> 'due'"
    async with holding_rows(app, "UPDATE", "queue", falls_due) as hold:
        await app.write(Record("old", "scheduled", deliver_at=timedelta(milliseconds=1)))
        await hold.reached()
        await app.start(database=proxy.reroute(app.dsn), topics=["old", "new"])
        proxy.silence()
        (later,) = await app.write(Record("new", "second", key="k"))
    await app.events.delivered(2)
    proxy.resume()

    await app.events.delivered(4)
    assert [call.record.id for call in app.broker.acked if call.record.key] == [
        unrouted.id,
        later.id,
    ]
