"""A URL leads where it leads psql, and no error gives its password away."""

import random
import string
from urllib.parse import parse_qsl, quote, urlsplit

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

from aioutbox import Admin, ConfigurationError, Outbox, OutboxError, Record
from aioutbox._store.dsn import read_url
from tests.support.servers import HOST, free_port

CHARACTERS = string.ascii_letters[::9] + "059" + string.punctuation + " \té℀"


def text(dice, reserved):
    """Any text. What is reserved in its place is percent-encoded, and some of the rest too."""
    return "".join(
        "".join(f"%{byte:02x}" for byte in char.encode())
        if char in reserved + "% " or dice.random() < 0.1
        else char
        for char in dice.choices(CHARACTERS, k=dice.choice([0, 1, 3, 8]))
    )


def generated_url(dice):
    """It has no '@' in a password, no '+' in the query, and no host or port given twice there."""

    def maybe(part):
        return part if dice.random() < 0.7 else ""

    def listed(choices):
        return ",".join(choices() for _ in range(host_count))

    host_count = dice.choice([1, 1, 2, 3])
    names = ["", "db", "Db-1.example", HOST, "%2Frun%2Fa%3Ab%3Ac", "%64b"]
    ports = ["", "1", "5432", "005433", "%36432"]
    user = maybe(text(dice, "@/:") + maybe(":" + text(dice, "@/")) + "@")
    hosts = listed(
        lambda: dice.choice([*names, "[::1]", "[fe80::1%25a]"]) + maybe(":" + dice.choice(ports))
    )
    path = maybe("/" + text(dice, "?"))
    free = ["user", "password", "dbname", "d%62name", "application_name", "options", "passfile"]
    reserved = "&=+" if user or path else "&=+@"
    query = [f"{name}={text(dice, reserved)}" for name in dice.choices(free, k=dice.randrange(4))]
    if dice.random() < 0.2:
        query.append("host=" + listed(lambda: dice.choice([*names, "::1"])))
    if dice.random() < 0.2:
        query.append("port=" + listed(lambda: dice.choice(ports)))
    dice.shuffle(query)
    scheme = dice.choice(["postgres", "postgresql"])
    return f"{scheme}://{user}{hosts}{path}" + maybe("?" + "&".join(query))


def as_libpq_reads(url):
    options = {name: value for name, value in conninfo_to_dict(url).items() if value}
    names, ports = options.pop("host", "").split(","), options.pop("port", "").split(",")
    if len(ports) not in (1, len(names)):
        return "refused"
    pairs = zip(names, ports * len(names), strict=False)
    return [(name or None, int(port) if port else None) for name, port in pairs], options


def as_we_read(url):
    try:
        address = read_url("database", url)
    except ConfigurationError:
        return "refused"
    # This is how asyncpg reads what we hand to it.
    options = dict(parse_qsl(urlsplit(address.dsn).query))
    return [(host.name, host.port) for host in address.hosts], options


@pytest.mark.parametrize("seed", range(5))
def test_generated_urls_are_read_as_libpq_reads_them(seed, monkeypatch):
    monkeypatch.delenv("PGHOST", raising=False)
    monkeypatch.delenv("PGPORT", raising=False)
    dice = random.Random(seed)
    for _ in range(1000):
        url = generated_url(dice).strip()
        assert as_we_read(url) == as_libpq_reads(url), url


@pytest.mark.parametrize(
    ("rest", "options"),
    [
        ("me:a@b@db/shop", {"user": "me", "password": "a@b", "dbname": "shop"}),
        ("me:50%off@db", {"user": "me", "password": "50%off"}),
        ("db?password=a@b", {"password": "a@b"}),
        ("db?dbname=shop&user=me@corp", {"user": "me@corp", "dbname": "shop"}),
        ("db?options=-c+work_mem=8MB", {"options": "-c work_mem=8MB"}),
        ("db?database=shop", {"dbname": "shop"}),
        ("db/shop?database=other", {"dbname": "shop"}),
        ("db?sslmode=require&sslmode=", {"sslmode": "require"}),
    ],
)
def test_what_other_clients_accept_keeps_its_meaning(rest, options):
    assert as_we_read(f"postgresql://{rest}") == ([("db", None)], options)


@pytest.mark.parametrize("password", ["ab[Qwer]cd", "a]b", "a?b=c#d", "a℀b", "a\tb+c:d"])
async def test_a_password_that_libpq_accepts_logs_in(app, password):
    url = urlsplit(app.dsn)
    role = f"{url.path[1:]}_role"
    await app.pool.execute(f"CREATE ROLE {role} LOGIN SUPERUSER PASSWORD '{password}'")
    app.stack.push_async_callback(app.pool.execute, f"DROP ROLE {role}")
    dsn = f"postgresql://{role}:{password}@{HOST}:{url.port}{url.path}"
    psycopg.connect(dsn).close()
    assert (await Admin(dsn).stats()).pending == 0


async def test_the_query_overrides_the_database_the_user_and_the_password(app):
    url = urlsplit(app.dsn)
    query = f"dbname={url.path[1:]}&user={url.username}&password={quote(url.password)}"
    await app.write(Record("t", 1))
    outbox = app.outbox(database=f"postgresql://no:no@{HOST}:{url.port}/postgres?{query}")
    assert await outbox.drain() == 1


def everything_said_by(error):
    """Error trackers also show the errors that `raise ... from None` hides."""
    if error is None:
        return ""
    return repr(error) + everything_said_by(error.__cause__) + everything_said_by(error.__context__)


@pytest.mark.parametrize(
    "rest",
    [
        "me:Qwer/Qwer@{host}:{live}/db",
        "me:Qwer%00@{host}:{live}/db",
        "me:Qwer%ff@{host}:{live}/db",
        "me:Qwer\udcff@{host}:{live}/db",
        "me:Qwer",
        "me:a@{host}:{live}?Qwer@{host}/db",
        "me:a@{host}:{live}?sslQwer=a@{host}/db",
        # In the rest, a password's beginning passes for a host or a port.
        "{host}:{dead}/Qwer@{host}/db",
        "{host}:{dead}/a?b=Qwer@{host}/db",
        "me:a@{host}:{dead},{host}:{dead}/Qwer@{host}/db",
        "{login}@{host}:{live}/Qwer@{host}/db",
        "{login}@{host}:{live}?Qwer=a@{host}/db",
    ],
)
async def test_no_error_quotes_a_password_that_is_badly_encoded(app, rest):
    url, dead = urlsplit(app.dsn), free_port()
    rest = rest.format(login=f"{url.username}:{url.password}", host=HOST, live=url.port, dead=dead)
    with pytest.raises(OutboxError, match="percent-encode") as raised:
        await Admin(f"postgresql://{rest}").stats()
    said = everything_said_by(raised.value).lower()
    assert "qwer" not in said
    assert str(dead) not in said


def test_a_url_of_the_wrong_type_is_not_quoted(app):
    url = f"postgresql://me:Qwer@{HOST}/db"
    for options in ({"database": url.encode()}, {"database": url, "listen": url.encode()}):
        with pytest.raises(ConfigurationError, match=r"database is a bytes|listen=b") as raised:
            Outbox(app.broker, **options)
        assert "Qwer" not in everything_said_by(raised.value)
