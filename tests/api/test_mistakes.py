"""Mistakes that are refused when an object is built, with the remedy."""

import pytest
from sqlalchemy import make_url

from aioutbox import (
    BatchBroker,
    ConfigurationError,
    Inbox,
    Outbox,
    SyncInbox,
    SyncWriter,
    Writer,
)
from aioutbox.testing import MemoryBroker

URL = "postgresql://app:hunter2@db/shop"


@pytest.mark.parametrize("kind", [Writer, SyncWriter, Inbox, SyncInbox])
@pytest.mark.parametrize(
    "database",
    [URL, URL + "?application_name=" + "x" * 60, "host=db password=hunter2", make_url(URL)],
    ids=["url", "long url", "keywords", "engine.url"],
)
def test_a_database_is_not_taken_for_a_schemas_name(kind, database):
    with pytest.raises(ConfigurationError, match="pass your connection to each call") as refusal:
        kind(database)
    assert "hunter2" not in str(refusal.value)


def test_a_mapping_of_topics_is_refused_with_the_remedy():
    with pytest.raises(ConfigurationError, match=r"Pass its keys, as list\(mapping\)"):
        Outbox(MemoryBroker(), URL, topics={"orders.*": print})


def test_a_batch_broker_inherits_no_method_that_would_acknowledge_everything():
    class Forgetful(MemoryBroker, BatchBroker):
        pass

    with pytest.raises(TypeError, match="publish_many"):
        Forgetful()
