"""Reading a page without a browser."""

import html
import re


def target(response, start):
    """The address of the first link or form that starts so."""
    return html.unescape(re.search(f'"({re.escape(start)}[^"]*)"', response.text)[1])


def words(response):
    """The text that a reader sees, on one line."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def banner(page):
    tone, text = re.search(
        r'(?s)id="verdict".*?banner (\w+).*?<h1>(.*?)</section>', page.text
    ).groups()
    return tone, " ".join(html.unescape(text).split())
