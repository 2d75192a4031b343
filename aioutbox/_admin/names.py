"""Finds what an operator means by the names that they type."""

import re
from collections.abc import Iterable
from dataclasses import asdict
from difflib import get_close_matches
from typing import Any, NamedTuple

from aioutbox._admin.filters import Selection
from aioutbox._errors import ConfigurationError
from aioutbox._redact import printable
from aioutbox._store.admin import AdminStore
from aioutbox._topics import DEFAULT_SUBSCRIPTION, for_postgresql

_MOST_NAMES = 2000
_WILDCARD = re.compile(r"[*?]|\[.+\]")


class Scope(NamedTuple):
    """What a pause covers. -1 and "" stand for any."""

    subscription: int
    topic: str
    tenant: str

    def trimmed(self) -> "Scope":
        return Scope(self.subscription, _trimmed(self.topic), _trimmed(self.tenant))


class Names:
    def __init__(self, store: AdminStore) -> None:
        self._store = store

    async def subscription(self, given: str | None) -> str | None:
        """The name as it is stored, whatever letter case was typed."""
        return None if given is None else (await self._subscription(given))[0]

    async def subscription_id(self, given: str | None) -> int | None:
        return None if given is None else (await self._subscription(given))[1]

    async def has_seen(self, field: str, given: str) -> bool:
        return await self._is_known(field, await self._as_meant(field, given))

    async def search_for(self, selection: Selection) -> dict[str, Any]:
        """The filter that the store's searches take."""
        wanted = asdict(selection)
        for field in ("topic", "tenant", "key"):
            if wanted[field] is not None:
                wanted[field] = await self._as_meant(field, wanted[field])
        if _WILDCARD.search(topic := wanted["topic"] or ""):
            wanted["pattern"] = for_postgresql([topic])[topic]
        return wanted | {
            "subscription": await self.subscription_id(selection.subscription),
            "outcomes": selection.outcomes,
        }

    async def scope(
        self, verb: str, topic: str | None, tenant: str | None, subscription: str | None
    ) -> Scope:
        given = Selection.of({"topic": topic, "tenant": tenant, "subscription": subscription})
        if given == Selection():
            raise ConfigurationError(f"{verb} needs a topic or a tenant.")
        sub = -1 if subscription is None else (await self._subscription(subscription, True))[1]
        return Scope(sub, topic or "", tenant or "")

    async def as_meant_to_pause(self, scope: Scope) -> Scope:
        """Refuse a pattern, or a likely typo. Any other unknown name may be used later."""
        meant = {}
        for field, given in (("topic", scope.topic), ("tenant", scope.tenant)):
            name = meant[field] = given and await self._as_meant(field, given)
            found = name and await self._store.read("look_up_name", field, name, _MOST_NAMES)
            if not found or found["known"]:
                continue
            if field == "topic" and _WILDCARD.search(name):
                hint = "A pause takes one topic, not a pattern. Pause each, or their tenant"
            elif near := _near(name, found["names"]):
                hint = f"Did you mean {near}? To pause it anyway, pass --force or force=True"
            else:
                continue
            raise ConfigurationError(
                printable(f"No recent record has the {field} {name!r}. {hint}.")
            )
        return Scope(scope.subscription, **meant)

    async def _is_known(self, field: str, name: str) -> bool:
        return bool((await self._store.read("look_up_name", field, name, 0))["known"])

    async def _as_meant(self, field: str, given: str) -> str:
        """Drop the spaces around a name, unless some record has the name with those spaces."""
        trimmed = _trimmed(given)
        return given if given == trimmed or await self._is_known(field, given) else trimmed

    async def _subscription(self, given: str, must_be_stored: bool = False) -> tuple[str, int]:
        Selection.of({"subscription": given})
        ids: dict[str, int] = await self._store.read("subscription_ids_by_name")
        if not ids and not must_be_stored:
            ids = {DEFAULT_SUBSCRIPTION: 0}
        # No two subscriptions' names differ only in letter case.
        for name, id in ids.items():
            if name.lower() == given.strip().lower():
                return name, id
        others = f"Use one of: {', '.join(sorted(ids))}." if ids else "Start its Outbox first."
        raise ConfigurationError(printable(f"There is no subscription {given!r}. {others}"))


def _trimmed(name: str) -> str:
    return name.strip() or name


def _near(name: str, others: Iterable[str]) -> str:
    spellings = {other.lower(): other for other in others}
    close = get_close_matches(name.lower(), spellings, cutoff=0.8)
    return " or ".join(repr(spellings[each]) for each in close)
