"""From devices' updates to the next version."""

from fedwatt_coordinator.aggregation.checks import FlawError, find_false_claim, measure
from fedwatt_coordinator.aggregation.model import GlobalModel

__all__ = ["FlawError", "GlobalModel", "find_false_claim", "measure"]
