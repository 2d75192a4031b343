"""Kafka. Acknowledged means that all in-sync replicas have the message."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from aioutbox import Delivery, PermanentError
from aioutbox._extras import needs_extra
from aioutbox._options import Duration
from aioutbox.brokers import _headers
from aioutbox.brokers._adapter import DEFAULT_ACK_TIMEOUT, Adapter, Result

with needs_extra("kafka"):
    from aioutbox.brokers._kafka_options import read_options
    from aioutbox.brokers._kafka_session import Headers, Message, Session

__all__ = ["TOMBSTONE", "KafkaBroker"]

TOMBSTONE = "application/x-kafka-tombstone"
"""The content type of a record that deletes its key from a compacted topic.

Give the record a key and the payload `b""`. It is sent with a null value.
"""

_TOPIC = re.compile(r"(?!\.\.?\Z)[A-Za-z0-9._-]{1,249}")
_is_topic = functools.lru_cache(maxsize=1024)(_TOPIC.fullmatch)
_RESERVED = _headers.reserved_names()


class KafkaBroker(Adapter[Session, Message]):
    """Produces each record to the Kafka topic of the same name, with its key as partition key.

    It needs the extra `kafka`, and connects on first use.

    Args:
        url: A URL such as `kafka+ssl://user:password@a:9093,b:9093`, or a list of `host:port`. With
            `kafka://`, everything is sent in plain text, including the password.
        ack_timeout: How long the relay waits for an acknowledgement before it retries. The producer
            gives up on a record after 70% of this time.
        **options: The options below, and librdkafka's other properties with underscores for dots,
            as in `client_id="relay"`. All but functions can also go in the URL's query.

    These options have a name or a default that differs from librdkafka's, or are often needed:

    - `max_request_size` is the largest record before compression, and the largest request. The
      default is 1 MiB. For Event Hubs, set it to 1000000.
    - `max_batch_size` is the largest batch of several records. The default is 256 KiB.
    - `compression_type` is `gzip`, `snappy`, `lz4` or `zstd`. By default there is no compression.
    - `allow_auto_create_topics=True` lets Kafka create a missing topic. Kafka then also creates
      again any deleted topic that this process has used.
    - `partitioner` names one of librdkafka's partitioners. The default, `murmur2_random`, places
      keys as Java's producer does.
    - `ssl_ca_location` is the file of certificates to trust. The default is what Python trusts.
      `ssl_certificate_location` and `ssl_key_location` are the files of a client certificate.
    - `sasl_mechanism` is `PLAIN` by default, or `SCRAM-SHA-256`, `SCRAM-SHA-512` or `OAUTHBEARER`.
      `sasl_plain_username` and `sasl_plain_password` replace the login in the URL.
    - `oauth_cb` is a function that returns a token and its expiry, as in confluent-kafka.
    - `log_level` is how much of librdkafka's log goes to the logger "aioutbox.kafka". The default
      is 2. Level 3 adds each failed connection, and 7 is everything.

    Order and durability depend on the settings for acknowledgements, idempotence, retries and
    requests in flight. So you cannot change those, or pass a producer of your own.
    """

    _name = "Kafka"
    # There is no `keeps_order`, because librdkafka sends what follows a refused batch.
    max_batch = 1000
    # A broker answers a connection's requests one by one, so more calls would only queue there.
    max_concurrency = 32

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        ack_timeout: Duration = DEFAULT_ACK_TIMEOUT,
        **options: Any,
    ) -> None:
        super().__init__(ack_timeout)
        self._settings = read_options(url, options, self.publish_timeout)

    def _encode(self, topic: str, payload: bytes, record: Delivery) -> Message:
        if not _is_topic(topic):
            raise PermanentError(
                "The topic is not a Kafka topic's name. Use up to 249 of A-Z a-z 0-9 . _ -"
            )
        headers: Headers = {_headers.ID: str(record.id), _headers.CONTENT_TYPE: record.content_type}
        if record.tenant is not None:
            headers[_headers.TENANT] = record.tenant
        if record.headers:
            headers.update(_headers.user_headers(record.headers, _RESERVED))
        if record.content_type.lower() != TOMBSTONE:
            return record.key, payload, headers
        if record.key is None or payload:
            raise PermanentError('A tombstone needs a key, and the payload b"". Write it so.')
        return record.key, None, headers

    async def _connect(self) -> Session:
        session = Session()
        await session.open(self._settings)
        return session

    def _is_usable(self, connection: Session) -> bool:
        return connection.ended is None

    async def _send(
        self, connection: Session, topic: str, messages: list[Message]
    ) -> Sequence[Result]:
        return await connection.publish(topic, messages)

    def _on_failure(self, connection: Session) -> None:
        """The producer is kept, and reconnects by itself.

        Kafka refuses a late request only if it has stored a newer one with the same producer id.
        """

    async def _disconnect(self, connection: Session) -> None:
        await connection.close()
