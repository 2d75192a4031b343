"""`aioutbox dashboard`."""

import asyncio
from typing import Annotated

from aioutbox._cli.logs import LogFormat, start_logging
from aioutbox._cli.options import LOOPBACK, LogFormatOption, Target, from_variable
from aioutbox._cli.signals import run_until_signalled


def dashboard(
    target: Target,
    # These do not share `run`'s variables. In a relay's container, that port is taken and public.
    port: Annotated[
        int,
        from_variable("DASHBOARD_PORT", "The port to listen on. 0 picks a free one.", metavar="N"),
    ] = 0,
    host: Annotated[
        str, from_variable("DASHBOARD_HOST", "The address to listen on.", metavar="ADDRESS")
    ] = LOOPBACK,
    read_only: Annotated[
        bool,
        from_variable(
            "DASHBOARD_READ_ONLY",
            "Show no buttons, and allow no changes.",
            "--read-only",
            metavar="",
        ),
    ] = False,
    log_format: LogFormatOption = LogFormat.TEXT,
) -> None:
    """Serve the dashboard, and print a link that lets one browser in.

    The link works once, and that browser stays signed in until the command ends. The server speaks
    plain HTTP, so reach it on another machine through `ssh -L` or `kubectl port-forward`.
    """
    from aioutbox.dashboard import serve

    def announce(url: str) -> None:
        target.answer({"url": url}, "Open this link. It works once; Ctrl-C stops the server.", url)

    async def work() -> None:
        async with admin:
            await serve(admin, host=host, port=port, read_only=read_only, on_ready=announce)

    start_logging(log_format)
    admin = target.admin()
    asyncio.run(admin.relays())  # A wrong URL or schema is reported here, not in the browser.
    run_until_signalled(work())
