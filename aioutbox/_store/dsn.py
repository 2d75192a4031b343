"""Reads connection URLs as libpq, SQLAlchemy and providers write them. Errors quote no value."""

import os
import re
import ssl
from dataclasses import dataclass
from urllib.parse import unquote, urlencode

from aioutbox._errors import ConfigurationError

_URL = re.compile(
    r"""postgres(?:ql)?(?:\+\w+)?://
    (?:
        (?![^/@]*\?(?:[^/@]*&)?(?:user|\w*password)=)  # An '@' in ?user=me@corp ends no login.
        (?P<login>[^/@]*(?:@[^/?@]*)*)@  # libpq stops at the first '@'. Ours may hold more.
    )?
    (?P<hosts>[^/?]*)
    (?P<tail>(?:/(?P<dbname>[^?]*))?(?:\?(?P<query>.*))?)""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
_HOST = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:\[][^:]*|))(?::(?P<port>[0-9]*))?")
# Signs that the login really ends later: an '@' in the database's name, or an '@' in the query that
# is followed by what looks like a host and a path.
_LATE_LOGIN_END = re.compile(r"^[^?]*@|@[^/?&=]*/")
ENCODING_ADVICE = "percent-encode any '/', '?', '@' or '%' in the password"
_LONGEST_CONNECT_TIMEOUT = 60.0

# These options tune another client's pool, cache, encoding or timeouts. We drop them, because
# asyncpg would send them to the server as settings, and the server would refuse them.
_IGNORED = re.compile(
    r"async_fallback|client_encoding|command_timeout|connection_limit|currentschema|gssdelegation"
    r"|keepalives\w*|load_balance_hosts|max_cache\w+|pgbouncer|pool_\w+|prepare_?threshold"
    r"|(prepared_)?statement_cache_size|socket_timeout|sslcompression|supa|tcp_user_timeout"
    r"|uselibpqcompat"
)
# Dropping one of these options would weaken the connection or send it elsewhere. So the URL is
# refused unless asyncpg honours the option, or its value asks for nothing special.
_DEMANDS = re.compile(
    r"(ssl|gss|require|oauth_|scram_)\w*|hostaddr|replication|m(in|ax)_protocol_version"
)
_MET_BY_ASYNCPG = re.compile(
    r"ssl(mode|cert|key|rootcert|crl|password|negotiation|_m(in|ax)_protocol_version)|gsslib"
)
_MET_ANYWAY = {
    "gssencmode": ("disable", "prefer"),
    "sslcertmode": ("allow",),
    "sslsni": ("1",),
}
# libpq's variables that asyncpg does not read.
_VARIABLES = {
    "application_name": "PGAPPNAME",
    "channel_binding": "PGCHANNELBINDING",
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "gssencmode": "PGGSSENCMODE",
    "hostaddr": "PGHOSTADDR",
    "require_auth": "PGREQUIREAUTH",
    "requirepeer": "PGREQUIREPEER",
    "sslcertmode": "PGSSLCERTMODE",
    "sslcrldir": "PGSSLCRLDIR",
}
# The first of each pair counts only if the second is left out.
_FALLBACKS = {"fallback_application_name": "application_name", "database": "dbname"}
_WEAKEST_FIRST = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_OTHER_SPELLINGS = {
    "true": "require",
    "1": "require",
    "no-verify": "require",
    "false": "disable",
    "0": "disable",
}


@dataclass(frozen=True, slots=True)
class Host:
    """If a field is None, asyncpg takes it from a service file, a variable or its defaults."""

    name: str | None
    port: int | None

    def __str__(self) -> str:
        return (self.name or "the default host") + (f" port {self.port}" if self.port else "")


@dataclass(frozen=True, slots=True, repr=False)
class Address:
    hosts: tuple[Host, ...]
    dsn: str
    """The URL without its hosts. Every part is in the query, where asyncpg cannot misread it."""
    connect_timeout: float | None
    """The seconds that each host may take."""
    needs_primary: bool
    may_be_misread: bool
    """A password with a bare '/' ends early, and its pieces pass for a host, a port or a database.
    If this URL looks like that, errors must name none of its parts."""


class _Refusal(Exception):
    """The rest of a sentence that starts with the URL's name."""


_MALFORMED = (
    "is not a PostgreSQL URL. Write it as postgresql://user:password@host:5432/db?option=value, "
    f"and {ENCODING_ADVICE}"
)


def read_url(name: str, url: str) -> Address:
    match = _URL.fullmatch(url.strip())
    problem = _MALFORMED
    if match is not None:
        may_be_misread = _LATE_LOGIN_END.search(match["tail"]) is not None
        try:
            return _read(match, may_be_misread)
        except _Refusal as refusal:
            if not may_be_misread:
                problem = str(refusal)
    raise ConfigurationError(f"{name} {problem}.")


def _read(url: re.Match[str], may_be_misread: bool) -> Address:
    options = _options_in(url)
    for option, variable in _VARIABLES.items():
        if value := os.environ.get(variable):
            options.setdefault(option, value)
    hosts = _take_hosts(url["hosts"], options)
    options = {option: value for option, value in options.items() if value}
    timeout = _take_connect_timeout(options)
    needs_primary = _take_needs_primary(options) or len(hosts) > 1
    _choose_sslmode(options)
    _replace_channel_binding(options, hosts)
    _refuse_unmet(options)
    for fallback, option in _FALLBACKS.items():
        if value := options.pop(fallback, None):
            options.setdefault(option, value)
    dsn = f"postgresql://?{urlencode(options)}"
    return Address(tuple(hosts), dsn, timeout, needs_primary, may_be_misread)


def _options_in(url: re.Match[str]) -> dict[str, str]:
    """As in libpq, the query overrides what stands before it, even with an empty value."""
    user, _, password = (url["login"] or "").partition(":")
    if password == "***":
        raise _Refusal("has *** for its password, as str(engine.url) does. Pass engine.url itself")
    before_query = {"user": user, "password": password, "dbname": url["dbname"] or ""}
    options = {option: _decoded(value) for option, value in before_query.items()}
    for pair in filter(None, (url["query"] or "").replace("+", " ").split("&")):
        if "=" not in pair:
            raise _Refusal(_MALFORMED)
        option, value = map(_decoded, pair.split("=", 1))
        option = option.lower()
        if _IGNORED.fullmatch(option) or (_DEMANDS.fullmatch(option) and not value):
            continue
        # For several hosts, SQLAlchemy writes host=a&host=b where libpq writes host=a,b.
        repeated = option in ("host", "port") and option in options
        options[option] = f"{options[option]},{value}" if repeated else value
    return options


def _decoded(text: str) -> str:
    decoded = unquote(text, errors="surrogateescape")
    if re.search(r"[\0\ud800-\udfff]", decoded):
        raise _Refusal(f"holds a zero byte or text that is not UTF-8, so {ENCODING_ADVICE}")
    return decoded


def _take_hosts(authority: str, options: dict[str, str]) -> list[Host]:
    """As in libpq, the query overrides what stands before the path."""
    before_path = [_host_before_path(each) for each in authority.split(",")]
    names = [name for name, _ in before_path]
    ports = options.pop("port", ",".join(port for _, port in before_path))
    listed = options.pop("host", None)
    has_no_host = not (names[0] if listed is None else listed) and "service" not in options
    if has_no_host and "," in os.environ.get("PGHOST", ""):
        listed = os.environ["PGHOST"]
    named = [(name, "") for name in names]
    if listed is not None:
        named = [_listed_host(each.strip()) for each in listed.split(",")]
    if not ports and len(named) > 1:
        ports = os.environ.get("PGPORT", "")
    defaults = [port.strip() for port in ports.split(",")]
    if len(defaults) not in (1, len(named)):
        raise _Refusal(
            f"has {len(named)} host(s) and {len(defaults)} ports. Give one port, or one per host"
        )
    hosts = []
    for (host, own_port), default in zip(named, defaults * len(named), strict=False):
        port = own_port or default
        if port and not (re.fullmatch(r"[0-9]{1,9}", port) and 0 < int(port) < 2**16):
            raise _Refusal("has a port that is not a number from 1 to 65535. Correct it")
        hosts.append(Host(host or None, int(port) if port else None))
    return hosts


def _host_before_path(text: str) -> tuple[str, str]:
    # Decode only digits before splitting, because an encoded colon or bracket is part of a name.
    match = _HOST.fullmatch(re.sub(r"%3([0-9])", r"\1", text))
    if match is None:
        raise _Refusal(_MALFORMED)
    return _decoded(match["ipv6"] or match["name"]), match["port"] or ""


def _listed_host(text: str) -> tuple[str, str]:
    # Colons also occur in bare IPv6 addresses, and in the folders of Cloud SQL's sockets.
    match = _HOST.fullmatch(text)
    if match is None and text.count(":") == 1 and not text.startswith("/"):
        raise _Refusal("has a host whose port is not a number. Write host=name:5432")
    return (match["ipv6"] or match["name"], match["port"] or "") if match else (text, "")


def _take_connect_timeout(options: dict[str, str]) -> float | None:
    asyncpg_spelling = options.pop("timeout", None)
    text = options.pop("connect_timeout", asyncpg_spelling)
    if text is None:
        return None
    if not re.fullmatch(r"\s*-?[0-9]+(\.[0-9]*)?\s*", text):
        raise _Refusal("has a connect_timeout that is not a number. Give it in seconds")
    # For libpq, zero means for ever. Every wait of ours has a deadline.
    return float(text) if float(text) > 0 else _LONGEST_CONNECT_TIMEOUT


def _take_needs_primary(options: dict[str, str]) -> bool:
    wanted = options.pop("target_session_attrs", None) or os.environ.get("PGTARGETSESSIONATTRS")
    wanted = (wanted or "any").lower()
    if wanted not in ("any", "primary", "read-write"):
        raise _Refusal(
            "has a target_session_attrs that does not lead to the primary, which the outbox "
            "needs. Write target_session_attrs=read-write"
        )
    return wanted != "any"


def _choose_sslmode(options: dict[str, str]) -> None:
    """Leave at most one `sslmode`, the strongest that any option asks for."""
    modes = []
    for option in ("sslmode", "ssl", "requiressl"):
        if value := options.pop(option, "").lower().replace("_", "-"):
            modes.append(_OTHER_SPELLINGS.get(value, value))
            if modes[-1] not in _WEAKEST_FIRST:
                raise _Refusal(f"has an unknown {option}. Use one of {', '.join(_WEAKEST_FIRST)}")
    if modes:
        options["sslmode"] = max(modes, key=_WEAKEST_FIRST.index)
    if options.get("sslrootcert", os.environ.get("PGSSLROOTCERT")) == "system":
        # Anyone can get a public certificate for some name, so the name must be checked too.
        _verify_fully(options, "sslrootcert=system")
        options["sslrootcert"] = _system_roots()


def _replace_channel_binding(options: dict[str, str], hosts: list[Host]) -> None:
    """asyncpg has no channel binding, so verify the certificate. That too stops an impostor."""
    wanted = options.pop("channel_binding", "prefer").lower()
    if wanted in ("disable", "prefer"):
        return
    if wanted != "require":
        raise _Refusal("has an unknown channel_binding. Use disable, prefer or require")
    if any((host.name or os.environ.get("PGHOST") or "/").startswith("/") for host in hosts):
        raise _Refusal(
            "has channel_binding=require, which needs TLS, and may lead to a Unix socket, which "
            "has none. Name a host, or write channel_binding=prefer"
        )
    _verify_fully(options, "channel_binding=require")
    own_roots = options.get("sslrootcert") or os.environ.get("PGSSLROOTCERT")
    if not own_roots and not os.path.exists(os.path.expanduser("~/.postgresql/root.crt")):
        options["sslrootcert"] = _system_roots()


def _verify_fully(options: dict[str, str], cause: str) -> None:
    if options.get("sslmode") == "disable":
        raise _Refusal(f"turns TLS off, but {cause} needs it. Remove one of the two")
    options["sslmode"] = "verify-full"


def _system_roots() -> str:
    if file := ssl.get_default_verify_paths().cafile:
        return file
    raise _Refusal(
        "needs the system's certificate authorities, and Python finds no file of them. "
        "Write sslrootcert=/path/to/ca.pem, or set SSL_CERT_FILE"
    )


def _refuse_unmet(options: dict[str, str]) -> None:
    # Prisma puts schema=public in every URL.
    if options.pop("schema", "public") != "public":
        raise _Refusal(
            "has the option schema, which does not choose the outbox's schema. Remove it from "
            "the URL, and pass the outbox's own as schema= or --schema"
        )
    for option in list(options):
        if options[option].lower() in _MET_ANYWAY.get(option, ()):
            del options[option]
        elif _DEMANDS.fullmatch(option) and not _MET_BY_ASYNCPG.fullmatch(option):
            variable = _VARIABLES.get(option, "")
            source = f" (or {variable})" if variable in os.environ else ""
            raise _Refusal(
                f"has the option {option}{source}, which asyncpg cannot honour. Remove it; "
                "sslmode=verify-full encrypts the connection and proves who the server is"
            )
