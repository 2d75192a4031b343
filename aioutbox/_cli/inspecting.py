"""The commands that read records."""

import asyncio
import base64
import sys
from collections.abc import Iterator, Sequence
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Annotated, Any

import typer
from rich.text import Text

from aioutbox import ConfigurationError
from aioutbox._admin.admin import MAX_PAGE
from aioutbox._admin.headers import masked
from aioutbox._admin.times import spell_time
from aioutbox._admin.wording import counted, state_of, states_of, when
from aioutbox._cli import options, output
from aioutbox._cli.options import IdArgument, Target, flag, option
from aioutbox._cli.output import Printable, ago, numbers, state, table, text, whole
from aioutbox.admin import DeliveryInfo, Problem, Reason, RecordInfo, StoredRecord

_ID_WIDTH = 36
_WIDE_SCREEN = 140
_SHOWN_PAYLOAD = 8192


def list_records(
    target: Target,
    filters: dict[str, Any],
    newest_first: Annotated[
        bool, flag("Begin with the newest record.", "--newest-first", "-r")
    ] = False,
    limit: Annotated[
        int,
        typer.Option(
            "--limit",
            "-n",
            min=1,
            max=MAX_PAGE,
            metavar="N",
            help="Show at most this many records.",
        ),
    ] = 50,
    cursor: Annotated[
        str | None, option("Continue from the cursor that the page before printed.", "TEXT")
    ] = None,
) -> None:
    """List the records that match the filters, oldest first."""
    with output.progress("Searching"):
        page = asyncio.run(
            target.admin().list(limit=limit, cursor=cursor, newest_first=newest_first, **filters)
        )
    now = asyncio.run(target.now())
    rows = [(one, _states(one, of_all="subscription" not in filters)) for one in page]
    target.answer(page, _records_table(rows, now) if page else "No record matches.")
    if page.cursor and not target.as_json:
        output.note(f"There may be more: add --cursor={page.cursor}")


def _records_table(records: Sequence[tuple[RecordInfo, Text]], now: datetime) -> Printable:
    if output.console().width < _WIDE_SCREEN:
        return Text("\n").join(line for one in records for line in _record_lines(*one, now))
    rows = [_names(one) | _times(one, now) for one, _ in records]
    used = [name for name in rows[0] if any(row[name] for row in rows)]
    return table(
        [whole("id", _ID_WIDTH), "status", *used, "error"],
        (
            (str(one.id), states, *(row[name] for name in used), one.last_error or one.reason)
            for (one, states), row in zip(records, rows, strict=True)
        ),
    )


def _record_lines(record: RecordInfo, states: Text, now: datetime) -> Iterator[Text]:
    def spell(facts: dict[str, str | None]) -> str:
        return ", ".join(f"{name} {value}" for name, value in facts.items() if value)

    times = text(spell(_times(record, now)), "dim")
    yield Text("  ").join([text(str(record.id), "bold"), states, times])
    yield text(f"    {spell(_names(record))}")
    if error := record.last_error or record.reason:
        yield text(f"    {error}", "red")


def _states(record: RecordInfo, *, of_all: bool = True) -> Text:
    """As in "skipped for search, mail; delivered for stream"."""
    return Text("; ").join(
        state(word) + text(f" for {', '.join(names)}" if names else "")
        for word, names in states_of(record, of_all=of_all).items()
    )


def _names(record: RecordInfo) -> dict[str, str | None]:
    return {"topic": record.topic, "tenant": record.tenant, "key": record.key}


def _times(record: RecordInfo, now: datetime) -> dict[str, str | None]:
    return {
        "written": ago(record.created_at, now),
        "done": ago(record.done_at, now) if record.done_at else None,
    }


def errors(
    target: Target,
    topic: options.TopicFilter = None,
    tenant: options.TenantFilter = None,
    subscription: options.SubscriptionFilter = None,
) -> None:
    """Group the failed records by error, and show the errors that are still being retried.

    Each group has a code, which `list`, `requeue` and `skip` take as `--error CODE`.
    """
    admin = target.admin()
    scope = options.given_filters(topic=topic, tenant=tenant, subscription=subscription)
    groups = asyncio.run(admin.failures(**scope))
    stats = asyncio.run(admin.stats(subscription=scope.get("subscription")))
    now = asyncio.run(target.now())
    rows = [
        (
            group.code,
            f"about {group.count:,}" if group.estimated else group.count,
            *[", ".join(group.subscriptions)] * stats.named,
            ", ".join(group.topics),
            ago(group.last_at, now) if group.last_at else None,
            group.error,
        )
        for group in groups
    ]
    named = ["subscriptions"] * stats.named
    count = numbers("deliveries" if stats.named else "records")
    report = table([whole("code", 8), count, *named, "topics", "latest", "error"], rows)
    retried = [
        text(problem.summary, "red")
        for problem in stats.problems
        if problem.error and _concerns(problem, scope.get("topic"), scope.get("tenant"))
    ]
    if retried:
        retried[:0] = [text(""), text("These are retried, and need no requeue:")]
    target.answer(groups, report if groups else "No record has failed for good.", *retried)
    if groups and not target.as_json:
        output.note("list, requeue and skip take a group as --error CODE.")


def _concerns(problem: Problem, topic: str | None, tenant: str | None) -> bool:
    """Match as the filters do: a topic may be a pattern, and a name may have stray spaces."""
    if tenant and problem.tenant not in (None, tenant, tenant.strip()):
        return False
    if not topic or problem.topic in (None, topic, topic.strip()):
        return True
    return fnmatchcase(problem.topic or "", topic.strip())


def show(
    target: Target,
    id: IdArgument,
    raw: Annotated[
        bool, flag("Write only the exact payload, to a pipe or a file.", "--raw")
    ] = False,
) -> None:
    """Show one record, with its headers, history and payload.

    Credentials in its headers are masked, except with `--json`.
    """
    if raw and sys.stdout.isatty():
        raise ConfigurationError("--raw would write bytes to the terminal. Pipe or redirect it.")
    admin = target.admin()
    record = asyncio.run(admin.get(id))
    if record is None:
        output.complain(str(asyncio.run(admin.why(id))))
        raise typer.Exit(1)
    if raw:
        sys.stdout.buffer.write(record.payload)
    elif target.as_json:
        output.emit_json(_record_fields(record))
    else:
        output.say(*_record_parts(record, asyncio.run(target.now())))


def _record_fields(record: StoredRecord) -> dict[str, Any]:
    found = output.fields_of(record)
    try:
        return found | {"payload": record.payload.decode(), "payload_encoding": "utf-8"}
    except UnicodeDecodeError:
        encoded = base64.b64encode(record.payload).decode()
        return found | {"payload": encoded, "payload_encoding": "base64"}


def _record_parts(record: StoredRecord, now: datetime) -> Iterator[Printable]:
    yield _facts(
        ("id", str(record.id)),
        ("status", _states(record)),
        ("topic", record.topic),
        ("tenant", record.tenant),
        ("key", record.key),
        ("written", _when(record.created_at, now)),
        ("replays", record.replay),
        *([] if record.named else _delivery_facts(record, now)),
        *(("header", f"{name}: {value}") for name, value in masked(record.headers).items()),
        (
            "payload",
            "erased"
            if record.erased
            else f"{counted(record.size, 'byte')} of {record.content_type}",
        ),
    )
    for one in record.deliveries if record.named else ():
        yield ""
        yield _facts(
            ("subscription", one.subscription or "(none)"),
            ("status", state(state_of(one))),
            *_delivery_facts(one, now),
        )
    if record.history:
        yield ""
        yield _history_table(record)
    yield ""
    shown = record.payload[:_SHOWN_PAYLOAD].decode(errors="backslashreplace")
    yield Text("\n").join(map(text, shown.split("\n")))
    if record.size > _SHOWN_PAYLOAD:
        yield text("The payload is cut short. --raw writes all of it.", "dim")


def _history_table(record: StoredRecord) -> Printable:
    return table(
        ["history", *["subscription"] * record.named, whole("outcome", 9), "code", "error"],
        (
            (
                *(spell_time(one.at), *[one.subscription or "(none)"] * record.named),
                *(state(one.outcome), None if one.code is None else str(one.code), one.error),
            )
            for one in record.history
        ),
    )


def _delivery_facts(delivery: DeliveryInfo, now: datetime) -> list[tuple[str, output.Cell]]:
    return [
        (delivery.outcome or "done", _when(delivery.done_at, now)),
        ("reason", delivery.reason),
        ("due", _when(delivery.due_at, now)),
        ("expires", _when(delivery.expires_at, now)),
        ("attempts", delivery.attempts),
        ("last error", delivery.last_error),
        ("last failure", _when(delivery.failed_at, now)),
    ]


def _facts(*facts: tuple[str, output.Cell]) -> Printable:
    rows = ((text(name, "dim"), value) for name, value in facts if value)
    return table([whole("", 12), ""], rows)


def why(target: Target, id: IdArgument, subscription: options.SubscriptionFilter = None) -> None:
    """Say what a record is waiting for, and what to do about it."""
    found = asyncio.run(
        target.admin().why(id, subscription=options.once("subscription", subscription))
    )
    lines = [(one.summary, text(one.next_step, "bold"), "") for one in (found, *found.others)]
    target.answer(found, *[line for three in lines for line in three][:-1])
    if found.reason is Reason.UNKNOWN:
        raise typer.Exit(1)


def _when(at: datetime | None, now: datetime) -> str | None:
    return when(at, now) if at else None
