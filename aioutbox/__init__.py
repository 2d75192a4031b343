"""A transactional outbox for asyncio and PostgreSQL."""

from aioutbox._broker import Broker, Delivery, RoutingBroker
from aioutbox._errors import (
    ConfigurationError,
    DatabaseUnavailableError,
    InvalidRecordError,
    NoRouteError,
    NoTransactionError,
    OutboxError,
    PermanentError,
    SchemaError,
    TransientError,
)
from aioutbox._record import Record, Status

__all__ = [
    "Broker",
    "ConfigurationError",
    "DatabaseUnavailableError",
    "Delivery",
    "InvalidRecordError",
    "NoRouteError",
    "NoTransactionError",
    "OutboxError",
    "PermanentError",
    "Record",
    "RoutingBroker",
    "SchemaError",
    "Status",
    "TransientError",
]
