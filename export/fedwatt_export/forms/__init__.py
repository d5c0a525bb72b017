"""How operators are written in terms of those that the runtimes have."""

from torch._decomp import core_aten_decompositions

from fedwatt_export.forms import convolution, elementwise, normalisation, pooling
from fedwatt_export.forms.table import EARLY, LATE, Table

__all__ = ["EARLY", "Table", "convolution", "elementwise", "late", "normalisation", "pooling"]


def late() -> Table:
    return {**core_aten_decompositions(), **LATE}
