"""Checks of a broker's address and settings. A URL may hold a password, so none is quoted."""

import inspect
import re
from collections.abc import Callable, Mapping
from urllib.parse import SplitResult, urlsplit

from aioutbox import ConfigurationError

_ANY_PATH = re.compile(r"(sqs\+)?https?|wss?|unix")


def split_url(url: object, *schemes: str) -> SplitResult:
    """Parse a URL that has one of `schemes`. A bare `host:port` gets the first."""
    expected = f"Pass a URL such as {schemes[0]}://host:port"
    if not isinstance(url, str):
        raise ConfigurationError(f"The broker's address is a {type(url).__name__}. {expected}.")
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url else f"{schemes[0]}://{url}")
        usable = parts.port != 0 and (parts.hostname or parts.scheme == "unix")
    except ValueError:
        usable = False
    if not usable or _ends_login_late(parts):
        raise ConfigurationError(
            f"The broker's URL has no usable host and port. {expected}, "
            "with any '/', '?' or '#' in a password, and any '@' after the host, percent-encoded."
        )
    if parts.scheme not in schemes:
        raise ConfigurationError(
            f"The broker's URL has another scheme. Use one of: {', '.join(schemes)}."
        )
    return parts


def _ends_login_late(parts: SplitResult) -> bool:
    """Whether a password seems to hold a bare '/', '?' or '#'.

    The parser would then take a piece of the password for the host, and errors would quote it.
    """
    if _ANY_PATH.fullmatch(parts.scheme):
        return False
    is_virtual_host = parts.scheme.startswith("amqp") and "@" in parts.netloc
    option_names = re.sub(r"=[^&]*", "", parts.query)
    return "@" in ("" if is_virtual_host else parts.path) + option_names + parts.fragment


def check_options(function: Callable[..., object], options: Mapping[str, object]) -> None:
    """Connecting is lazy, so a misspelt option would otherwise pass for an outage."""
    if unknown := options.keys() - inspect.signature(function).parameters.keys():
        raise ConfigurationError(
            f"{function.__qualname__} has no option {min(unknown)!r}. Check its spelling."
        )


def refuse_options(options: Mapping[str, object]) -> None:
    if options:
        raise ConfigurationError(
            f"The option {min(options)!r} has no effect on a client that is already built. "
            "Set it on that client, or pass a URL instead."
        )
