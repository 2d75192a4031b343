import json
import random
from fnmatch import fnmatchcase

import asyncpg
import pytest

from aioutbox import ConfigurationError, Record
from aioutbox._topics import for_postgresql


async def test_postgresql_matches_what_a_router_would(app):
    chance = random.Random(1)

    def text(alphabet, longest):
        return "".join(chance.choices(alphabet, k=chance.randint(1, longest)))

    odd = "abzAé-]^\\.$|(){}+:=\n [%_"
    patterns = [text(odd + "**??[[]]!", 6) for _ in range(500)]
    patterns += [f"[{chance.choice(['', '!'])}{text(odd + '---', 5)}]" for _ in range(500)]
    patterns += ["[[:alpha:]]", "***=a", "(?i)a", "[z-a]", "[!z-a]", "[]", "[!]", "[]]", "[!]]"]
    topics = [*odd, "!", *(text(odd, 3) for _ in range(60))]
    expected = {
        pattern: {pattern, *(topic for topic in topics if fnmatchcase(topic, pattern))}
        for pattern in patterns
    }
    await app.pool.execute(
        "SELECT aioutbox.subscribe('s' || n, json_build_object(key, value)::text, NULL)"
        " FROM json_each_text($1) WITH ORDINALITY p(key, value, n) WHERE key <> '*'",
        json.dumps(for_postgresql(patterns)),
    )
    # Relays and backfills go by the regular expression, and writes by takes_topic.
    for matches in ("t ~ s.pattern", "aioutbox.takes_topic(s, t)"):
        found = await app.pool.fetch(
            f"SELECT topics[1], ARRAY(SELECT t FROM unnest($1::text[] || topics) t WHERE {matches})"
            " FROM aioutbox.subscription s WHERE topics IS NOT NULL",
            topics,
        )
        assert len(found) == len(expected.keys() - {"*"})
        for pattern, matched in found:
            assert set(matched) == expected[pattern], pattern


async def test_a_write_compiles_only_the_expressions_that_like_leaves_in_doubt(app):
    """A session keeps 32 compiled. With more subscriptions, each record would compile them all."""
    await app.admin.subscribe("s", ["orders.*", "mail.[a-m]*.sent"])
    await app.pool.execute("UPDATE aioutbox.subscription SET pattern = '(' WHERE name = 's'")
    await app.write(Record("orders.paid", 1), Record("mail.bob.opened", 2), Record("other", 3))
    assert await app.admin.count(subscription="s") == 1
    with pytest.raises(asyncpg.InvalidRegularExpressionError):
        await app.write(Record("mail.bob.sent", 4))


async def test_the_most_patterns_leave_writes_working(app):
    await app.admin.subscribe("many", [f"tenant{n}.*.paid" for n in range(1000)])
    await app.write(Record("tenant999.orders.paid", 1), Record("tenant1000.orders.paid", 2))
    assert await app.outbox(subscription="many").drain() == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"topics": "orders.*"}, "Pass a list"),
        ({"topics": []}, "Pass a list"),
        ({"topics": [str(n) for n in range(1001)]}, "1 to 1000"),
        ({"topics": ["a", ""]}, "not a usable pattern"),
        ({"topics": ["a\0"]}, "not a usable pattern"),
        ({"topics": [7]}, "not a usable pattern"),
        ({"subscription": "a b"}, "not a usable name"),
        ({"subscription": ""}, "not a usable name"),
        ({"give_up_after": 0}, "give_up_after"),
    ],
)
async def test_a_bad_option_is_named(app, options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        app.outbox(**options)
