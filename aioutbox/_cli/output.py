"""Writes to the terminal. Text passes through `printable`, so a record cannot steer it."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from datetime import datetime
from typing import Any, TypeAlias
from uuid import UUID

import typer
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from aioutbox import OutboxError
from aioutbox._admin.times import spell_age
from aioutbox._admin.wording import TONES
from aioutbox._redact import printable

Printable: TypeAlias = RenderableType
Cell: TypeAlias = str | int | Text | None

_STYLES = {"good": "green", "calm": "cyan", "warn": "yellow", "bad": "bold red"}
# Piped output is never wrapped, so that grep finds whole lines.
_PIPE_WIDTH = 100_000


def console(*, stderr: bool = False) -> Console:
    screen = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not screen.is_terminal:
        screen.width = _PIPE_WIDTH
    return screen


def text(content: str, style: str = "") -> Text:
    return Text(printable(content), style)


def state(word: str) -> Text:
    return text(word, _STYLES[TONES[word]] if word in TONES else "")


def ago(at: datetime, now: datetime) -> str:
    return f"{spell_age((now - at).total_seconds())} ago"


def say(*parts: Printable, stderr: bool = False) -> None:
    screen = console(stderr=stderr)
    for part in parts:
        if isinstance(part, str | Text):
            # The terminal wraps a line by itself, so a command in it can still be pasted.
            screen.print(text(part) if isinstance(part, str) else part, soft_wrap=True)
            continue
        # Rich pads every row of a table to the longest row, which a pipe does not wrap.
        with screen.capture() as drawn:
            screen.print(part)
        screen.file.write(re.sub(r"(?m) +$", "", drawn.get()))


def note(message: str) -> None:
    say(text(message, "dim"), stderr=True)


def complain(message: str) -> None:
    say(Text.assemble(("Error: ", "bold red"), text(message)), stderr=True)


def numbers(header: str) -> Column:
    return Column(header, justify="right", no_wrap=True)


def whole(header: str, width: int) -> Column:
    """A column that keeps its width on a narrow screen, so that its values can be copied."""
    return Column(header, no_wrap=True, min_width=width)


def table(columns: Iterable[str | Column], rows: Iterable[Iterable[Cell]]) -> Table:
    made = [Column(one, overflow="fold") if isinstance(one, str) else one for one in columns]
    headed = any(column.header for column in made)
    result = Table(*made, box=None, pad_edge=False, header_style="bold", show_header=headed)
    for row in rows:
        result.add_row(*map(_cell, row))
    return result


def _cell(value: Cell) -> Text:
    if isinstance(value, Text):
        return value
    return text(f"{value:,}" if isinstance(value, int) else value or "")


def emit_json(value: object) -> None:
    """Print one line of ASCII."""
    print(json.dumps(value, default=_json_form), flush=True)


def fields_of(result: Any) -> dict[str, Any]:
    return {field.name: getattr(result, field.name) for field in fields(result)}


def _json_form(value: object) -> object:
    if is_dataclass(value):
        return fields_of(value)
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, UUID):
        return str(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the count so far. It draws only on a terminal."""
    screen = console(stderr=True)
    if not screen.is_terminal:
        yield lambda done: None
        return
    counter = "{task.fields[count]}"
    columns = (TextColumn(label), BarColumn(), TextColumn(counter), TimeElapsedColumn())
    with Progress(*columns, console=screen, transient=True) as bar:
        task = bar.add_task(label, total=total, count="")
        yield lambda done: bar.update(task, completed=done, count=f"{done:,}")


def confirm(question: str) -> None:
    """Ask, and raise unless the answer is yes."""
    say(question, stderr=True)
    try:
        if typer.confirm("Go ahead?", err=True):
            return
    except typer.Abort:
        print(file=sys.stderr)
    raise OutboxError("Nothing was changed. Answer yes, or pass --yes in a script.")
