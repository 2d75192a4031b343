"""A relay's place in its subscription: storing that, and its removal."""

import asyncio
import json
import logging
from contextlib import suppress

import asyncpg

from aioutbox._broker import is_router
from aioutbox._errors import ConfigurationError
from aioutbox._relay.reporter import Reporter
from aioutbox._relay.settings import Settings
from aioutbox._store.database import Database
from aioutbox._store.subscriptions import is_removal, is_unknown, refusals
from aioutbox._topics import for_postgresql


class Membership:
    def __init__(
        self, settings: Settings, database: Database, reporter: Reporter, is_application: bool
    ) -> None:
        self.removal: ConfigurationError | None = None
        self._settings = settings
        self._database = database
        self._reporter = reporter
        self._is_application = is_application
        self._joined = False
        self._changed = asyncio.Event()

    async def join(self) -> None:
        """A database that is read-only gets no records either, so `keep` can do it later."""
        with suppress(asyncpg.ReadOnlySQLTransactionError):
            await self.store()

    def notice(self, error: BaseException) -> bool:
        """True if the error says that the subscription was removed."""
        if is_unknown(error):  # A failover has undone its creation.
            self._joined = False
            self._changed.set()
        elif is_removal(error) and self.removal is None:
            self.removal = ConfigurationError(
                f"The subscription {self._settings.subscription!r} was removed, so its relay has "
                "stopped. Take this Outbox out of the application: a start would create it anew."
            )
            self._reporter.log(logging.ERROR, "%s", self.removal)
            self._changed.set()
        return is_removal(error)

    async def keep(self) -> None:
        """Store the subscription whenever that is needed. Returns once it was removed."""
        while self.removal is None:
            if self._joined:
                await self._changed.wait()
                self._changed.clear()
                continue
            try:
                await self.store()
                self._reporter.succeeded("registration")
            except Exception as error:
                self._reporter.failed("registration", error)
                await asyncio.sleep(min(self._settings.tick, 1))

    async def store(self) -> None:
        settings = self._settings
        topics = settings.topics
        wanted = {
            "name": settings.subscription,
            "patterns": topics and for_postgresql(topics),
            "needs_own": settings.needs_own_subscription,
            "give_up_after": settings.give_up_after,
            "routed": is_router(settings.broker),
            # As text, since JSON has no infinity.
            "retention": None if settings.retention is None else str(settings.retention),
            "is_application": self._is_application,
        }
        with refusals():
            stored = json.loads(await self._database.value("join_subscription", json.dumps(wanted)))
        self._joined = True
        if topics and "*" not in topics and (others := {*(stored["topics"] or "*")} - {*topics}):
            self._reporter.log(
                logging.WARNING,
                "Records of %s are left to other relays. If none has those topics any more, set "
                "the topics with admin.subscribe()",
                "all other topics" if "*" in others else ", ".join(map(repr, sorted(others))),
            )
        if not stored["has_retention"] and settings.retention is None:
            self._reporter.log(
                logging.WARNING,
                "No retention is stored with the subscription, so none of its records are pruned. "
                "Pass %s",
                "retention=" if self._is_application else "--retention",
            )
