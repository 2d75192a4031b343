"""What every adapter promises, checked against its server with an independent consumer."""

import asyncio
import contextlib
from datetime import timedelta
from types import NoneType

import pytest

from aioutbox import PermanentError, TransientError
from tests.brokers.rigs import (
    MIB,
    delivery,
    no_task_left,
    outcomes,
    publish_until_acknowledged,
    times_out,
)

UNKNOWN_TOPIC = 3
ORDERED = ["redis"]


async def test_carries_id_key_headers_and_content_type(rig, adapter):
    headers = {"tenant": "acme", "Trace-Id": "a b=é"}
    record = delivery(key="order-7", headers=headers, content_type="text/csv; charset=utf-8")
    await adapter.publish(rig.topic, b"a,b", record=record)
    (got,) = await rig.read()
    assert (got.id, got.key, got.payload) == (record.id, "order-7", b"a,b")
    assert got.content_type == record.content_type
    assert got.headers.items() >= headers.items()


async def test_payloads_arrive_byte_for_byte(rig, adapter):
    payloads = [b'{"a" :1,  "a":2}\r\n', bytes(range(256)), b"", "é€😀".encode(), b"x" * 150_000]
    records = [delivery() for _ in payloads]
    assert await outcomes(adapter, rig.topic, payloads, records) == [None] * len(payloads)
    arrived = {one.id: one.payload for one in await rig.read()}
    assert [arrived[record.id] for record in records] == payloads


async def test_carries_any_tenant_and_no_header_forges_it(rig, adapter):
    for tenant in (tenants := ["acme", " é 50%25 Nats-Rollup: all\r\n", None]):
        record = delivery(key="k", tenant=tenant, headers={"aioutbox-tenant": "forged"})
        await adapter.publish(rig.topic, b"1", record=record)
    assert {one.tenant for one in await rig.read()} == set(tenants)


async def test_ack_timeout_is_the_timeout_that_the_relay_finds(rig):
    assert rig.broker(ack_timeout=timedelta(minutes=1)).publish_timeout == 60


async def test_any_key_survives(rig, adapter):
    keys = ["ключ 😀", " padded ", "50%25", "a\r\nb: c", "Nats-Rollup: all", "k" * 1024]
    await outcomes(adapter, rig.topic, [b"1"] * len(keys), [delivery(key=key) for key in keys])
    assert sorted(one.key for one in await rig.read()) == sorted(keys)


async def test_concurrent_keys_each_arrive_once_and_in_order(rig, adapter):
    async def publish_keys(keys):
        for number in range(3):
            records = [delivery(key=key) for key in keys]
            await outcomes(adapter, rig.topic, [b"%d" % number] * len(keys), records)

    keys = [f"key-{number}" for number in range(25)]
    await asyncio.gather(*[publish_keys(keys[start::5]) for start in range(5)])
    arrivals = await rig.read()
    for key in keys:
        assert [one.payload for one in arrivals if one.key == key] == [b"0", b"1", b"2"]


async def test_a_header_cannot_forge_ours_and_is_not_lost(rig, adapter):
    names = ["aioutbox-id", "AIOUTBOX-KEY", "Content-Type", "Nats-Msg-Id", "webhook-id", "CC"]
    records = [delivery(headers={name: f"forged {name}" for name in names}) for _ in range(2)]
    for record in records:
        await adapter.publish(rig.topic, b"1", record=record)
    arrivals = await rig.read()
    assert {one.id for one in arrivals} == {record.id for record in records}
    for got in arrivals:
        assert (got.key, got.content_type) == (None, "application/json")
        assert set(got.headers.values()) >= set(records[0].headers.values())


@pytest.mark.parametrize("headers", [{"a": "1\r\nInjected: 1"}, {"a: 1\r\nInjected": "1"}])
async def test_a_line_break_in_a_header_stays_text_or_is_refused(rig, adapter, headers):
    expected = []
    with contextlib.suppress(PermanentError):
        await adapter.publish(rig.topic, b"1", record=delivery(headers=headers))
        expected = [headers]
    assert [one.headers for one in await rig.read()] == expected


async def test_an_oversized_record_fails_alone(rig, adapter):
    before, oversized, after = await outcomes(adapter, rig.topic, [b"1", b"x" * (MIB + 1), b"2"])
    assert isinstance(oversized, PermanentError)
    assert "xxxx" not in str(oversized)
    assert not isinstance(before, PermanentError)
    assert not isinstance(after, PermanentError)
    await publish_until_acknowledged(adapter, rig.topic, b"next", delivery())
    assert b"next" in await rig.payloads()


@pytest.mark.parametrize("kind", ORDERED)
async def test_a_keys_run_in_one_call_is_stored_in_order(rig, adapter):
    payloads = [b"%d" % number for number in range(300)]
    records = [delivery(key=f"key-{number % 3}") for number in range(300)]
    assert await outcomes(adapter, rig.topic, payloads, records) == [None] * 300
    arrivals = await rig.read()
    for start in range(3):
        assert [one.payload for one in arrivals if one.key == f"key-{start}"] == payloads[start::3]


@pytest.mark.parametrize("kind", ORDERED)
async def test_a_refusal_in_the_middle_of_a_run_stores_none_of_its_followers(rig, adapter):
    keys = ["a", "b", "a", "a", "b", "a"]
    payloads = [b"a1", b"b1", bytes(MIB + 1), b"a3", b"b2", b"a4"]
    results = await outcomes(adapter, rig.topic, payloads, [delivery(key=key) for key in keys])
    assert list(map(type, results)) == [
        *(NoneType, NoneType, PermanentError),
        *(TransientError, NoneType, TransientError),
    ]
    assert sorted(await rig.payloads()) == [b"a1", b"b1", b"b2"]


async def test_every_adapter_that_keeps_order_is_put_to_the_proof(kind, rig):
    assert getattr(rig.broker(), "keeps_order", False) == (kind in ORDERED)


@pytest.mark.parametrize("kind", ["nats", "rabbitmq", "kafka", "sqs", "sns"])
async def test_a_missing_route_is_transient_and_named(kind, unrouted_rig):
    rig, record = unrouted_rig, delivery()
    if kind == "kafka":
        rig.server.set_topic_error(rig.topic, UNKNOWN_TOPIC)
    async with rig.broker() as broker:
        with pytest.raises(TransientError, match=rig.topic.removeprefix("orders.")) as caught:
            await broker.publish(rig.topic, b"1", record=record)
        assert type(caught.value) is TransientError
        await rig.create_route()
        await publish_until_acknowledged(broker, rig.topic, b"1", record)
    assert await rig.payloads() == [b"1"]


async def test_an_outage_acknowledges_nothing_and_piles_nothing_up(rig):
    record = delivery(key="k")
    async with contextlib.AsyncExitStack() as stack:
        connected = await stack.enter_async_context(rig.broker())
        await publish_until_acknowledged(connected, rig.topic, b"before", delivery(key="k"))
        async with rig.outage():
            late = await stack.enter_async_context(rig.broker())
            for broker in [connected] * 8 + [late]:
                with pytest.raises((TransientError, TimeoutError)):
                    async with asyncio.timeout(0.2):
                        await broker.publish(rig.topic, b"during", record=record)
        await publish_until_acknowledged(connected, rig.topic, b"during", record)
        await publish_until_acknowledged(late, rig.topic, b"after", delivery(key="k"))
    payloads = await rig.payloads()
    assert list(dict.fromkeys(payloads)) == [b"before", b"during", b"after"]
    assert payloads.count(b"during") <= 2


@pytest.mark.parametrize("kind", ["nats", "redis", "rabbitmq", "kafka", "sqs"])
async def test_a_call_that_timed_out_leaves_the_adapter_usable_and_the_key_in_order(rig):
    record = delivery(key="k")
    async with no_task_left(), rig.broker() as broker:
        await broker.publish(rig.topic, b"before", record=delivery(key="k"))
        with rig.server.frozen():
            for _ in range(3):
                await times_out(broker.publish(rig.topic, b"1", record=record), 0.05)
        await publish_until_acknowledged(broker, rig.topic, b"1", record)
        await broker.publish(rig.topic, b"after", record=delivery(key="k"))
    assert list(dict.fromkeys(await rig.payloads())) == [b"before", b"1", b"after"]


@pytest.mark.parametrize("kind", ["nats", "redis", "rabbitmq", "kafka", "sqs"])
async def test_closing_on_a_silent_server_ends_and_leaves_no_task(rig):
    tasks = asyncio.all_tasks()
    broker = rig.broker()
    await broker.publish(rig.topic, b"1", record=delivery())
    with rig.server.frozen():
        waiting = asyncio.create_task(broker.publish(rig.topic, b"2", record=delivery()))
        assert not (await asyncio.wait([waiting], timeout=0.1))[0]
        await asyncio.wait_for(broker.aclose(), 10)
        with pytest.raises(TransientError):
            await waiting
        if left := asyncio.all_tasks() - tasks:
            assert not (await asyncio.wait(left, timeout=2))[1]
    with pytest.raises(TransientError, match="closed"):
        await broker.publish(rig.topic, b"3", record=delivery())


async def test_cancelling_at_any_await_never_fakes_an_acknowledgement(rig, adapter):
    acknowledged = set()
    for steps in range(25):
        records = [delivery(), delivery()]
        call = asyncio.create_task(outcomes(adapter, rig.topic, [b"1", b"2"], records))
        for _ in range(steps):
            await asyncio.sleep(0)
        if call.cancel():
            await asyncio.wait([call])
            assert call.cancelled()
        for record in records:
            await publish_until_acknowledged(adapter, rig.topic, b"1", record)
            acknowledged.add(record.id)
    assert {one.id for one in await rig.read()} == acknowledged
