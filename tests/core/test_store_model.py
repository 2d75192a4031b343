"""A state machine over the real store: key order holds, and no record is ever stranded."""

import asyncio
from uuid import UUID

import asyncpg
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from aioutbox import Admin, Record, Writer
from aioutbox._store.leases import ID, KEY, Returned, Verdict
from tests.core.store import ManualRelay

relays = writers = st.integers(0, 1)
topics = st.sampled_from(["a", "b"])
keys = st.sampled_from([None, "j", "k", "k"])
choices = st.integers(0, 7)

UNANCHORED = """
    SELECT count(*) FROM aioutbox.queue q WHERE
        state = 'held' AND NOT EXISTS (SELECT FROM aioutbox.topic WHERE name = q.topic)
        OR state = 'behind' AND NOT EXISTS (
            SELECT FROM aioutbox.queue WHERE key_hash = q.key_hash AND seq < q.seq
            AND state NOT IN ('behind', 'fresh'))
"""


def id_of(row):
    return UUID(bytes=row[ID])


class Store(RuleBasedStateMachine):
    def __init__(self, run, pool, connections):
        super().__init__()
        self.run, self.pool, self.connections = run, pool, connections
        run(pool.execute("DELETE FROM aioutbox.log; DELETE FROM aioutbox.topic"))
        self.admin = Admin(pool)
        self.relays = [ManualRelay(number, pool) for number in range(2)]
        self.uncommitted = [[], []]
        self.key_of = {}
        self.undelivered = []
        self.delivered = []
        self.must_follow = {}
        """For each record, the undelivered ones that it has to wait for."""

    def enqueue(self, record_id, also_after=()):
        key = self.key_of[record_id]
        earlier = [*self.undelivered, *also_after]
        self.must_follow[record_id] = {e for e in earlier if key and self.key_of[e] == key}

    def finish(self, record_id):
        if record_id in self.undelivered:
            self.undelivered.remove(record_id)
            self.delivered.append(record_id)
            for waited_for in self.must_follow.values():
                waited_for.discard(record_id)

    def lane(self, number, choice):
        """What a relay would publish next for one key, and what it has queued behind that."""
        held = self.relays[number].held
        if not held:
            return []
        chosen = held[choice % len(held)]
        return [row for row in held if row is chosen or (row[KEY] and row[KEY] == chosen[KEY])]

    @rule(writer=writers, topic=topics, key=keys, count=st.integers(1, 3), commit=st.booleans())
    def write(self, writer, topic, key, count, commit):
        conn = self.connections[writer]
        if not conn.is_in_transaction():
            self.run(conn.execute("BEGIN"))
        for _ in range(count):
            record = Record(topic, b"", key=key)
            self.run(Writer().write(conn, record))
            self.key_of[record.id] = key
            self.enqueue(record.id, self.uncommitted[writer])
            self.uncommitted[writer].append(record.id)
        if commit:
            self.end_transaction(writer, "COMMIT")

    @rule(writer=writers, how=st.sampled_from(["COMMIT", "COMMIT", "ROLLBACK"]))
    def end_transaction(self, writer, how):
        self.run(self.connections[writer].execute(how))
        if how == "COMMIT":
            self.undelivered += self.uncommitted[writer]
        self.uncommitted[writer] = []

    @rule(number=relays, want=st.integers(1, 5), probes=st.integers(0, 1))
    def claim(self, number, want, probes):
        rows = self.run(self.relays[number].claim(want, probes=probes))
        held = [id_of(row) for relay in self.relays for row in relay.held]
        assert len(held) == len(set(held))
        assert {id_of(row) for row in rows} <= set(self.undelivered)

    @rule(number=relays, crowded=topics, answer_lost=st.booleans())
    def claim_oddly(self, number, crowded, answer_lost):
        self.run(self.relays[number].claim(3, crowded=[crowded], answer_lost=answer_lost))

    @rule(number=relays, choice=choices)
    def publish_and_settle(self, number, choice):
        for row in self.lane(number, choice)[:1]:
            assert not self.must_follow[id_of(row)]
            assert not self.run(self.relays[number].settle(done=[row])).lost
            self.finish(id_of(row))

    @rule(number=relays, choice=choices, state=st.sampled_from(["due", "failed"]), wait=choices)
    def fail(self, number, choice, state, wait):
        if lane := self.lane(number, choice):
            assert not self.must_follow[id_of(lane[0])]
            returned = [Returned(lane[0], state, wait % 2 * 3600.0, charged=True, error="e")]
            returned += [Returned(row, "behind") for row in lane[1:]]
            self.run(self.relays[number].settle(returned=returned))

    @rule(number=relays, choice=choices)
    def park_followers(self, number, choice):
        followers = [Returned(row, "behind") for row in self.lane(number, choice)[1:]]
        self.run(self.relays[number].settle(returned=followers))

    @rule()
    def age_leases(self):
        self.run(
            self.pool.execute("UPDATE aioutbox.queue SET leased_at = leased_at - '1 s'::interval")
        )

    @rule(number=relays)
    def expire(self, number):
        expire = "UPDATE aioutbox.queue SET lease_until = now() WHERE relay = $1"
        self.run(self.pool.execute(expire, number))
        self.relays[number].held = []

    @rule(number=relays, topic=topics, kind=st.sampled_from(["down", "up", "unrouted"]))
    def judge_topic(self, number, topic, kind):
        self.run(self.relays[number].settle(verdicts={topic: Verdict(kind)}))

    @rule(topic=topics, verb=st.sampled_from(["pause", "resume"]))
    def pause(self, topic, verb):
        self.run(getattr(self.admin, verb)(topic))

    @rule(choice=choices, verb=st.sampled_from(["requeue", "skip", "fail"]))
    def operate(self, choice, verb):
        if self.undelivered:
            record_id = self.undelivered[choice % len(self.undelivered)]
            if self.run(getattr(self.admin, verb)(record_id)) and verb == "skip":
                self.finish(record_id)

    @rule(choice=choices)
    def replay(self, choice):
        if self.delivered:
            record_id = self.delivered.pop(choice % len(self.delivered))
            assert self.run(self.admin.requeue(record_id)) == 1
            self.enqueue(record_id)
            self.undelivered.append(record_id)

    @rule()
    def prune(self):
        self.run(self.admin.prune(0))
        kept = self.run(self.pool.fetch("SELECT id FROM aioutbox.log"))
        assert {row[0] for row in kept} == set(self.undelivered)
        self.delivered = []

    @invariant()
    def every_parked_row_has_a_way_out(self):
        assert self.run(self.pool.fetchval(UNANCHORED)) == 0

    def teardown(self):
        """With every fault healed, one relay alone delivers all that was committed."""
        try:
            for number in range(2):
                self.end_transaction(number, "COMMIT")
                self.expire(number)
            for topic in "ab":
                self.pause(topic, "resume")
                self.judge_topic(0, topic, "up")
            self.run(self.admin.requeue(status="failed"))
            self.run(self.admin.requeue(status="pending"))
            for _ in range(2 * len(self.undelivered) + 4):
                self.claim(0, 4, 0)
                while self.relays[0].held:
                    self.publish_and_settle(0, 0)
            assert self.undelivered == []
        finally:
            self.run(self.pool.execute("DELETE FROM aioutbox.queue; DELETE FROM aioutbox.done"))


def test_the_store_keeps_order_and_strands_nothing(outbox_dsn, pytestconfig):
    async def connect():
        pool = await asyncpg.create_pool(outbox_dsn, min_size=1, max_size=1)
        return pool, [await asyncpg.connect(outbox_dsn) for _ in range(2)]

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        pool, connections = runner.run(connect())
        run = runner.get_loop().run_until_complete
        run_state_machine_as_test(
            lambda: Store(run, pool, connections),
            settings=settings(
                max_examples=pytestconfig.getoption("--examples"),
                stateful_step_count=60,
                derandomize=True,
                deadline=None,
                suppress_health_check=list(HealthCheck),
            ),
        )
        for opened in (pool, *connections):
            opened.terminate()
