"""Healthy records go on, whatever else the outbox holds or has held."""

import asyncio

import pytest

from aioutbox import Record
from aioutbox._store.relay import RelayStore
from aioutbox.events import Claimed
from tests.support.harness import hang, numbered

MIB = 2**20


def acked(app, topic):
    return sum(call.topic == topic for call in app.broker.acked)


@pytest.mark.parametrize("mail", ["paused", "slow"])
async def test_orders_that_wait_for_their_mail_do_not_hold_up_other_orders(app, mail):
    one_at_a_time, free_orders = asyncio.Lock(), []

    async def script(call):
        if call.topic == "mail":
            async with one_at_a_time:
                await asyncio.sleep(0.02)
        elif call.value % 2:
            free_orders.append(call)

    app.broker.script = script
    if mail == "paused":
        await app.admin.pause("mail")
    await app.start()
    for first in range(0, 3000, 100):
        orders = range(first, first + 100)
        await app.write(
            *(Record("mail", n, key=str(n)) for n in orders[::2]),
            *(Record("orders", n, key=str(n)) for n in orders),
        )
        await asyncio.sleep(0.1)
    await app.broker.until(lambda: len(free_orders) == 1500, within=2)


async def test_a_paused_topic_of_many_tenants_does_not_hold_up_another(app):
    app.broker.script = lambda call: asyncio.sleep(0.2 if call.topic == "many" else 0)
    await app.write(*(Record("many", n, tenant=str(n)) for n in range(20_000)))
    await app.start(concurrency=64)
    await app.broker.called(1)
    await app.admin.pause("many")
    claims = len(app.events.of(Claimed))
    await app.write(Record("other", 1))
    await app.broker.until(lambda: acked(app, "other"), within=5)
    assert len(app.events.of(Claimed)) - claims < 10


async def test_large_records_that_hang_leave_memory_for_a_healthy_topic(app):
    app.broker.script = lambda call: hang() if call.topic == "large" else asyncio.sleep(0)
    await app.write(*(Record("large", bytes(16 * MIB), tenant=tenant) for tenant in "abcd" * 2))
    await app.start(publish_timeout=600)
    await app.broker.called(1)
    # None of the large ones ever ends, and each healthy record gives them another claim.
    for count in range(1, 31):
        await app.write(Record("healthy", count))
        await app.events.delivered(count, within=5)
    assert acked(app, "healthy") == 30


async def test_a_claim_stops_at_eight_mebibytes(app):
    await app.write(*(Record("t", bytes(MIB)) for _ in range(30)))
    await app.start()
    await app.events.delivered(30)
    assert max(claim.count for claim in app.events.of(Claimed)) == 8


async def test_tenants_with_one_record_each_are_claimed_many_at_a_time(app):
    app.broker.max_concurrency = 64
    app.broker.script = lambda call: asyncio.sleep(0)
    records = await app.write(*(Record("t", n, tenant=str(n)) for n in range(3000)))
    await app.start()
    await app.events.delivered(len(records))
    assert len(records) / len(app.events.of(Claimed)) > 32


@pytest.mark.parametrize("option", ["rate_limit", "tenant_rate_limit"])
async def test_a_higher_rate_applies_at_once(app, option):
    await app.write(*(Record("t", n, tenant="acme") for n in range(20)))
    async with app.outbox(**{option: 1 / 600}):
        await app.events.delivered(1)
    assert len(app.broker.calls) == 1
    await app.start(**{option: 100})
    await app.events.delivered(20, within=5)


async def test_a_rate_limit_survives_a_clock_that_steps_back(app):
    await app.start(rate_limit=100)
    await app.write(*numbered(10))
    await app.events.delivered(10)
    # To the limit, this is the same as a clock that has lost an hour.
    stepped = await app.pool.execute("UPDATE aioutbox.rest SET until = until + interval '1 hour'")
    assert stepped == "UPDATE 1"
    await app.write(*numbered(20))
    await app.events.delivered(30, within=5)


async def test_claims_go_on_while_a_large_batch_of_acknowledgements_is_settled(app, monkeypatch):
    settle, claimed_meanwhile = RelayStore.settle, asyncio.Event()

    async def settle_after_the_next_claim(store, run, outcomes):
        if len(outcomes.done) > 100 and not claimed_meanwhile.is_set():
            await app.events.next(Claimed)
            claimed_meanwhile.set()
        return await settle(store, run, outcomes)

    monkeypatch.setattr(RelayStore, "settle", settle_after_the_next_claim)
    records = await app.write(*numbered(5000, keys=500))
    await app.start(batch_size=500)
    await app.events.delivered(len(records))
    assert claimed_meanwhile.is_set()
    app.broker.assert_each_once_in_key_order(records)
