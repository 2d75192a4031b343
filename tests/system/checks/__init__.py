"""The promises. A check takes a `History`, and yields a sentence for each breach that it can prove.

It knows nothing of the tables, and allows every order of events that the spans allow. So a slow
machine can hide a breach, but cannot make one. To add a check, list it here.
"""

from tests.system.checks import arrival, cost, memory, order, progress, sending, telling

# A run goes on until these are content, or its patience ends.
EVENTUALLY = [
    arrival.every_record_arrives,
    arrival.every_replay_arrives,
]
ALWAYS = [
    sending.only_what_was_committed,
    sending.only_to_its_subscriptions,
    sending.never_after_a_cancel,
    sending.never_after_an_erase,
    sending.only_in_its_time,
    sending.not_while_paused,
    sending.no_repeat_without_a_fault,
    sending.no_replay_unasked,
    order.keys_keep_their_order,
    memory.ids_are_remembered,
    memory.records_are_kept_whole_or_erased,
    memory.what_waits_can_be_cancelled,
    telling.histories_invent_nothing,
    telling.histories_list_each_failure,
    telling.what_was_given_up_is_sent_again,
]
# A run under load has thousands of records, and does not read each back.
UNDER_LOAD = [
    progress.healthy_records_go_on,
    cost.history_costs_nothing,
    arrival.every_record_arrives,
    sending.only_what_was_committed,
    sending.not_while_paused,
    sending.no_repeat_without_a_fault,
    order.keys_keep_their_order,
]


def breaches(history, checks):
    return [f"{check.__name__}: {breach}" for check in checks for breach in check(history)]
