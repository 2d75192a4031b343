"""Amazon SQS and SNS. Acknowledged means that the entry is listed under `Successful`."""

import asyncio
import base64
import contextlib
import hashlib
import json
import re
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, TypeAlias

from aioutbox import ConfigurationError, Delivery, PermanentError, ThrottledError, TransientError
from aioutbox._extras import needs_extra
from aioutbox._options import Duration
from aioutbox.brokers import _headers
from aioutbox.brokers._adapter import DEFAULT_ACK_TIMEOUT, Adapter, Result, error_text, too_large
from aioutbox.brokers._settings import check_options, refuse_options, split_url

with needs_extra("aws"):
    from aiobotocore.config import AioConfig  # type: ignore[import-untyped]
    from aiobotocore.session import AioSession  # type: ignore[import-untyped]
    from botocore.exceptions import ClientError, NoCredentialsError  # type: ignore[import-untyped]
    from botocore.session import Session  # type: ignore[import-untyped]

__all__ = ["SnsBroker", "SqsBroker"]

# A batch's entry without its `Id`, and its size as AWS counts it.
_Message: TypeAlias = tuple[dict[str, Any], int]

_MAX_ATTRIBUTES = 10
_MAX_REQUEST_BYTES = 256 * 1024
_MAX_MESSAGE_BYTES = 1024 * 1024
_RESERVED = _headers.reserved_names()
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_ATTRIBUTE_NAME = re.compile(r"(?!aws\.|amazon\.)(?=.{1,256}\Z)[\w-]+(\.[\w-]+)*", re.A | re.I)
_GROUP_ID = re.compile(r"[!-~]{1,128}")
_QUEUE_PATH = re.compile(r"(/.*)?/[\w-]+(\.fifo)?", re.A)
_QUEUE_REGION = re.compile(r"(?:.*\.)?([a-z]{2,4}(?:-[a-z]+)+-\d+)\.")
_ORDINARY_HOST = re.compile(r"(sqs\.[\w-]+|([\w-]+\.)?queue)\.amazonaws\.com(\.cn)?")
_TOPIC_ARN = re.compile(r"arn:aws[\w-]*:sns:([\w-]+):\d+:[\w-]+(\.fifo)?", re.A)
_TOO_LARGE = re.compile(r"TooLong|too long|must be shorter", re.I)
_INVALID = re.compile(r"InvalidMessageContents|(Invalid|ParameterValue).*\battribute", re.I)
_THROTTLED = re.compile(r"Throttl|TooManyRequests|RequestLimitExceeded|SlowDown|^429$")
_BAD_CREDENTIALS = re.compile(
    r"ExpiredToken|Invalid(ClientTokenId|AccessKeyId|Security|Signature)|UnrecognizedClient"
    r"|SignatureDoesNotMatch"
)


class _AwsBroker(Adapter[Any, _Message]):
    _body_field: ClassVar[str]
    max_batch = 10
    max_concurrency = 64

    def __init__(
        self,
        target: str,
        client: Any,
        session: AioSession | None,
        ack_timeout: Duration,
        options: dict[str, Any],
        implied: dict[str, str | None],
    ) -> None:
        super().__init__(ack_timeout)
        self._target, self._borrowed, self._session = target, client, session
        self._stale: Any = None
        self._fifo = target.endswith(".fifo")
        if client is not None:
            refuse_options(options | ({"session": session} if session else {}))
            if not hasattr(client, "__aenter__") or not hasattr(client, "meta"):
                raise ConfigurationError(
                    f"client is a {type(client).__name__}. Pass the aiobotocore client that "
                    "`async with session.create_client(...)` gives."
                )
        check_options(Session.create_client, options)
        # The relay retries and times out, so the client must do neither.
        config = AioConfig(
            connect_timeout=None,
            read_timeout=None,
            max_pool_connections=self.max_concurrency,
            parameter_validation=False,
            retries={"total_max_attempts": 1},
        )
        if options.get("config") is not None:
            config = config.merge(options["config"])
        self._options = {**implied, **options, "config": config}

    @abstractmethod
    async def _request(self, client: Any, entries: list[dict[str, Any]]) -> Any: ...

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
            entry["MessageGroupId"] = _group_id(record.key or str(record.id))
            entry["MessageDeduplicationId"] = _headers.dedupe_id(record)
        elif record.tenant:
            entry["MessageGroupId"] = _group_id(record.tenant)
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

    async def _send(self, connection: Any, topic: str, messages: list[_Message]) -> list[Result]:
        results: list[Result] = []
        for entries in _requests(messages, self.max_batch):
            results += await self._send_together(connection, entries)
        return results

    async def _send_together(self, client: Any, entries: list[dict[str, Any]]) -> list[Result]:
        """Raises nothing, so that the call's earlier requests stay acknowledged."""
        numbered = {str(n): {"Id": str(n), **entry} for n, entry in enumerate(entries)}
        try:
            answer = await self._request(client, list(numbered.values()))
        except ClientError as error:
            failure = error.response.get("Error", {})
            if _BAD_CREDENTIALS.search(str(failure.get("Code"))):
                self._stale = client
            refusal = self._refusal(failure)
            if len(entries) > 1 and isinstance(refusal, PermanentError):
                # One bad entry can fail the whole request. Only sending each alone shows which.
                return [(await self._send_together(client, [entry]))[0] for entry in entries]
            return [refusal] * len(entries)
        except Exception as error:
            if isinstance(error, NoCredentialsError):
                self._stale = client
            why = f"No acknowledgement from {self._name}: {error_text(error)}"
            return [TransientError(why)] * len(entries)
        results: dict[str, Result] = {one["Id"]: None for one in answer.get("Successful", ())}
        results |= {one["Id"]: self._refusal(one) for one in answer.get("Failed", ())}
        left_out = TransientError(f"{self._name} left the record out of its answer.")
        return [results.get(number, left_out) for number in numbered]

    def _is_usable(self, connection: Any) -> bool:
        """A client reads its keys only once, so we replace a client whose keys AWS refused."""
        return connection is not self._stale or connection is self._borrowed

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
        why = f"{self._name} refused the record for {self._target}: {code}."
        return ThrottledError(why) if _THROTTLED.search(str(code)) else TransientError(why)

    def _on_failure(self, connection: Any) -> None:
        """Keep the client. It replaces a broken HTTP connection by itself."""

    async def _disconnect(self, connection: Any) -> None:
        if self._borrowed is None:
            await connection.__aexit__(None, None, None)


class SqsBroker(_AwsBroker):
    """Sends every record to one SQS queue, whatever its topic.

    It needs the extra `aws`. A request holds up to ten records, and up to 64 requests run at once.

    Args:
        queue_url: The queue's URL, which also gives the region and the host that requests go to. A
            name that ends in `.fifo` marks a FIFO queue.
        client: Your own aiobotocore client, which is never closed.
        session: Your own aiobotocore session, from which the client is made. Without `client` or
            `session`, credentials come from AWS's usual places, and are read again when AWS refuses
            them. Your own client or session keeps the keys that it first read.
        ack_timeout: How long the relay waits for an acknowledgement before it retries.
        **options: These are passed to aiobotocore's `create_client`, as in `endpoint_url=`.
    """

    _name = "SQS"
    _body_field = "MessageBody"

    def __init__(
        self,
        queue_url: str,
        *,
        client: Any = None,
        session: AioSession | None = None,
        ack_timeout: Duration = DEFAULT_ACK_TIMEOUT,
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
        region = _QUEUE_REGION.match(host)
        implied = {
            "region_name": region[1] if region else None,
            # The client ignores the host in a queue's URL. The ordinary one is left to it, so that
            # AWS's settings for FIPS or another endpoint still apply.
            "endpoint_url": None if _ORDINARY_HOST.fullmatch(host) else origin,
        }
        super().__init__(origin + path, client, session, ack_timeout, options, implied)

    async def _request(self, client: Any, entries: list[dict[str, Any]]) -> Any:
        return await client.send_message_batch(QueueUrl=self._target, Entries=entries)


class SnsBroker(_AwsBroker):
    """Sends every record to one SNS topic, whatever the record's own topic.

    `topic_arn` names the SNS topic, and gives the region. `client`, `session`, `ack_timeout` and
    the other `options` are the same as for `SqsBroker`.
    """

    _name = "SNS"
    _body_field = "Message"

    def __init__(
        self,
        topic_arn: str,
        *,
        client: Any = None,
        session: AioSession | None = None,
        ack_timeout: Duration = DEFAULT_ACK_TIMEOUT,
        **options: Any,
    ) -> None:
        arn = _TOPIC_ARN.fullmatch(str(topic_arn).strip())
        if arn is None:
            raise ConfigurationError(
                "This is not an SNS topic's ARN. Pass one such as "
                "arn:aws:sns:eu-west-1:123456789012:orders."
            )
        super().__init__(arn[0], client, session, ack_timeout, options, {"region_name": arn[1]})

    async def _request(self, client: Any, entries: list[dict[str, Any]]) -> Any:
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
    attributes = _headers.identity(topic, record)
    attributes[_headers.CONTENT_TYPE] = record.content_type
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


def _group_id(name: str) -> str:
    return name if _GROUP_ID.fullmatch(name) else hashlib.sha256(name.encode()).hexdigest()


def _requests(messages: list[_Message], max_entries: int) -> Iterator[list[dict[str, Any]]]:
    entries: list[dict[str, Any]] = []
    total = 0
    for entry, size in messages:
        if entries and (len(entries) == max_entries or total + size > _MAX_REQUEST_BYTES):
            yield entries
            entries, total = [], 0
        entries.append(entry)
        total += size
    yield entries
