"""What surely became of a record, and what may have."""

from tests.system.history import HOUR, Answer


def withdrawals(history, write):
    """The cancels and replaces that may have met this write of the id, and said True."""
    return [
        step
        for step in history.steps_of(write.id)
        if step.verb != "write"
        and step is not write
        and step.took_effect
        and (
            step.follows(write)
            if step.transaction is write.transaction
            else step.span.ended > write.commit.began
        )
    ]


def may_be_due(write):
    delay = write.record.deliver_at
    return delay is None or delay.total_seconds() < HOUR


def may_expire(write):
    lifetime = write.record.expires_at
    return lifetime is not None and lifetime.total_seconds() < HOUR


def may_have_ended_unsent(history, write, subscription=None):
    return bool(
        may_expire(write)
        or withdrawals(history, write)
        or history.changes_to(write, "erase")
        or history.changes_to(write, "skip", subscription)
    )


def may_have_given_up(history, write, subscription):
    if subscription.give_up_after is None:
        return False
    answers = {publish.answer for publish in history.publishes_of(write, subscription)}
    return subscription.give_up_after < HOUR or Answer.REJECTED in answers


def operator_may_have_pruned(history, write, by):
    """A prune that forgets no whole record can still shorten a subscription's history."""
    return any(
        operation.verb == "prune"
        and operation.span.began < by
        and write.transaction.began < operation.span.ended - operation.filters["retention"]
        for operation in history.operations
    )


def keeps_long(history, subscription):
    """Left out, a retention is taken from the other subscriptions."""
    given = {each.retention for each in history.subscriptions}
    return subscription.retention == HOUR or given <= {"stored", HOUR}


def may_be_pruned(history, write, by):
    if operator_may_have_pruned(history, write, by):
        return True
    if all(keeps_long(history, each) for each in history.subscriptions):
        return False
    return not any(
        publish.is_final and keeps_long(history, publish.subscription)
        for publish in history.publishes_of(write)
    )
