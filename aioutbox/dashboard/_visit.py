"""One request, and how it is answered with a template."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse

from aioutbox._admin.times import spell_age, spell_time
from aioutbox._admin.wording import counted, sentence, state_of
from aioutbox._redact import printable
from aioutbox.admin import Admin, DeliveryInfo, Filters, Problem
from aioutbox.dashboard._charts import BacklogHistory

# A backtick between single quotes belongs to a name.
_COMMAND = re.compile(r"""`((?:[^`'"]|'[^']*'|"[^"]*")*)`""")
_TONES = {
    **dict.fromkeys(("ok", "alive", "done", "delivered"), "good"),
    **dict.fromkeys(("pending", "progress", "scheduled"), "calm"),
    **dict.fromkeys(("paused", "throttled", "filling", "retrying", "behind"), "warn"),
    **dict.fromkeys(("failed", "failing", "down", "unrouted", "no relay", "gone"), "bad"),
}


def link(page: str, **parameters: object) -> str:
    query = urlencode({name: value for name, value in parameters.items() if value is not None})
    return f"{page}?{query}" if query else page


def _split_commands(sentence: str) -> list[str]:
    """Every second part is a command."""
    return _COMMAND.split(sentence)


def _around_error(problem: Problem) -> tuple[str, str, str]:
    """The summary before its error, the error, and the rest."""
    error = printable(sentence(problem.error))
    what, found, rest = problem.summary.partition(f": {error}")
    return (f"{what}.", error.removesuffix("."), rest) if found else (what, "", "")


def _by_state(deliveries: Iterable[DeliveryInfo], first: DeliveryInfo) -> dict[str, list[str]]:
    """The subscriptions that are in each state, beginning with the state of `first`."""
    found: dict[str, list[str]] = {state_of(first): []}
    for one in deliveries:
        found.setdefault(state_of(one), []).extend(filter(None, [one.subscription]))
    return found


def _visible(value: object) -> object:
    """Escaping leaves control and direction characters, which could disguise a key or an id."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_templates = Environment(
    loader=PackageLoader("aioutbox.dashboard"),
    autoescape=True,
    finalize=_visible,
    undefined=StrictUndefined,
    auto_reload=False,
)
_templates.globals["link"] = link
_templates.filters |= {
    "age": spell_age,
    "time": spell_time,
    "number": "{:,}".format,
    "counted": counted,
    "state": state_of,
    "by_state": _by_state,
    "around_error": _around_error,
    "split_commands": _split_commands,
    "tone": lambda word: _TONES.get(word, ""),
}


@dataclass(frozen=True, slots=True)
class Visit:
    request: Request
    admin: Admin
    history: BacklogHistory
    title: str
    read_only: bool

    def get(self, name: str) -> str | None:
        """A query parameter. Forms send the fields that were left blank, too."""
        return self.request.query_params.get(name) or None

    @property
    def filters(self) -> Filters:
        given = {name: self.get(name) for name in Filters.__annotations__}
        return cast(Filters, {name: value for name, value in given.items() if value})

    def render(self, page: str, status: int = 200, /, **values: object) -> HTMLResponse:
        template = _templates.get_template(f"{page}.html")
        return HTMLResponse(template.render(visit=self, page=page, **values), status)

    def problem(self, status: int, heading: str, text: str) -> HTMLResponse:
        # A change is never repeated unasked.
        passing = status == 503 and self.request.method == "GET"
        return self.render("problem", status, heading=heading, text=text, passing=passing)
