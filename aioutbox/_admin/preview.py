"""Counts what a bulk change would take, for the question that comes before it."""

from collections import Counter
from dataclasses import replace
from hashlib import sha256
from typing import NamedTuple

from aioutbox._admin.admin import Admin
from aioutbox._admin.calls import BATCH
from aioutbox._admin.matches import Matches, pack


class Preview(NamedTuple):
    deliveries: int
    by_subscription: dict[str, int]
    """Empty if the change can reach only one subscription."""
    fingerprint: str
    """It differs if the change would take other deliveries."""


async def preview(admin: Admin, matches: Matches) -> Preview:
    """A record may have failed for several subscriptions, and a change takes each delivery."""
    async with admin:
        names = [one.name for one in await admin.subscriptions()]
        if matches.selection.subscription or len(names) < 2:
            return Preview(len(matches), {}, matches.fingerprint)
        counts: Counter[str] = Counter()
        unrouted, digest = 0, sha256(matches.fingerprint.encode())
        for batch in matches.batches(BATCH):
            routed: set[str] = set()
            for name in names:
                ids = await admin._among(batch, replace(matches.selection, subscription=name))
                counts[name] += len(ids)
                routed.update(ids)
                digest.update(name.encode() + pack(sorted(ids)))
            unrouted += len(batch) - len(routed)
    by_subscription = {name: count for name, count in counts.items() if count}
    return Preview(counts.total() + unrouted, by_subscription, digest.hexdigest())
