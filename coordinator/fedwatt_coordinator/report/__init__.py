"""What a run achieved and cost."""

from fedwatt_coordinator.report.summary import summarise

__all__ = ["summarise"]
