"""What must not reach a broker."""

from tests.system.checks import fates

# A busy machine can hold up a publish, or a claim, that was allowed when it was decided.
GRACE = 0.25


def sent(history):
    """Each publish of a committed record, with its write."""
    for publish in history.publishes:
        if (write := history.write_of(publish)) and write.took_effect:
            yield publish, write


def only_what_was_committed(history):
    for publish in history.publishes:
        write, got = history.write_of(publish), publish.record
        if write is None:
            yield f"{got.id} was published with the payload {publish.payload}, which nobody wrote."
        elif not write.took_effect or publish.span.began < write.commit.began:
            yield f"{write} was published, but not committed."
        elif publish.topic != write.record.topic or any(
            getattr(got, name) != getattr(write.record, name)
            for name in ("id", "key", "tenant", "headers", "content_type")
        ):
            yield f"{write} was published as {got} on {publish.topic}."


def only_to_its_subscriptions(history):
    for publish, write in sent(history):
        to = publish.subscription
        if not to.may_have_taken(publish.topic, write.transaction.began, publish.span.began):
            yield f"{to.name} got {write}, whose topic it did not take."


def replayed_by_id(history, publish, write, filters=()):
    """With none but these filters beside the id."""
    return publish.record.replay > 0 and any(
        replay.id and replay.filters.keys() <= {*filters} and replay.span.began < publish.span.began
        for replay in history.changes_to(write, "requeue")
    )


def never_after_a_cancel(history):
    for publish, write in sent(history):
        for step in fates.withdrawals(history, write):
            # Once a record is pruned, the answer is about its id alone.
            if (
                step.follows(write)
                and not (step.verb == "cancel" and replayed_by_id(history, publish, write))
                and not (
                    publish.span.began < step.span.ended
                    and fates.may_be_pruned(history, write, step.span.ended)
                )
            ):
                yield f"{publish.subscription.name} got {write}, though a {step.verb} said True."


def never_after_an_erase(history):
    for publish, write in sent(history):
        is_only_write = sum(bool(step.record) for step in history.steps_of(write.id)) == 1
        for erase in history.operations:
            if (
                erase.verb == "erase"
                and erase.matches(write)
                and erase.span.ended < publish.span.began
                and (
                    write.commit.ended < erase.span.began
                    or (erase.id and erase.count and is_only_write)
                )
            ):
                yield f"{publish.subscription.name} got {write} after erase had returned."


def only_in_its_time(history):
    for publish, write in sent(history):
        if replayed_by_id(history, publish, write, ["status", "subscription"]):
            continue
        delay, lifetime, at = write.record.deliver_at, write.record.expires_at, publish.span.began
        if delay and at < write.transaction.began + delay.total_seconds():
            yield f"{publish.subscription.name} got {write} before its deliver_at."
        if lifetime and at > write.span.ended + lifetime.total_seconds() + GRACE:
            yield f"{publish.subscription.name} got {write} after its expires_at."


def not_while_paused(history):
    for publish, write in sent(history):
        for pause in history.pauses:
            if (
                pause.subscription in (None, publish.subscription)
                and not publish.subscription.removed
                and all(getattr(write.record, name) == is_ for name, is_ in pause.names.items())
                and pause.span.began + GRACE < write.commit.began
                and publish.span.began < pause.span.ended
            ):
                yield f"{publish.subscription.name} got {write} during a pause of {pause.names}."


def no_repeat_without_a_fault(history):
    answered = {}
    for publish, write in sent(history):
        delivery = (publish.subscription, write, publish.record.replay)
        if (earlier := answered.pop(delivery, None)) and not _may_be_lost(earlier, publish):
            yield f"{publish.subscription.name} got {write} again after a final answer."
        if publish.is_final and not publish.is_ambiguous:
            answered[delivery] = publish


def _may_be_lost(answered, repeat):
    span, subscription = answered.span, answered.subscription
    return any(
        span.began < fault.ended and fault.began < repeat.span.began
        for fault in subscription.faults
    ) or any(
        span.began < stop.ended and stop.began < span.ended for stop in subscription.abrupt_stops
    )


def no_replay_unasked(history):
    for publish, write in sent(history):
        asked = [
            requeue
            for requeue in history.changes_to(write, "requeue")
            if requeue.filters.get("status", "done") == "done"
        ]
        if publish.record.replay > len(asked):
            yield f"{publish.subscription.name} got {write} as replay {publish.record.replay}."
