"""An editor's hint is enough to use each public name, and the name reports a public module."""

import importlib
import inspect
import re

import pytest

from docs.reference.generate import public_names

EXPORTS = list(public_names())
each_export = pytest.mark.parametrize("export", EXPORTS, ids=lambda export: export.path)


def with_methods(export):
    yield export
    if export.is_class:
        members = export.all_members.values()
        yield from (each for each in members if each.is_function and each.name[0] != "_")


def options_of(thing):
    """All that a constructor takes, or what the caller of a function may leave out."""
    if thing.is_function:
        return [each.name for each in thing.parameters if each.default is not None]
    constructor = thing.all_members.get("__init__") if thing.is_class else None
    # A dataclass's generated constructor has no line, and its fields describe themselves.
    if constructor is None or not constructor.lineno:
        return []
    return [each.name for each in constructor.parameters if each.name not in ("self", "args")]


def test_the_names_were_found():
    paths = {export.path for export in EXPORTS}
    assert {"aioutbox.Outbox", "aioutbox.events.Failed", "aioutbox.brokers.nats.NatsBroker"} < paths


@each_export
def test_it_reports_a_public_module(export):
    value = getattr(importlib.import_module(export.parent.path), export.name)
    if inspect.isclass(value) or inspect.isfunction(value):
        assert "._" not in value.__module__
        assert getattr(importlib.import_module(value.__module__), value.__name__) is value


@each_export
def test_its_docstring_describes_every_option(export):
    """An option that several methods share may be described once, by their class."""
    faults = []
    shared = " ".join(export.docstring.value.split()) if export.docstring else ""
    for thing in with_methods(export):
        text = thing.docstring.value if thing.docstring else ""
        if not text.endswith("."):
            faults.append(f"{thing.name} has no docstring, or it does not end in a full stop")
        if re.search(r"docs/|\.md\b", text):
            faults.append(f"{thing.name} points to a file that the wheel does not ship")
        faults += [
            f"{thing.name} does not describe {name}"
            for name in options_of(thing)
            if not re.search(rf"(?m)`\**{name}\b|^ +\**{name}: ", text)
            and f"takes `{name}`" not in shared
        ]
    assert not faults, "\n".join(faults)
