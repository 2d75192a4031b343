"""The options that several commands share."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import wraps
from typing import Annotated, Any, TypeAlias

import typer

from aioutbox import ConfigurationError
from aioutbox._admin import Admin
from aioutbox._cli import output
from aioutbox._cli.logs import LogFormat, logger
from aioutbox._options import DEFAULT_SCHEMA
from aioutbox._store.admin import AdminStore
from aioutbox._store.connections import source_for
from aioutbox._store.database import Database
from aioutbox.admin import Outcome

LOOPBACK = "127.0.0.1"
_LIBPQ_VARIABLES = ("PGHOST", "PGPORT", "PGDATABASE", "PGUSER", "PGSERVICE")


def option(help: str, metavar: str, *names: str, panel: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel)


def flag(help: str, *names: str) -> Any:
    return option(help, "", *names)


def from_variable(variable: str, help: str, *names: str, **details: Any) -> Any:
    return typer.Option(*names, envvar=f"AIOUTBOX_{variable}", help=help, **details)


def _filter(help: str, metavar: str, *names: str) -> Any:
    return option(help, metavar, *names, panel="Filters")


DatabaseOption = Annotated[
    str | None,
    option(
        "The URL of PostgreSQL. The default is `DATABASE_URL`, and then the `PG*` variables. "
        "Prefer a variable, because other users of a machine can read a command line.",
        "URL",
        "--database",
        "-d",
    ),
]
SchemaOption = Annotated[
    str | None,
    option("The outbox's schema. The default is `AIOUTBOX_SCHEMA`, and then `aioutbox`.", "NAME"),
]
JsonOption = Annotated[bool, flag("Print the answer as one line of JSON, for scripts.", "--json")]
LogFormatOption = Annotated[
    LogFormat,
    from_variable("LOG_FORMAT", "With `json`, each line is a JSON object.", case_sensitive=False),
]
YesOption = Annotated[bool, flag("Go ahead without asking, as a script must.", "--yes", "-y")]
IdArgument = Annotated[str, typer.Argument(metavar="ID", help="The record's whole UUID.")]
IdsArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="ID", help="The records' UUIDs. They must match the filters too."),
]

# Each filter is a list, so that `once` can refuse a repeat. Typer would keep the last value.
_Given: TypeAlias = list[str] | None
TopicFilter = Annotated[
    _Given,
    _filter("Only this topic, or a quoted pattern such as `'orders.*'`.", "TOPIC", "--topic"),
]
TenantFilter = Annotated[_Given, _filter("Only the records of this tenant.", "NAME")]
SubscriptionFilter = Annotated[_Given, _filter("Only the deliveries to this subscription.", "NAME")]
_TIMES = "A time looks like `2h`, `14:30`, `'yesterday 22:00'` or `2026-03-01T14:30Z`."


def once(name: str, given: list[str] | None) -> str | None:
    if given and len(given) > 1:
        raise ConfigurationError(f"--{name} is given twice. Run the command once for each.")
    return given[0] if given else None


def given_filters(**values: list[str] | None) -> dict[str, Any]:
    return {name: once(name, given) for name, given in values.items() if given}


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def source_of(context: typer.Context, name: str) -> str | None:
    source = context.get_parameter_source(name)
    return source.name if source else None


def refuse_beside_factory(context: typer.Context, *names: str) -> None:
    """Refuse flags that the factory overrides. A variable only warns: the factory may read it."""
    given: list[tuple[Any, str]] = [(context, name) for name in (*names, "database", "schema")]
    given += [(context.find_root(), name) for name in ("database", "schema")]
    for where, name in given:
        if source_of(where, name) == "COMMANDLINE":
            raise ConfigurationError(
                f"{as_flag(name)} does not apply to a factory's outboxes, which have their own "
                "options. Leave it out, and set that in the factory."
            )
        if source_of(where, name) == "ENVIRONMENT":
            logger.warning("AIOUTBOX_%s has no effect unless the factory reads it", name.upper())


def _all_filters(
    *,
    status: Annotated[
        _Given, _filter("Only this status: pending, progress, failed or done.", "NAME")
    ] = None,
    topic: TopicFilter = None,
    key: Annotated[_Given, _filter("Only the records with exactly this key.", "TEXT")] = None,
    since: Annotated[_Given, _filter(f"Only records written since then. {_TIMES}", "TIME")] = None,
    until: Annotated[_Given, _filter("Only records written before then.", "TIME")] = None,
    error: Annotated[
        _Given, _filter("Only records whose error has this code in `aioutbox errors`.", "CODE")
    ] = None,
    outcome: Annotated[
        _Given, _filter(f"Only done records with this outcome: {', '.join(Outcome)}.", "NAME")
    ] = None,
    skipped: Annotated[
        _Given,
        _filter(
            "Whether done records that were skipped match: only, include or exclude. "
            "The last two need `--status done`.",
            "WHICH",
        ),
    ] = None,
    tenant: TenantFilter = None,
    subscription: SubscriptionFilter = None,
) -> dict[str, Any]:
    return given_filters(**locals())


@dataclass(frozen=True, slots=True)
class Target:
    """The outbox that a command is about, and the form of its answer."""

    given_url: str | None
    schema: str
    as_json: bool
    context: typer.Context

    @property
    def url(self) -> str:
        # An empty --database is an unset shell variable, and must not select another database.
        if self.given_url is not None:
            return self.given_url
        if url := os.environ.get("DATABASE_URL"):
            return url
        if any(map(os.environ.get, _LIBPQ_VARIABLES)):
            return "postgresql://"
        raise ConfigurationError(
            "No database is given. Pass --database postgresql://user@host/db, "
            "or set DATABASE_URL or the PG* variables."
        )

    def database(self) -> Database:
        name = "DATABASE_URL" if self.given_url is None else "--database"
        return Database(source_for(name, self.url), self.schema)

    def admin(self) -> Admin:
        return Admin(self.database())

    async def now(self) -> datetime:
        """The database's time, from which the ages of stored times are counted."""
        return await AdminStore(self.database()).now()

    def answer(self, for_scripts: object, *for_people: output.Printable) -> None:
        if self.as_json:
            output.emit_json(for_scripts)
        else:
            output.say(*for_people)


def _target(
    *,
    context: typer.Context,
    database: DatabaseOption = None,
    schema: SchemaOption = None,
    as_json: JsonOption = False,
) -> Target:
    """Each of these options may stand before or after the command's name."""
    before = context.find_root().params
    schemas = (schema, before["schema"], os.environ.get("AIOUTBOX_SCHEMA") or DEFAULT_SCHEMA)
    return Target(
        before["database"] if database is None else database,
        next(name for name in schemas if name is not None),
        as_json or before["as_json"],
        context,
    )


_GROUPS: dict[str, Callable[..., object]] = {"filters": _all_filters, "target": _target}


def with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's parameters `target` and `filters` into the options that make them."""
    own = dict(inspect.signature(command).parameters)
    groups = {
        name: inspect.signature(make).parameters
        for name, make in _GROUPS.items()
        if own.pop(name, None)
    }

    @wraps(command)
    def wrapper(**values: Any) -> None:
        for name, members in groups.items():
            values[name] = _GROUPS[name](**{member: values.pop(member) for member in members})
        command(**values)

    parameters = [one for group in (own, *groups.values()) for one in group.values()]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {one.name: one.annotation for one in parameters}
    return wrapper
