"""One NATS client and an inbox for JetStream's answers.

`js.publish` does the same exchange, but with a timer and a random token for each message, and
`js.publish_async` never learns of a refusal.
"""

import asyncio
import contextlib
import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from aioutbox import PermanentError, ThrottledError, TransientError
from aioutbox.brokers._adapter import Result, cancellation_check, too_large

# The size as the server counts it, the headers and the payload.
Message: TypeAlias = tuple[int, dict[str, str], bytes]

# We poll the client's state. The application's own client has no callback free for us, and a
# broken client may never call one.
_CHECK_SECONDS = 0.05
_TOO_LARGE_CODES = {10054, 10097}
_TOO_MANY_REQUESTS = 429
# Matching the usual answer is faster than parsing its JSON.
_PLAIN_ACK = re.compile(rb'\{"stream":"[^"]+", ?"seq":[1-9]\d*\}')
# The client lowers the case of the server's complaints.
_DENIED = re.compile(r'permissions violation for (publish|subscription) to "(.*?)"(?: |\Z)')
_OVERSIZED = "maximum payload violation"


@dataclass(slots=True)
class _Call:
    subject: str
    messages: list[Message]
    results: list[Result]
    unanswered: int = 0
    answered: asyncio.Event = field(default_factory=asyncio.Event)


class Session:
    def __init__(self, client: Client, previous: "Session | None") -> None:
        self.client = client
        self.subscription: Subscription | None = None
        self.last_error = client.last_error
        self._inbox = ""
        self._numbers = itertools.count()
        self._waiting: dict[str, tuple[_Call, int]] = {}
        self._listener: asyncio.Task[Any] | None = None
        self._ended: str | None = None
        # The client does not learn an account's max_payload. The server just hangs up on a larger
        # message, so the next session starts from what that has shown.
        self._hung_up_on: float = math.inf
        self._refused_size: float = previous._hung_up_on if previous else math.inf
        self._accepted_size = 0

    async def listen(self) -> None:
        """Returns once answers can arrive. Without them, every retry would store a copy."""
        if not self.client.is_connected:
            raise ConnectionError("the client is not connected")
        self._inbox = f"{self.client.new_inbox()}."
        self.subscription = await self.client.subscribe(f"{self._inbox}*", cb=self._on_answer)
        # A flush can overtake what was queued before it. The second comes back after any refusal.
        await self.client.flush()
        await self.client.flush()
        if not self.check():
            raise ConnectionError(self._ended)

    def check(self) -> bool:
        """Whether the session can go on. Fails the messages that will never be answered."""
        if (error := self.client.last_error) is not None and error is not self.last_error:
            self.hear(error)
        if not self.client.is_connected:
            self.end()
        return self._ended is None

    def hear(self, error: Exception) -> None:
        self.last_error, text = error, str(error).lower()
        if _OVERSIZED in text and self._waiting:
            # Others may be over the limit too. Only the largest is certain to be.
            sizes = {reply: call.messages[n][0] for reply, (call, n) in self._waiting.items()}
            # If even that is known to fit, the culprit's call has already ended.
            if (largest := max(sizes.values())) > self._accepted_size:
                self._hung_up_on = largest
            for reply, size in sizes.items():
                if size == self._hung_up_on:
                    self._finish(reply, _over_account_limit(size))
            self.end("NATS hung up on another record, which was too large.")
        elif denied := _DENIED.search(text):
            action, subject = denied.groups()
            if action == "publish":
                why = "NATS does not permit this user to publish the subject."
                for reply, (call, _) in list(self._waiting.items()):
                    if call.subject.lower() == subject:
                        self._finish(reply, TransientError(why))
            elif subject == f"{self._inbox}*".lower():
                self.end(
                    "NATS does not permit this user to subscribe to its inbox, where JetStream "
                    "acknowledges. Allow '_INBOX.>', or pass an inbox_prefix= that is allowed."
                )

    def end(self, why: str = "The connection to NATS closed before the acknowledgement.") -> None:
        self._ended = self._ended or why
        for reply in list(self._waiting):
            self._finish(reply, TransientError(self._ended))
        # A client whose socket breaks with data unsent leaves the subscription's task running.
        if self._listener is not None:
            self._listener.cancel()

    async def publish(self, subject: str, messages: list[Message]) -> list[Result]:
        call = _Call(subject, messages, [None] * len(messages))
        if self._refused_size == math.inf:
            await self._exchange(call, range(len(messages)))
            return call.results
        # We know only that the limit is below a refused size. So send the untried sizes one by one,
        # smallest first. By the next hang-up, every record that fits has been stored.
        rounds: dict[int, list[int]] = defaultdict(list)
        for position, (size, _, _) in enumerate(messages):
            rounds[max(size, self._accepted_size)].append(position)
        for size in sorted(rounds):
            await self._exchange(call, rounds[size])
        return call.results

    async def _exchange(self, call: _Call, positions: Iterable[int]) -> None:
        client, waiting, raise_if_cancelled = self.client, self._waiting, cancellation_check()
        replies = []
        try:
            for position in positions:
                size, headers, payload = call.messages[position]
                if error := self._unsendable(size):
                    call.results[position] = error
                    continue
                replies.append(reply := f"{self._inbox}{next(self._numbers)}")
                waiting[reply] = call, position
                call.unanswered += 1
                await client.publish(call.subject, payload, reply, headers)
                raise_if_cancelled()
            while call.unanswered:
                call.answered.clear()
                try:
                    async with asyncio.timeout(_CHECK_SECONDS):
                        await call.answered.wait()
                except TimeoutError:
                    self.check()
        except BaseException:
            for reply in replies:
                waiting.pop(reply, None)
            raise

    def _unsendable(self, size: int) -> Exception | None:
        if size > (limit := self.client.max_payload):
            return too_large("NATS", f"{size:,} bytes with headers, max_payload {limit:,}")
        if size >= self._refused_size or size >= self._hung_up_on:
            return _over_account_limit(size)
        return None if self._ended is None else TransientError(self._ended)

    async def _on_answer(self, answer: Msg) -> None:
        if self._listener is None:
            self._listener = asyncio.current_task()
        if (entry := self._waiting.get(answer.subject)) is not None:
            call, position = entry
            if (size := call.messages[position][0]) > self._accepted_size:
                self._accepted_size = size
            stored = _PLAIN_ACK.fullmatch(answer.data)
            self._finish(answer.subject, None if stored else _result(call.subject, answer.data))

    def _finish(self, reply: str, result: Result) -> None:
        call, position = self._waiting.pop(reply)
        call.results[position] = result
        call.unanswered -= 1
        if not call.unanswered:
            call.answered.set()


def _over_account_limit(size: int) -> PermanentError:
    return PermanentError(
        f"The record is too large for NATS ({size:,} bytes with headers, over the account's "
        "max_payload). Raise the limit, restart the relay and requeue it."
    )


def _result(subject: str, answer: bytes) -> Result:
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
        fields = json.loads(answer)
        if error := fields.get("error"):
            if error.get("err_code") in _TOO_LARGE_CODES:
                return too_large("NATS", error["description"])
            kind = ThrottledError if error.get("code") == _TOO_MANY_REQUESTS else TransientError
            return kind(f"JetStream refused the record: {error['description']}")
        if fields["stream"] and fields["seq"]:
            return None
        if fields["stream"] and fields["duplicate"]:
            # An older cluster says this while it replicates the first copy, which may yet be lost.
            return TransientError("JetStream has not yet confirmed an earlier copy of the record.")
    return TransientError(
        f"No JetStream stream answers for the subject {subject!r}. Create one for it."
    )
