import re

from aioutbox import PermanentError, Record


async def test_ages_and_filters_go_by_the_databases_clock(app, cli, wrong_clock):
    async def refuse(_):
        raise PermanentError("no")

    app.broker.script = refuse
    (record,) = await app.write(Record("t", 1))
    async with app.outbox() as outbox:
        await outbox.drain()
        for command in (["list", "--since", "1h"], ["show", record.id], ["errors"], ["stats"]):
            ages = re.findall(r"(\S+)\s+ago", (await cli(*command)).out)
            assert ages, command
            assert all(re.fullmatch(r"\(?[\d.]+s", age) for age in ages), (command, ages)
    assert (await cli("skip", "--until", "1h", "--yes", "--json")).json() == {"changed": 0}
    assert (await cli("skip", "--since", "1h", "--yes", "--json")).json() == {"changed": 1}
