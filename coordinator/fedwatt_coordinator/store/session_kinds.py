"""Tells the kinds of row in the table `sessions` apart, by a mark in the session's name.

Besides training, a row may stand for giving a device the final model, or for work by a keeper or an aggregator.
"""

DELIVERY_MARK = "-final-"  # a device is given the final model
KEEPER_MARK = "-keeper-"  # a mask keeper works on a request
AGGREGATOR_MARK = "-aggregator-"  # a spell of an aggregator's work
AGGREGATED = "aggregated"  # the outcome of such a spell

# SQL conditions that hold for the rows of one kind, whatever their outcome.
IS_DELIVERY = f"instr(session, '{DELIVERY_MARK}')"
IS_KEEPER = f"instr(session, '{KEEPER_MARK}')"
IS_AGGREGATOR = f"instr(session, '{AGGREGATOR_MARK}')"

# SQL to follow FROM.
DEVICE_SESSIONS = f"sessions WHERE NOT {IS_KEEPER} AND NOT {IS_AGGREGATOR}"
TRAINING_SESSIONS = f"{DEVICE_SESSIONS} AND NOT {IS_DELIVERY}"
