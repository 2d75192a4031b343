"""What `Admin` tells of a record afterwards, and sending again what was given up."""

from collections import Counter
from math import inf

from tests.system.checks import fates
from tests.system.history import Answer

KEPT_FAILURES = 21


def _kept(history):
    """Each write that is surely the one stored under its id, with what is stored."""
    for write in history.writes:
        stored = history.stored[write.id]
        rivals = [step for step in history.steps_of(write.id) if step.record and step.took_effect]
        if stored is not None and rivals == [write]:
            yield write, stored


def _forgets_nothing(history, write, subscription):
    return (
        not subscription.removed
        and fates.keeps_long(history, subscription)
        and not fates.operator_may_have_pruned(history, write, inf)
    )


def histories_invent_nothing(history):
    for write, stored in _kept(history):
        happened = Counter()
        for publish in history.publishes_of(write):
            name = publish.subscription.name
            happened[name, "delivered", None] += publish.answer is Answer.ACKNOWLEDGED
            happened.update(
                (name, how, publish.call) for how in ("failed", "throttled", "discarded")
            )
        listed = Counter(
            (entry.subscription, entry.outcome, entry.code)
            for entry in stored.history
            if entry.code is not None or entry.outcome == "delivered"
        )
        for entry in listed - happened:
            yield f"The history of {write} lists {entry}, which did not happen."
        if stored.erased and any(entry.error or entry.code for entry in stored.history):
            yield f"{write} is erased, but its history has an error or a code."


def histories_list_each_failure(history):
    for write, stored in _kept(history):
        listed = {(entry.subscription, entry.outcome, entry.code) for entry in stored.history}
        for publish in history.publishes_of(write):
            to = publish.subscription
            if (
                publish.listed_as
                and (to.name, publish.listed_as, publish.call) not in listed
                and not (stored.erased or to.faults or to.abrupt_stops)
                and len(history.publishes_of(write, to)) <= KEPT_FAILURES
                and _forgets_nothing(history, write, to)
            ):
                yield f"The history of {write} lacks that call {publish.call} {publish.listed_as}."


def what_was_given_up_is_sent_again(history):
    for write, stored in _kept(history):
        for subscription, requeue, seen in history.resends:
            if (
                seen.get(write.id) == stored.replay
                and subscription.surely_took(write.record.topic, requeue.began, requeue.ended)
                and not (stored.erased or fates.may_expire(write))
                and not fates.withdrawals(history, write)
                and _forgets_nothing(history, write, subscription)
            ):
                yield f"{subscription.name} gave {write} up, and a requeue left it out."
