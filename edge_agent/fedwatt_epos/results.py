"""What a solve gives, and the paper's ways to compare two."""

from dataclasses import dataclass
from typing import Literal

from fedwatt_epos.costs import Array
from fedwatt_epos.errors import EposError

Variant = Literal["classic", "priced"]


@dataclass(frozen=True)
class Solution:
    """Each array has a row for every iteration. Agents are in the order in which their plans were given."""

    variant: Variant
    slots: Array  # of each agent in the tree, where 0 is the root
    selections: Array
    responses: Array
    global_cost: Array
    local_cost: Array
    unfairness: Array
    combined_cost: Array
    messages: Array
    synchronised_messages: Array

    @property
    def selected(self) -> Array:
        return self.selections[-1]  # type: ignore[no-any-return]

    @property
    def response(self) -> Array:
        return self.responses[-1]  # type: ignore[no-any-return]


def improvement_index(baseline: float, holarchic: float) -> float:
    """Equation 1, from two final costs. It is positive where the holarchy did better."""
    return (baseline - holarchic) / (abs(baseline) + abs(holarchic) or 1)


def relative_performance(baseline: Array, holarchic: Array) -> float:
    """Equation 5, from two runs' costs: how far the holarchy's fell, as a share of the baseline's fall."""
    if baseline[0] == baseline[-1]:
        raise EposError("the baseline's cost did not fall, so there is nothing to compare with")
    return float((holarchic[0] - holarchic[-1]) / (baseline[0] - baseline[-1]))
