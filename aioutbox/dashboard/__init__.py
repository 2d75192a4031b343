"""A web page that shows what is stuck and why, and fixes it. Needs the extra `dashboard`."""

from aioutbox._extras import needs_extra
from aioutbox._public import adopt_exports

with needs_extra("dashboard"):
    from aioutbox.dashboard._app import Dashboard
    from aioutbox.dashboard._server import serve

__all__ = ["Dashboard", "serve"]
adopt_exports(__name__)
