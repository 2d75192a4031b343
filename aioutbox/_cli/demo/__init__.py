"""`aioutbox demo`: a shop, an outage, and a count of what reached the broker."""

from aioutbox._cli.demo.command import demo

__all__ = ["demo"]
