"""The log of a command that keeps running. It goes to standard error."""

import logging
from enum import StrEnum

from pythonjsonlogger.json import JsonFormatter

from aioutbox._cli import output

logger = logging.getLogger("aioutbox")


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def start_logging(form: LogFormat, *, debug: bool = False) -> None:
    handler = logging.StreamHandler()
    if form is LogFormat.JSON:
        names = {"levelname": "level", "name": "logger"}
        handler.setFormatter(
            JsonFormatter("%(levelname)s %(name)s %(message)s", rename_fields=names, timestamp=True)
        )
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(name)s: %(message)s", handlers=[handler]
    )
    logging.captureWarnings(form is LogFormat.JSON)
    logger.setLevel(logging.DEBUG if debug else logging.INFO)


def report_fatal(message: str) -> None:
    """Say why the process ends. If the log is JSON, a collector would drop a plain line."""
    if any(isinstance(handler.formatter, JsonFormatter) for handler in logging.root.handlers):
        logger.critical("%s", message)
    else:
        output.complain(message)
