"""The `aioutbox` command."""

import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        from aioutbox._cli.app import run_command
    except ModuleNotFoundError as error:
        print(f"The aioutbox command needs {error.name}: install aioutbox[cli].", file=sys.stderr)
        return 1
    return run_command(sys.argv[1:] if arguments is None else arguments)
