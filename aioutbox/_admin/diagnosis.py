"""Turns the store's counts into `Stats`, and names the causes for which records wait."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from aioutbox._admin import decoding
from aioutbox._admin.decoding import Json, typed
from aioutbox._admin.filters import Selection
from aioutbox._admin.health import (
    BlockedKey,
    Pause,
    Problem,
    Stats,
    SubscriptionStats,
    TenantStats,
    TopicStats,
)
from aioutbox._admin.results import Reason
from aioutbox._admin.wording import (
    REMEDIES,
    command,
    counted,
    holding_up_backfill,
    listed,
    resume_command,
    scope_of,
    sentence,
    spell_scope,
    start_a_relay,
    take_the_topic,
    when,
)
from aioutbox._record import Status
from aioutbox._redact import printable
from aioutbox._topics import DEFAULT_SUBSCRIPTION

_MOST_PROBLEMS = 50
_WORST_FIRST = (
    *(Reason.NO_RELAY, Reason.DOWN, Reason.FAILING, Reason.UNROUTED, Reason.FAILED),
    *(Reason.RETRYING, Reason.THROTTLED, Reason.FILLING, Reason.PAUSED),
)


def diagnose(found: Json, schema: str) -> Stats:
    def level(name: str) -> list[Json]:
        return [total for total in found["totals"] if total["level"] == name]

    totals = {total["subscription"]: total for total in level("subscription")}
    declared = found["subscriptions"]
    if not declared and None not in totals:  # No relay has ever started.
        declared = [
            {"name": DEFAULT_SUBSCRIPTION, "relays": 0, "filling": False, "paused_at": None}
        ]
    unserved = {each["name"] for each in declared if not each["relays"]}
    pauses = {decoding.pause(each["pause"]): each["waiting"] for each in found["pauses"]}
    unrouted, being_taken = _counts(totals.get(None, {})), found["being_taken"] or {}
    stats = Stats(
        **_counts(level("all")[0]),
        estimated=found["estimated"],
        named=found["named"],
        unmatched=max(0, unrouted["pending"] + unrouted["failed"] - sum(being_taken.values())),
        problems=(),
        subscriptions=tuple(_subscription(each, totals.get(each["name"], {})) for each in declared),
        topics=tuple(
            TopicStats(
                **_condition_fields(total, total["topic_trouble"], unserved),
                topic=total["topic"],
                troubled_tenants=total["troubled_tenants"],
            )
            for total in level("topic")
        ),
        tenants=tuple(
            TenantStats(
                **_condition_fields(total, total["any_trouble"], unserved), tenant=total["tenant"]
            )
            for total in level("tenant")
        ),
        pauses=tuple(pauses),
        blocked_keys=tuple(
            sorted(
                (_blocked_key(key, unserved) for key in found["blocked_keys"] if key),
                key=lambda key: (not key.needs_person, key.symptom, -key.waiting),
            )
        ),
    )
    causes = _Causes(stats, typed(found)["now"], schema)
    problems = [
        *causes.of_subscriptions(),
        *(causes.of_backfill(**typed(backfill)) for backfill in found["backfills"]),
        *causes.unmatched(being_taken),
        *(causes.of_trouble(**typed(trouble)) for trouble in found["troubles"]),
        *(causes.of_retries(**typed(retries)) for retries in found["retrying"]),
        *causes.failed(),
        *(causes.of_pause(*pause) for pause in pauses.items()),
    ]
    problems.sort(key=lambda one: (not one.urgent, _WORST_FIRST.index(one.kind), -one.waiting))
    return replace(stats, problems=tuple(_first_of_each_kind(problems)))


def _first_of_each_kind(problems: Sequence[Problem]) -> Iterator[Problem]:
    """Limit each kind by itself, so that an outage of many topics cannot hide a failed record."""
    seen: Counter[Reason] = Counter()
    for problem in problems:
        seen[problem.kind] += 1
        if seen[problem.kind] <= _MOST_PROBLEMS:
            yield problem


def _counts(total: Json) -> Json:
    counts = {name: total.get(name) or 0 for name in ("pending", "progress", "failed", "scheduled")}
    ages = {name: total.get(name) for name in ("oldest_pending_age", "lateness")}
    return counts | {name: None if age is None else float(age) for name, age in ages.items()}


def _subscription(declared: Json, total: Json) -> SubscriptionStats:
    if declared["paused_at"] or not declared["relays"]:
        condition = "paused" if declared["paused_at"] else "no relay"
    elif total and not total["delivers"]:
        condition = (total["topic_trouble"] or total["any_trouble"] or ["failed"])[0]
    else:
        condition = "filling" if declared["filling"] else "ok"
    return SubscriptionStats(**_counts(total), **typed(declared), condition=condition)


def _condition_fields(total: Json, trouble: Sequence[str] | None, unserved: Container[str]) -> Json:
    """The fields that `TopicStats` and `TenantStats` share. `unserved` have no running relay."""
    kind, since, error = trouble or ("ok", None, None)
    if total["subscription"] is None:
        kind = "unrouted"
    elif not trouble and total["subscription"] in unserved:
        kind = "no relay"
    elif not trouble and total["failed"] and not total["delivers"]:
        kind = "failed"
    return _counts(total) | typed(
        {
            "subscription": total["subscription"],
            "condition": "paused" if total["paused_at"] else kind,
            "paused_at": total["paused_at"],
            "since": total["paused_at"] or since,
            "last_error": error,
        }
    )


def _blocked_key(found: Json, unserved: Container[str]) -> BlockedKey:
    blocker = decoding.record_info(found["blocker"], Selection(subscription=found["subscription"]))
    if blocker.status is Status.FAILED:
        cause = Reason.FAILED
    elif found["paused"] or found["subscription"] in unserved:
        cause = Reason.PAUSED if found["paused"] else Reason.NO_RELAY
    else:
        cause = Reason(found["trouble"] or Reason.RETRYING)
    return BlockedKey(blocker.key or "", blocker, found["waiting"], cause)


@dataclass(frozen=True, slots=True)
class _Causes:
    """Puts each cause for which records wait into words."""

    stats: Stats
    now: datetime
    schema: str

    def of_subscriptions(self) -> Iterator[Problem]:
        for each in self.stats.subscriptions:
            name, waiting = self._named(each.name), each.pending - each.scheduled
            if not each.relays:
                whose = f" for the subscription {name!r}" if name else ""
                yield Problem(
                    Reason.NO_RELAY,
                    f"No relay is running{whose}.{self._waiting(waiting)}",
                    start_a_relay(self.schema, name),
                    waiting,
                    urgent=each.lateness is not None,
                    subscription=each.name,
                )

    def of_backfill(
        self,
        *,
        subscription: str,
        since: datetime,
        has_relay: bool,
        writers: Mapping[str, int | None] | None,
        locked: int,
    ) -> Problem:
        who = f"The subscription {subscription!r}" if self.stats.named else "The Outbox"
        cause, next_step = "", REMEDIES[Reason.FILLING]
        if not has_relay:
            cause = " No relay is running to finish that."
            next_step = start_a_relay(self.schema, self._named(subscription))
        elif writers or locked:
            cause = f" It cannot finish, because {holding_up_backfill(writers)}."
            next_step = "Wait for that transaction, or end it. The relays then finish the work."
        return Problem(
            Reason.FILLING,
            f"{who} has been owed earlier records since {when(since, self.now)}.{cause}",
            next_step,
            locked,
            urgent=not has_relay,
            subscription=subscription,
            since=since,
        )

    def unmatched(self, being_taken: Container[str]) -> Iterator[Problem]:
        if not (waiting := self.stats.unmatched):
            return
        unrouted = (one.topic for one in self.stats.topics if one.subscription is None)
        topics = [topic for topic in unrouted if topic not in being_taken]
        nobody = "No subscription" if self.stats.named else "No Outbox"
        which = f"the topic{'s' * (len(topics) > 1)} {listed([*map(repr, topics)])}"
        yield Problem(
            Reason.UNROUTED,
            printable(f"{nobody} takes {which if topics else 'some topics'}.")
            + self._waiting(waiting),
            take_the_topic(self.stats.named),
            waiting,
            urgent=True,
            topic=topics[0] if len(topics) == 1 else None,
        )

    def of_trouble(
        self,
        *,
        kind: Reason,
        subscription: str | None,
        topic: str,
        tenant: str | None,
        tenants: int,
        whole_topic: bool,
        since: datetime,
        error: str,
        waiting: int,
    ) -> Problem:
        flow = spell_scope(topic, tenant, self._named(subscription))
        whom = f" for {tenants:,} tenants" if tenants > 1 else ""
        state = "without a route" if kind is Reason.UNROUTED else kind
        summary = f"T{flow[1:]} has been {state}{whom} since {when(since, self.now)}: "
        return Problem(
            kind,
            printable(summary + sentence(error)) + self._waiting(waiting),
            REMEDIES[kind],
            waiting,
            urgent=whole_topic and kind is not Reason.THROTTLED,
            subscription=subscription,
            topic=topic,
            tenant=tenant,
            tenants=tenants,
            since=since,
            error=error,
        )

    def of_retries(
        self,
        *,
        subscription: str | None,
        topic: str,
        tenant: str | None,
        count: int,
        since: datetime,
        error: str,
    ) -> Problem:
        name = self._named(subscription)
        waiting = count + sum(
            key.waiting
            for key in self.stats.blocked_keys
            if key.cause is Reason.RETRYING
            and (key.blocker.subscription, key.blocker.topic) == (subscription, topic)
        )
        summary = (
            f"{counted(count, 'record')} of {spell_scope(topic, tenant, name)} "
            f"{'has' if count == 1 else 'have'} kept failing since {when(since, self.now)}: "
        )
        listing = command(
            self.schema, "list", status="pending", topic=topic, tenant=tenant, subscription=name
        )
        return Problem(
            Reason.RETRYING,
            printable(summary + sentence(error)) + self._waiting(waiting),
            f"Find what fails with {listing}, then fix the cause or skip it. Retries go on.",
            waiting,
            urgent=False,
            subscription=subscription,
            topic=topic,
            tenant=tenant,
            since=since,
            error=error,
        )

    def failed(self) -> Iterator[Problem]:
        for each in self.stats.subscriptions:
            if each.failed:
                name = self._named(each.name)
                whose = f" for the subscription {name!r}" if name else ""
                need = "needs" if each.failed == 1 else "need"
                yield Problem(
                    Reason.FAILED,
                    f"{counted(each.failed, 'failed record')}{whose} {need} a person.",
                    f"See the causes with {command(self.schema, 'errors', subscription=name)}, "
                    "then requeue or skip.",
                    each.failed,
                    urgent=True,
                    subscription=each.name,
                )

    def of_pause(self, pause: Pause, waiting: int) -> Problem:
        return Problem(
            Reason.PAUSED,
            f"T{scope_of(pause)[1:]} has been paused since {when(pause.paused_at, self.now)}."
            + self._waiting(waiting),
            f"Run {resume_command(self.schema, pause)}.",
            waiting,
            urgent=False,
            subscription=pause.subscription,
            topic=pause.topic,
            tenant=pause.tenant,
            since=pause.paused_at,
        )

    def _named(self, subscription: str | None) -> str | None:
        return subscription if self.stats.named else None

    def _waiting(self, count: int) -> str:
        about = "About " if self.stats.estimated else ""
        return f" {about}{counted(count, 'record')} wait{'s' * (count == 1)}." if count else ""
