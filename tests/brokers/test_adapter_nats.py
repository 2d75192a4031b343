import asyncio
import contextlib
import dataclasses

import nats
import pytest

from aioutbox import PermanentError, ThrottledError, TransientError
from aioutbox.brokers.nats import NatsBroker
from tests.brokers.rigs import (
    MIB,
    Rig,
    delivery,
    new_topic,
    no_task_left,
    outcomes,
    publish_until_acknowledged,
    times_out,
)
from tests.support.consumers import NatsConsumer
from tests.support.harness import PATIENCE
from tests.support.proxy import Proxy
from tests.support.servers import NatsServer, free_port

pytestmark = pytest.mark.parametrize("kind", ["nats"])


async def test_a_lost_ack_is_stored_once_and_a_replay_again(rig):
    record = delivery()
    async with Proxy(rig.server.port) as proxy, NatsBroker(proxy.reroute(rig.server.url)) as broker:
        await broker.publish(rig.topic, b"connect", record=delivery())
        proxy.cut_after(b"once")
        with pytest.raises(TransientError):
            await broker.publish(rig.topic, b"once", record=record)
        await broker.publish(rig.topic, b"once", record=dataclasses.replace(record, attempt=2))
        assert await rig.payloads() == [b"connect", b"once"]
        await broker.publish(rig.topic, b"once", record=dataclasses.replace(record, replay=1))
    assert [one.id for one in await rig.read()][1:] == [record.id] * 2


async def test_the_size_limit_counts_headers_to_the_byte(rig, adapter):
    fields = {"key": "é", "tenant": "é", "headers": {"a": " é "}, "replay": 12}
    await adapter.publish(rig.topic, b"", record=delivery(**fields))
    (probe,) = await rig.read()
    lines = "".join(f"{name}: {value}\r\n" for name, value in probe.native.headers.items())
    room = MIB - len(f"NATS/1.0\r\n{lines}\r\n".encode())
    with pytest.raises(PermanentError, match="max_payload"):
        await adapter.publish(rig.topic, bytes(room + 1), record=delivery(**fields))
    await adapter.publish(rig.topic, bytes(room), record=delivery(**fields))


async def test_a_streams_size_limit_is_permanent_and_a_full_stream_is_not(unrouted_rig):
    await unrouted_rig.create_route(max_msg_size=500, max_msgs=1, discard="new")
    async with unrouted_rig.broker() as broker:
        results = await outcomes(broker, unrouted_rig.topic, [bytes(501), b"1", b"2"])
    assert list(map(type, results)) == [PermanentError, type(None), TransientError]


@pytest.mark.parametrize("topic", ["a b", "a\r\nPING", "a.*", "*.a", "a.>", "a..b", "$JS.API.INFO"])
async def test_a_topic_that_is_no_plain_subject_is_refused(adapter, topic):
    with pytest.raises(PermanentError, match="subject"):
        await adapter.publish(topic, b"1", record=delivery())


async def test_no_header_rolls_a_stream_up(unrouted_rig):
    rig = unrouted_rig
    await rig.create_route(allow_rollup_hdrs=True)
    async with rig.broker() as broker:
        for name in ("Nats-Rollup", "X-Nats-Rollup", "nats-rollup"):
            await broker.publish(rig.topic, b"1", record=delivery(headers={name: "all"}))
        with pytest.raises(PermanentError, match="control header"):
            await broker.publish(
                rig.topic, b"1", record=delivery(headers={"a": "Nats-Rollup: all"})
            )
    assert len(await rig.read()) == 3


async def test_a_plain_subscribers_reply_or_silence_is_no_acknowledgement(unrouted_rig):
    async def reply(message):
        if message.data:
            await message.respond(message.data)

    rig = unrouted_rig
    async with await nats.connect(rig.server.url) as client, rig.broker() as broker:
        await client.subscribe(rig.topic, cb=reply)
        await client.flush()
        results = await outcomes(broker, rig.topic, [b"ok", b"{}", b"[1]"])
        await times_out(broker.publish(rig.topic, b"", record=delivery()))
    assert list(map(type, results)) == [TransientError] * 3


async def test_answers_of_other_server_versions_are_understood(unrouted_rig):
    busy = b'{"error":{"code":429,"err_code":10167,"description":"too many requests"},"seq":0}'
    unconfirmed = b'{"stream":"s","seq":0,"duplicate":true}'

    async def echo(message):
        await message.respond(message.data)

    rig = unrouted_rig
    async with await nats.connect(rig.server.url) as client, rig.broker() as broker:
        await client.subscribe(rig.topic, cb=echo)
        await client.flush()
        await client.flush()
        results = await outcomes(broker, rig.topic, [busy, unconfirmed])
    assert list(map(type, results)) == [ThrottledError, TransientError]
    assert "earlier copy" in str(results[1])


@pytest.mark.parametrize("per_subject", [False, True])
async def test_a_full_subject_refuses_only_with_discard_new_per_subject(unrouted_rig, per_subject):
    rig = unrouted_rig
    await rig.create_route(
        max_msgs_per_subject=5, discard="new", discard_new_per_subject=per_subject
    )
    async with rig.broker() as broker:
        results = await outcomes(broker, rig.topic, [b"1"] * 30)
    assert results.count(None) == (5 if per_subject else 30)
    assert await rig.consumer.count(rig.topic) == 5


async def test_a_subject_that_hangs_costs_no_other_its_connection(rig):
    async with (
        await nats.connect(rig.server.url) as client,
        Proxy(rig.server.port) as proxy,
        NatsBroker(proxy.reroute(rig.server.url)) as broker,
    ):
        heard = await client.subscribe(unanswered := new_topic())
        await client.flush()
        await client.flush()
        hanging = asyncio.create_task(broker.publish(unanswered, b"1", record=delivery()))
        await heard.next_msg(PATIENCE)
        await broker.publish(rig.topic, b"2", record=delivery())
        connections = list(proxy.connections)
        hanging.cancel()
        await asyncio.wait([hanging])
        await broker.publish(rig.topic, b"3", record=delivery())
        assert proxy.connections == connections


@contextlib.asynccontextmanager
async def account(tmp_path, *, limits="{}", permissions="{}"):
    """A server whose user `app` has these permissions. The rig's consumer has all."""
    config = tmp_path / "nats.conf"
    users = f"[{{user: app, password: p, permissions: {permissions}}}, {{user: all, password: p}}]"
    config.write_text(
        f"accounts {{A {{jetstream: enabled, limits: {limits}, users: {users}}}}}\n"
        "no_auth_user: all"
    )
    with NatsServer("--config", str(config)) as server:
        rig = Rig(server, NatsConsumer(server))
        await rig.create_route()
        yield rig


@contextlib.asynccontextmanager
async def as_app(rig, borrowed=False, **options):
    options |= {"user": "app", "password": "p"}
    if borrowed:
        async with await nats.connect(rig.server.url, **options) as client, NatsBroker(client) as b:
            yield b
    else:
        async with rig.broker(**options) as broker:
            yield broker


@pytest.mark.parametrize("borrowed", [False, True])
async def test_a_forbidden_subject_says_so_and_the_others_go_on(kind, tmp_path, borrowed):
    permissions = '{publish: "orders.>"}'
    async with account(tmp_path, permissions=permissions) as rig, as_app(rig, borrowed) as broker:
        (denied,), allowed = await asyncio.gather(
            outcomes(broker, "Invoices", [b"1"]), outcomes(broker, rig.topic, [b"2"])
        )
    assert (type(denied), allowed) == (TransientError, [None])
    assert "does not permit" in str(denied)


@pytest.mark.parametrize("borrowed", [False, True])
async def test_nothing_is_sent_while_the_inbox_is_forbidden(kind, tmp_path, borrowed):
    async with account(tmp_path, permissions='{subscribe: "mine.>"}') as rig:
        async with as_app(rig, borrowed) as broker:
            for _ in range(2):
                with pytest.raises(TransientError, match=r"subscribe to its inbox.*inbox_prefix"):
                    await broker.publish(rig.topic, b"1", record=delivery())
        async with as_app(rig, borrowed, inbox_prefix="mine") as broker:
            await broker.publish(rig.topic, b"2", record=delivery())
        assert await rig.payloads() == [b"2"]


@pytest.mark.parametrize("oversized", [[5000], [900_000], range(5000, 5040)])
async def test_records_over_an_accounts_limit_fail_and_the_others_go_on(kind, tmp_path, oversized):
    fitting = [10, 3000, 20, 3500]
    records = {size: delivery() for size in [*fitting[:2], *oversized, *fitting[2:]]}
    async with account(tmp_path, limits="{max_payload: 4096}") as rig:
        failed = []
        async with no_task_left(), as_app(rig) as broker:
            for _attempt in range(2):
                sizes = list(records)
                results = await outcomes(
                    broker, rig.topic, list(map(bytes, sizes)), list(records.values())
                )
                for size, result in zip(sizes, results, strict=True):
                    if isinstance(result, PermanentError):
                        assert "account's max_payload" in str(result)
                        failed.append(size)
                    if not isinstance(result, TransientError):
                        del records[size]
        assert (records, sorted(failed)) == ({}, list(oversized))
        assert sorted(map(len, await rig.payloads())) == sorted(fitting)


async def test_interest_retention_acknowledges_and_keeps_only_for_a_consumer(unrouted_rig):
    rig = unrouted_rig
    await rig.create_route(retention="interest")
    async with rig.broker() as broker, rig.consumer.jetstream() as js:
        await broker.publish(rig.topic, b"1", record=delivery())
        assert await rig.consumer.count(rig.topic) == 0
        await js.add_consumer(await js.find_stream_name_by_subject(rig.topic), durable_name="d")
        await broker.publish(rig.topic, b"2", record=delivery())
        assert await rig.consumer.count(rig.topic) == 1


async def test_a_tls_url_never_falls_back_to_plain_text(rig):
    async with NatsBroker(rig.server.url.replace("nats://", "tls://")) as broker:
        with pytest.raises(TransientError, match="Cannot connect"):
            await broker.publish(rig.topic, b"1", record=delivery())
    assert await rig.payloads() == []


async def test_a_dead_server_among_several_is_passed_over(rig):
    urls = f"nats://127.0.0.1:{free_port()}, {rig.server.url}"
    async with NatsBroker(urls, dont_randomize=True) as broker:
        await broker.publish(rig.topic, b"1", record=delivery())
    assert await rig.payloads() == [b"1"]


async def test_a_borrowed_client_is_used_again_after_it_reconnects(rig):
    async with Proxy(rig.server.port) as proxy:
        client = await nats.connect(proxy.reroute(rig.server.url), reconnect_time_wait=0.05)
        async with client, NatsBroker(client) as broker:
            await broker.publish(rig.topic, b"1", record=delivery())
            proxy.cut()
            await asyncio.sleep(0)
            await publish_until_acknowledged(broker, rig.topic, b"2", delivery())
    assert await rig.payloads() == [b"1", b"2"]


async def test_what_a_full_stream_refused_is_not_taken_for_a_repeat(unrouted_rig):
    rig, record = unrouted_rig, delivery()
    await rig.create_route(max_msgs=1, discard="new")
    async with rig.broker() as broker:
        await broker.publish(rig.topic, b"1", record=delivery())
        for _ in range(2):
            with pytest.raises(TransientError, match="refused"):
                await broker.publish(rig.topic, b"2", record=record)


async def test_a_size_that_was_accepted_is_not_blamed_for_a_hang_up(kind, tmp_path):
    async with (
        account(tmp_path, limits="{max_payload: 4096}") as rig,
        Proxy(rig.server.port) as proxy,
        NatsBroker(proxy.reroute(rig.server.url), user="app", password="p") as broker,
    ):
        await broker.publish(rig.topic, b"1", record=delivery())
        proxy.silence()
        culprit = asyncio.create_task(outcomes(broker, rig.topic, [bytes(5000)]))
        innocent = asyncio.create_task(outcomes(broker, rig.topic, [b"2"]))
        await asyncio.wait([culprit, innocent], timeout=0.1)
        # A call that ends meanwhile keeps the connection from being taken for silent.
        await outcomes(broker, rig.topic, [bytes(MIB + 1)])
        culprit.cancel()
        await asyncio.wait([culprit])
        proxy.resume()
        assert list(map(type, await innocent)) == [TransientError]
        await publish_until_acknowledged(broker, rig.topic, b"2", delivery())
