"""Amazon SQS and SNS. Acknowledged means that the entry is listed under `Successful`."""

import asyncio
import base64
import contextlib
import hashlib
import json
import re
from abc import abstractmethod
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, ClassVar, TypeAlias

from aioutbox import ConfigurationError, Delivery, PermanentError, TransientError
from aioutbox._extras import needs_extra
from aioutbox.brokers import _headers
from aioutbox.brokers._batching import DEFAULT_ACK_TIMEOUT, BatchingBroker, Send, too_large
from aioutbox.brokers._settings import check_options, refuse_options, split_url

with needs_extra("aws"):
    from aiobotocore.config import AioConfig  # type: ignore[import-untyped]
    from aiobotocore.session import AioSession  # type: ignore[import-untyped]
    from botocore.exceptions import ClientError, NoCredentialsError  # type: ignore[import-untyped]
    from botocore.session import Session  # type: ignore[import-untyped]

__all__ = ["SnsBroker", "SqsBroker"]

# A batch's entry without its `Id`, and its size as AWS counts it.
_Message: TypeAlias = tuple[dict[str, Any], int]

_CONNECTIONS = 16
_MAX_ENTRIES = 10
_MAX_ATTRIBUTES = 10
_MAX_CALL_BYTES = 256 * 1024
_MAX_MESSAGE_BYTES = 1024 * 1024
_RESERVED = _headers.reserved_names()
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_ATTRIBUTE_NAME = re.compile(r"(?!aws\.|amazon\.)(?=.{1,256}\Z)[\w-]+(\.[\w-]+)*", re.A | re.I)
_GROUP_ID = re.compile(r"[!-~]{1,128}")
_QUEUE_PATH = re.compile(r"(/.*)?/[\w-]+(\.fifo)?", re.A)
_QUEUE_REGION = re.compile(r"(?:^|\.)([a-z]{2,4}(?:-[a-z]+)+-\d+)\.")
_TOPIC_ARN = re.compile(r"arn:aws[\w-]*:sns:([\w-]+):\d+:[\w-]+(\.fifo)?", re.A)
_TOO_LARGE = re.compile(r"TooLong|too long|must be shorter", re.I)
_INVALID = re.compile(r"InvalidMessageContents|(Invalid|ParameterValue).*\battribute", re.I)


class _AwsBroker(BatchingBroker[Any, _Message]):
    _batch_size = _MAX_ENTRIES
    _max_batches = _CONNECTIONS
    _body_field: ClassVar[str]
    max_concurrency = _CONNECTIONS * _MAX_ENTRIES

    def __init__(
        self,
        target: str,
        client: Any,
        session: AioSession | None,
        ack_timeout: float | timedelta,
        options: dict[str, Any],
        implied: dict[str, str | None],
    ) -> None:
        super().__init__(ack_timeout)
        self._target, self._borrowed, self._session = target, client, session
        self._fifo = target.endswith(".fifo")
        if client is not None:
            refuse_options(options | ({"session": session} if session else {}))
            if not hasattr(client, "__aenter__") or not hasattr(client, "meta"):
                raise ConfigurationError(
                    f"client is a {type(client).__name__}. Pass the aiobotocore client that "
                    "`async with session.create_client(...)` gives."
                )
        check_options(Session.create_client, options)
        # The relay does the retrying, on one schedule.
        config = AioConfig(
            max_pool_connections=_CONNECTIONS,
            parameter_validation=False,
            retries={"total_max_attempts": 1},
        )
        if options.get("config") is not None:
            config = config.merge(options["config"])
        self._options = {**implied, **options, "config": config}

    @abstractmethod
    async def _call(self, client: Any, entries: list[dict[str, Any]]) -> Any: ...

    def _encode(self, topic: str, payload: bytes, record: Delivery) -> _Message:
        if len(payload) > _MAX_MESSAGE_BYTES:
            raise too_large(self._name, "AWS takes 1 MiB at most", fixable=False)
        body, encoding = _as_text(payload)
        attributes = _attributes(topic, record, encoding)
        entry: dict[str, Any] = {
            self._body_field: body,
            "MessageAttributes": {
                name: {"DataType": "String", "StringValue": value}
                for name, value in attributes.items()
            },
        }
        if self._fifo:
            group = record.key or str(record.id)
            if not _GROUP_ID.fullmatch(group):
                group = hashlib.sha256(group.encode()).hexdigest()
            entry["MessageGroupId"] = group
            entry["MessageDeduplicationId"] = _headers.dedupe_id(record)
        size = len(body.encode()) + sum(
            len(f"{name}String{value}".encode()) for name, value in attributes.items()
        )
        return entry, size

    async def _connect(self) -> Any:
        if self._borrowed is not None:
            return self._borrowed
        service, session = self._name.lower(), self._session or AioSession()
        await asyncio.to_thread(_load_models, session, service)
        return await session.create_client(service, **self._options).__aenter__()

    async def _send(self, connection: Any, batch: list[Send[_Message]]) -> None:
        try:
            for sends in _within_call_size(batch):
                await self._send_together(connection, sends)
        except NoCredentialsError:
            # A client never looks for credentials a second time.
            self._drop(connection)
            raise

    async def _send_together(self, client: Any, sends: list[Send[_Message]]) -> None:
        waiting = {str(number): send for number, send in enumerate(sends)}
        try:
            answer = await self._call(
                client, [{"Id": name, **send.message[0]} for name, send in waiting.items()]
            )
        except ClientError as error:
            failure = error.response.get("Error", {})
            # One bad entry can fail the whole call. Only sending each alone shows which.
            alone = len(sends) > 1 and isinstance(self._refusal(failure), PermanentError)
            for send in sends:
                if alone:
                    await self._send_together(client, [send])
                else:
                    send.fail(self._refusal(failure))
            return
        for entry in answer.get("Successful", ()):
            waiting.pop(entry["Id"]).succeed()
        for entry in answer.get("Failed", ()):
            waiting.pop(entry["Id"]).fail(self._refusal(entry))
        for send in waiting.values():
            send.fail(TransientError(f"{self._name} left the record out of its answer."))

    def _refusal(self, failure: dict[str, Any]) -> PermanentError | TransientError:
        # `SenderFault` is no guide: a missing permission sets it too. The message is only
        # searched, because it can quote the body or a session token.
        code = failure.get("Code")
        text = f"{code} {failure.get('Message')}"
        # Escaping can swell a body of a legal size past what the front end takes.
        if code in ("413", "RequestEntityTooLarge"):
            return too_large(self._name, "the request is over its limit", fixable=False)
        if re.search("Invalid(Parameter|Message)|ValueInvalid|TooLong", str(code)):
            if _TOO_LARGE.search(text):
                return too_large(self._name, str(code))
            if _INVALID.search(text):
                return PermanentError(f"{self._name} finds the record invalid: {code}.")
        return TransientError(f"{self._name} refused the record for {self._target}: {code}.")

    def _on_failure(self, connection: Any) -> None:
        """Each call has a connection of its own, which the client replaces."""

    async def _disconnect(self, connection: Any) -> None:
        if self._borrowed is None:
            await connection.__aexit__(None, None, None)


class SqsBroker(_AwsBroker):
    """Sends every topic to one queue, which is taken for FIFO if its name ends in `.fifo`.

    `client` is the application's aiobotocore client, which is never closed. Otherwise `options`
    go to `session.create_client`, and credentials are found as AWS's own tools find them.
    """

    _name = "SQS"
    _body_field = "MessageBody"

    def __init__(
        self,
        queue_url: str,
        *,
        client: Any = None,
        session: AioSession | None = None,
        ack_timeout: float | timedelta = DEFAULT_ACK_TIMEOUT,
        **options: Any,
    ) -> None:
        parts = split_url(queue_url, "https", "http", "sqs+https", "sqs+http")
        host, path = parts.hostname or "", parts.path.rstrip("/")
        if not _QUEUE_PATH.fullmatch(path) or "@" in parts.netloc or parts.query:
            raise ConfigurationError(
                "This is not an SQS queue's URL. Pass one such as "
                "https://sqs.eu-west-1.amazonaws.com/123456789012/orders, with no credentials."
            )
        origin = f"{parts.scheme.removeprefix('sqs+')}://{parts.netloc}"
        region = _QUEUE_REGION.search(host)
        implied = {
            "region_name": region[1] if region else None,
            # The client ignores the host in a queue's URL, and would call AWS for a local queue.
            "endpoint_url": None if re.search(r"\.amazonaws\.com(\.cn)?$", host) else origin,
        }
        super().__init__(origin + path, client, session, ack_timeout, options, implied)

    async def _call(self, client: Any, entries: list[dict[str, Any]]) -> Any:
        return await client.send_message_batch(QueueUrl=self._target, Entries=entries)


class SnsBroker(_AwsBroker):
    """Sends every topic to one SNS topic. The other arguments are those of `SqsBroker`."""

    _name = "SNS"
    _body_field = "Message"

    def __init__(
        self,
        topic_arn: str,
        *,
        client: Any = None,
        session: AioSession | None = None,
        ack_timeout: float | timedelta = DEFAULT_ACK_TIMEOUT,
        **options: Any,
    ) -> None:
        arn = _TOPIC_ARN.fullmatch(str(topic_arn).strip())
        if arn is None:
            raise ConfigurationError(
                "This is not an SNS topic's ARN. Pass one such as "
                "arn:aws:sns:eu-west-1:123456789012:orders."
            )
        super().__init__(arn[0], client, session, ack_timeout, options, {"region_name": arn[1]})

    async def _call(self, client: Any, entries: list[dict[str, Any]]) -> Any:
        return await client.publish_batch(TopicArn=self._target, PublishBatchRequestEntries=entries)


def _load_models(session: AioSession, service: str) -> None:
    """Fills the session's cache off the event loop: `create_client` reads these files on it."""
    session.get_available_partitions()
    for model in ("service-2", "endpoint-rule-set-1"):
        session.get_component("data_loader").load_service_model(service, model)


def _as_text(payload: bytes) -> tuple[str, str | None]:
    """A body must be XML's kind of text, and not empty. Returns it and how it was encoded."""
    if not payload:
        return "-", "empty"
    with contextlib.suppress(UnicodeDecodeError):
        if not _NOT_XML.search(text := payload.decode()):
            return text, None
    return base64.b64encode(payload).decode(), "base64"


def _attributes(topic: str, record: Delivery, encoding: str | None) -> dict[str, str]:
    attributes = {
        _headers.ID: str(record.id),
        _headers.TOPIC: _headers.percent_encoded(topic),
        _headers.CONTENT_TYPE: record.content_type,
    }
    if record.key is not None:
        attributes[_headers.KEY] = _headers.percent_encoded(record.key)
    if encoding is not None:
        attributes["aioutbox-encoding"] = encoding
    # Headers that cannot be attributes, or find no room, share the last one as JSON.
    rest = {}
    for name, value in _headers.user_headers(record.headers, _RESERVED).items():
        fits = value and _ATTRIBUTE_NAME.fullmatch(name) and not _NOT_XML.search(value)
        if fits and len(attributes) < _MAX_ATTRIBUTES - 1:
            attributes[name] = value
        else:
            rest[name] = value
    if rest:
        attributes["aioutbox-headers"] = json.dumps(rest, separators=(",", ":"))
    return attributes


def _within_call_size(batch: list[Send[_Message]]) -> Iterator[list[Send[_Message]]]:
    sends: list[Send[_Message]] = []
    total = 0
    for send in batch:
        size = send.message[1]
        if sends and total + size > _MAX_CALL_BYTES:
            yield sends
            sends, total = [], 0
        sends.append(send)
        total += size
    yield sends
