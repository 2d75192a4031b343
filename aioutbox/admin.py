"""`Admin`, and the types of its arguments and results."""

from aioutbox._admin import Admin
from aioutbox._admin.erasing import EraseIncompleteError
from aioutbox._admin.filters import Filters
from aioutbox._admin.health import (
    BlockedKey,
    Pause,
    Problem,
    Stats,
    SubscriptionStats,
    TenantStats,
    TopicStats,
)
from aioutbox._admin.matches import Matches
from aioutbox._admin.results import (
    DeliveryInfo,
    Explanation,
    FailureGroup,
    HistoryEntry,
    Outcome,
    Page,
    Reason,
    RecordInfo,
    RelayInfo,
    StoredRecord,
    Throughput,
)
from aioutbox._admin.subscriptions import SubscriptionInfo
from aioutbox._public import adopt_exports

__all__ = [
    "Admin",
    "BlockedKey",
    "DeliveryInfo",
    "EraseIncompleteError",
    "Explanation",
    "FailureGroup",
    "Filters",
    "HistoryEntry",
    "Matches",
    "Outcome",
    "Page",
    "Pause",
    "Problem",
    "Reason",
    "RecordInfo",
    "RelayInfo",
    "Stats",
    "StoredRecord",
    "SubscriptionInfo",
    "SubscriptionStats",
    "TenantStats",
    "Throughput",
    "TopicStats",
]
adopt_exports(__name__)
