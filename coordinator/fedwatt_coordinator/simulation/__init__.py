"""Real training on a virtual fleet, under a virtual clock."""

from fedwatt_coordinator.simulation.simulator import Simulator, simulate

__all__ = ["Simulator", "simulate"]
