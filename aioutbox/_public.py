"""Makes a public name report the module that users import it from."""

import inspect
import sys


def adopt_exports(module_name: str) -> None:
    """Tracebacks, `repr` and `help` would otherwise lead users to private modules."""
    module = sys.modules[module_name]
    for name in module.__all__:
        value = getattr(module, name)
        if (inspect.isclass(value) or inspect.isfunction(value)) and "._" in value.__module__:
            value.__module__ = module_name
