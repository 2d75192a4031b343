"""`aioutbox migrate module:factory`, as the first step of a deploy."""

import pytest

from aioutbox import Admin, Record, Status

FACTORY = "tests.cli.factories:subscribed_outboxes"


async def test_it_migrates_each_schema_and_stores_each_subscription(
    bare_cli, empty_dsn, monkeypatch
):
    monkeypatch.setenv("DATABASE_URL", empty_dsn)
    for changed in (True, False):
        answer = (await bare_cli("migrate", FACTORY, "--json")).json()
        assert answer["changed"] is changed
        assert [(each["schema"], each["subscription"]) for each in answer["prepared"]] == [
            ("aioutbox", "audit"),
            ("aioutbox", "codes"),
            ("second", "default"),
        ]
    stored = await Admin(empty_dsn).subscriptions()
    assert [(each.name, each.topics, each.retention) for each in stored] == [
        ("audit", ("audit.*",), None),
        ("codes", ("codes",), 3600),
    ]
    assert len(await Admin(empty_dsn, schema="second").subscriptions()) == 1


async def test_it_publishes_nothing_and_closes_the_factory(app, cli):
    (record,) = await app.write(Record("t", 1))
    outcome = await cli("migrate", "tests.cli.factories:named_outboxes")
    assert outcome.code == 0
    assert outcome.out.count("The subscription 'default' is stored.") == 2
    assert "broker closed" in outcome.out
    assert await app.status(record) is Status.PENDING


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([FACTORY, "--sql"], "--sql cannot store"),
        ([FACTORY, "--schema", "other"], "--schema does not apply"),
        ([FACTORY, "-d", "postgresql:///other"], "--database does not apply"),
        (["tests.cli.factories:no_outboxes"], "gave no outbox"),
        (["other"], "is no factory"),
    ],
)
async def test_a_mistake_is_named_and_stores_nothing(app, cli, arguments, words):
    outcome = await cli("migrate", *arguments)
    assert outcome.code == 2
    assert words in outcome.err
    assert await app.admin.subscriptions() == []
