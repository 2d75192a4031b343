import dataclasses

import pytest
from botocore.exceptions import ClientError

from aioutbox import PermanentError, TransientError
from aioutbox.brokers.aws import SqsBroker
from tests.brokers.rigs import delivery, outcomes


@pytest.mark.parametrize("kind", ["sqs", "sns"])
async def test_fifo_groups_by_key_and_drops_a_retry_but_not_a_replay(unrouted_rig):
    rig = unrouted_rig
    rig.topic += ".fifo"
    await rig.create_route()
    keyed, odd, keyless = delivery(key="order-7"), delivery(key="é " * 200), delivery()
    async with rig.broker() as broker:
        for record in (keyed, keyed, dataclasses.replace(keyed, replay=1), odd, keyless):
            await broker.publish(rig.topic, b"1", record=record)
    arrivals = await rig.read()
    assert sorted(one.id for one in arrivals) == sorted([keyed.id, keyed.id, odd.id, keyless.id])
    groups = {one.id: one.native["Attributes"]["MessageGroupId"] for one in arrivals}
    assert (groups[keyed.id], groups[keyless.id]) == ("order-7", str(keyless.id))
    assert len(groups[odd.id]) <= 128


@pytest.mark.parametrize("kind", ["sqs", "sns"])
async def test_many_or_odd_headers_fit_ten_attributes(rig, adapter):
    headers = {"AWS.x": "1", "a b": "2", "empty": "", **{f"h{n}": "3" for n in range(20)}}
    await adapter.publish(rig.topic, b"\xff", record=delivery(key="k", headers=headers))
    (got,) = await rig.read()
    assert got.headers == headers
    assert len(got.native["MessageAttributes"]) == 10


@pytest.mark.parametrize("kind", ["sqs"])
class TestBatches:
    """moto takes what AWS would refuse, so the refusals are put into its client's answers."""

    @pytest.fixture
    def calls(self):
        return []

    @pytest.fixture
    async def adapter(self, rig, calls, monkeypatch):
        client, send = rig.consumer.sqs, rig.consumer.sqs.send_message_batch

        async def send_or_refuse(QueueUrl, Entries):
            calls.append(len(Entries))
            if any(entry["MessageBody"] == "spoils the call" for entry in Entries):
                raise ClientError({"Error": {"Code": "InvalidMessageContents"}}, "SendMessageBatch")
            if any(entry["MessageBody"] == "swells on the wire" for entry in Entries):
                raise ClientError({"Error": {"Code": "413"}}, "SendMessageBatch")
            refused = [entry for entry in Entries if entry["MessageBody"][0].isupper()]
            answer = await send(QueueUrl=QueueUrl, Entries=[e for e in Entries if e not in refused])
            answer["Failed"] = [
                {"Id": entry["Id"], "Code": entry["MessageBody"], "SenderFault": True}
                for entry in refused
            ]
            return answer

        monkeypatch.setattr(client, "send_message_batch", send_or_refuse)
        async with SqsBroker(rig.consumer.address(rig.topic), client=client) as broker:
            yield broker

    async def test_a_call_holds_ten_entries_or_256_kib(self, rig, adapter, calls):
        assert await outcomes(adapter, rig.topic, [b"1"] * 25) == [None] * 25
        assert await outcomes(adapter, rig.topic, [b"x" * 100_000] * 3) == [None] * 3
        assert calls == [10, 10, 5, 2, 1]

    async def test_a_failed_entry_is_no_acknowledgement(self, rig, adapter):
        results = await outcomes(adapter, rig.topic, [b"1", b"KmsAccessDenied", b"TooLong"])
        assert list(map(type, results)) == [type(None), TransientError, PermanentError]

    @pytest.mark.parametrize("spoiler", [b"spoils the call", b"swells on the wire"])
    async def test_an_entry_that_spoils_its_call_fails_alone(self, rig, adapter, spoiler):
        results = await outcomes(adapter, rig.topic, [b"1", spoiler, b"2"])
        assert list(map(type, results)) == [type(None), PermanentError, type(None)]
        assert await rig.payloads() == [b"1", b"2"]
