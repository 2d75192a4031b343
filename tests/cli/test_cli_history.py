"""A record's history, and sending it again, from the command line."""

import re
import shlex

from aioutbox import Record, RetryPolicy, TransientError
from aioutbox.events import Expired
from tests.life.steps import cancel
from tests.support.harness import raising


async def test_a_record_that_was_given_up_is_shown_and_sent_again(app, cli):
    app.broker.script = raising(TransientError("[bold]\x1b", code=503))
    async with app.outbox(subscription="hooks", give_up_after=0.5, retry=RetryPolicy(delay=60)):
        (record,) = await app.write(Record("t", 0, tenant="acme"))
        await app.events.seen(Expired)

    shown = (await cli("show", record.id)).out
    assert re.search(r"hooks +failed +503 +TransientError:", shown)
    assert re.search(r"hooks +expired", shown)
    assert "\x1b" not in shown
    history = (await cli("show", record.id, "--json")).json()["history"]
    assert [(one["outcome"], one["code"]) for one in history] == [
        ("failed", 503),
        ("expired", None),
    ]

    assert "pass --outcome expired" in (await cli("requeue", "--tenant", "acme")).err
    for verb in ("requeue", "erase"):
        refused = await cli(verb, record.id, "--tenant", "other", "--yes")
        assert (refused.code, "left out by the filters" in refused.err) == (1, True)
    resent = await cli("requeue", "--tenant", "acme", "--outcome", "expired", "--yes", "--json")
    assert resent.json() == {"changed": 1}


async def test_the_command_that_why_advises_sends_a_cancelled_record(app, cli):
    await app.outbox(subscription="hooks").prepare()
    (record,) = await app.write(Record("t", 0))
    await cancel(app, record)
    advised = re.search(r"`aioutbox (.*)`", (await app.admin.why(record.id)).next_step)[1]
    assert (await cli(*shlex.split(advised), "--json")).json() == {"changed": 1}
