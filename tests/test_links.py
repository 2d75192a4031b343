"""Every relative link and anchor in the repository's Markdown leads somewhere."""

import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
FOLDERS = ("aioutbox", "benchmarks", "docs", "tests")
PAGES = [
    page
    for pattern in ("*.md", *(f"{folder}/**/*.md" for folder in FOLDERS))
    for page in sorted(ROOT.glob(pattern))
    if not any(part.startswith(".") for part in page.relative_to(ROOT).parts)
]


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


@cache
def anchors(page):
    """As GitHub makes them from the headings. It numbers a heading that comes again."""
    seen = Counter()
    for opening, heading in zip(tokens(page), tokens(page)[1:], strict=False):
        if opening.type == "heading_open":
            parts = [one.content for one in heading.children if one.type in ("text", "code_inline")]
            seen[re.sub(r"[^\w -]", "", "".join(parts).lower()).replace(" ", "-")] += 1
    return {f"{name}-{n}" if n else name for name, times in seen.items() for n in range(times)}


def leads_somewhere(page, link):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = (page.parent / unquote(url.path)).resolve() if url.path else page
    return target.exists() and (not url.fragment or unquote(url.fragment) in anchors(target))


def broken_links(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    links = (token.attrGet("href") or token.attrGet("src") for token in inline)
    return [link for link in links if link and not leads_somewhere(page, link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_no_link_is_broken(page):
    assert broken_links(page) == []


def test_each_kind_of_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `drain()` call\n## Twice\n## Twice\n```sh\n# comment\n```\n"
        "[a](#the-drain-call) [b](page.md#twice-1) [c](#twice-2) [d](#comment) ![e](gone.png)\n\n"
        "| table |\n| --- |\n| [f](gone.md) |\n"
    )
    assert broken_links(page) == ["#twice-2", "#comment", "gone.png", "gone.md"]
