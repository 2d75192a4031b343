"""Promise 3: a key's records are published in the order written."""

from collections import defaultdict
from dataclasses import dataclass

from tests.system.checks.sending import sent
from tests.system.history import Span, Step


@dataclass
class Sending:
    """A record, or one replay of it, on its way to one subscription."""

    write: Step
    replay: int
    publishes: list
    joined: Span
    """When it took its place at its key's tail."""

    def precedes(self, other):
        if self.replay or other.replay:
            return self.joined.ended < other.joined.began
        return other.write.follows(self.write)

    def __str__(self):
        return f"replay {self.replay} of {self.write}" if self.replay else str(self.write)


def keys_keep_their_order(history):
    for (subscription, _), sendings in _by_key(history).items():
        for first, second in _suspect_pairs(sendings):
            if (
                first.precedes(second)
                and _overtook(second, first)
                and not _may_have_come_late(history, subscription, first, second)
            ):
                yield f"{subscription.name} got {second} before it had acknowledged {first}."


def _suspect_pairs(sendings):
    """A busy key has too many pairs to judge. Most were published in the order of their writes."""
    places = [(each, each.replay, each.write.place, each.publishes[0].span) for each in sendings]
    for first in sendings:
        ended = max(publish.span.ended for publish in first.publishes)
        for second, replay, place, span in places:
            if span.began <= ended and (place > first.write.place or replay or first.replay):
                yield first, second


def _by_key(history):
    publishes, by_key = defaultdict(list), defaultdict(list)
    for publish, write in sent(history):
        if write.record.key is not None:
            publishes[publish.subscription, write, publish.record.replay].append(publish)
    for (subscription, write, replay), its in publishes.items():
        joined = Span(write.span.began, write.commit.ended)
        if replay and (requeues := history.changes_to(write, "requeue")):
            spans = [requeue.span for requeue in requeues]
            joined = Span(min(span.began for span in spans), max(span.ended for span in spans))
        by_key[subscription, write.record.key].append(Sending(write, replay, its, joined))
    return by_key


def _overtook(second, first):
    """A broker that keeps order may get both in one call. Otherwise the first must be over."""
    # Only first arrivals have an order: a repeat may follow later records.
    last = next((each for each in first.publishes if each.is_final), first.publishes[-1])
    over = last.span.ended if last.is_final else last.span.began
    for publish in second.publishes:
        beside = next((each for each in first.publishes if each.span is publish.span), None)
        if beside.place > publish.place if beside else publish.span.began < over:
            return True
    return False


def _may_have_come_late(history, subscription, first, second):
    """A subscription that gains older records may already have claimed newer ones of their key."""
    write, topic = first.write, first.write.record.topic
    if not first.replay and subscription.surely_took(
        topic, write.transaction.began, write.span.ended
    ):
        return False
    if _may_have_been_shared_late(history, write, second):
        return True
    gains = [gained for gained, _ in subscription.terms(topic)]
    gains += [change.span for change in subscription.changes if change.since is not None]
    return any(
        second.joined.began < gain.ended
        and subscription.may_have_taken(second.write.record.topic, 0, gain.began)
        for gain in gains
    )


def _may_have_been_shared_late(history, write, second):
    """Nobody can know that a record is to be shared until the unrouted one before it commits."""
    topic = write.record.topic
    return any(
        other.record.topic == topic
        and other.span.began < write.span.ended
        and other.commit.ended > second.joined.began
        and other.transaction is not write.transaction
        and not any(
            each.surely_took(topic, other.transaction.began, other.span.ended)
            for each in history.subscriptions
        )
        for other in history.writes
    )
