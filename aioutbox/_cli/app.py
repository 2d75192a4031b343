"""Gathers the commands, and turns errors into one line and an exit code."""

import re
from collections.abc import Callable, Sequence
from importlib.metadata import version
from os.path import commonprefix
from typing import Annotated, cast

import asyncpg
import typer

from aioutbox import ConfigurationError, InvalidRecordError, OutboxError
from aioutbox._cli import (
    changing,
    dashboard,
    doctor,
    erasing,
    inspecting,
    migrating,
    output,
    overview,
    pausing,
    running,
    subscribing,
)
from aioutbox._cli.demo import demo
from aioutbox._cli.logs import report_fatal
from aioutbox._cli.options import (
    DatabaseOption,
    JsonOption,
    SchemaOption,
    flag,
    with_shared_options,
)
from aioutbox._redact import describe, without_credentials

_FAILURE, _MISTAKE, _INTERRUPTED = 1, 2, 130
_URL_PASSWORD = re.compile(r"(://[^:@/]*:)(.*)@", re.DOTALL)

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": str.lower},
)
_COMMANDS: dict[str, dict[str, Callable[..., None]]] = {
    "Look": {
        "stats": overview.stats,
        "list": inspecting.list_records,
        "errors": inspecting.errors,
        "show": inspecting.show,
        "why": inspecting.why,
        "doctor": doctor.doctor,
    },
    "Repair": {
        **{str(verb): changing.status_command(verb) for verb in changing.VERBS},
        "pause": pausing.pause,
        "resume": pausing.resume,
        "prune": changing.prune,
        "erase": erasing.erase,
    },
    "Several destinations": {
        "subscriptions": subscribing.subscriptions,
        "subscribe": subscribing.subscribe,
        "unsubscribe": subscribing.unsubscribe,
    },
    "Run": {"migrate": migrating.migrate, "run": running.run, "dashboard": dashboard.dashboard},
}
app.command(rich_help_panel="Try")(demo)
for panel, commands in _COMMANDS.items():
    for name, command in commands.items():
        app.command(name, rich_help_panel=panel)(with_shared_options(command))


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    database: DatabaseOption = None,
    schema: SchemaOption = None,
    as_json: JsonOption = False,
    show_version: Annotated[bool, flag("Print the version.", "--version")] = False,
) -> None:
    """Inspect, repair and run a transactional outbox in PostgreSQL.

    The options `--database`, `--schema` and `--json` may stand before or after a command's name.
    """
    if show_version:
        output.say(f"aioutbox {version('aioutbox')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


# typer 0.27, to which FastStream's command is pinned, exports no class for every usage error.
_UsageError = cast(type[typer.BadParameter], typer.BadParameter.__base__)


def run_command(arguments: Sequence[str]) -> int:
    try:
        return app(arguments, prog_name="aioutbox", standalone_mode=False) or 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except _UsageError as error:
        code, message = _MISTAKE, error.format_message()
        message += " See --help." if message.endswith((".", "?")) else ". See --help."
    except (ConfigurationError, InvalidRecordError) as error:
        code, message = _MISTAKE, str(error)
    except (OutboxError, ImportError) as error:
        code, message = _FAILURE, str(error)
    except asyncpg.InsufficientPrivilegeError as error:
        code = _FAILURE
        message = f"PostgreSQL refused: {error}. Use a role with rights on the outbox's schema."
    except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError) as error:
        code = _FAILURE
        message = (
            f"Could not use the database. {describe(error).removesuffix('.')}. "
            "Check the server, and --database, DATABASE_URL or the PG* variables."
        )
    report_fatal(_without_passwords(message, arguments))
    return code


def _without_passwords(message: str, arguments: Sequence[str]) -> str:
    """An error may quote just the start of a URL, which `without_credentials` would not spot."""
    for match in filter(None, map(_URL_PASSWORD.search, arguments)):
        user, password = match.groups()
        first, *rest = message.split(user)
        quoted = [len(commonprefix([part, password])) for part in rest]  # noqa: RUF071
        hidden = ["***" + part[length:] for part, length in zip(rest, quoted, strict=True)]
        message = user.join([first, *hidden])
    return without_credentials(message)
