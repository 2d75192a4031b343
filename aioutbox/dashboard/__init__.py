"""A web page that shows what is stuck and why, and fixes it. Needs the extra `dashboard`."""

try:
    from aioutbox.dashboard._app import Dashboard
    from aioutbox.dashboard._server import serve
except ModuleNotFoundError as error:
    raise ImportError(f"{error}: install aioutbox[dashboard].", name=error.name) from error

__all__ = ["Dashboard", "serve"]
