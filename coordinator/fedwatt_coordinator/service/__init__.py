"""Serves a run to real devices, over MQTT and on the wall clock."""

from fedwatt_coordinator.service.coordinator import Coordinator, TaskCoordinator

__all__ = ["Coordinator", "TaskCoordinator"]
