"""A grid of simulations, on local processes or a Dask cluster."""

from fedwatt_coordinator.sweep.grid import Point, load_grid
from fedwatt_coordinator.sweep.running import sweep

__all__ = ["Point", "load_grid", "sweep"]
