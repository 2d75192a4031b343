"""Events that SQLAlchemy objects raise, written in the transaction that saves the objects.

Importing this module listens on every `Session`, so that none can be left out by mistake.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import Any, ClassVar, Self

from aioutbox._errors import InvalidRecordError, NoTransactionError
from aioutbox._extras import needs_extra
from aioutbox._record import Record
from aioutbox._writer import SyncWriter

with needs_extra("sqlalchemy"):
    from sqlalchemy import event, inspect
    from sqlalchemy.orm import InstanceState, Mapper, Session, SessionTransaction, Synonym
    from sqlalchemy.orm.attributes import flag_dirty

__all__ = ["Aggregate"]

# Under this key, a session's `info` has its `_Journal`, and an object's has its unwritten events.
_INFO_KEY = "aioutbox.events"
_numbers = count()


class Aggregate:
    """A mixin that lets a mapped object `emit` records, in blocking and async sessions alike.

    The records are written in the transaction that saves the object, even if no column changed. For
    another schema or for hooks, set `__outbox_writer__ = SyncWriter(...)` on your class.
    """

    __outbox_writer__: ClassVar[SyncWriter] = SyncWriter()

    def emit(self, record: Record | Callable[[Self], Record]) -> None:
        """Write `record` at the next flush or commit of the session that holds this object.

        If the record needs a generated value, such as the object's id, pass a function. It is
        called with the object after the flush, and returns the record.
        """
        if not isinstance(record, Record) and not callable(record):
            raise InvalidRecordError(
                f"emit got a {type(record).__name__}. Pass a Record, or a function that builds one."
            )
        session = _state(self).session
        if session is not None and not session.is_active:
            raise NoTransactionError(
                "The session's transaction has ended, so this event would be lost. Emit it before "
                "the commit, or after session.rollback()."
            )
        raised = _Event(record, next(_numbers), origin=self, saved=self)
        if session is not None:
            _enter(session, self, raised)
        raised.hold()


def _state(instance: object) -> InstanceState[Any]:
    state: InstanceState[Any] = inspect(instance, raiseerr=True)
    return state


@dataclass(slots=True, eq=False)
class _Event:
    record: Record | Callable[[Any], Record]
    number: int
    origin: Aggregate
    saved: Aggregate
    """The object that the session saves: the origin, or the copy that `merge` made of it."""
    owner: int | None = None
    """The number of the journal that must write it. This changes if the object changes session."""

    def build(self) -> Record:
        return self.record if isinstance(self.record, Record) else self.record(self.saved)

    def hold(self) -> None:
        _state(self.origin).info.setdefault(_INFO_KEY, {})[self.number] = self

    def release(self) -> None:
        _state(self.origin).info[_INFO_KEY].pop(self.number, None)

    @property
    def is_held(self) -> bool:
        return self.number in _state(self.origin).info[_INFO_KEY]


@dataclass(slots=True)
class _Journal:
    """The events of one transaction. The first `written` of them have been dealt with."""

    number: int = field(default_factory=_numbers.__next__)
    events: list[_Event] = field(default_factory=list)
    written: int = 0
    savepoints: dict[SessionTransaction, tuple[int, int]] = field(default_factory=dict)
    """For each open savepoint, the length of `events` and the value of `written` at its start."""
    committed: SessionTransaction | None = None

    def _own(self, start: int, end: int | None = None) -> set[_Event]:
        return {each for each in self.events[start:end] if each.owner == self.number}

    def write(self, session: Session) -> None:
        while (start := self.written) < len(self.events):
            # An object that was expunged before its INSERT has no row to announce.
            due = [e for e in self._own(start) if e.is_held and not _state(e.saved).transient]
            due.sort(key=lambda each: each.number)
            # Set first, because a write flushes, which may come back here.
            self.written = len(self.events)
            try:
                for writer, run in groupby(due, lambda each: each.saved.__outbox_writer__):
                    writer.write_many(session, [each.build() for each in run])
            except BaseException:
                self.written = start
                raise
            for each in due:
                each.release()

    def undo(self, length: int, written: int) -> None:
        """Go back to a state in `savepoints`, after a rollback."""
        for each in self._own(length):
            origin = _state(each.origin)
            # The rollback may leave an object outside the session with its change, as it does a
            # new object. That object keeps its events, which are written when it is added again.
            never_flushed = each.is_held or each.saved is not each.origin
            if origin.transient or (origin.detached and never_flushed):
                each.hold()
            else:
                each.release()
        # These were raised before the savepoint, and only written within it.
        for each in self._own(written, length):
            each.hold()
        del self.events[length:]
        self.written = written


def _enter(session: Session, saved: Aggregate, raised: _Event) -> None:
    # A session does not flush an object with no changed column.
    flag_dirty(saved)
    journal = session.info.setdefault(_INFO_KEY, _Journal())
    raised.saved, raised.owner = saved, journal.number
    journal.events.append(raised)


def _adopt(session: Session, origin: InstanceState[Any], saved: Aggregate) -> None:
    for raised in origin.info.get(_INFO_KEY, {}).values():
        _enter(session, saved, raised)


class _FollowMerge(Synonym[Any]):
    """`Session.merge` has no event, but asks each mapped property to copy itself."""

    inherit_cache = True

    def merge(self, session: Session, source: Any, _: Any, copy: Any, *rest: Any) -> None:
        if source.session is None:
            _adopt(session, source, copy.obj())


@event.listens_for(Aggregate, "after_mapper_constructed", propagate=True)
def _follow_merges(mapper: Mapper[Any], _class: type) -> None:
    if not mapper.has_property("_outbox_merge"):
        key = mapper.get_property_by_column(mapper.primary_key[0]).key
        mapper.add_property("_outbox_merge", _FollowMerge(key))


@event.listens_for(Session, "after_attach")
def _on_attach(session: Session, instance: object) -> None:
    if isinstance(instance, Aggregate):
        _adopt(session, _state(instance), instance)


@event.listens_for(Session, "after_flush_postexec")
def _on_flush(session: Session, _context: object) -> None:
    if journal := session.info.get(_INFO_KEY):
        journal.write(session)


@event.listens_for(Session, "before_commit")
def _before_commit(session: Session) -> None:
    # An object that was expired, refreshed or expunged is no longer dirty, so the commit might not
    # flush, and `_on_flush` would not write its events.
    if journal := session.info.get(_INFO_KEY):
        session.flush()
        journal.write(session)


@event.listens_for(Session, "after_transaction_create")
def _on_begin(session: Session, transaction: SessionTransaction) -> None:
    if transaction.nested and (journal := session.info.get(_INFO_KEY)):
        journal.savepoints[transaction] = len(journal.events), journal.written


@event.listens_for(Session, "after_commit")
def _after_commit(session: Session) -> None:
    if journal := session.info.get(_INFO_KEY):
        journal.committed = session.get_nested_transaction() or session.get_transaction()


@event.listens_for(Session, "after_transaction_end")
def _on_end(session: Session, transaction: SessionTransaction) -> None:
    journal = session.info.get(_INFO_KEY)
    # A flush has a transaction object of its own, which stands for nothing in the database.
    if journal is None or (transaction.parent and not transaction.nested):
        return
    start = journal.savepoints.pop(transaction, (0, 0))
    if journal.committed is not transaction:
        journal.undo(*start)
    if transaction.parent is None:
        del session.info[_INFO_KEY]
