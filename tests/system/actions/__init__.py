"""What a run can do. An action is `async def act(world, rng)`, and notes what it did in
`world.history`. Several run at once. To add one, give it a weight here.
"""

from tests.system.actions import meetings, operating, subscribing, writing

ALWAYS = {
    writing.write: 20,
    subscribing.add_subscription: 4,
}
# Each seed leaves some of these out. An action that is always on would hide the faults that it
# happens to repair, as a restart does for a relay that has lost track of a record.
SOMETIMES = {
    writing.write_burst: 3,
    writing.change_records: 10,
    writing.stay_open: 4,
    operating.skip: 3,
    operating.fail: 2,
    operating.retry_failed: 3,
    operating.replay: 4,
    operating.resend: 2,
    operating.send_given_up: 3,
    operating.erase: 2,
    operating.prune: 1,
    operating.pause: 3,
    operating.outage: 3,
    subscribing.add_relay: 3,
    subscribing.restart: 3,
    subscribing.stop_abruptly: 2,
    subscribing.cut_connections: 2,
    subscribing.drain: 1,
    subscribing.drain_briefly: 1,
    subscribing.widen: 2,
    subscribing.set_topics: 1,
    subscribing.give_history: 2,
    subscribing.unsubscribe: 1,
    meetings.erase_during_commit: 4,
    meetings.subscribe_during_write: 2,
    meetings.end_then_cancel: 2,
    meetings.unsubscribe_then_erase: 1,
}
