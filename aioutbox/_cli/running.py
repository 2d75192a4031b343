"""`aioutbox run`."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Annotated, Any

import typer

from aioutbox import ConfigurationError, Outbox, OutboxError
from aioutbox._admin.wording import counted
from aioutbox._cli.factories import open_broker, open_outboxes
from aioutbox._cli.guest import GuestOutbox
from aioutbox._cli.host import Host
from aioutbox._cli.logs import LogFormat, logger, start_logging
from aioutbox._cli.options import (
    LOOPBACK,
    LogFormatOption,
    Target,
    as_flag,
    from_variable,
    refuse_beside_factory,
    source_of,
)
from aioutbox._cli.signals import run_until_signalled
from aioutbox._options import seconds

_FOR_EVER = {"forever", "none"}
_DURATIONS = ("iteration_rate", "publish_timeout", "lease", "stop_timeout", "retention")
_AS_GIVEN = (
    "subscription",
    "batch_size",
    "concurrency",
    "rate_limit",
    "tenant_rate_limit",
    "migrate",
    "debug",
    "one_broker",
)
# A factory sets these itself, so they are refused beside one.
_BROKER_OPTIONS = (*_DURATIONS, *_AS_GIVEN, "broker", "topic", "listen", "listen_database")


def _tuning(variable: str, help: str, metavar: str = "DURATION", *names: str) -> Any:
    return from_variable(variable, help, *names, metavar=metavar, rich_help_panel="With --broker")


def run(
    target: Target,
    factory: Annotated[
        str | None,
        typer.Argument(
            envvar="AIOUTBOX_FACTORY",
            metavar="MODULE:FACTORY",
            help="A function that gives the application's `Outbox`, or a list or dict of them.",
        ),
    ] = None,
    broker: Annotated[
        str | None,
        from_variable(
            "BROKER",
            "In place of a factory, publish to this broker. Give its URL, or a `module:function` "
            "that gives a broker.",
            metavar="URL",
        ),
    ] = None,
    port: Annotated[
        int | None,
        from_variable("PORT", "Serve `/live`, `/health` and `/metrics` on this port.", metavar="N"),
    ] = None,
    host: Annotated[
        str, from_variable("HOST", "The address that `--port` listens on.", metavar="ADDRESS")
    ] = LOOPBACK,
    once: Annotated[
        bool,
        from_variable(
            "ONCE",
            "Try each record that is due, and exit. The exit code is 1 if a record that was tried "
            "stays undelivered.",
            "--once",
            metavar="",
        ),
    ] = False,
    log_format: LogFormatOption = LogFormat.TEXT,
    subscription: Annotated[
        str | None,
        _tuning("SUBSCRIPTION", "Serve this subscription in place of the default one.", "NAME"),
    ] = None,
    topic: Annotated[
        list[str] | None,
        _tuning(
            "TOPIC",
            "Publish only the topics of this pattern. You may repeat the option.",
            "PATTERN",
        ),
    ] = None,
    iteration_rate: Annotated[
        str | None, _tuning("ITERATION_RATE", "Look for records at least this often.")
    ] = None,
    publish_timeout: Annotated[
        str | None, _tuning("PUBLISH_TIMEOUT", "Retry a publish that takes longer than this.")
    ] = None,
    lease: Annotated[
        str | None, _tuning("LEASE", "How soon a dead relay's records pass to another relay.")
    ] = None,
    stop_timeout: Annotated[
        str | None, _tuning("STOP_TIMEOUT", "How long a stop waits for started publishes.")
    ] = None,
    retention: Annotated[
        str | None,
        _tuning(
            "RETENTION",
            "Keep this subscription's done records this long, or `forever`. It applies only while "
            "this relay runs.",
        ),
    ] = None,
    batch_size: Annotated[
        int | None, _tuning("BATCH_SIZE", "Fetch at most this many records at once.", "N")
    ] = None,
    concurrency: Annotated[
        int | None, _tuning("CONCURRENCY", "Have at most this many publishes in flight.", "N")
    ] = None,
    rate_limit: Annotated[
        float | None, _tuning("RATE_LIMIT", "The most records a second, across all relays.", "N")
    ] = None,
    tenant_rate_limit: Annotated[
        float | None,
        _tuning("TENANT_RATE_LIMIT", "The most records a second for each tenant.", "N"),
    ] = None,
    listen_database: Annotated[
        str | None,
        _tuning(
            "LISTEN_DATABASE", "Listen for commits at this URL, which bypasses a pooler.", "URL"
        ),
    ] = None,
    listen: Annotated[bool, _tuning("LISTEN", "Listen for commits, or else only poll.", "")] = True,
    migrate: Annotated[
        bool, _tuning("MIGRATE", "Create the schema if it is missing. It is never upgraded.", "")
    ] = True,
    one_broker: Annotated[
        bool,
        _tuning(
            "ONE_BROKER",
            "Send every topic to this broker, even if the application has a `Router`.",
            "",
            "--one-broker",
        ),
    ] = False,
    debug: Annotated[
        bool, _tuning("DEBUG", "Log each step of each delivery.", "", "--debug")
    ] = False,
) -> None:
    """Run a relay, until SIGTERM or Ctrl-C stops it gracefully.

    Name a factory to run the application's own outboxes. It takes no arguments, and may be a plain
    function, an async function or an async context manager. Set all their options in the factory.

    With `--broker`, the relay needs no code. It changes no stored subscription or retention, and
    creates its subscription only in an outbox that has none. If the application has a `Router`,
    the relay exits with 2 unless you pass `--one-broker`. The options `retry`, `hooks` and
    `give_up_after` need a factory.

    `--once` suits cron. Records that are throttled, paused or unrouted, or that failed earlier, do
    not change its exit code. `doctor` reports those.

    A duration needs a unit, as in `20s`. A flag overrides its variable. A variable turns a switch
    off with `false`, as in `AIOUTBOX_MIGRATE=false`.
    """
    start_logging(log_format, debug=debug)
    context = target.context
    if broker is not None and source_of(context, "factory") != "COMMANDLINE":
        if source_of(context, "factory") == source_of(context, "broker"):
            raise ConfigurationError(
                "AIOUTBOX_FACTORY and AIOUTBOX_BROKER are both set. Unset one."
            )
        outboxes = _open_guest(target, broker, _outbox_options(context.params))
    elif factory is not None:
        refuse_beside_factory(context, *_BROKER_OPTIONS)
        outboxes = open_outboxes(factory)
    else:
        raise ConfigurationError(
            "Nothing to run. Name the application's outboxes, as in `aioutbox run myapp:outboxes`, "
            "or pass --broker URL."
        )
    run_until_signalled(_relay(target, outboxes, host, port, once))


def _outbox_options(given: dict[str, Any]) -> dict[str, Any]:
    options = {name: given[name] for name in _AS_GIVEN if given[name] is not None}
    for name in _DURATIONS:
        if given[name] is None:
            continue
        if name == "retention" and given[name].strip().lower() in _FOR_EVER:
            options[name] = None
        else:
            options[name] = seconds(as_flag(name), given[name], allow_zero=True)
    options["topics"] = given["topic"] or None
    return options | {"listen": given["listen"] and (given["listen_database"] or True)}


@asynccontextmanager
async def _open_guest(
    target: Target, name: str, options: dict[str, Any]
) -> AsyncIterator[list[Outbox]]:
    url = target.url
    async with open_broker(name) as broker:
        yield [GuestOutbox(broker, url, schema=target.schema, **options)]


async def _relay(
    target: Target,
    outboxes: AbstractAsyncContextManager[Any],
    address: str,
    port: int | None,
    once: bool,
) -> None:
    host = Host()
    async with AsyncExitStack() as stack:
        if port is not None:
            # Imported late, so that other commands need not load a web server.
            from aioutbox._cli.probes import probes
            from aioutbox._http import serve_http

            url = await stack.enter_async_context(serve_http(probes(host.health), address, port))
            logger.info("Serving %s/health, /live and /metrics", url)
        await host.adopt(await stack.enter_async_context(outboxes), metrics=port is not None)
        if not once:
            await host.run()
        drained = await host.drain()
    counts = {"published": drained.published, "failed": drained.failed}
    target.answer(counts, f"Published {counted(drained.published, 'record')}.")
    if drained.failed:
        raise OutboxError(
            f"{counted(drained.failed, 'record')} could not be published. Nothing is lost; "
            f"`aioutbox doctor` shows what waits. The last error: {drained.last_error}"
        )
