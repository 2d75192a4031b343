"""One request, and how it is answered with a template."""

import re
from dataclasses import dataclass
from typing import cast
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse

from aioutbox._admin.times import spell_age, spell_time
from aioutbox._admin.wording import TONES, counted, sentence, state_of, states_of
from aioutbox._redact import printable
from aioutbox.admin import Admin, Filters, Problem
from aioutbox.dashboard._charts import BacklogHistory

# A command stands between backticks. A backtick inside quotes is part of a topic or tenant.
_COMMAND = re.compile(r"""`((?:[^`'"]|'[^']*'|"[^"]*")*)`""")


def link(page: str, **parameters: object) -> str:
    query = urlencode({name: value for name, value in parameters.items() if value is not None})
    return f"{page}?{query}" if query else page


def _around_error(problem: Problem) -> tuple[str, str, str]:
    """The summary before its error, the error, and the rest."""
    error = printable(sentence(problem.error))
    what, found, rest = problem.summary.partition(f": {error}")
    return (f"{what}.", error.removesuffix("."), rest) if found else (what, "", "")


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
    "states": states_of,
    "around_error": _around_error,
    "split_commands": _COMMAND.split,
    "tone": lambda word: TONES.get(word, ""),
}


@dataclass(frozen=True, slots=True)
class Visit:
    request: Request
    admin: Admin
    history: BacklogHistory
    title: str
    read_only: bool

    def get(self, name: str) -> str | None:
        """A query parameter, or None if it is missing or its field was left blank."""
        return self.request.query_params.get(name) or None

    @property
    def filters(self) -> Filters:
        given = {name: self.get(name) for name in Filters.__annotations__}
        return cast(Filters, {name: value for name, value in given.items() if value})

    def render(self, page: str, status: int = 200, /, **values: object) -> HTMLResponse:
        template = _templates.get_template(f"{page}.html")
        return HTMLResponse(template.render(visit=self, page=page, **values), status)

    def error_page(self, status: int, heading: str, text: str) -> HTMLResponse:
        # The page retries a read by itself, but must never repeat a change.
        retries = status == 503 and self.request.method == "GET"
        return self.render("error", status, heading=heading, text=text, retries=retries)
