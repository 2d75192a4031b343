"""The scheduler in seeded simulations, at the defaults. Times are the simulation's."""

import bisect
from collections import Counter
from math import inf

import pytest

from aioutbox import RetryPolicy, ThrottledError
from aioutbox._relay.scheduler.ledger import MEMORY_BYTES
from tests.core.simulation import World, percentile

REFUSED = 0.001, ConnectionRefusedError()
HANGS = inf, None


def takes(seconds):
    return lambda relay, topic, record: (seconds, None)


def arrived(records):
    return [record for record in records if record.arrived is not None]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("traits", [{}, {"max_batch": 8}, {"max_batch": 8, "keeps_order": True}])
def test_keys_keep_their_order_although_failures_race_with_claims(seed, traits):
    """The simulation checks each call. A slow database makes most failures overlap a claim."""

    def flaky(relay, topic, record):
        errors = [None, OSError(), ThrottledError("slow down", 0.02)]
        return world.dice.choice([0, 0.001, 0.01]), world.dice.choices(errors, [30, 4, 1])[0]

    world = World(flaky, seed)
    quick = RetryPolicy(delay=0.005, max_delay=0.02)
    world.start(1 + seed % 3, traits=traits, round_trip=0.02, retry=quick, concurrency=8)
    pick = world.dice.choice
    records = world.stream(
        200, 1, topic=lambda: pick("ab"), tenant=lambda: pick(["", "x"]), key=lambda: pick(range(6))
    )
    world.run(60)
    assert arrived(records) == records
    assert all(relay.peak_calls <= 8 for relay in world.relays)
    for scheduler in (relay.scheduler for relay in world.relays):
        assert not scheduler.holds_rows
        assert scheduler.unstarted == 0
        assert scheduler.demand(world.now).bytes == MEMORY_BYTES // 2
    for _, _, call, _ in world.calls:
        assert len({(record.topic, record.tenant) for record in call}) == 1
        assert len(call) <= traits.get("max_batch", 1)
        assert "keeps_order" in traits or len({record.key for record in call}) == len(call)


@pytest.mark.parametrize("other", [{"topic": "login"}, {"tenant": "small"}])
def test_a_backlog_does_not_delay_another_flow(other):
    world = World(takes(0.01))
    world.start()
    bulk = world.write(40_000)
    world.run(0.1)
    records = world.stream(200, 0.4, **other)
    world.run(0.5)
    assert percentile(records, 1) < 0.05
    assert 15_000 < len(arrived(bulk)) < len(bulk)


@pytest.mark.parametrize("concurrency", [1, 8, 64])
def test_tenants_share_equally_however_many_topics_each_has(concurrency):
    world = World(lambda *_: (world.dice.uniform(0.001, 0.003) * concurrency, None))
    world.start(concurrency=concurrency)
    records = world.write(4000, "one", "narrow")
    for topic in range(20):
        records += world.write(200, f"t{topic}", "wide")
    world.run(6)
    shares = Counter(record.tenant for record in arrived(records) if record.arrived > 2)
    assert 0.7 < shares["narrow"] / shares["wide"] < 1.4
    by_topic = Counter(record.topic for record in arrived(records) if record.tenant == "wide")
    assert len(by_topic) == 20


@pytest.mark.parametrize("size", [100, 2**20])
@pytest.mark.parametrize("quiet_for", [0, 1])
@pytest.mark.parametrize("concurrency", [64, 512])
def test_a_topic_that_hangs_does_not_stop_its_tenants_other_topics(concurrency, quiet_for, size):
    hanging = set()
    world = World(lambda relay, topic, record: HANGS if topic in hanging else (0.01, None))
    world.start(concurrency=concurrency, publish_timeout=60)
    world.write(2000, "mail", "acme")
    world.write(1, "orders", "acme")
    world.run(0.2 + quiet_for)
    hanging.add("mail")
    world.write(2000, "mail", "acme", size=size)
    world.run(0.1)
    orders = world.stream(20, 2, topic="orders", tenant="acme")
    world.run(3)
    assert arrived(orders) == orders
    assert percentile(orders, 1) < 0.5


def test_a_slow_key_does_not_delay_the_other_keys_of_its_flow():
    world = World(takes(0.02))
    world.start()
    world.write(300, key=1)
    (other,) = world.write(key=2)
    world.run(1)
    assert other.latency < 0.5


def test_beside_a_thousand_dead_topics_a_blip_ends_at_once_and_a_revival_within_a_minute():
    failing = {f"dead{n}" for n in range(1000)}
    world = World(lambda relay, topic, record: REFUSED if topic in failing else (0.001, None))
    world.start(retry=RetryPolicy(delay=30))
    dead = {topic: world.write(20, topic) for topic in sorted(failing)}
    world.run(220)
    records = world.stream(100, 4)
    world.run(1)
    failing.add("t")
    world.run(2)
    failing -= {"t", "dead7"}
    healed, calls = world.now, len(world.calls)
    world.run(60)
    assert min(record.arrived for record in records if record.arrived > healed) < healed + 1
    assert arrived(dead["dead7"])
    assert len(world.calls) - calls < 60 * 25 + len(records)


def test_a_topic_that_was_dead_for_an_hour_is_back_within_seconds():
    world = World(lambda relay, topic, record: REFUSED if world.now < 3600 else (0.001, None))
    world.start()
    records = world.write(5000)
    world.run(3603)
    assert len(arrived(records)) > 4900
    assert len(world.calls) < len(records) + 3700


def test_a_slow_tail_does_not_narrow_the_flow():
    world = World(lambda relay, topic, record: (0.6 if record.size == 100 else 3, None))
    world.start()
    records = world.stream(200, 15, size=lambda: 101 if world.dice.random() < 0.01 else 100)
    world.run(22)
    assert arrived(records) == records
    assert percentile(records, 0.5) < 1


@pytest.mark.parametrize("seconds", [2.5, 3.9, 20])
def test_a_broker_that_is_slower_than_the_first_timeout_gets_a_longer_one(seconds):
    world = World(takes(seconds))
    world.start()
    records = world.stream(10, 60)
    world.run(60 + 10 * seconds)
    assert arrived(records) == records
    assert sum(record.calls - 1 for record in records) <= 60


def test_a_timeout_that_was_given_is_exact():
    world = World(takes(2.5))
    world.start(publish_timeout=2)
    records = world.write(5)
    world.run(300)
    assert not arrived(records)


@pytest.mark.parametrize(
    ("concurrency", "were_healthy"),
    [(8, False), (64, False), (64, True), (512, False), (512, True)],
)
@pytest.mark.parametrize("topics", [1, 16, 600])
@pytest.mark.parametrize("rate", [2, 50], ids=["quiet", "busy"])
def test_hanging_topics_leave_room_for_a_flow_that_answers(concurrency, were_healthy, topics, rate):
    if rate == 2 and were_healthy and topics == 600:
        topics = concurrency // 16  # More would meet the limit of promise 4 for a quiet flow.
    world = World(lambda _, topic, __: HANGS if topic != "t" and world.now > 3 else (0.002, None))
    world.start(concurrency=concurrency)
    for topic in range(topics if were_healthy else 0):
        world.write(2, f"h{topic}")
    world.write()
    world.run(2)
    records = world.stream(rate, 12)
    world.run(1.1)
    for topic in range(topics):
        world.write(4000 // topics, f"h{topic}")
    world.run(12)
    assert percentile(records, 0.99) < 0.5
    assert world.relays[0].peak_calls <= concurrency


@pytest.mark.parametrize("link", [REFUSED, HANGS])
@pytest.mark.parametrize("topics", [1, 20, 500])
def test_a_relay_with_a_bad_link_stands_aside(link, topics):
    world = World(lambda relay, topic, record: link if relay == 0 else (0.002, None))
    world.start(3)
    records = world.stream(200, 20, topic=lambda: f"t{world.dice.randrange(topics)}")
    world.run(20)
    assert "other relays go first" in world.relays[0].scheduler.trouble(world.now)
    world.run(60)
    assert arrived(records) == records
    assert percentile([record for record in records if record.written > 5], 0.99) < 0.1


@pytest.mark.parametrize("relays", [1, 3])
def test_a_throttle_rests_the_flow_on_every_relay(relays):
    used = Counter()

    def fifty_a_second(relay, topic, record):
        used[second := int(world.now)] += 1
        refusal = ThrottledError("quota", max(second + 1 - world.now - 0.005, 0.001))
        return 0.005, refusal if used[second] > 50 else None

    world = World(fifty_a_second)
    world.start(relays)
    records = world.write(1000)
    world.run(22)
    assert arrived(records) == records
    assert len(world.calls) < 1.2 * len(records)
    assert {record.attempts for record in records} == {0}
    rests = {int(at): at for at, _, _, results in reversed(world.calls) if results[0]}
    assert max(at - rests.get(int(at), at) for at, *_ in world.calls) < 0.25


@pytest.mark.parametrize("traits", [{}, {"max_batch": 500}])
@pytest.mark.parametrize(("rate", "relays"), [(50, 3), (50, 1), (1000, 3)])
def test_a_rate_limit_is_used_and_kept(rate, relays, traits):
    world = World(takes(0.005))
    world.start(relays, rate_limit=rate, traits=traits)
    records = world.write(6 * rate)
    world.run(5)
    starts = [at for at, _, call, _ in world.calls for _ in call]
    assert len(arrived(records)) >= 0.9 * 5 * rate
    assert max(bisect.bisect_left(starts, at + 1) - n for n, at in enumerate(starts)) <= 1.1 * rate


@pytest.mark.parametrize("relays", [1, 3])
def test_each_tenant_uses_and_keeps_its_own_rate(relays):
    world = World(takes(0.005))
    world.start(relays, tenant_rate_limit=20)
    tenants = [world.write(200, tenant=str(n)) for n in range(30)]
    exempt = world.write(1000)
    world.run(5)
    assert arrived(exempt) == exempt
    assert all(90 <= len(arrived(records)) <= 103 for records in tenants)


def test_tenants_with_one_record_each_go_at_a_quarter_of_one_tenants_rate():
    def seconds_to_drain(tenant_of):
        world = World(takes(0.002))
        records = [world.write(tenant=tenant_of(n))[0] for n in range(5000)]
        world.start(traits={"max_concurrency": 64})
        world.run(60)
        return percentile(records, 1)

    assert seconds_to_drain(str) < 4 * seconds_to_drain(lambda _: "one")


@pytest.mark.parametrize("were_healthy", [False, True])
@pytest.mark.parametrize(("tenants", "mebibytes"), [(4, 16), (40, 16), (40, 1)])
def test_large_records_that_hang_leave_memory_for_another_flow(tenants, mebibytes, were_healthy):
    world = World(lambda _, __, record: HANGS if record.size > 100 else (0.002, None))
    world.start()
    records = world.stream(50, 20)
    for tenant in range(tenants if were_healthy else 0):
        world.write(tenant=str(tenant))
    world.run(0.1)
    for tenant in range(tenants):
        world.write(2, tenant=str(tenant), size=mebibytes * 2**20)
    world.run(21)
    assert percentile(records, 1) < 0.5


@pytest.mark.parametrize("mail", [(1, None), HANGS, REFUSED], ids=["slow", "hangs", "refuses"])
def test_records_that_wait_for_another_topic_do_not_delay_the_rest_of_their_flow(mail):
    world = World(lambda _, topic, __: mail if topic == "mail" else (0.002, None))
    world.start(concurrency=64)
    free = []

    def order(number):
        if number % 2:
            world.write(topic="mail", key=number)
            world.write(key=number)
        else:
            free.extend(world.write(key=number))

    for number in range(6000):
        world.after(number / 1000, order, number)
    world.run(7)
    assert percentile(free, 0.99) < 0.5


def test_a_long_run_of_bad_records_does_not_keep_their_flow_down():
    world = World(lambda relay, topic, record: REFUSED if record.size == 1 else (0.001, None))
    world.start()
    world.write(3000, size=1)
    good = world.write(50)
    world.run(5)
    assert arrived(good) == good


def test_large_slow_records_leave_memory_for_another_flow():
    world = World(lambda relay, topic, record: (1.5 if topic == "large" else 0.001, None))
    relay = world.start()
    world.write(2000, "large", size=256 * 1024)
    world.run(10)
    records = world.stream(100, 5)
    world.run(6)
    assert percentile(records, 1) < 0.05
    assert MEMORY_BYTES / 2 < relay.peak_bytes < MEMORY_BYTES


def test_flows_that_have_gone_quiet_are_forgotten():
    world = World(takes(0.001))
    relay, records = world.start(), []
    for wave in range(25):
        for tenant in range(1000):
            records += world.write(tenant=f"{wave}-{tenant}")
        world.run(0.2)
    assert arrived(records) == records
    assert relay.peak_flows < 13_000
