"""A transactional outbox for asyncio and PostgreSQL."""

from aioutbox._broker import BatchBroker, Broker, Delivery, RoutingBroker
from aioutbox._drivers.shapes import AsyncConnectionLike, SyncConnectionLike
from aioutbox._errors import (
    ConfigurationError,
    DatabaseUnavailableError,
    Discard,
    InvalidRecordError,
    NoRouteError,
    NoTransactionError,
    OutboxError,
    PermanentError,
    SchemaError,
    ThrottledError,
    TransientError,
)
from aioutbox._handlers import Handlers
from aioutbox._ids import record_id
from aioutbox._inbox import Inbox, SyncInbox
from aioutbox._outbox import DEFAULT_ITERATION_RATE, Outbox
from aioutbox._public import adopt_exports
from aioutbox._record import Record, Status
from aioutbox._relay.service import Health
from aioutbox._relay.settings import DEFAULT_PUBLISH_TIMEOUT
from aioutbox._retry import RetryPolicy, retry
from aioutbox._store.migrate import migration_sql
from aioutbox._transient import is_transient
from aioutbox._writer import SyncWriter, Writer
from aioutbox.admin import Admin

__all__ = [
    "DEFAULT_ITERATION_RATE",
    "DEFAULT_PUBLISH_TIMEOUT",
    "Admin",
    "AsyncConnectionLike",
    "BatchBroker",
    "Broker",
    "ConfigurationError",
    "DatabaseUnavailableError",
    "Delivery",
    "Discard",
    "Handlers",
    "Health",
    "Inbox",
    "InvalidRecordError",
    "NoRouteError",
    "NoTransactionError",
    "Outbox",
    "OutboxError",
    "PermanentError",
    "Record",
    "RetryPolicy",
    "RoutingBroker",
    "SchemaError",
    "Status",
    "SyncConnectionLike",
    "SyncInbox",
    "SyncWriter",
    "ThrottledError",
    "TransientError",
    "Writer",
    "is_transient",
    "migration_sql",
    "record_id",
    "retry",
]
adopt_exports(__name__)
