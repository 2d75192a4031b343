"""Promise 6, and the answers that the application gets about what it wrote before."""

from math import inf

from tests.system.checks import fates


def ids_are_remembered(history):
    for write in history.writes:
        for step in history.steps_of(write.id):
            if (
                step.verb == "write"
                and step.answer
                and step.follows(write)
                and not fates.withdrawals(history, write)
                and not fates.may_be_pruned(history, write, step.span.ended)
            ):
                yield f"The id of {write} counted as new for {step}."


def records_are_kept_whole_or_erased(history):
    for write in history.writes:
        if fates.withdrawals(history, write):
            continue
        stored, erases = history.stored[write.id], history.changes_to(write, "erase")
        if stored is not None and stored.erased:
            if stored.payload or stored.headers or stored.key:
                yield f"{write} is erased, but has some of its content."
            if not erases and not fates.may_be_pruned(history, write, inf):
                yield f"{write} is erased, though nobody asked for that."
        elif stored is None or stored.payload != write.record.payload:
            if not fates.may_be_pruned(history, write, inf):
                yield f"{write} is gone before its retention is over."
        elif any(each.matches(write) and write.commit.ended < each.span.began for each in erases):
            yield f"{write} has its content after an erase."


def what_waits_can_be_cancelled(history):
    for write in history.writes:
        steps = history.steps_of(write.id)
        if (
            fates.may_be_due(write)
            or any(step.record and step.answer and step is not write for step in steps)
            or history.changes_to(write, "erase")
            or history.changes_to(write, "requeue")
        ):
            continue
        for step in steps:
            # An older snapshot does not show the record.
            if (
                step.verb != "write"
                and not step.answer
                and step.transaction.began > write.commit.ended
                and not fates.may_be_pruned(history, write, step.span.ended)
            ):
                yield f"A {step.verb} of {write} said False, an hour before it was due."
