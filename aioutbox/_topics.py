"""A subscription's name and its topic patterns, which are those of `fnmatch`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Set
from fnmatch import translate
from typing import Generic, Protocol, TypeAlias, TypeVar

from aioutbox._errors import ConfigurationError

T = TypeVar("T")

DEFAULT_SUBSCRIPTION = "default"
_MOST_PATTERNS = 1000
_LONGEST_PATTERN = 255

# A run of stars, a set such as [a-z], or one character. As in `fnmatch`, a "]" that comes first in
# a set is one of its members, and a "[" that is never closed is an ordinary character.
_PART = re.compile(r"\*+|\[(!?+)(\]?+[^\]]*+)\]|.", re.DOTALL)
_MEMBER = re.compile(r"(.)(?:-(.))?", re.DOTALL)


class TopicTable(Generic[T]):
    """Finds a topic's entry. A topic named exactly wins, then the first pattern that matches."""

    def __init__(self) -> None:
        self.by_pattern: dict[str, T] = {}
        self._expressions: list[tuple[re.Pattern[str], T]] = []

    def add(self, pattern: str, entry: T) -> None:
        self.by_pattern[pattern] = entry
        self._expressions.append((re.compile(translate(pattern)), entry))

    def match(self, topic: str) -> T | None:
        if topic in self.by_pattern:
            return self.by_pattern[topic]
        for expression, entry in self._expressions:
            if expression.match(topic):
                return entry
        return None


class _SequenceOfText(Protocol):
    """Fits a list or tuple of text, but not a `str` or a mapping.

    A mapping has no `count`, and the `__contains__` of `str` takes only text.
    """

    def __iter__(self) -> Iterator[str]: ...
    def __contains__(self, value: object, /) -> bool: ...
    def count(self, value: str, /) -> int: ...


# `Iterable[str]` would let through one pattern or a mapping, which `topic_patterns` refuses.
Topics: TypeAlias = _SequenceOfText | Set[str] | Iterator[str]


def subscription_name(option: str, value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w.:-]{0,62}", value, re.ASCII):
        raise ConfigurationError(
            f"{option}={value!r:.80} is not a usable name. Pass 1 to 63 ASCII letters, digits, "
            "'_', '.', ':' or '-', starting with a letter or a digit."
        )
    return value


def topic_patterns(value: object) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        raise ConfigurationError(
            "topics is a mapping, whose values would be ignored. Pass its keys, as list(mapping)."
        )
    is_text = isinstance(value, str | bytes)
    patterns = tuple(value) if isinstance(value, Iterable) and not is_text else ()
    if not 0 < len(patterns) <= _MOST_PATTERNS:
        raise ConfigurationError(
            f"topics={value!r:.80} is not usable. Pass a list of 1 to {_MOST_PATTERNS} patterns, "
            "such as ['orders.*'], or ['*'] for every topic."
        )
    for pattern in patterns:
        if (
            not isinstance(pattern, str)
            or re.search("[\0\ud800-\udfff]", pattern)
            or not 0 < len(pattern.encode()) <= _LONGEST_PATTERN
        ):
            raise ConfigurationError(
                f"topics has {pattern!r:.80}, which is not a usable pattern. "
                f"Pass text of 1 to {_LONGEST_PATTERN} bytes, such as 'orders.*'."
            )
    return patterns


def for_postgresql(patterns: Iterable[str]) -> dict[str, str]:
    """Each pattern's regular expression. As in `TopicTable`, a pattern also matches itself."""
    expressions = {}
    for pattern in patterns:
        forms = {"".join(map(_translated, _PART.finditer(pattern)))}
        if "[" in pattern:
            forms.add("".join(map(_literal, pattern)))
        expressions[pattern] = "|".join(f"^{form}$" for form in sorted(forms))
    return expressions


def _translated(part: re.Match[str]) -> str:
    negated, members = part.groups()
    if members is None:
        return {"*": ".*", "?": "."}.get(part[0][0]) or _literal(part[0])
    ranges = "".join(
        f"{_literal(low)}-{_literal(high or low)}"
        for low, high in _MEMBER.findall(members)
        if low <= (high or low)
    )
    if not ranges:
        return "." if negated else "(?!.)."
    return f"[{'^' if negated else ''}{ranges}]"


def _literal(character: str) -> str:
    return f"\\{character}" if character.isascii() and not character.isalnum() else character
