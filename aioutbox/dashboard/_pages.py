"""The pages that only read."""

import codecs
import json
import re
from contextlib import suppress
from datetime import timedelta
from hashlib import sha256

from starlette.responses import RedirectResponse, Response

from aioutbox import ConfigurationError, InvalidRecordError, Status
from aioutbox._admin.headers import masked
from aioutbox.admin import Outcome, Page
from aioutbox.dashboard._charts import WINDOW_SECONDS, chart
from aioutbox.dashboard._visit import Visit, link

_STEP_SECONDS = 10
_LATE_SECONDS = 60
_PAGE_SIZE = 50
_SHOWN_TEXT_BYTES = 32 * 1024
_SHOWN_BINARY_BYTES = 1024
_INDENTED_JSON_LENGTH = 4096
_SHORT_ID = re.compile(r"[….]*([0-9a-f]{12})")


async def overview(visit: Visit) -> Response:
    # The reads run one after another, because the pool may be the application's.
    admin = visit.admin
    stats, relays = await admin.stats(), await admin.relays()
    failures = await admin.failures() if stats.failed else []
    steps = await admin.throughput(WINDOW_SECONDS, steps=WINDOW_SECONDS // _STEP_SECONDS)
    now = steps[-1].at + timedelta(seconds=_STEP_SECONDS)
    backlog = stats.pending + stats.progress - stats.scheduled
    late = (stats.lateness or 0) > _LATE_SECONDS
    # The headline is an urgent problem, or else a late record, or else any other problem.
    worst = next((problem for problem in stats.problems if problem.urgent or not late), None)
    return visit.render(
        "overview",
        now=now,
        stats=stats,
        relays=relays,
        failures=failures,
        late=late,
        worst=worst,
        others=[problem for problem in stats.problems if problem is not worst],
        # Links and labels name no subscription if the outbox has only the default one.
        whose=lambda part: part.subscription if stats.named else None,
        backlog=backlog,
        backlog_chart=chart(visit.history.add(admin, now.timestamp(), backlog)),
        rate=steps[-1].per_second,
        rate_chart=chart([(step.at.timestamp(), step.per_second) for step in steps]),
    )


async def records(visit: Visit) -> Response:
    oldest_first = visit.get("order") == "oldest"
    found, mistake = Page((), None), None
    try:
        found = await visit.admin.list(
            limit=_PAGE_SIZE,
            cursor=visit.get("cursor"),
            patience=1,
            newest_first=not oldest_first,
            **visit.filters,
        )
    except (ConfigurationError, InvalidRecordError) as error:
        mistake = str(error)
    return visit.render(
        "records",
        400 if mistake else 200,
        mistake=mistake,
        found=found,
        oldest_first=oldest_first,
        outcomes=list(Outcome),
        subscriptions=[one.name for one in await visit.admin.subscriptions()],
    )


async def record(visit: Visit) -> Response:
    id = visit.get("id") or ""
    if short := _SHORT_ID.fullmatch(id.strip().lower()):
        return await _open_short_id(visit, short[1])
    why = await visit.admin.why(id, subscription=visit.get("subscription"))
    if (found := why.record) is None:
        return visit.error_page(404, "No such record", str(why))
    of_all = await visit.admin.why(id) if visit.get("subscription") else why
    # A refresh reads a payload, which may be large, only if something has happened to the record.
    events = [(one.failed_at, one.done_at) for one in found.deliveries], found.replay, found.erased
    version = sha256(repr(events).encode()).hexdigest()[:16]
    is_current = visit.request.headers.get("x-refresh") == version
    stored = None if is_current else await visit.admin.get(found.id)
    return visit.render(
        "record",
        why=why,
        record=found,
        explanations=[of_all, *of_all.others],
        version=version,
        stored=stored,
        headers=masked(stored.headers) if stored else {},
        preview=_preview(stored.payload) if stored else ([], None),
    )


async def _open_short_id(visit: Visit, ending: str) -> Response:
    """No index finds an id by its end, so search the records that the overview may have shown."""
    admin = visit.admin
    ids = [key.blocker.id for key in (await admin.stats()).blocked_keys]
    ids += [group.example for group in await admin.failures()]
    # What the overview showed a moment ago may have been dealt with since.
    for status in Status.FAILED, None:
        recent = await admin.list(status=status, limit=500, newest_first=True, patience=0.5)
        ids += [one.id for one in recent]
    matches = {id for id in ids if id.hex.endswith(ending)}
    if len(matches) == 1:
        return RedirectResponse(link("record", id=matches.pop()), 303)
    text = f"No single stuck or recent record has an id that ends in {ending}. Paste the whole id."
    return visit.error_page(404, "No such record", text)


async def payload(visit: Visit) -> Response:
    stored = await visit.admin.get(visit.get("id") or "")
    if stored is None:
        return visit.error_page(
            404, "No such record", "It was never committed, or has been pruned."
        )
    # With the record's own content type, a browser could run the payload as a page.
    disposition = {"content-disposition": f'attachment; filename="{stored.id}.bin"'}
    return Response(stored.payload, headers=disposition, media_type="application/octet-stream")


def _preview(content: bytes) -> tuple[list[str], str | None]:
    """The lines to show, and a note on how they differ from the payload."""
    whole = len(content) <= _SHOWN_TEXT_BYTES
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(content[:_SHOWN_TEXT_BYTES], whole)
    except UnicodeDecodeError:
        shown = content[:_SHOWN_BINARY_BYTES]
        lines = [shown[start : start + 16].hex(" ") for start in range(0, len(shown), 16)]
        return lines, "in hex" if shown == content else f"first {len(shown):,} in hex"
    if len(text) <= _INDENTED_JSON_LENGTH:
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
            # Only if parsing lost nothing, such as a repeated key or a number's digits.
            if json.dumps(value, ensure_ascii=False, separators=(",", ":")) == text:
                return json.dumps(value, ensure_ascii=False, indent=2).split("\n"), None
    return text.split("\n"), None if whole else f"first {_SHOWN_TEXT_BYTES:,} shown"
