import dataclasses
import os

import pytest
from aiobotocore.session import AioSession
from aiohttp import web
from botocore.exceptions import ClientError, EndpointConnectionError

from aioutbox import PermanentError, ThrottledError, TransientError
from aioutbox.brokers import broker_from_url
from aioutbox.brokers.aws import SnsBroker, SqsBroker
from tests.brokers.rigs import Receiver, delivery, no_task_left

KEYS = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}


@pytest.fixture(autouse=True)
def credentials_file(monkeypatch, tmp_path):
    """The only place where a client can find keys."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "BOTO_CONFIG", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    return tmp_path / "AWS_SHARED_CREDENTIALS_FILE"


async def outcomes(broker, topic, payloads):
    return await broker.publish_many(topic, payloads, records=[delivery() for _ in payloads])


@pytest.mark.parametrize("kind", ["sqs", "sns"])
async def test_fifo_groups_by_key_and_drops_a_retry_but_not_a_replay(unrouted_rig):
    rig = unrouted_rig
    rig.topic += ".fifo"
    await rig.create_route()
    keyed, odd = delivery(key="order-7", tenant="acme"), delivery(key="é " * 200)
    keyless = delivery(tenant="acme")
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
    await adapter.publish(rig.topic, b"\xff", record=delivery(key="k", tenant="t", headers=headers))
    (got,) = await rig.read()
    assert got.headers == headers
    assert len(got.native["MessageAttributes"]) == 10


@pytest.mark.parametrize("kind", ["sqs", "sns"])
async def test_the_tenant_is_sent_and_is_the_group_unless_fifo(rig, adapter):
    tenants = ["acme", "é " * 80, None]
    for tenant in tenants:
        await adapter.publish(rig.topic, b"1", record=delivery(key="k", tenant=tenant))
    arrivals = await rig.read()
    assert [one.tenant for one in arrivals] == tenants
    plain, hashed, absent = [one.native["Attributes"].get("MessageGroupId") for one in arrivals]
    assert (plain, len(hashed), absent) == ("acme", 64, None)


class Unconnected(AioSession):
    """Notes where a real client would send, and hands none out."""

    def create_client(self, service, **options):
        self.client = super().create_client(service, **options)
        raise ConnectionError


@pytest.mark.parametrize(
    ("host", "region"),
    [
        ("sqs.eu-west-1.amazonaws.com", "eu-west-1"),
        ("sqs-fips.us-east-2.amazonaws.com", "us-east-2"),
        ("sqs.eu-west-1.api.aws", "eu-west-1"),
        ("sqs-fips.us-east-1.api.aws", "us-east-1"),
        ("vpce-0a1b-c2d3.sqs.eu-west-1.vpce.amazonaws.com", "eu-west-1"),
        ("vpce-abcd-1234.sqs.eu-west-1.vpce.amazonaws.com", "eu-west-1"),
        ("sqs.us-gov-west-1.amazonaws.com", "us-gov-west-1"),
        ("sqs.cn-north-1.amazonaws.com.cn", "cn-north-1"),
        ("sqs.cn-north-1.api.amazonwebservices.com.cn", "cn-north-1"),
        ("sqs.eusc-de-east-1.amazonaws.eu", "eusc-de-east-1"),
        ("sqs.us-iso-east-1.c2s.ic.gov", "us-iso-east-1"),
        ("sqs.us-isob-east-1.sc2s.sgov.gov", "us-isob-east-1"),
        ("sqs.eu-isoe-west-1.cloud.adc-e.uk", "eu-isoe-west-1"),
        ("sqs.us-isof-south-1.csp.hci.ic.gov", "us-isof-south-1"),
    ],
)
async def test_a_queues_host_is_used_as_given(host, region):
    session = Unconnected()
    async with broker_from_url(f"https://{host}/123456789012/q", session=session, **KEYS) as broker:
        with pytest.raises(TransientError, match="Cannot connect to SQS"):
            await broker.publish("orders", b"1", record=delivery())
    async with session.client as client:
        assert (client.meta.endpoint_url, client.meta.region_name) == (f"https://{host}", region)


def test_every_partitions_queue_is_taken_for_a_queue():
    for partition in AioSession().get_data("partitions")["partitions"]:
        for suffix in ("dnsSuffix", "dualStackDnsSuffix"):
            url = f"https://sqs.xx-east-1.{partition['outputs'][suffix]}/123456789012/q"
            assert isinstance(broker_from_url(url), SqsBroker), url


class FakeAws(Receiver):
    """Refuses as AWS does, which moto never would."""

    async def _handle(self, request):
        self.requests.append(request)
        status, code = self.refusal(request)
        if "json" in request.content_type:
            body = {"__type": f"com.amazonaws.sqs#{code}"} if code else {}
            return web.json_response(body | {"Successful": [{"Id": "0"}]}, status=status)
        text = f"<ErrorResponse><Error><Code>{code}</Code></Error></ErrorResponse>"
        return web.Response(status=status, text=text)

    def broker(self, kind, **options):
        if kind == "sns":
            return SnsBroker("arn:aws:sns:us-east-1:1:t", endpoint_url=self.url, **options)
        return SqsBroker(self.url, region_name="us-east-1", **options)


@pytest.mark.parametrize(
    ("kind", "status", "code", "expected"),
    [
        ("sqs", 400, "RequestThrottled", ThrottledError),
        ("sqs", 400, "KmsThrottled", ThrottledError),
        ("sqs", 429, None, ThrottledError),
        ("sqs", 403, "AccessDenied", TransientError),
        ("sns", 400, "Throttling", ThrottledError),
        ("sns", 429, "Throttled", ThrottledError),
        ("sns", 500, "InternalError", TransientError),
    ],
)
async def test_throttling_is_told_from_other_refusals_and_not_retried(kind, status, code, expected):
    async with FakeAws() as aws, aws.broker(kind, **KEYS) as broker:
        aws.refusal = lambda _: (status, code)
        assert list(map(type, await outcomes(broker, "orders", [b"1", b"2"]))) == [expected] * 2
    assert len(aws.requests) == 1


@pytest.mark.parametrize("code", ["ExpiredToken", "InvalidClientTokenId"])
async def test_keys_are_read_again_from_their_file(credentials_file, code):
    def rotate(key):
        credentials_file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=s")

    async with FakeAws() as aws, aws.broker("sqs") as broker:
        aws.refusal = lambda request: (
            (200, None) if "Credential=NEW/" in request.headers["Authorization"] else (403, code)
        )
        with pytest.raises(TransientError, match="NoCredentials"):
            await broker.publish("orders", b"1", record=delivery())
        rotate("OLD")
        with pytest.raises(TransientError, match=code):
            await broker.publish("orders", b"1", record=delivery())
        rotate("NEW")
        assert await outcomes(broker, "orders", [b"1"]) == [None]


async def test_refused_keys_are_named_for_every_request_of_a_call():
    async with no_task_left(), FakeAws() as aws, aws.broker("sqs", **KEYS) as broker:
        aws.refusal = lambda _: (403, "ExpiredToken")
        # Each needs a request of its own.
        results = await outcomes(broker, "orders", [b"x" * 200_000] * 3)
    assert list(map(type, results)) == [TransientError] * 3
    assert all("ExpiredToken" in str(one) for one in results)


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
            if any(entry["MessageBody"] == "breaks the connection" for entry in Entries):
                raise EndpointConnectionError(endpoint_url=QueueUrl)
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

    async def test_a_request_holds_ten_entries_or_256_kib(self, rig, adapter, calls):
        assert await outcomes(adapter, rig.topic, [b"1"] * 25) == [None] * 25
        assert await outcomes(adapter, rig.topic, [b"x" * 100_000] * 3) == [None] * 3
        assert calls == [10, 10, 5, 2, 1]

    async def test_a_failed_entry_is_no_acknowledgement(self, rig, adapter):
        payloads = [b"1", b"KmsAccessDenied", b"TooLong", b"KmsThrottled"]
        kinds = list(map(type, await outcomes(adapter, rig.topic, payloads)))
        assert kinds == [type(None), TransientError, PermanentError, ThrottledError]

    async def test_a_broken_request_leaves_the_earlier_ones_acknowledged(self, rig, adapter):
        results = await outcomes(adapter, rig.topic, [b"1"] * 10 + [b"breaks the connection"])
        assert list(map(type, results)) == [type(None)] * 10 + [TransientError]

    @pytest.mark.parametrize("spoiler", [b"spoils the call", b"swells on the wire"])
    async def test_an_entry_that_spoils_its_call_fails_alone(self, rig, adapter, spoiler):
        results = await outcomes(adapter, rig.topic, [b"1", spoiler, b"2"])
        assert list(map(type, results)) == [type(None), PermanentError, type(None)]
        assert await rig.payloads() == [b"1", b"2"]
