"""One idempotent librdkafka producer, driven from the event loop.

A polling thread would need the GIL once for each message, and a busy event loop would starve it.
So the loop itself polls, without blocking, and librdkafka's callbacks run there.
"""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, TypeAlias

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException, Producer, ThrottleEvent

from aioutbox import PermanentError, ThrottledError, TransientError
from aioutbox.brokers._adapter import Result, too_large

Headers: TypeAlias = dict[str, str | bytes | None]
# Key, value and headers.
Message: TypeAlias = tuple[str | None, bytes | None, Headers]

_SHORTEST_PAUSE = 0.001
# This is shorter than librdkafka's wait before a retry, so an abandoned message is purged first.
_LONGEST_PAUSE = 0.05

# Kafka gives these answers to a whole batch, for the fault of any one message in it.
_BAD_BATCH = {
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
}
_NOT_ITS_FAULT = {KafkaError._PURGE_QUEUE, KafkaError._INVALID_DIFFERENT_RECORD}
_UNANSWERED = {KafkaError._MSG_TIMED_OUT, KafkaError._TRANSPORT}
_MISSING = "The topic does not exist yet. Create it."
_FEW_REPLICAS = "Fewer replicas are in sync than min.insync.replicas. Bring them back."
_ADVICE = {
    KafkaError._UNKNOWN_TOPIC: _MISSING,
    KafkaError._UNKNOWN_PARTITION: _MISSING,
    KafkaError.UNKNOWN_TOPIC_OR_PART: _MISSING,
    KafkaError.NOT_ENOUGH_REPLICAS: _FEW_REPLICAS,
    KafkaError.NOT_ENOUGH_REPLICAS_AFTER_APPEND: _FEW_REPLICAS,
    KafkaError.REQUEST_TIMED_OUT: "Its replicas did not confirm in time.",
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "This user is not authorised. Allow it to write.",
}


@dataclass(slots=True, eq=False)
class _Round:
    """Messages of one call that were given to the producer together."""

    topic: str
    unreported: int = 0
    errors: dict[int, Exception] = field(default_factory=dict)
    send_again: list[int] = field(default_factory=list)


# The round, a position in it, the partition and the error.
_Failure: TypeAlias = tuple[_Round, int, int | None, KafkaError]


@dataclass(slots=True)
class _Report:
    """A message's callback. A `partial` would give the garbage collector thrice the objects."""

    sent: _Round
    position: int
    failures: list[_Failure]

    def __call__(self, error: KafkaError | None, message: confluent_kafka.Message) -> None:
        self.sent.unreported -= 1
        if error is not None:
            self.failures.append((self.sent, self.position, message.partition(), error))


class Session:
    def __init__(self) -> None:
        self.ended: str | None = None
        self._is_new = True
        self._abandoned: set[_Round] = set()
        self._failures: list[_Failure] = []  # Those that the current poll has found.
        self._resending: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._throttled_until = 0.0
        self._connection_error: tuple[float, str] | None = None

    async def open(self, settings: dict[str, Any]) -> None:
        callbacks = {"error_cb": self._on_error, "throttle_cb": self._on_throttle}
        # The constructor reads certificates, and waits for an OAuth token.
        self._producer = await asyncio.to_thread(Producer, settings | callbacks)
        self._watcher = asyncio.create_task(self._watch())

    async def close(self) -> None:
        self._end("The producer was closed.")
        await asyncio.to_thread(self._producer.close)

    def _end(self, why: str) -> None:
        if self.ended is None:
            self.ended = why
            self._watcher.cancel()
            # Without this, closing would first deliver all that is queued.
            self._producer.purge()

    async def publish(self, topic: str, messages: list[Message]) -> list[Result]:
        if self._is_new:
            self._is_new = False
            await asyncio.to_thread(self._hasten_start, topic)
        # A broker reads nothing from a client that it throttles, so a request could time out.
        if throttle := self._throttle():
            raise throttle
        first = await self._send(topic, messages, range(len(messages)))
        errors = first.errors
        if first.send_again:
            # Halving finds the messages at fault. Calls take turns, or their halves would meet
            # in one batch again.
            async with self._resending[topic]:
                runs = _halves(first.send_again)
                while runs:
                    again = await self._send(topic, messages, runs.pop())
                    errors |= again.errors
                    runs += _halves(again.send_again)
        return list(map(errors.get, range(len(messages))))

    def _hasten_start(self, topic: str) -> None:
        """Make librdkafka ask for its producer id now, and not at its next try in half a second.

        It asks whenever metadata arrives. The first answer only moves it off the bootstrap server,
        so we request metadata twice.
        """
        with contextlib.suppress(KafkaException, RuntimeError):
            for _ in range(2):
                self._producer.list_topics(topic, timeout=0.5)

    async def _send(self, topic: str, messages: list[Message], positions: Sequence[int]) -> _Round:
        self._check_running()
        sent, started = _Round(topic), monotonic()
        try:
            for position in positions:
                key, value, headers = messages[position]
                report = _Report(sent, position, self._failures)
                try:
                    self._producer.produce(topic, value, key, callback=report, headers=headers)
                except KafkaException as refusal:
                    sent.errors[position] = self._unsendable(topic, refusal.args[0])
                else:
                    sent.unreported += 1
            while sent.unreported:
                # Poll less often as the wait grows. That adds at most a tenth to the wait.
                pause = (monotonic() - started) / 10
                await asyncio.sleep(min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE))
                self._poll()
                self._check_running()
        except BaseException as interruption:
            interruption.add_note(self._silence(topic, None))
            self._abandoned.add(sent)
            self._purge_abandoned()
            raise
        return sent

    def _check_running(self) -> None:
        if self.ended is not None:
            raise TransientError(f"No acknowledgement from Kafka. {self.ended}")

    async def _watch(self) -> None:
        """Serves the callbacks between calls too."""
        while True:
            await asyncio.sleep(_LONGEST_PAUSE)
            self._poll()
            self._purge_abandoned()

    def _purge_abandoned(self) -> None:
        """Once its call has ended, a record may be erased or expire, so no copy may stay queued.

        librdkafka can only purge its whole queue, and the other calls then send theirs again. A
        request in flight is left to time out, which replaces a dead connection. If it fails, its
        messages return to the queue, so the purge is repeated until all have been reported.
        """
        self._abandoned = {sent for sent in self._abandoned if sent.unreported}
        if self._abandoned and self.ended is None:
            self._producer.purge(in_flight=False)

    def _poll(self) -> None:
        if self.ended is not None:
            return
        try:
            self._producer.poll(0)
        except Exception as fatal:
            self._end(f"The producer failed, and will be replaced: {fatal}")
        failures = self._failures.copy()
        self._failures.clear()
        # One poll reports a batch whole, so a message that failed alone was alone in its batch.
        failed = Counter((sent.topic, partition) for sent, _, partition, _ in failures)
        for sent, position, partition, error in failures:
            shares_blame = error.code() in _BAD_BATCH and failed[sent.topic, partition] > 1
            if error.code() == KafkaError.INVALID_PRODUCER_EPOCH:
                # Each failure raises the epoch. After 32,767 it wraps round, and Kafka refuses it.
                self._end("Kafka no longer accepts the producer's id, so it will be replaced.")
            elif shares_blame or error.code() in _NOT_ITS_FAULT:
                sent.send_again.append(position)
            else:
                sent.errors[position] = self._refusal(sent.topic, partition, error)

    def _on_error(self, error: KafkaError) -> None:
        # "All brokers are down" comes after the error that gives the cause, and would hide it.
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._connection_error = monotonic(), error.str()

    def _on_throttle(self, event: ThrottleEvent) -> None:
        self._throttled_until = max(self._throttled_until, monotonic() + event.throttle_time)

    def _throttle(self) -> ThrottledError | None:
        left = self._throttled_until - monotonic()
        return ThrottledError("This client is over its Kafka quota.", left) if left > 0 else None

    def _unsendable(self, topic: str, error: KafkaError) -> Exception:
        if error.code() == KafkaError.MSG_SIZE_TOO_LARGE:
            return too_large("Kafka", "over the adapter's max_request_size")
        return self._refusal(topic, None, error)

    def _refusal(self, topic: str, partition: int | None, error: KafkaError) -> Exception:
        code = error.code()
        if code == KafkaError.INVALID_RECORD:
            return PermanentError(
                "Kafka found the record invalid (INVALID_RECORD). A compacted topic needs a key; "
                "for any other cause, see the broker's log."
            )
        if code in _BAD_BATCH:
            return too_large("Kafka", "over the topic's max.message.bytes")
        if code in _UNANSWERED:
            return self._throttle() or TransientError(self._silence(topic, partition))
        return TransientError(
            f"Kafka refused the record for the topic {topic!r}: {error.name()}. "
            f"{_ADVICE.get(code, error.str())}"
        )

    def _silence(self, topic: str, partition: int | None) -> str:
        text = f"No answer from Kafka for the topic {topic!r}."
        if partition is not None:
            text += f" Partition {partition} has no leader, or its leader does not answer."
        if self._connection_error is not None:
            at, complaint = self._connection_error
            text += f" The last connection error, {monotonic() - at:.0f} s ago: {complaint}"
        return text


def _halves(positions: list[int]) -> list[list[int]]:
    """The first half comes last, where `pop` takes it."""
    middle = len(positions) // 2
    return [half for half in (positions[middle:], positions[:middle]) if half]
