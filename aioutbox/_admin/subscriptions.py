"""Declaring, listing and removing subscriptions."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from time import monotonic

from aioutbox._admin.calls import Calls, Progress, report
from aioutbox._admin.times import Moment, moment
from aioutbox._admin.wording import holding_up_backfill
from aioutbox._errors import OutboxError
from aioutbox._options import Duration, seconds
from aioutbox._store.subscriptions import refusals
from aioutbox._topics import Topics, for_postgresql, subscription_name, topic_patterns

_POLL = 0.05


@dataclass(frozen=True, slots=True)
class SubscriptionInfo:
    """A subscription as it is stored, as `Admin.subscriptions` returns it."""

    name: str
    topics: tuple[str, ...]
    """Its patterns, which are `("*",)` if it takes every topic."""
    created_at: datetime
    give_up_after: float | None
    """The option of `Outbox` with this name, in seconds."""
    filling: bool
    """True while it is still being given earlier records. Later records of their keys wait."""
    retention: float | None
    """For how many seconds its done deliveries are kept, or None if all are kept."""
    relays: int
    """How many of its relays are running."""


class SubscriptionCalls(Calls):
    async def subscriptions(self) -> Sequence[SubscriptionInfo]:
        """Return every subscription, sorted by name."""
        return [
            SubscriptionInfo(
                **found
                | {
                    "topics": tuple(sorted(found["topics"] or "*")),
                    "created_at": datetime.fromisoformat(found["created_at"]),
                }
            )
            for found in await self._store.read("list_subscriptions")
        ]

    async def subscribe(
        self,
        name: str,
        topics: Topics,
        since: Moment | None = None,
        *,
        patience: Duration = 60,
        on_progress: Progress = None,
    ) -> int:
        """Create a subscription, or change its patterns. Return how many earlier records it got.

        Args:
            name: The subscription's name.
            topics: Patterns such as `["orders.*"]`. They replace those that are stored.
            since: The subscription also gets the retained records from this time on that it has not
                had. If the call is interrupted, any running relay finishes that work.
            patience: How long to wait for open transactions, which may still write such records.
        """
        subscription_name("name", name)
        patterns = json.dumps(for_postgresql(topic_patterns(topics)))
        allowed, added, store = seconds("patience", patience), 0, self._store
        with self._connected():
            start = None if since is None else moment("since", since, await store.now()).isoformat()
            with refusals():
                backfill = first = await store.read("subscribe", name, patterns, start)
            deadline = monotonic() + allowed
            while backfill:
                further = await store.read("advance_backfill", first["id"])
                backfill = await store.read("describe_backfill", first["id"])
                if backfill and first["filling"]:
                    added = report(backfill["given"] - first["given"], on_progress)
                if further:
                    deadline = monotonic() + allowed
                elif not (backfill and backfill["filling"]):
                    break
                elif monotonic() > deadline:
                    raise _still_waiting(name, backfill["waits_for"])
                else:
                    await asyncio.sleep(_POLL)
        return added

    async def unsubscribe(self, name: str) -> bool:
        """Remove the subscription and its waiting deliveries. Return whether it existed."""
        subscription_name("name", name)
        with self._connected():
            removed: bool = await self._store.read("unsubscribe", name)
            while await self._store.read("abandon"):
                pass
        return removed


def _still_waiting(name: str, writers: dict[str, int | None] | None) -> OutboxError:
    cause = holding_up_backfill(writers)
    return OutboxError(
        f"The subscription {name!r} may not have all of its history yet, because {cause}. Once "
        "that ends, any running relay gives it the rest, and so does subscribing again."
    )
