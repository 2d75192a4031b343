"""A simulation for each rule of the scheduler that test_scheduler.py does not pin by itself."""

import pytest

from aioutbox import RetryPolicy, ThrottledError
from aioutbox._relay.scheduler.ledger import Ledger
from tests.core.simulation import World, percentile
from tests.core.test_scheduler import HANGS, REFUSED, arrived, takes

MIB = 2**20


def one_at_a_time(world, seconds):
    """A broker that queues its calls, and also works on those that have timed out."""
    free_at = 0

    def broker(relay, topic, record):
        nonlocal free_at
        free_at = max(free_at, world.now) + seconds
        return free_at - world.now, None

    return broker


def test_rows_are_claimed_ahead_to_last_until_the_next_claim():
    world = World(takes(0.001))
    world.start(round_trip=0.02, concurrency=8)
    records = world.write(10_000)
    world.run(3)
    assert len(arrived(records)) == len(records)


def test_a_relay_leaves_to_others_what_a_flows_window_keeps_it_from_starting():
    world = World(takes(1))
    world.write(1000)
    relay = world.start()
    world.run(0.9)
    assert relay.scheduler.unstarted < 100


def test_a_relay_leaves_to_others_what_its_slots_keep_it_from_starting():
    world = World(takes(0.1))
    for tenant in range(1500):
        world.write(tenant=str(tenant))
    relay = world.start(concurrency=8)
    world.run(5)
    assert relay.scheduler.unstarted < 32


def test_more_tenants_than_one_claim_can_serve_all_get_their_turns():
    world = World(takes(0.001))
    tenants = [world.write(600, tenant=str(n)) for n in range(50)]
    world.start(batch_size=100, round_trip=0.01)
    world.run(1)
    counts = [len(arrived(records)) for records in tenants]
    assert max(counts) < 2.5 * sum(counts) / len(counts)


def test_a_claim_is_shared_equally_so_a_small_flow_does_not_wait_for_many_claims():
    world = World(takes(0.001))
    for tenant in range(20):
        world.write(3000, tenant=str(tenant))
    world.start(round_trip=0.02, traits={"max_batch": 500})
    world.run(0.2)
    records = world.stream(50, 0.5, tenant="small")
    world.run(0.7)
    assert percentile(records, 0.5) < 0.1


def test_a_tenant_with_all_its_calls_in_flight_leaves_the_hand_to_others():
    world = World(lambda _, __, record: HANGS if record.tenant == "stuck" else (0.002, None))
    world.start(traits={"max_per_tenant": 2}, publish_timeout=600)
    for topic in range(100):
        world.write(20, f"t{topic}", "stuck")
    world.run(1)
    records = [world.write(tenant=str(n))[0] for n in range(2000)]
    world.run(0.5)
    assert len(arrived(records)) == len(records)


def test_a_newcomer_need_not_wait_for_the_rows_that_others_have_in_hand():
    world = World(lambda *_: (0.001 if world.now < 1 else 0.1, None))
    world.start(concurrency=8, round_trip=0.02)
    world.write(tenant="small")
    world.write(20_000, tenant="bulk")
    records = world.stream(50, 3, tenant="small")
    world.run(5)
    assert percentile(records, 1) < 0.5


def test_a_lane_that_could_fill_every_claim_leaves_turns_to_the_others():
    world = World(takes(0.001))
    world.start(batch_size=10)
    world.write(5000, tenant="bulk")
    world.run(0.1)
    (record,) = world.write(tenant="new")
    world.run(0.1)
    assert record.arrived


@pytest.mark.parametrize("backlog", ["fresh", "ready"])
def test_neither_line_of_a_flow_waits_for_the_backlog_of_the_other(backlog):
    world = World(takes(0.01))
    many, one = world.write(5000), world.write()
    for record in one if backlog == "fresh" else many:
        del world.queue.lines[record.line][record]
        world.queue.line_up(record)
    world.start(concurrency=8)
    world.run(0.2)
    assert arrived(one)


def test_a_window_stops_growing_when_answers_come_late():
    world = World(None)
    world.broker = one_at_a_time(world, 0.02)
    world.start()
    records = world.write(2000)
    world.run(42)
    assert len(arrived(records)) == len(records)
    assert len(world.calls) == len(records)


def test_a_window_that_is_too_wide_for_its_destination_shrinks():
    world = World(None)
    world.broker = one_at_a_time(world, 0.2)
    world.start(publish_timeout=1)
    records = world.write(200)
    world.run(80)
    assert len(arrived(records)) == len(records)


def test_a_timeout_that_has_grown_shrinks_when_the_broker_is_quick_again():
    seconds = 10
    world = World(lambda *_: (seconds, None))
    world.start()
    world.write(5)
    world.run(60)
    seconds = 0.01
    world.stream(50, 1)
    world.run(2)
    seconds = 600
    (record,) = world.write()
    world.run(3)
    assert record.timeouts == 1


def test_a_long_run_of_bad_records_takes_its_flow_down_only_a_few_times():
    world = World(lambda relay, topic, record: REFUSED if record.size == 1 else (0.001, None))
    world.start(retry=RetryPolicy(delay=60))
    bad = world.write(3000, size=1)
    world.stream(20, 3)
    world.run(3)
    assert all(record.calls for record in bad)


def test_retries_of_bad_records_do_not_take_a_quiet_flow_down():
    world = World(lambda relay, topic, record: REFUSED if record.size == 1 else (0.001, None))
    relay = world.start()
    for _ in range(30):
        world.write(size=1)
        world.run(0.05)
        world.write()
        world.run(0.05)
    world.run(60)
    assert "is down" not in relay.scheduler.trouble(world.now)


def test_one_failed_call_does_not_take_a_flow_down_however_large_it_is():
    world = World(lambda *_: REFUSED)
    relay = world.start(traits={"max_batch": 500}, retry=RetryPolicy(delay=60, immediate_retries=0))
    world.write(16)
    world.run(0.5)
    assert len(world.calls) == 1
    assert "is down" not in relay.scheduler.trouble(world.now)


def test_a_flow_that_was_down_and_then_throttled_is_reported_as_back(monkeypatch):
    def broker(*_):
        throttled = 0.001, ThrottledError("warming up", 0.5)
        return REFUSED if world.now < 2 else throttled if world.now < 4 else (0.001, None)

    def noting(ledger, begin_settle=Ledger.begin_settle):
        notes.extend(ledger.open.notes)
        return begin_settle(ledger)

    notes, world = [], World(broker)
    monkeypatch.setattr(Ledger, "begin_settle", noting)
    world.start()
    world.write(100)
    world.run(6)
    assert [note.recovered for note in notes if note.kind is None] == [True]


def test_a_relay_whose_link_begins_to_hang_gives_back_what_it_has_not_started():
    world = World(lambda relay, *_: HANGS if relay == 0 and world.now > 1 else (0.001, None))
    world.start(2, concurrency=8, round_trip=0.02)
    records = world.write(20_000)
    world.run(12)
    assert len(arrived(records)) == len(records)


def test_a_large_record_gets_through_while_others_hold_most_of_the_memory():
    world = World(lambda _, topic, __: (1.5 if topic == "slow" else 0.001, None))
    world.start()
    world.write(2000, "slow", size=256 * 1024)
    world.run(10)
    world.write()
    world.run(0.1)
    (large,) = world.write(size=16 * MIB)
    world.run(0.5)
    assert large.arrived


def test_new_flows_that_hang_cannot_fill_the_memory():
    world = World(lambda _, __, record: HANGS if record.size > 100 else (0.002, None))
    relay = world.start(publish_timeout=600)
    for tenant in range(60):
        world.write(tenant=str(tenant), size=MIB)
        world.run(0.05)
    assert relay.peak_bytes < 40 * MIB


def test_a_call_holds_about_four_mebibytes():
    world = World(takes(0.001))
    world.start(traits={"max_batch": 500})
    records = world.write(40, size=MIB)
    world.run(1)
    assert len(arrived(records)) == len(records)
    assert max(len(call) for _, _, call, _ in world.calls) == 4


def test_a_flow_finds_its_other_keys_behind_the_long_backlog_of_a_slow_one():
    world = World(takes(0.1))
    relay = world.start()
    world.write(20_000, key=1)
    (other,) = world.write(key=2)
    world.run(3)
    assert other.arrived
    assert relay.scheduler.unstarted < 5000


def test_a_claim_reads_past_the_young_rows_that_wait_for_another_topic():
    world = World(lambda _, topic, __: (1 if topic == "mail" else 0.002, None))
    world.start(concurrency=64)
    free = []

    def order(number):
        world.write(topic="mail", key=number)
        world.write(key=number)
        free.extend(world.write())

    for number in range(1000):
        world.after(number / 500, order, number)
    world.run(3)
    assert percentile(free, 0.5) < 0.1


def parkings(world):
    return sum(record.parked for record in world.queue.records.values())


def test_relays_that_share_the_keys_of_a_healthy_stream_park_nothing():
    world = World(takes(0.002))
    world.start(3)
    records = world.stream(2000, 3, key=lambda: world.dice.randrange(20))
    world.run(4)
    assert len(arrived(records)) == len(records)
    assert parkings(world) == 0


def crossing_keys(world, count):
    topics = world.dice.choices(range(10), [1 / n for n in range(1, 11)], k=count)
    records = [world.write(topic=str(t), key=world.dice.randrange(1000))[0] for t in topics]
    world.run(1)
    return records


def test_a_backlog_whose_keys_cross_topics_is_drained_with_little_waste():
    world = World(takes(0))
    records = crossing_keys(world, 30_000)
    world.start(round_trip=0.01)
    world.run(10)
    assert len(arrived(records)) == len(records)
    assert parkings(world) < len(records) / 100
    assert world.queue.rows_locked < 1.5 * len(records)


def test_relays_that_share_such_a_backlog_park_little_of_it():
    world = World(takes(0.002))
    records = crossing_keys(world, 15_000)
    world.start(3, round_trip=0.003, concurrency=64)
    world.run(10)
    assert len(arrived(records)) == len(records)
    assert parkings(world) < len(records) / 4


def test_a_newcomer_waits_for_one_row_of_each_hanging_tenant_and_not_for_their_backlogs():
    world = World(lambda _, __, record: (0.002, None) if record.tenant == "new" else HANGS)
    for tenant in range(600):
        world.write(16, tenant=str(tenant))
    world.start()
    world.run(0.5)
    records = world.write(tenant="new")
    world.run(10)
    assert arrived(records)
