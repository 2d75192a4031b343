"""aiobotocore. Bodies must be text, so they go as base64, marked as our adapters mark them."""

import base64
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from aiobotocore.config import AioConfig
from aiobotocore.session import get_session

from benchmarks.clients import Client, batches, for_each

_ATTRIBUTES = {"aioutbox-encoding": {"DataType": "String", "StringValue": "base64"}}


class _AwsClient(Client):
    concurrency = 10
    service: ClassVar[str]
    body_field: ClassVar[str]

    async def connect(self) -> None:
        config = AioConfig(parameter_validation=False)
        client = get_session().create_client(self.service, config=config, **self.options)
        self.client = await self.cleanup.enter_async_context(client)

    def message(self, payload: bytes) -> dict[str, Any]:
        body = base64.b64encode(payload).decode()
        return {self.body_field: body, "MessageAttributes": _ATTRIBUTES}

    @abstractmethod
    async def send_batch(self, entries: list[dict[str, Any]]) -> None: ...

    async def publish_all(self, topic: str, payloads: Sequence[bytes]) -> None:
        async def send(batch: Sequence[bytes]) -> None:
            await self.send_batch(
                [{"Id": str(n), **self.message(payload)} for n, payload in enumerate(batch)]
            )

        await for_each(batches(payloads, 10), send, self.concurrency)


class SqsClient(_AwsClient):
    service, body_field = "sqs", "MessageBody"

    async def publish(self, topic: str, payload: bytes) -> None:
        await self.client.send_message(QueueUrl=self.address, **self.message(payload))

    async def send_batch(self, entries: list[dict[str, Any]]) -> None:
        await self.client.send_message_batch(QueueUrl=self.address, Entries=entries)


class SnsClient(_AwsClient):
    service, body_field = "sns", "Message"

    async def publish(self, topic: str, payload: bytes) -> None:
        await self.client.publish(TopicArn=self.address, **self.message(payload))

    async def send_batch(self, entries: list[dict[str, Any]]) -> None:
        await self.client.publish_batch(TopicArn=self.address, PublishBatchRequestEntries=entries)
