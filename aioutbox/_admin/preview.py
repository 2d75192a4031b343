"""Counts what a bulk change would take, for the question that comes before it."""

from collections import Counter
from dataclasses import replace
from hashlib import sha256
from typing import NamedTuple

from aioutbox._admin.admin import Admin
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
        records, now = set(map(str, matches)), await admin._store.now()
        unrouted, digest = set(records), sha256(matches.fingerprint.encode())
        counts: Counter[str] = Counter()
        for name in names:
            digest.update(name.encode())
            selection = replace(matches.selection, subscription=name)
            async for found in admin._search("find_ids", selection, now):
                if ids := [id for id in found if id in records]:
                    counts[name] += len(ids)
                    unrouted.difference_update(ids)
                    digest.update(pack(ids))
    return Preview(counts.total() + len(unrouted), dict(counts), digest.hexdigest())
