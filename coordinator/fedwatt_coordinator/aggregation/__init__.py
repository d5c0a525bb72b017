"""From devices' updates to the next version."""

from fedwatt_coordinator.aggregation.checks import find_false_claim, find_flaw
from fedwatt_coordinator.aggregation.model import GlobalModel

__all__ = ["GlobalModel", "find_false_claim", "find_flaw"]
