"""`aioutbox doctor`: the checks to run first when something is wrong."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from math import inf
from typing import Annotated, Literal

import typer
from rich.filesize import decimal

from aioutbox import SchemaError
from aioutbox._admin.times import spell_age, spell_time
from aioutbox._admin.wording import MOST_LISTED, START_A_RELAY, command, counted, listed
from aioutbox._cli import output
from aioutbox._cli.options import Target, option
from aioutbox._options import quoted_schema, seconds
from aioutbox._store import doctor as server
from aioutbox._store.database import Database
from aioutbox._store.migrate import ensure_schema, installed_version
from aioutbox.admin import Admin, Reason, RelayInfo, Stats

_OLD_IN_TRANSACTIONS = 1_000_000
_MANY_DEAD_ROWS = 50_000
# A drained backlog leaves dead rows, and autovacuum needs a while to come by.
_VACUUM_GRACE = 600
_LARGE_QUEUE_BYTES = 1_000_000_000
_QUEUE_BYTES_PER_ROW = 1000
# The check under which each kind of problem is shown. All other kinds are shown under "topics".
_CHECKS = {Reason.NO_RELAY: "relays", Reason.FAILED: "failed", Reason.RETRYING: "failed"}
_HOW_TO_END = {
    "session": "End it, if need be with pg_terminate_backend.",
    "prepared transaction": "Commit it or roll it back.",
    "replication slot": "Let its standby catch up, or drop it.",
}


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    level: Literal["ok", "warning", "trouble"]
    detail: str
    next_step: str = ""


def doctor(
    target: Target,
    max_lag: Annotated[
        str, option("Report trouble if a record is later than this.", "DURATION")
    ] = "1m",
    max_transaction: Annotated[
        str,
        option("Report trouble if a transaction has been open for longer than this.", "DURATION"),
    ] = "10m",
) -> None:
    """Check the outbox and its database, and say what to do about each problem.

    Trouble makes the command exit with 1, and a warning does not. To see how long the transactions
    of other roles have been open, the database role needs `pg_read_all_stats`.
    """
    limits = seconds("--max-lag", max_lag), seconds("--max-transaction", max_transaction)
    findings = asyncio.run(_examine(target.database(), *limits))
    healthy = all(finding.level != "trouble" for finding in findings)
    rows = (
        (output.state(one.level), one.check, f"{one.detail} {one.next_step}".strip())
        for one in findings
    )
    report = output.table([output.whole("", 7), output.whole("", 8), ""], rows)
    target.answer({"ok": healthy, "findings": findings}, report)
    if not healthy:
        raise typer.Exit(1)


async def _examine(database: Database, max_lag: float, max_transaction: float) -> list[Finding]:
    async with Admin(database) as admin:
        try:
            await ensure_schema(database, migrate=False)
        except SchemaError as error:
            return [Finding("schema", "trouble", str(error))]
        stats, relays, schema = await admin.stats(), await admin.relays(), database.schema
        return [
            Finding(
                "schema", "ok", f"{schema!r} is at version {await installed_version(database)}."
            ),
            _sequence(await server.sequence_health(database)),
            *_relays(relays, stats),
            _lag(stats, max_lag, schema),
            *_problems("failed", stats, "No record has failed."),
            *_topics(stats),
            *_retentions(await server.retentions(database)),
            *_sharing(await server.shared_topics(database)),
            _wakeups(relays, await server.goes_through_pooler(database)),
            _vacuum(await server.vacuum_holders(database), max_transaction),
            *_bloat(await server.table_health(database), schema),
        ]


def _sequence(sequence: server.SequenceHealth) -> Finding:
    if sequence.problem:
        return Finding("sequence", "trouble", f"Writes are refused. {sequence.problem}")
    if sequence.behind:
        detail = "It is behind the records, as after a move by logical replication."
        next_step = "Start a relay, which moves it on. So does the first write of a new session."
        return Finding("sequence", "trouble", detail, next_step)
    return Finding("sequence", "ok", "It keeps new records in order.")


def _relays(relays: Sequence[RelayInfo], stats: Stats) -> list[Finding]:
    if not (alive := sum(relay.alive for relay in relays)):
        return [Finding("relays", "trouble", "No relay is running.", START_A_RELAY)]
    found = _problems("relays", stats, f"{alive} running.")
    if dead := len(relays) - alive:
        detail = f"{alive} running; {dead} recently ended without stopping."
        died = Finding("relays", "warning", detail, "Look for crashes or kills in their logs.")
        return [*(one for one in found if one.level != "ok"), died]
    return found


def _topics(stats: Stats) -> list[Finding]:
    found = _problems("topics", stats, "None is paused, failing or unrouted.")
    stopped = {
        "no relay": "Nothing takes the records of {}, because no relay runs for them.",
        "failed": "Nothing of {} has been delivered since its last record failed.",
    }
    findings = [
        Finding("topics", "warning", words.format(listed(sorted(topics))))
        for condition, words in stopped.items()
        if (topics := {repr(one.topic) for one in stats.topics if one.condition == condition})
    ]
    return [*(one for one in found if one.level != "ok"), *findings] or found


def _lag(stats: Stats, max_lag: float, schema: str) -> Finding:
    if stats.oldest_pending_age is None:
        return Finding("lag", "ok", "No record is waiting.")
    waiting = counted(stats.pending + stats.progress - stats.scheduled, "record")
    about = "About " * stats.estimated
    detail = f"{about}{waiting} waiting, the oldest for {spell_age(stats.oldest_pending_age)}."
    if (stats.lateness or 0) > max_lag:
        next_step = f"See {command(schema, 'stats')}, then {command(schema, 'why', 'ID')}."
        return Finding("lag", "trouble", detail, next_step)
    held = " The old ones are held for reasons named here." * (stats.oldest_pending_age > max_lag)
    return Finding("lag", "ok", detail + held)


def _problems(check: str, stats: Stats, otherwise: str) -> list[Finding]:
    """A finding for each of the check's worst problems."""
    found = [
        Finding(check, "trouble" if one.urgent else "warning", one.summary, one.next_step)
        for one in stats.problems
        if _CHECKS.get(one.kind, "topics") == check
    ]
    if rest := found[MOST_LISTED:]:
        found[MOST_LISTED:] = [Finding(check, rest[0].level, f"And {len(rest)} more.")]
    return found or [Finding(check, "ok", otherwise)]


def _retentions(retentions: Mapping[str, float | None]) -> Iterator[Finding]:
    kept = [
        ("ever" if kept_for == inf else spell_age(kept_for))
        + f" by {name!r}" * (len(retentions) > 1)
        for name, kept_for in retentions.items()
        if kept_for is not None
    ]
    if unset := [repr(name) for name, kept_for in retentions.items() if kept_for is None]:
        whose = f" for {listed(unset)}" * (len(retentions) > 1)
        detail = f"No retention is stored{whose}, so done records are never pruned."
        next_step = "Pass retention= to each Outbox. None chooses to keep all."
        yield Finding("history", "warning", detail, next_step)
    if kept:
        yield Finding("history", "ok", f"Done records are kept for {listed(kept)}.")
    elif not unset:
        yield Finding("history", "ok", "Nothing is pruned until an Outbox has started.")


def _sharing(shared_topics: Mapping[str, datetime]) -> Iterator[Finding]:
    if shared_topics:
        detail = (
            f"Records of {listed([*map(repr, shared_topics)])} were written before any Outbox took "
            f"them. Until {spell_time(max(shared_topics.values()))} at the latest, relays do not "
            "prune them, and any new reader of their topics gets them too."
        )
        yield Finding("sharing", "ok", detail)


def _wakeups(relays: Sequence[RelayInfo], through_pooler: bool) -> Finding:
    modes = [relay.wakeups for relay in relays if relay.alive]
    way_out = "Give the Outbox a direct URL as listen=, or choose polling with listen=False."
    if "pooler" in modes:
        count = counted(modes.count("pooler"), "relay")
        return Finding("wake-ups", "trouble", f"A pooler swallows LISTEN for {count}.", way_out)
    if through_pooler and not modes:
        detail = "This URL leads through a pooler, which swallows LISTEN."
        return Finding("wake-ups", "warning", detail, way_out)
    if "small pool" in modes:
        detail = "A relay polls, because its pool has no connection to spare."
        return Finding("wake-ups", "warning", detail, way_out)
    if not modes:
        return Finding("wake-ups", "ok", "This URL leads straight to PostgreSQL.")
    if "two-phase" in modes:
        detail = "Relays poll, because the server allows two-phase commit, which rules out NOTIFY."
        return Finding("wake-ups", "ok", detail)
    listening = modes.count("listening")
    return Finding("wake-ups", "ok", f"{listening} listening, {len(modes) - listening} polling.")


def _vacuum(holders: Sequence[server.VacuumHolder], max_transaction: float) -> Finding:
    for holder in holders:
        if holder.seconds is None and holder.transactions > _OLD_IN_TRANSACTIONS:
            age = counted(holder.transactions, "transaction")
        elif holder.seconds is not None and holder.seconds > max_transaction:
            age = spell_age(holder.seconds)
        else:
            continue
        who = f"{holder.kind} {holder.name}" + f" ({holder.application})" * bool(holder.application)
        detail = f"The {who} has held back vacuum for {age}."
        return Finding("vacuum", "trouble", detail, _HOW_TO_END[holder.kind])
    return Finding("vacuum", "ok", "No old transaction holds it back.")


def _bloat(tables: Sequence[server.TableHealth], schema: str) -> list[Finding]:
    found = [one for table in tables for one in _bloat_of(table, schema)]
    found.sort(key=lambda one: one.level != "trouble")
    sizes = ", ".join(f"{table.name} {decimal(table.bytes)}" for table in tables)
    return found or [Finding("bloat", "ok", f"Few dead rows. Sizes: {sizes}.")]


def _bloat_of(table: server.TableHealth, schema: str) -> Iterator[Finding]:
    name = f"{quoted_schema(schema)}.{table.name}"
    expected_bytes = max(_LARGE_QUEUE_BYTES, table.live * _QUEUE_BYTES_PER_ROW)
    if table.dead > max(_MANY_DEAD_ROWS, table.live):
        overdue = table.vacuumed_ago is None or table.vacuumed_ago > _VACUUM_GRACE
        detail = f"{name} has {table.dead:,} dead rows for {table.live:,} live ones."
        next_step = f"If that lasts, run VACUUM {name} and give autovacuum more workers."
        yield Finding("bloat", "trouble" if overdue else "warning", detail, next_step)
    elif table.name == "queue" and table.bytes > expected_bytes:
        detail = f"{name} takes {decimal(table.bytes)} for {counted(table.live, 'row')}."
        next_step = "The space is reused. VACUUM FULL returns it, but blocks writes meanwhile."
        yield Finding("bloat", "warning", detail, next_step)
    if not table.autovacuum:
        yield Finding("bloat", "trouble", f"Autovacuum is off for {name}.", "Turn it on.")
