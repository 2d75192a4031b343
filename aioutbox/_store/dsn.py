"""Reads connection URLs as people write them."""

import re
from urllib.parse import parse_qsl, urlencode

from aioutbox._errors import ConfigurationError

_URL = re.compile(
    r"postgres(?:ql)?(?:\+\w+)?://(?:(?P<user>[^/?]*)@)?(?P<hosts>[^/?]*)"
    r"(?P<path>/[^?]*)?(?:\?(?P<query>.*))?",
    re.IGNORECASE,
)
_HOST = re.compile(r"(\[[^\]]+\]|[^:]*)(:\d{0,5})?")
# Options of other drivers, which asyncpg would send to the server as settings.
_FOREIGN_OPTIONS = {
    "async_fallback",
    "channel_binding",
    "connect_timeout",
    "keepalives",
    "keepalives_count",
    "keepalives_idle",
    "keepalives_interval",
    "pgbouncer",
    "prepared_statement_cache_size",
    "statement_cache_size",
}
_SSL_FLAGS = {"true": "require", "false": "disable"}


def dsn_per_host(name: str, url: str) -> list[str]:
    """The URL in asyncpg's form, once for each of its hosts. Errors never quote it."""
    match = _URL.fullmatch(url.strip())
    if match is None or not all(map(_HOST.fullmatch, match["hosts"].split(","))):
        raise ConfigurationError(
            f"{name} is not a PostgreSQL URL. Write it as postgresql://user:password@host:5432/db, "
            "with any '/', '?' or '%' in the password percent-encoded."
        )
    options = [
        ("sslmode", _SSL_FLAGS.get(value.lower(), value)) if option == "ssl" else (option, value)
        for option, value in parse_qsl(match["query"] or "")
        if option not in _FOREIGN_OPTIONS
    ]
    user = match["user"].replace("@", "%40").replace("#", "%23") + "@" if match["user"] else ""
    tail = (match["path"] or "") + (f"?{urlencode(options)}" if options else "")
    return [f"postgresql://{user}{host}{tail}" for host in match["hosts"].split(",")]
