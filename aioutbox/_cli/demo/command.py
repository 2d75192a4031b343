"""Starts the demo's database, broker and relay, and removes them again."""

import asyncio
import shlex
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from tempfile import NamedTemporaryFile
from typing import Annotated
from urllib.parse import urlsplit

import asyncpg
import typer

from aioutbox._cli.demo.destination import open_destination
from aioutbox._cli.demo.screen import Screen
from aioutbox._cli.demo.story import Story
from aioutbox._cli.demo.tally import Tally
from aioutbox._cli.options import JsonOption, flag, option
from aioutbox._cli.signals import run_until_signalled
from aioutbox.testing import ThrowawayPostgres

_NEXT = "Next: `aioutbox demo --dashboard`, or `--broker nats://...` with the nats extra."


def demo(
    context: typer.Context,
    broker: Annotated[
        str | None, option("Publish to this real broker, not to one in memory.", "URL")
    ] = None,
    dashboard: Annotated[
        bool,
        flag(
            "Afterwards, serve the dashboard with outages and a bad order to find.", "--dashboard"
        ),
    ] = False,
    seconds: Annotated[
        int, typer.Option(min=1, max=600, metavar="N", help="Place orders for this many seconds.")
    ] = 10,
    as_json: JsonOption = False,
) -> None:
    """Watch orders survive a bulk import and a broker outage, on a throwaway PostgreSQL.

    At the end, the demo compares its orders with what the broker received. It exits with 1 if an
    order was lost, out of order, or delivered despite its rollback. It never uses `DATABASE_URL`,
    and Ctrl-C removes everything.

    `--broker` needs the extra of that broker's adapter. On NATS, RabbitMQ and Redis, the demo makes
    a stream or queue named `aioutbox.demo.*`, reads it back and removes it. On other brokers, it
    publishes to `aioutbox.demo` and counts the acknowledgements. The import, the outage and the
    orders placed for `--dashboard` never reach the broker.
    """
    as_json = as_json or context.find_root().params["as_json"]
    screen = Screen(as_json)
    tallies: list[Tally] = []

    async def perform() -> None:
        async with AsyncExitStack() as stack:
            destination = await stack.enter_async_context(open_destination(broker))
            screen.tell("Starting a throwaway PostgreSQL. It is removed at the end.")
            dsn = stack.enter_context(ThrowawayPostgres()).dsn
            pool = await asyncpg.create_pool(dsn, min_size=0, ssl=False)
            stack.callback(pool.terminate)
            story = Story(pool, destination, screen)
            await stack.enter_async_context(story.outbox)
            tallies.append(await story.play(seconds))
            if dashboard:
                await _show_dashboard(story, screen, stack.enter_context(_without_password(dsn)))
            elif tallies[0].ok and not as_json:
                screen.say(_NEXT, "dim")

    if dashboard:
        import aioutbox.dashboard  # noqa: F401 (a missing extra is reported before the wait)
    run_until_signalled(perform())
    if not tallies:
        screen.say("Stopped. The database is removed.")
        raise KeyboardInterrupt
    if not tallies[0].ok:
        raise typer.Exit(1)


async def _show_dashboard(story: Story, screen: Screen, dsn: str) -> None:
    from aioutbox.dashboard import serve

    def announce(url: str) -> None:
        screen.say()
        screen.say("The shop reopens, with outages and a bad order for you to find and skip.")
        screen.say(f"Dashboard: {url}", "bold")
        screen.say(f"Or, in another terminal: export DATABASE_URL={shlex.quote(dsn)}", "dim")
        screen.say("and try `aioutbox stats`. Ctrl-C ends the demo.", "dim")

    async with asyncio.TaskGroup() as group:
        group.create_task(story.encore())
        await serve(story.outbox.admin, on_ready=announce)


@contextmanager
def _without_password(dsn: str) -> Iterator[str]:
    """A URL that may be printed: its password is in a file that only this user can read."""
    url = urlsplit(dsn)
    with NamedTemporaryFile("w", prefix="aioutbox-demo-") as passfile:
        print(f"*:*:*:*:{url.password}", file=passfile, flush=True)
        yield f"{dsn.replace(f':{url.password}@', '@')}?passfile={passfile.name}"
