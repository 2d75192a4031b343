"""A history as text, for the person who has to explain a breach."""

import pytest


def report(history, breaches, folder):
    if breaches:
        (path := folder / "timeline.txt").write_text(timeline(history))
        examples = {}
        for breach in breaches:
            examples.setdefault(breach.partition(":")[0], breach)
        summary = f"{len(breaches)} breaches in all. What happened is in {path}"
        pytest.fail("\n".join([*examples.values(), summary, *history.mix]), pytrace=False)


def timeline(history):
    """One line for each fact, in the order in which they began."""
    facts = sorted(_facts(history), key=lambda fact: fact[0].began)
    return "\n".join(
        f"{span.began - history.began:7.3f} {span.ended - history.began:7.3f}  {text}"
        for span, text in facts
    )


def _facts(history):
    for step in history.steps:
        end = "rolled back"
        if step.commit and not step.undone:
            end = "committed {:.3f} to {:.3f}".format(
                *(at - history.began for at in (step.commit.began, step.commit.ended))
            )
        times = "".join(
            f" {name}={value.total_seconds()}"
            for name in ("deliver_at", "expires_at")
            if (value := getattr(step.record, name, None))
        )
        began = f"{step.transaction.isolation} from {step.transaction.began - history.began:.3f}"
        id = step.id if step.record else ""
        yield step.span, f"{step.verb} {step} {id}{times}: {step.answer}, {began}, {end}"
    for call in history.operations:
        yield call.span, f"admin.{call.verb} {call.id or ''} {call.filters}: {call.count}"
    for pause in history.pauses:
        yield pause.span, f"paused {pause.names} {getattr(pause.subscription, 'name', '')}"
    for each in history.subscriptions:
        options = f"retention={each.retention} give_up_after={each.give_up_after}"
        for change in each.changes:
            since = "" if change.since is None else f" since {change.since - history.began:.3f}"
            yield change.span, f"{each.name} takes {sorted(change.topics)}{since}, {options}"
    for number, each in enumerate(history.rounds):
        waiting = [len(calls) for calls in each.hindered.values()]
        yield each.span, f"round {number}, with {waiting} calls kept waiting"
    for publish in history.publishes:
        what = f"{history.write_of(publish) or publish.record.id} replay={publish.record.replay}"
        yield publish.span, f"{publish.subscription.name} gets {what}: {publish.answer.value}"
