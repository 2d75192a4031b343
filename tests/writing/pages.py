"""The code that the documentation shows."""

import re
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parents[2]


def all_blocks(page):
    """Each block's language and text, in the page's order."""
    text = (ROOT / page).read_text("utf-8")
    return re.findall(r"^```(\w+)\n(.*?)^```$", text, flags=re.MULTILINE | re.DOTALL)


def code_blocks(page, language):
    return [code for its_language, code in all_blocks(page) if its_language == language]


def code_block(page, containing, language="python"):
    (code,) = [block for block in code_blocks(page, language) if containing in block]
    return code


def load(page, containing):
    names = {"__name__": __name__}
    exec(code_block(page, containing), names)
    return SimpleNamespace(**names)
