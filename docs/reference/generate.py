"""Writes the reference from the docstrings. Run it as `python -m docs.reference.generate`.

griffe reads the package and parses the docstrings, and typer describes the command line. This file
only lays the result out, so that its links work on GitHub.
"""

import html
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import griffe

Member: TypeAlias = Any  # A griffe object, or an alias that stands for one.

FOLDER = Path(__file__).parent
ROOT = FOLDER.parents[1]
PAGES = tomllib.loads((FOLDER / "pages.toml").read_text("utf-8"))
PACKAGE = griffe.load("aioutbox", search_paths=[ROOT], resolve_aliases=True)
NOTICE = "<!-- Do not edit. Run `python -m docs.reference.generate` after changing a docstring. -->"
INTRODUCTION = """\
These pages describe every public name and option. They are made from the docstrings, so your
editor shows the same text. Any name that is not listed here may change without notice.

Wherever an option is a duration, you can pass seconds, a `timedelta`, or text with a unit, such as
`"500ms"`, `"1h 30m"` or `"7d"`. Only the times of a `Record` refuse a bare number."""
LINE_LENGTH = 100


def public_names(module: Member = PACKAGE) -> Iterator[Member]:
    for member in module.members.values():
        if member.name.startswith("_"):
            continue
        if not member.is_alias and member.is_module:
            yield from public_names(member)
        elif member.is_public:
            yield member


def origin(member: Member) -> str:
    return str(member.final_target.path if member.is_alias else member.path)


def names_by_page() -> dict[str, list[Member]]:
    """A name that a page lists is left out wherever its whole module is listed."""
    listed = {
        page: [PACKAGE.modules_collection[path] for path in PAGES[page]["names"]] for page in PAGES
    }
    singled_out = {origin(each) for members in listed.values() for each in members}

    def unpack(member: Member) -> list[Member]:
        if not member.is_module:
            return [member]
        own = [each for each in public_names(member) if each.parent.path == member.path]
        own.sort(key=lambda each: each.is_attribute)
        return [each for each in own if origin(each) not in singled_out]

    return {page: [each for one in listed[page] for each in unpack(one)] for page in PAGES}


NAMES = names_by_page()
PAGE_OF = {origin(member): page for page, members in NAMES.items() for member in members}
CLASS_PAGES = {each.name: page for page in NAMES for each in NAMES[page] if each.name[0].isupper()}


def link(name: str, page: str = "", label: str = "") -> str:
    return f"[`{label or name}`]({page and page + '.md'}#{name.lower().replace('.', '')})"


def with_links(text: str, owner: Member) -> str:
    """Links the classes and methods that the text names, but not the class that it is about."""

    def replace(match: re.Match[str]) -> str:
        name = match[2]
        is_other_class = name in CLASS_PAGES and name not in owner.path.split(".")
        return link(match[1], CLASS_PAGES[name]) if is_other_class else match[0]

    return re.sub(r"`((\w+)(\.[a-z_]+)?)`", replace, text)


def value_of(name: griffe.ExprName) -> object:
    """The value of one of the package's constants or private type aliases, or else None."""
    module, _, short = name.canonical_path.rpartition(".")
    if not module.startswith("aioutbox.") or isinstance(name.parent, griffe.ExprName):
        return None
    target = PACKAGE.modules_collection[module].members[short]
    if not target.is_attribute or re.match("TypeVar|ParamSpec", str(target.value)):
        return None
    return target.value if short.isupper() or origin(target) not in PAGE_OF else None


def spelled(expression: object) -> str:
    """Users cannot look up private constants and type aliases, so their values are shown."""
    if isinstance(expression, griffe.ExprName):
        value = value_of(expression)
        return expression.name.lstrip("_") if value is None else spelled(value)
    if isinstance(expression, griffe.Expr):
        return "".join(map(spelled, expression.iterate(flat=True)))
    return re.sub(r"^'(.*)'$", r'"\1"', str(expression))


def signature(name: str, function: Member, form: Member = None) -> str:
    """`form` is one of the function's overloads, which leave the defaults to the function."""
    form = form or function
    kinds, parts = griffe.ParameterKind, []
    parameters = [each for each in form.parameters if each.name != "self"]
    for each in parameters:
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        if each.kind is kinds.keyword_only and not any(part[0] == "*" for part in parts):
            parts.append("*")
        default = None if stars else function.parameters[each.name].default
        value = "" if default is None else f" = {spelled(default)}"
        parts.append(f"{stars}{each.name}: {spelled(each.annotation)}{value}")
    if positional := sum(each.kind is kinds.positional_only for each in parameters):
        parts.insert(positional, "/")
    start = f"{'async ' * ('async' in function.labels)}def {name}("
    end = f") -> {spelled(form.returns)}"
    if function.name == "__init__":
        start, end = f"class {name}(", ")"
    if len(line := start + ", ".join(parts) + end) <= LINE_LENGTH:
        return line
    return "\n".join([start, *(f"    {part}," for part in parts), end])


def code(*lines: str) -> str:
    return "\n".join(["```python", *lines, "```"])


def bullet(name: str, detail: str, text: str) -> str:
    item = f"- **`{name}`**{detail and f' ({detail})'}{text and ': '}{text}"
    return re.sub(r"\n(?=.)", "\n  ", item)


def described(member: Member, function: Member | None) -> Iterator[str]:
    """The paragraphs of a docstring, with each option's default beside its description."""
    sections = member.docstring.parse("google", warnings=False) if member.docstring else []
    for section in sections:
        if section.kind is griffe.DocstringSectionKind.text:
            yield with_links(section.value, member)
            continue
        assert section.kind is griffe.DocstringSectionKind.parameters, member.path
        options = []
        for option in section.value:
            default = function.parameters[option.name].default if function else None
            shown = default not in (None, "None") and option.name[0] != "*"
            detail = f"default `{spelled(default)}`" if shown else ""
            options.append(bullet(option.name, detail, with_links(option.description, member)))
        yield "\n".join(options)


def own_members(cls: Member) -> Iterator[Member]:
    """A public base class describes its own members. A private base's are listed here."""
    for owner in [cls, *(base for base in cls.mro() if base.path not in PAGE_OF)]:
        for member in cls.all_members.values():
            if member.name[0] != "_" and origin(member).rpartition(".")[0] == origin(owner):
                yield member


def attributes(cls: Member, has_constructor: bool) -> Iterator[str]:
    """A constructor's options are not listed a second time as attributes."""
    is_enum = any("Enum" in str(base) for base in cls.bases)
    own = {member.name for member in own_members(cls)}
    # This order puts inherited fields first, as a dataclass does.
    for member in (each for each in cls.all_members.values() if each.name in own):
        if member.is_attribute and (member.docstring or not has_constructor):
            shape = member.value if is_enum else member.annotation
            detail = f"`{spelled(shape)}`" if shape else ""
            text = member.docstring.value if member.docstring else ""
            yield bullet(member.name, detail, with_links(text, member))


def class_entry(cls: Member, shown: dict[str, str]) -> Iterator[str]:
    """`shown` has the heading of each method so far, so that a shared one is described once."""
    constructor = cls.all_members.get("__init__")
    # A dataclass's generated constructor has no line. Its fields are listed as attributes.
    if constructor is not None and not constructor.lineno:
        constructor = None
    yield code(import_line(cls), *(["", signature(cls.name, constructor)] if constructor else []))
    yield from described(cls, constructor)
    if bases := [base.name for base in cls.mro() if base.path in PAGE_OF]:
        builtins = (f" and `{base}`" for base in cls.bases if base.canonical_path == str(base))
        yield f"It is a subclass of {link(bases[0], CLASS_PAGES[bases[0]])}{''.join(builtins)}."
    if listed := list(attributes(cls, constructor is not None)):
        yield from ["Attributes:", "\n".join(listed)]
    methods = [member for member in own_members(cls) if member.is_function]
    if shared := [each for each in methods if origin(each) in shown]:
        links = (link(shown[origin(each)], label=each.name) for each in shared)
        yield f"It shares these methods with the classes above: {', '.join(links)}."
    elif len(methods) > 3:
        links = (link(f"{cls.name}.{each.name}", label=each.name) for each in methods)
        yield f"Methods: {', '.join(links)}."
    for method in methods:
        if origin(method) not in shown:
            shown[origin(method)] = heading = f"{cls.name}.{method.name}"
            yield from [f"### `{heading}`", code(signature(method.name, method))]
            yield from described(method, method)


def import_line(member: Member) -> str:
    return f"from {member.parent.path} import {member.name}"


def entry(member: Member, shown: dict[str, str]) -> Iterator[str]:
    yield f"## `{member.name}`"
    if member.is_class:
        yield from class_entry(member, shown)
    elif member.is_attribute:
        value = ["", f"{member.name} = {spelled(member.value)}"] if member.name.isupper() else []
        yield from [code(import_line(member), *value), *described(member, None)]
    elif any("fixture" in str(decorator.value) for decorator in member.decorators):
        yield from [code(f'pytest_plugins = ["{member.parent.path}"]'), *described(member, None)]
    else:
        forms = [signature(member.name, member, form) for form in member.overloads or [member]]
        yield from [code(import_line(member), "", *forms), *described(member, member)]


def python_page(page: str) -> Iterator[str]:
    yield f"# {PAGES[page]['title']}"
    if len(NAMES[page]) > 1:
        yield ", ".join(link(member.name) for member in NAMES[page])
    shown: dict[str, str] = {}
    for member in NAMES[page]:
        yield from entry(member, shown)


def command_line_page() -> str:
    command = [sys.executable, "-m", "typer", "aioutbox._cli.app", "utils", "docs"]
    command += ["--name", "aioutbox", "--title", "The command line"]
    text = html.unescape(subprocess.check_output(command, cwd=ROOT, encoding="utf-8"))
    text = re.sub(r"(?m)^\* `--help`.*\n| <(str|list\[str\])>(?=`)", "", text)
    # The options that commands share are described only at the top.
    top, heading, commands = text.partition("\n## ")
    for line, option in re.findall(r"(?m)^((\* `-[^`]*`): .*)", top):
        commands = commands.replace(line, f"{option}: [See above](#the-command-line).")
    text = top + heading + commands
    # typer cuts the summaries short in its list of commands, and does not link them.
    for name, summary in re.findall(r"(?m)^## `aioutbox (\w+)`\n\n(.*)", text):
        line = f"* [`{name}`](#aioutbox-{name}): {summary}"
        text = text.replace(re.findall(rf"(?m)^\* `{name}`: .*", text)[0], line, 1)
    return text.strip()


def index() -> Iterator[str]:
    yield from ["# Reference", INTRODUCTION]
    rows = ["| page | names |", "| --- | --- |"]
    for page, members in NAMES.items():
        names = ", ".join(link(member.name, page) for member in members)
        rows.append(f"| [{PAGES[page]['title']}]({page}.md) | {names} |")
    yield "\n".join([*rows, "| [The command line](cli.md) | Every command and its options. |"])


def render() -> dict[Path, str]:
    pages = {"README": [*index()], "cli": [command_line_page()]}
    pages |= {page: [*python_page(page)] for page in PAGES}
    return {FOLDER / f"{page}.md": "\n\n".join([NOTICE, *pages[page]]) + "\n" for page in pages}


if __name__ == "__main__":
    for path, text in render().items():
        path.write_text(text, "utf-8")
