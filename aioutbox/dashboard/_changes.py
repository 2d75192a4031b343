"""Requeue, skip, pause and resume: the question, then the change.

Both take their parameters from the query, because a form field would alter a name's line breaks.
"""

import logging

from starlette.responses import RedirectResponse, Response

from aioutbox import ConfigurationError, Status
from aioutbox._admin.changing import change_status
from aioutbox._admin.preview import preview
from aioutbox._store.admin import Verb
from aioutbox.admin import Filters, Outcome
from aioutbox.dashboard._visit import Visit, link

_PAUSE_VERBS = ("pause", "resume")
_RECORD_VERBS = ("requeue", "skip")

_logger = logging.getLogger("aioutbox")


async def confirm(visit: Visit) -> Response:
    verb = _verb(visit)
    if verb in _PAUSE_VERBS:
        scope = _scope(visit)
        seen = verb == "resume" or await visit.admin.has_seen(
            topic=scope.get("topic"), tenant=scope.get("tenant")
        )
        return visit.render("confirm_pause", verb=verb, scope=scope, seen=seen, refusal=None)
    if id := visit.get("id"):
        why = await visit.admin.why(id, subscription=visit.get("subscription"))
        if why.record is None:
            return visit.error_page(404, "No such record", str(why))
        return visit.render("confirm_record", verb=verb, record=why.record, why=why)
    filters = _failed(visit)
    matches = await visit.admin.select(**filters)
    taken = await preview(visit.admin, matches)
    # Turn an age such as "2h" into a fixed time, so that the answer repeats the same search.
    filters |= {"since": matches.selection.since, "until": matches.selection.until}
    sample = await visit.admin.list(limit=5, patience=1, **filters)
    return visit.render(
        "confirm_many", verb=verb, filters=filters, matches=matches, taken=taken, sample=sample
    )


async def change(visit: Visit) -> Response:
    verb, id, admin = _verb(visit), visit.get("id"), visit.admin

    how: Verb = "skip" if verb == "skip" else "requeue"
    changed: int
    deliveries = None
    if verb == "resume":
        changed = await admin.resume(**_scope(visit))
    elif verb == "pause":
        scope, force = _scope(visit), visit.get("force") is not None
        try:
            changed = await admin.pause(force=force, **scope)
        except ConfigurationError as error:
            if force:
                raise
            return visit.render("confirm_pause", 400, verb=verb, scope=scope, refusal=str(error))
    elif id:
        # Change the record only if it is still as shown, so that a second click replays nothing.
        subscription, status = visit.get("subscription"), visit.get("status") or Status.FAILED
        record = (await admin.why(id, subscription=subscription)).record
        as_shown = record is not None and str(record.replay) == visit.get("replay")
        # A requeue with any filter leaves a cancelled record out.
        is_cancelled = status == Status.DONE and record and record.outcome is Outcome.CANCELLED
        only: Filters = {} if is_cancelled else {"status": status, "subscription": subscription}
        changed = (await change_status(admin, how, [id], only)).records if as_shown else 0
    else:
        # The answer may reach another process than the question did, so the matches are not kept.
        matches = await admin.select(as_of=visit.get("as_of"), **_failed(visit))
        if (await preview(admin, matches)).fingerprint != visit.get("fingerprint"):
            return RedirectResponse(link("confirm", verb=verb, again=1, **visit.filters), 303)
        deliveries, changed = await change_status(admin, how, [matches], {})
    about = {"id": id, **visit.filters} if id else visit.filters
    _logger.info("Dashboard: %s %r changed %d", verb, about, changed)
    page = "record" if id else "./"
    whose = {"id": id, "subscription": visit.get("subscription")} if id else {}
    after = link(page, **whose, did=verb, changed=int(changed), deliveries=deliveries)
    return RedirectResponse(after, 303)


def _verb(visit: Visit) -> str:
    verb = visit.get("verb")
    if verb is None or verb not in _PAUSE_VERBS + _RECORD_VERBS:
        raise ConfigurationError("The verb is not one of requeue, skip, pause and resume.")
    return verb


def _scope(visit: Visit) -> dict[str, str]:
    """What a pause covers."""
    given = {name: visit.get(name) for name in ("topic", "tenant", "subscription")}
    return {name: value for name, value in given.items() if value}


def _failed(visit: Visit) -> Filters:
    return {**visit.filters, "status": Status.FAILED}
