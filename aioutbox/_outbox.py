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
"""The longest time, in seconds, that an idle relay waits before it looks for records again."""


class Outbox:
    """Runs a relay, which publishes committed records to a broker at least once, in key order.

    Run it with `async with Outbox(broker, pool) as outbox`, and write with `outbox.writer`. The
    constructor does no I/O, and raises `ConfigurationError` for a bad option. Every duration is
    seconds, a `timedelta` or text such as "7d".

    Args:
        broker: Where records go. Pass `Handlers`, an adapter, a `Router`, or any other `Broker`.
        database: A URL of PostgreSQL 14 or newer, SQLAlchemy's `engine.url`, or an `asyncpg.Pool`.
            The outbox never closes your pool.
        subscription: Relays with the same subscription share the records between them, so give them
            all the same destination. Each subscription gets its own copy of a record.
        topics: Patterns such as `["orders.*"]`. A start adds them to the subscription, and this
            relay publishes no other topics. If you leave them out, `Handlers` uses the patterns of
            its handlers. Any other broker gets the topics that are stored for the subscription, or
            every topic if the subscription is new.
        iteration_rate: The longest time that the relay goes without looking for records. A commit,
            a retry that is due or a backlog wakes it sooner.
        publish_timeout: How long one call of the broker may take before its records are retried.
            Keep it above the broker's slowest answer, or a record is sent again and again. The
            default is the broker's own `publish_timeout`, which is an adapter's `ack_timeout`. If
            the broker has none, the timeout starts at 2 seconds, and doubles up to 30 seconds for
            records that keep timing out.
        rate_limit: The most records a second for the subscription, across all its relays. Give
            every relay the same limit. Waiting for the limit uses up no attempt and no timeout.
        tenant_rate_limit: The most records a second for each tenant, across all its topics and all
            the subscription's relays. Records with no tenant are exempt. If you also give
            `rate_limit`, both limits hold.
        retry: A `RetryPolicy`, which says which errors are retried, how far apart and how often. By
            default every error but `PermanentError` is retried for ever.
        give_up_after: A record that is still undelivered this long after its write, or after its
            `deliver_at`, expires, so that later records of its key go on. A record that would
            become `FAILED` by a broker's error is discarded instead. The latest start decides for
            the whole subscription, and a start without this option turns it off. A record gets its
            deadline when the subscription gets the record, so for history the time counts from
            then, and records that already wait are not affected.
        batch_size: The most records that the relay fetches at once. It fetches only as many as it
            can publish soon.
        concurrency: The most calls of the broker that run at once. A broker's `max_concurrency`
            lowers it. Each topic and tenant starts with a few calls, gets more while the broker
            answers, and gets fewer after timeouts.
        lease: If a relay dies, other relays take over its records after this time. A running relay
            keeps renewing its lease, and starts no publish once the lease has run out. Each of its
            SQL statements may take a third of this time, from 2 to 10 seconds.
        stop_timeout: How long a stop waits for publishes that have started. A stop takes at most 3
            seconds more, so give the process longer than that to exit.
        hooks: Functions that are called with each event of `aioutbox.events`. See `Hook`.
        listen: With True, the relay keeps one connection open to hear of commits at once. With
            False, it only polls. Behind a transaction pooler, pass a URL that leads directly to
            PostgreSQL.
        retention: How long this subscription keeps a delivered record. A repeat of the record's id
            is ignored for that long. None keeps every record. A start stores the value, and running
            relays follow within a minute. If you leave it out, the stored value applies. A new
            subscription gets the longest that any other has, or 7 days if it is the first.
        schema: The PostgreSQL schema that holds the outbox. Several outboxes may share a database
            and a process. Give the writers the same name, because a relay with another name makes a
            new, empty outbox.
        migrate: With True, a start creates or upgrades the schema, and runs no DDL if the schema is
            current. With False, a start only checks the schema.
        logger: Where the relay logs. The default is the logger "aioutbox". The relay logs no
            payload or credential, and removes them from the text of a broker's errors. It can miss
            a value that is short or that your code has changed, so keep those out of your errors.
        debug: With True, the relay logs each step of each delivery at the level `DEBUG`.
    """

    _is_application: ClassVar[bool] = True
    """False where a command builds the outbox, which must not overwrite the stored options."""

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
        """Check or migrate the schema, and store the subscription. This runs no relay.

        Call it as a deploy's first step, so that no writer starts before its subscriptions exist.
        """
        database, reporter = self._database, self._new_reporter()
        membership = Membership(self._settings_at_start(), database, reporter, self._is_application)
        with database.source.kept_open():
            await self._prepare_schema(reporter)
            await patiently(membership.store)

    async def start(self) -> None:
        """Do what `prepare` does, and start the relay. If it is already running, do nothing.

        This may raise `DatabaseUnavailableError`, `SchemaError` or `ConfigurationError`. It does
        not raise when the broker is down. Use a running outbox only from the event loop that
        started it. Brokers and hooks inherit no context variables from the caller.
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
        """Stop the relay. Any task may call this, and the outbox can be started again.

        Publishes that have started get `stop_timeout` to finish. The other records wait for the
        next relay, with no attempt counted. Close the broker and the pool afterwards.
        """
        if self._service is not None:
            await self._service.stop()

    async def run(self) -> None:
        """Start the relay, and wait until it is stopped. Cancelling this call stops it gracefully.

        If the subscription is removed meanwhile, this call raises.
        """
        async with self:
            assert self._service is not None
            await self._service.wait_until_ended()
            self._service.result()

    async def drain(self, timeout: Duration | None = None, raise_errors: bool = False) -> int:
        """Try once each record that is due now, prune, and return how many records were delivered.

        Use it in tests and cron jobs. It needs no `start`, but if the outbox is running, it also
        waits for the records that the relay is publishing. It waits for rate limits. If a topic
        keeps failing or is throttled, the rest of that topic is left for the next run.

        Args:
            timeout: The call returns within this time, and leaves the remaining records for the
                next run, with no attempt counted. To leave time to stop, it starts no publish in
                the last two fifths of the time, or in the last `stop_timeout` plus 3 seconds if
                that is less. It prunes only if it finishes early.
            raise_errors: A failed publish is normally just retried later. With True, the call
                stores every outcome, and then raises the first error that a publish raised. A
                `Discard` does not count as an error.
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
        """Say whether the relay is running and can use its database. This does no I/O.

        Keep it out of a web service's readiness probe, since the service can still write records
        while its relay is down.
        """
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
        # An upgrade stops older relays, so only the application may decide on one.
        await prepare_schema(
            self._database, reporter, migrate=self._migrate, upgrade=self._is_application
        )
        await self._check_database()

    async def _check_database(self) -> None:
        """A subclass can raise here to refuse a start, before any record is fetched."""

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
        """A drain calls this, since the running relay may be publishing records that are due."""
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
