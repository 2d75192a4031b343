"""What a healthy stream costs PostgreSQL does not grow with what was delivered before it."""

from statistics import median

# Indexes get deeper, and rows lie further apart.
MOST_GROWTH = 3
# How many records a statement's own reads are worth. With that, it does not matter how many claims
# the machine's speed spreads the records over.
RECORDS_A_STATEMENT = 2


def history_costs_nothing(history):
    # A relay may once read past what the others delivered. The median leaves that out.
    costs = [median(map(_cost, readings)) for readings in history.readings]
    if costs and max(costs) > MOST_GROWTH * costs[0]:
        yield f"The same stream read {costs[0]:.0f} buffers a record, and later {max(costs):.0f}."


def _cost(reading):
    return reading.buffers / (reading.records + RECORDS_A_STATEMENT * reading.statements)
