"""The validated options that a relay runs with. Durations are in seconds."""

from dataclasses import dataclass

from aioutbox._broker import Broker, RoutingBroker
from aioutbox._retry import RetryPolicy
from aioutbox._topics import DEFAULT_SUBSCRIPTION

DEFAULT_PUBLISH_TIMEOUT = 2.0
"""The seconds that a publish gets at first, if neither the outbox nor the broker names a timeout.
"""
RATE_BURST = 0.05
"""Under a rate limit, a claim may take one record and this many seconds' worth more."""
GRACE = 0.25
"""A row that waits for its key is not parked until it is this old."""


@dataclass(frozen=True, slots=True)
class Settings:
    broker: Broker | RoutingBroker
    retry: RetryPolicy
    tick: float
    publish_timeout: float | None
    """None leaves it to the broker, or else starts at `DEFAULT_PUBLISH_TIMEOUT` and grows."""
    rate_limit: float | None
    batch_size: int
    concurrency: int
    lease: float
    stop_timeout: float
    retention: float | None
    """Seconds, infinite to keep all, or None to go by what is stored."""
    subscription: str = DEFAULT_SUBSCRIPTION
    topics: tuple[str, ...] | None = None
    """The patterns that this relay serves. None is all that the subscription has."""
    needs_own_subscription: bool = False
    """The broker can take only `topics`, so it must not join a subscription of every topic."""
    give_up_after: float | None = None
    tenant_rate_limit: float | None = None

    @property
    def upkeep_interval(self) -> float:
        """The tick, within bounds that suit heartbeats."""
        return min(max(self.tick, 1.0), 15.0)
