"""Kafka. Acknowledged means that all in-sync replicas have the message."""

import asyncio
import inspect
import re
import ssl
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

from aioutbox import ConfigurationError, Delivery, PermanentError, TransientError
from aioutbox._extras import needs_extra
from aioutbox.brokers import _headers
from aioutbox.brokers._batching import (
    CLOSE_TIMEOUT,
    DEFAULT_ACK_TIMEOUT,
    BatchingBroker,
    Send,
    close_quietly,
    reason,
    too_large,
)
from aioutbox.brokers._settings import check_options, refuse_options, split_url

with needs_extra("kafka"):
    from aiokafka import AIOKafkaProducer, errors  # type: ignore[import-untyped]

__all__ = ["KafkaBroker"]

_TOPIC = re.compile(r"(?!\.\.?\Z)[A-Za-z0-9._-]{1,249}")
_RESERVED = _headers.reserved_names()
# Far below a broker's usual limit, so a record that is over that limit travels alone.
_BATCH_BYTES = 256 * 1024
_RECORD_BYTES = 160
_HEADER_BYTES = 10
# The client would go on asking about an unknown topic for 40 s.
_METADATA_SECONDS = 1.0
_MAX_SUSPECTS = 10_000
_TOO_LARGE = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError)
_UNSAFE = (
    "KafkaBroker needs a producer with enable_idempotence=True, acks='all', no transactional_id "
    "and no serializers. Leave those settings out, or pass a URL."
)


class _Message(NamedTuple):
    topic: str
    id: bytes
    key: bytes | None
    payload: bytes
    headers: list[tuple[str, bytes]]
    size: int


class KafkaBroker(BatchingBroker[AIOKafkaProducer, _Message]):
    """Produces to the Kafka topic of the same name, with the key as the partition key.

    `url` is `kafka://host:port,host:port`, a list of `host:port`, or the application's started,
    idempotent producer, which is never stopped. `options` go to `AIOKafkaProducer`.
    """

    _name = "Kafka"

    def __init__(
        self,
        url: str | Sequence[str] | AIOKafkaProducer,
        *,
        ack_timeout: float | timedelta = DEFAULT_ACK_TIMEOUT,
        **options: Any,
    ) -> None:
        super().__init__(ack_timeout)
        self._batch_bytes: dict[str, int] = {}
        self._suspects: set[bytes] = set()
        self._borrowed = url if isinstance(url, AIOKafkaProducer) else None
        if self._borrowed is not None:
            refuse_options(options)
            _check_producer(self._borrowed)
        else:
            self._options = _producer_options(url, options)

    def _encode(self, topic: str, payload: bytes, record: Delivery) -> _Message:
        if not _TOPIC.fullmatch(topic):
            raise PermanentError(
                "The topic is not a Kafka topic's name. Use up to 249 ASCII letters, digits, "
                "'.', '_' and '-'."
            )
        record_id, content_type = str(record.id).encode(), record.content_type.encode()
        key = None if record.key is None else record.key.encode()
        headers = [(_headers.ID, record_id), (_headers.CONTENT_TYPE, content_type)]
        size = _RECORD_BYTES + len(payload) + len(content_type) + len(key or b"")
        if record.headers:
            for name, value in _headers.user_headers(record.headers, _RESERVED).items():
                headers.append((name, data := value.encode()))
                size += len(name.encode()) + len(data) + _HEADER_BYTES
        return _Message(topic, record_id, key, payload, headers, size)

    async def _connect(self) -> AIOKafkaProducer:
        if self._borrowed is not None:
            return self._borrowed
        producer = AIOKafkaProducer(**self._options)
        try:
            await producer.start()
        except BaseException:
            await close_quietly(self._disconnect(producer))
            raise
        return producer

    async def _send(self, connection: AIOKafkaProducer, batch: list[Send[_Message]]) -> None:
        topics: dict[str, list[Send[_Message]]] = defaultdict(list)
        for send in batch:
            if send.message.size > (limit := connection._max_request_size):
                send.fail(too_large("Kafka", f"max_request_size is {limit:,} bytes"))
            else:
                topics[send.message.topic].append(send)
        # Side by side, so that a missing topic or a stuck partition holds up no other.
        async with asyncio.TaskGroup() as group:
            for topic, sends in topics.items():
                if connection.client.cluster.partitions_for_topic(topic):
                    self._spread(connection, topic, sends, group)
                else:
                    group.create_task(self._look_up(connection, topic, sends, group))

    async def _look_up(
        self,
        producer: AIOKafkaProducer,
        topic: str,
        sends: list[Send[_Message]],
        group: asyncio.TaskGroup,
    ) -> None:
        try:
            async with asyncio.timeout(_METADATA_SECONDS):
                await producer.partitions_for(topic)
            self._spread(producer, topic, sends, group)
        except (TimeoutError, errors.KafkaError) as error:
            why = "does not exist, or Kafka is down" if isinstance(error, TimeoutError) else error
            for send in sends:
                send.fail(TransientError(f"The Kafka topic {topic!r} is not available: {why}."))
            if not await producer.client.force_metadata_update():
                self._drop(producer)

    def _spread(
        self,
        producer: AIOKafkaProducer,
        topic: str,
        sends: list[Send[_Message]],
        group: asyncio.TaskGroup,
    ) -> None:
        cluster, choose = producer.client.cluster, producer._partitioner
        every = sorted(cluster.partitions_for_topic(topic))
        available = list(cluster.available_partitions_for_topic(topic))
        keyless = choose(None, every, available)
        partitions: dict[int, list[Send[_Message]]] = defaultdict(list)
        for send in sends:
            key = send.message.key
            partitions[keyless if key is None else choose(key, every, available)].append(send)
        for partition, share in partitions.items():
            for builder, members in self._pack(producer, topic, share):
                group.create_task(self._produce(producer, topic, partition, builder, members))

    def _pack(
        self, producer: AIOKafkaProducer, topic: str, sends: list[Send[_Message]]
    ) -> Iterator[tuple[Any, list[Send[_Message]]]]:
        """Kafka refuses a batch as a whole, so we must know which records are in each."""
        limit, suspects = self._batch_bytes.get(topic, _BATCH_BYTES), self._suspects
        builder, room = producer.create_batch(), limit
        members: list[Send[_Message]] = []
        for send in sends:
            _, record_id, key, payload, headers, size = send.message
            if record_id in suspects:
                suspects.remove(record_id)
                size = limit
            while (members and size > room) or (
                builder.append(timestamp=None, key=key, value=payload, headers=headers) is None
            ):
                yield builder, members
                builder, members, room = producer.create_batch(), [], limit
            members.append(send)
            room -= size
        yield builder, members

    async def _produce(
        self,
        producer: AIOKafkaProducer,
        topic: str,
        partition: int,
        builder: Any,
        members: list[Send[_Message]],
    ) -> None:
        try:
            await (await producer.send_batch(builder, topic, partition=partition))
        except errors.KafkaError as error:
            # A refused batch leaves a gap in the producer's sequence numbers, which never heals.
            self._drop(producer)
            self._refused(topic, members, error)
        else:
            for send in members:
                send.succeed()

    def _refused(self, topic: str, members: list[Send[_Message]], error: Exception) -> None:
        why = f"Kafka refused the record's batch: {reason(error)}"
        if isinstance(error, _TOO_LARGE):
            if len(members) == 1:
                members[0].fail(too_large("Kafka", "over the topic's max.message.bytes"))
                return
            self._batch_bytes[topic] = sum(send.message.size for send in members) // 2
        elif isinstance(error, errors.UnknownError):
            # The client has no name for INVALID_RECORD. Retried alone, the valid records pass.
            why += ". The record may be invalid there: a compacted topic needs a key."
            if len(self._suspects) > _MAX_SUSPECTS:
                self._suspects.clear()
            self._suspects.update(send.message.id for send in members)
        for send in members:
            send.fail(TransientError(why))

    async def _disconnect(self, connection: AIOKafkaProducer) -> None:
        if self._borrowed is not None:
            return
        # stop() would wait for ever to flush, and cannot discard instead. This is the rest of it.
        batches, sender = list(self._batches), connection._sender.sender_task
        connection._closed = True
        try:
            if batches:
                await asyncio.wait(batches, timeout=CLOSE_TIMEOUT / 4)
            if sender is not None:
                sender.cancel()
                await connection.client.close()
                await asyncio.wait([sender])
        finally:
            for task in filter(None, [sender, *batches]):
                task.cancel()
            await connection.client.close()


def _check_producer(producer: AIOKafkaProducer) -> None:
    manager = producer._txn_manager
    if (
        manager is None
        or manager.transactional_id is not None
        or producer._key_serializer
        or producer._value_serializer
    ):
        raise ConfigurationError(_UNSAFE)


def _producer_options(url: object, given: dict[str, Any]) -> dict[str, Any]:
    options = {"max_batch_size": _BATCH_BYTES, **_url_options(url), **given}
    check_options(AIOKafkaProducer, options)
    if (
        not options.setdefault("enable_idempotence", True)
        or options.setdefault("acks", "all") not in ("all", -1)
        or any(map(options.get, ("transactional_id", "key_serializer", "value_serializer")))
    ):
        raise ConfigurationError(_UNSAFE)
    if "SSL" in options["security_protocol"] and not options.get("ssl_context"):
        options["ssl_context"] = ssl.create_default_context()
    return options


def _url_options(url: object) -> dict[str, Any]:
    if isinstance(url, list | tuple):
        url = ",".join(map(str, url))
    if not isinstance(url, str):
        raise ConfigurationError("KafkaBroker needs a URL, a list of servers or a producer.")
    address, _, query = url.strip().partition("?")
    scheme, _, authority = address.partition("://") if "://" in address else ("kafka", "", address)
    login, _, hosts = authority.rpartition("@")
    servers = [
        split_url(host if "://" in host else f"{scheme}://{host}", "kafka", "kafka+ssl")
        for host in map(str.strip, hosts.split(","))
    ]
    protocol = "SSL" if servers[0].scheme == "kafka+ssl" else "PLAINTEXT"
    options: dict[str, Any] = {
        "bootstrap_servers": [server.netloc for server in servers],
        "security_protocol": f"SASL_{protocol}" if login else protocol,
    }
    if login:
        user, _, password = login.partition(":")
        options |= {"sasl_plain_username": unquote(user), "sasl_plain_password": unquote(password)}
    parameters = inspect.signature(AIOKafkaProducer).parameters
    for name, text in parse_qsl(query):
        default = parameters[name].default if name in parameters else None
        if isinstance(default, bool):
            options[name] = text.lower() in ("1", "true", "yes")
        elif isinstance(default, int):
            if not text.isdecimal():
                raise ConfigurationError(f"{name} in the Kafka URL is not a whole number.")
            options[name] = int(text)
        else:
            options[name] = (
                text.upper() if name in ("security_protocol", "sasl_mechanism") else text
            )
    return options
