"""Promises 1, 2 and 5: each subscription gets every record that is meant for it."""

from math import inf

from tests.system.checks import fates


def every_record_arrives(history):
    writes = history.writes
    unrouted = [write for write in writes if _waited_unrouted(history, write)]
    for subscription in history.subscriptions:
        for write in writes:
            if any(publish.is_final for publish in history.publishes_of(write, subscription)):
                continue
            if not fates.may_be_due(write) or _is_excused(history, write, subscription):
                continue
            if _was_subscribed(write, subscription):
                yield f"{subscription.name} never got {write}, though it took that topic."
            elif _asked_for_history(history, write, subscription):
                yield f"{subscription.name} never got {write} with its history."
            elif oldest := _shared_from(history, unrouted, write, subscription):
                yield f"{subscription.name} never got {write}, though {oldest} was unrouted."


def every_replay_arrives(history):
    for write in history.writes:
        for replay in history.changes_to(write, "requeue"):
            name = replay.filters.get("subscription")
            if not (replay.id and name and replay.filters.get("status") == "done"):
                continue
            named = [each for each in history.subscriptions if each.name == name]
            if len(named) > 1 or _is_excused(history, write, named[0]):
                continue
            if sum(step.took_effect for step in history.steps_of(write.id)) == 1 and not any(
                publish.is_final
                and publish.record.replay
                and publish.span.began > replay.span.began
                for publish in history.publishes_of(write, named[0])
            ):
                yield f"{name} never got the replay of {write}."


def _is_excused(history, write, subscription):
    return (
        subscription.removed
        or fates.may_have_ended_unsent(history, write, subscription)
        or fates.may_have_given_up(history, write, subscription)
    )


def _was_subscribed(write, subscription):
    return subscription.surely_took(write.record.topic, write.transaction.began, write.span.ended)


def _asked_for_history(history, write, subscription):
    return any(
        change.since is not None
        and change.since < write.transaction.began
        and subscription.surely_took(
            write.record.topic, change.span.ended, max(change.span.ended, write.span.ended)
        )
        and write.record.topic in change.topics
        and fates.keeps_long(history, subscription)
        and not fates.may_be_pruned(history, write, change.span.ended)
        for change in subscription.changes
    )


def _waited_unrouted(history, write):
    return not fates.may_have_ended_unsent(history, write) and not any(
        each.may_have_taken(write.record.topic, write.transaction.began, write.span.ended)
        for each in history.subscriptions
    )


def _shared_from(history, unrouted, write, subscription):
    """The unrouted record from which on the subscription gets all of this record's topic."""
    topic = write.record.topic
    terms = list(subscription.terms(topic))
    if len(terms) != 1 or terms[0][1].began < inf:
        return None
    for oldest in unrouted:
        if oldest.record.topic == topic and (write is oldest or write.follows(oldest)):
            takers = [each for each in history.subscriptions if any(each.terms(topic))]
            if takers == [subscription] or not fates.operator_may_have_pruned(history, oldest, inf):
                return oldest
    return None
