"""`Outbox`: its options and its life cycle."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import replace
from math import inf
from typing import ClassVar, Self

from aioutbox._admin import Admin
from aioutbox._admin.gauges import backlog_event
from aioutbox._broker import Broker, RoutingBroker, inspect_broker, is_router
from aioutbox._errors import ConfigurationError
from aioutbox._handlers import Handlers, context_for_handlers
from aioutbox._options import DEFAULT_SCHEMA, Duration, count, flag, rate, seconds
from aioutbox._relay.membership import Membership
from aioutbox._relay.pruner import Pruner
from aioutbox._relay.relay import Relay
from aioutbox._relay.reporter import Logger, Reporter
from aioutbox._relay.service import Health, NewRelay, Service
from aioutbox._relay.settings import Settings
from aioutbox._relay.startup import patiently, prepare_schema
from aioutbox._retry import RetryPolicy
from aioutbox._store.connections import EngineUrl, Pool, Source, source_for
from aioutbox._store.database import Database
from aioutbox._topics import DEFAULT_SUBSCRIPTION, Topics, subscription_name, topic_patterns
from aioutbox._writer import Writer
from aioutbox.events import Backlog, Hook

DEFAULT_ITERATION_RATE = 5.0
"""The seconds for which an idle relay waits at most before it looks for records again."""


class Outbox:
    """Runs a relay, which publishes committed records to a broker at least once, in key order.

    Run it with `async with Outbox(broker, pool) as outbox`, and write with `outbox.writer`. The
    constructor does no I/O, and raises `ConfigurationError` for a bad option. Every duration is
    seconds, a `timedelta` or text such as "7d".

    Args:
        broker: Where records go. It is `Handlers`, an adapter, a `Router`, or any other `Broker`.
        database: An `asyncpg.Pool`, which is borrowed and never closed, or a PostgreSQL URL.
        subscription: The reader of the outbox that this relay serves. Relays of one subscription
            share its records. Two subscriptions each get their own copy.
        topics: Patterns such as `["orders.*"]`. A start adds them to the subscription, and this
            relay publishes no other topics. Left out, they are the patterns of `Handlers`. For any
            other broker the stored patterns then apply, and a new subscription takes every topic.
        iteration_rate: The longest that the relay goes without looking for records. Commits and due
            retries wake it sooner.
        publish_timeout: How long one call of the broker may take before its records are retried.
            Left out, it is the broker's own `publish_timeout`. If the broker has none, it starts at
            2 seconds and doubles, up to 30, for records that keep timing out.
        rate_limit: The most records a second for the subscription, across all its relays.
        tenant_rate_limit: The most records a second for each tenant, across all the subscription's
            relays. Records with no tenant are exempt.
        retry: Which errors are retried, how far apart and how often. By default every error but
            `PermanentError` is retried for ever.
        give_up_after: How long until an undelivered record is dropped, so that later records of its
            key go on. With it, no error of the broker makes a record `FAILED`.
        batch_size: The most records that the relay fetches at once.
        concurrency: The most calls of the broker in flight. A broker's `max_concurrency` lowers it.
        lease: How soon the records of a relay that died pass to another relay.
        stop_timeout: How long a stop waits for publishes that have started.
        hooks: Functions, plain or async, that are called with each event of `aioutbox.events`.
        listen: True keeps one connection open to hear of commits at once, and False only polls.
            Behind a transaction pooler, pass a URL that leads directly to PostgreSQL.
        retention: How long this subscription keeps a delivered record, and so ignores a repeat of
            its id. None keeps every record. Left out, the stored retention applies, which is 7 days
            for a new outbox.
        schema: The PostgreSQL schema that holds the outbox. Give the writers the same name.
        migrate: With True, a start creates or upgrades the schema. With False, it only checks it.
        logger: Where the relay logs, by default to "aioutbox". It logs no payload or credential.
        debug: With True, the relay logs each step of each delivery at the level `DEBUG`.
    """

    _is_application: ClassVar[bool] = True
    """Only the application's own outbox stores its settings. Others go by what is stored."""

    def __init__(
        self,
        broker: Broker | RoutingBroker,
        database: Pool | str | EngineUrl,
        *,
        subscription: str = DEFAULT_SUBSCRIPTION,
        topics: Topics | None = None,
        iteration_rate: Duration = DEFAULT_ITERATION_RATE,
        publish_timeout: Duration | None = None,
        rate_limit: float | None = None,
        tenant_rate_limit: float | None = None,
        retry: RetryPolicy | None = None,
        give_up_after: Duration | None = None,
        batch_size: int = 2000,
        concurrency: int = 512,
        lease: Duration = 15.0,
        stop_timeout: Duration = 10.0,
        hooks: Iterable[Hook] = (),
        listen: bool | str | EngineUrl = True,
        retention: Duration | None = "stored",
        schema: str = DEFAULT_SCHEMA,
        migrate: bool = True,
        logger: Logger | None = None,
        debug: bool = False,
    ) -> None:
        if not is_router(broker):
            inspect_broker(broker)
        if retry is not None and not isinstance(retry, RetryPolicy):
            raise ConfigurationError(
                f"retry is a {type(retry).__name__}. Pass a RetryPolicy; "
                "its wait= and stop= take tenacity's strategies."
            )
        if logger is not None and not callable(getattr(logger, "log", None)):
            raise ConfigurationError(f"logger={logger!r} has no log method. Pass a logging.Logger.")
        self._settings = Settings(
            broker=broker,
            topics=None if topics is None else topic_patterns(topics),
            retry=retry or RetryPolicy(),
            tick=seconds("iteration_rate", iteration_rate),
            publish_timeout=(
                None if publish_timeout is None else seconds("publish_timeout", publish_timeout)
            ),
            rate_limit=None if rate_limit is None else rate("rate_limit", rate_limit),
            tenant_rate_limit=(
                None if tenant_rate_limit is None else rate("tenant_rate_limit", tenant_rate_limit)
            ),
            batch_size=count("batch_size", batch_size, most=100_000),
            concurrency=count("concurrency", concurrency, most=100_000),
            lease=seconds("lease", lease),
            stop_timeout=seconds("stop_timeout", stop_timeout, allow_zero=True),
            retention=_given_retention(retention),
            subscription=subscription_name("subscription", subscription),
            give_up_after=(
                None if give_up_after is None else seconds("give_up_after", give_up_after)
            ),
        )
        source = source_for("database", database)
        # A third of the lease, so that a statement can time out and be retried before it ends.
        timeout = min(max(self._settings.lease / 3, 2.0), 10.0)
        self._database = Database(source, schema, timeout=timeout)
        self._listen: Source | None
        if isinstance(listen, str | EngineUrl):
            self._listen = source_for("listen", listen)
        else:
            self._listen = source if flag("listen", listen) else None
        self._migrate = flag("migrate", migrate)
        self._debug = flag("debug", debug)
        self._logger = logger or logging.getLogger("aioutbox")
        self._hooks = _checked_hooks(hooks)
        self._service: Service | None = None
        self._first_errors: dict[Service, Exception | None] = {}
        """Each drain that is under way, and the first error that a publish raised meanwhile."""
        self.writer = Writer(schema=schema, hooks=self._hooks)
        """A `Writer` for the same schema and hooks."""
        self.admin = Admin(Database(source, schema))
        """An `Admin` for the same database and schema."""

    @property
    def subscription(self) -> str:
        """The name of the subscription that this outbox serves."""
        return self._settings.subscription

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def prepare(self) -> None:
        """Migrate the schema and store the subscription with its options, without running a relay.

        Call it as a deploy's first step, so that no writer starts before its subscriptions exist.
        """
        database, reporter = self._database, self._new_reporter()
        membership = Membership(self._settings_at_start(), database, reporter, self._is_application)
        with database.source.kept_open():
            await self._prepare_schema(reporter)
            await patiently(membership.store)

    async def start(self) -> None:
        """Check the schema and start the relay. It raises for the database, never for the broker.

        Starting an outbox that is running does nothing.
        """
        if self._service is not None and self._service.stopping:
            await self.stop()
        if self._service is None or self._service.ended:
            self._service = self._new_service(self._relay)
        try:
            await self._service.wait_until_started()
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        """Let started publishes finish for up to `stop_timeout`, and hand back the rest."""
        if self._service is not None:
            await self._service.stop()

    async def run(self) -> None:
        """Run until cancelled or stopped, then stop gracefully. It raises if it is unsubscribed."""
        async with self:
            assert self._service is not None
            await self._service.wait_until_ended()
            self._service.result()

    async def drain(self, timeout: Duration | None = None, raise_errors: bool = False) -> int:
        """Try once each record that is due now, and return how many were delivered.

        It needs no `start()`. If the outbox is running, it also waits for what the relay holds.
        With `timeout` it returns within that time, and leaves what is not done for the next run.
        With `raise_errors` it stores every outcome, and then raises the first error that a publish
        raised meanwhile. A `Discard` is not an error.
        """
        limit = None if timeout is None else seconds("timeout", timeout)
        flag("raise_errors", raise_errors)
        drain = self._new_service(self._draining_relay)
        self._first_errors[drain] = None
        try:
            if limit is None:
                await drain.wait_until_ended()
            else:
                await drain.end_within(limit)
        except asyncio.CancelledError:
            await drain.stop()
            raise
        finally:
            error = self._first_errors.pop(drain)
        delivered = drain.result()
        if raise_errors and error is not None:
            raise error
        return delivered

    def health(self) -> Health:
        """The relay's state as it last saw it. No I/O."""
        return self._service.health() if self._service else Health(False, "not started")

    def _settings_at_start(self) -> Settings:
        """Handlers may be registered after the constructor, so their topics are read only now."""
        settings, broker = self._settings, self._settings.broker
        if not isinstance(broker, Handlers):
            return settings
        if not broker.topics:
            raise ConfigurationError(
                "The Handlers has no handler. Register one with @handlers.on(topic), and import "
                "the module that does so before the outbox starts."
            )
        if settings.topics is not None:
            return settings
        topics = topic_patterns(broker.topics)
        return replace(settings, topics=topics, needs_own_subscription="*" not in topics)

    def _note_error(self, error: Exception) -> None:
        for drain, earlier in self._first_errors.items():
            if earlier is None:
                self._first_errors[drain] = error

    def _new_reporter(self) -> Reporter:
        return Reporter(
            self._logger,
            self._hooks,
            self._note_error,
            debug=self._debug,
            subscription=self.subscription,
        )

    def _new_service(self, new_relay: NewRelay) -> Service:
        return Service(
            self._settings_at_start(),
            self._database,
            self._new_reporter(),
            new_relay,
            self._prepare_schema,
            context_for_handlers(self._hooks),
            is_application=self._is_application,
        )

    async def _prepare_schema(self, reporter: Reporter) -> None:
        await prepare_schema(self._database, reporter, migrate=self._migrate)
        await self._check_database()

    async def _check_database(self) -> None:
        """A subclass raises here to refuse a start, before anything is claimed."""

    def _relay(self, settings: Settings, reporter: Reporter, pruner: Pruner) -> Relay:
        wanted = any(getattr(hook, "wants_backlog", False) is True for hook in self._hooks)
        return Relay(
            settings,
            self._database,
            reporter,
            pruner,
            listen=self._listen,
            read_backlog=self._read_backlog if wanted else None,
        )

    def _draining_relay(self, settings: Settings, reporter: Reporter, pruner: Pruner) -> Relay:
        return Relay(settings, self._database, reporter, pruner, drain=self._wait_for_running_relay)

    async def _wait_for_running_relay(self, last_seq: int, since: float) -> bool:
        running = self._service.relay if self._service else None
        return running is not None and await running.finish_current_claims(last_seq, since)

    async def _read_backlog(self) -> Backlog:
        return backlog_event(await self.admin.stats())


def _given_retention(retention: object) -> float | None:
    if retention == "stored":
        return None
    return inf if retention is None else seconds("retention", retention, allow_zero=True)


def _checked_hooks(hooks: object) -> tuple[Hook, ...]:
    if isinstance(hooks, Iterable) and all(map(callable, checked := tuple(hooks))):
        return checked
    raise ConfigurationError(
        f"hooks={hooks!r} is not usable. Pass a list of functions that each take one event."
    )
