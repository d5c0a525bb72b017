"""Local training data. None of it, and no message about its values, leaves the device."""

from fedwatt_agent.data.dataset import Dataset
from fedwatt_agent.data.npz import DataError, read_headers

__all__ = ["DataError", "Dataset", "read_headers"]
