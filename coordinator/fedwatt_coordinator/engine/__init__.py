"""Who trains when, and when a version is made. No I/O: a driver supplies events and the time."""

from fedwatt_coordinator.engine.core import Engine

__all__ = ["Engine"]
