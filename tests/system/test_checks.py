"""A check that excuses too much would pass for ever. So each is shown a breach here."""

from datetime import timedelta
from itertools import count
from types import SimpleNamespace

import pytest

from aioutbox import Delivery, Record
from tests.system import checks
from tests.system.checks import arrival, cost, memory, order, progress, sending, telling
from tests.system.history import (
    HOUR,
    Answer,
    Change,
    History,
    Limits,
    Operation,
    Pause,
    Publish,
    Reading,
    Round,
    Span,
    Step,
    Subscription,
    Transaction,
)


class Story:
    """A history in which one thing happens after another, a second apart."""

    def __init__(self):
        self.history = History()
        self.history.limits = Limits(calls=64)
        self.clock = count()
        self.mail = self.subscribe("mail", "t")

    def span(self):
        return Span(next(self.clock), next(self.clock))

    def subscribe(self, name, topic, since=None):
        change = Change(self.span(), frozenset([topic]), since)
        self.history.subscriptions.append(Subscription(name, HOUR, None, [change]))
        return self.history.subscriptions[-1]

    def step(self, verb, id, record=None, answer=True):
        transaction = Transaction("read_committed", next(self.clock))
        self.history.add_step(Step(verb, id, transaction, self.span(), answer, record))
        transaction.commit = self.span()

    def write(self, topic="t", **fields):
        record = Record(topic, f"r{len(self.history.steps)}", **fields)
        self.step("write", record.id, record)
        self.history.stored[record.id] = SimpleNamespace(
            erased=False, payload=record.payload, replay=0, history=[]
        )
        return record

    def operate(self, verb, record, **filters):
        self.history.operations.append(Operation(verb, record.id, filters, self.span(), 1))

    def publish(self, record, to=None, payload=None, replay=0):
        delivery = Delivery(record.id, record.key, {}, record.content_type, None, 1, replay)
        sent = (record.topic, record.payload if payload is None else payload, delivery)
        self.history.add_publish(
            Publish(to or self.mail, *sent, self.span(), 0, Answer.ACKNOWLEDGED)
        )
        return record

    def claim(self, times=1, hindered=()):
        for _ in range(times):
            self.history.rounds.append(Round(self.span(), {None: list(hindered)}))

    def claim_and_publish(self, records):
        self.claim()
        for record in records:
            self.publish(record)
        self.history.rounds[-1].span.ended = next(self.clock)

    def hang(self, topic):
        self.publish(self.write(topic))
        call = self.history.publishes[-1]
        call.is_hindered, call.answer = True, Answer.NOT_ACKNOWLEDGED
        return call


def lose(story):
    story.write()


def leave_out_of_history(story):
    story.publish(story.write())
    story.subscribe("search", "t", since=0)


def give_unrouted_to_one(story):
    record = story.write("new")
    story.publish(record, story.subscribe("search", "new"))
    story.subscribe("audit", "new")


def lose_replay(story):
    story.operate("requeue", story.publish(story.write()), status="done", subscription="mail")


def send_empty(story):
    story.publish(story.write(), payload=b"")


def send_other_topic(story):
    story.publish(story.write("other"))


def send_cancelled(story):
    story.step("cancel", (record := story.write()).id)
    story.publish(record)


def resend_cancelled(story):
    story.step("cancel", (record := story.write()).id)
    story.operate("requeue", record, subscription="mail")
    story.publish(record, replay=1)


def send_erased(story):
    story.operate("erase", record := story.write())
    story.publish(record)


def send_early(story):
    story.publish(story.write(deliver_at=timedelta(seconds=60)))


def send_expired(story):
    story.publish(story.write(expires_at=timedelta(seconds=1)))


def send_paused(story):
    story.history.pauses.append(Pause(None, {"topic": "t"}, Span(0)))
    story.publish(story.write())


def send_twice(story):
    story.publish(story.publish(story.write()))


def send_again_after_a_stop(story):
    record = story.publish(story.write())
    story.mail.abrupt_stops.append(story.span())
    story.publish(record)


def replay_unasked(story):
    story.publish(story.publish(story.write()), replay=1)


def overtake(story):
    first = story.write(key="k")
    story.publish(story.write(key="k"))
    story.publish(first)


def forget_id(story):
    story.write(id=story.write().id)


def prune_early(story):
    story.history.stored[story.publish(story.write()).id] = None


def refuse_cancel(story):
    story.step("cancel", story.write(deliver_at=timedelta(seconds=HOUR)).id, answer=False)


def invent_a_success(story):
    entry = SimpleNamespace(subscription="mail", outcome="delivered", code=None)
    story.history.stored[story.write().id].history.append(entry)


def leave_out_a_failure(story):
    story.publish(story.write())
    story.history.publishes[-1].listed_as = "failed"


def leave_given_up(story):
    seen = {story.write().id: 0}
    story.history.resends.append((story.mail, story.span(), seen))


def stall(story, hindered=()):
    record = story.write()
    story.claim(2 * progress.PATIENCE, hindered)
    story.publish(record)


def stall_beside_a_hang(story):
    story.publish(story.write())
    stall(story, [story.hang("other")])


def trickle(story, in_a_round=2):
    records = [story.write() for _ in range(200)]
    for first in range(0, len(records), in_a_round):
        story.claim_and_publish(records[first : first + in_a_round])


def starve(story, topics=1):
    story.write()
    for turn in range(2 * progress.PATIENCE):
        story.claim_and_publish([story.write(f"other {turn % topics}")])


def starve_under_a_rate_limit(story):
    story.history.limits.rate = 0.01
    starve(story)


def read_history_again(story, statements=2):
    story.history.readings += [[Reading(20, 2, 400)], [Reading(20, statements, 2000)]]


FOUND_BY = {
    lose: arrival.every_record_arrives,
    leave_out_of_history: arrival.every_record_arrives,
    give_unrouted_to_one: arrival.every_record_arrives,
    lose_replay: arrival.every_replay_arrives,
    send_empty: sending.only_what_was_committed,
    send_other_topic: sending.only_to_its_subscriptions,
    send_cancelled: sending.never_after_a_cancel,
    resend_cancelled: sending.never_after_a_cancel,
    send_erased: sending.never_after_an_erase,
    send_early: sending.only_in_its_time,
    send_expired: sending.only_in_its_time,
    send_paused: sending.not_while_paused,
    send_twice: sending.no_repeat_without_a_fault,
    send_again_after_a_stop: sending.no_repeat_without_a_fault,
    replay_unasked: sending.no_replay_unasked,
    overtake: order.keys_keep_their_order,
    forget_id: memory.ids_are_remembered,
    prune_early: memory.records_are_kept_whole_or_erased,
    refuse_cancel: memory.what_waits_can_be_cancelled,
    invent_a_success: telling.histories_invent_nothing,
    leave_out_a_failure: telling.histories_list_each_failure,
    leave_given_up: telling.what_was_given_up_is_sent_again,
    stall: progress.healthy_records_go_on,
    stall_beside_a_hang: progress.healthy_records_go_on,
    trickle: progress.healthy_records_go_on,
    starve: progress.healthy_records_go_on,
    starve_under_a_rate_limit: progress.healthy_records_go_on,
    read_history_again: cost.history_costs_nothing,
}


@pytest.mark.parametrize("breach", FOUND_BY)
def test_a_breach_is_found(breach):
    breach(story := Story())
    assert len(checks.breaches(story.history, [FOUND_BY[breach]])) == 1


def test_every_check_is_shown_a_breach():
    assert set(FOUND_BY.values()) == {*checks.ALWAYS, *checks.EVENTUALLY, *checks.UNDER_LOAD}


def wait_for_a_key(story):
    story.history.pauses.append(Pause(None, {"topic": "other"}, Span(0)))
    story.write("other", key="k")
    story.write(key="k")
    story.claim(2 * progress.PATIENCE)


def wait_for_a_rate_limit(story):
    story.history.limits.rate = 0.001
    story.claim_and_publish([story.write()])
    stall(story)


NO_BREACHES = {
    "its own backlog": lambda story: trickle(story, progress.OWED_IN_A_ROUND),
    "one turn for each other flow": lambda story: starve(story, topics=1000),
    "untried beside a hang": lambda story: stall(story, [story.hang("other")]),
    "a held key": wait_for_a_key,
    "a rate limit": wait_for_a_rate_limit,
    "more claims for the same records": lambda story: read_history_again(story, statements=20),
}


@pytest.mark.parametrize("name", NO_BREACHES)
def test_a_fair_wait_or_cost_is_no_breach(name):
    NO_BREACHES[name](story := Story())
    both = [progress.healthy_records_go_on, cost.history_costs_nothing]
    assert checks.breaches(story.history, both) == []
