"""Where in the application's code an error was raised. A traceback could show too much."""

import sys
from itertools import islice
from traceback import walk_tb

from aioutbox._errors import first_leaf
from aioutbox._redact import printable

# An error that is raised again and again has an ever longer traceback.
_MOST_FRAMES = 100
_ADAPTERS = "aioutbox.brokers."
_ROUTER = "aioutbox.brokers._router"


def place_of(error: BaseException) -> str:
    """Return text such as " (shop/mail.py, line 7)", or "" if no frame is the application's."""
    frames = [
        (str(frame.f_globals.get("__name__")), frame.f_code.co_filename, line)
        for frame, line in islice(walk_tb(first_leaf(error).__traceback__), _MOST_FRAMES)
    ]
    foreign = [
        (package, file, line)
        for module, file, line in frames
        if (package := module.partition(".")[0]) != "aioutbox"
        and package not in sys.stdlib_module_names
        and not file.startswith("<")
    ]
    own = [(file, line) for _, file, line in foreign if "-packages" not in file]
    # The application may itself be installed in site-packages. Then we take the first package that
    # we called for the application. That does not hold for an adapter, which calls its client.
    if not own and not any(name.startswith(_ADAPTERS) and name != _ROUTER for name, *_ in frames):
        own = [(file, line) for package, file, line in foreign if package == foreign[0][0]]
    return printable(" ({}, line {})".format(*own[-1])) if own else ""
