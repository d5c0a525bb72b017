"""The tree is a heap: slot p has the children c p + 1 to c p + c. So a level, or its part in a branch, is a range."""

from dataclasses import dataclass

import numpy as np

from fedwatt_epos.costs import Array


@dataclass(frozen=True)
class Tree:
    size: int
    children: int

    def below(self, slots: range) -> range:
        return range(min(self.children * slots.start + 1, self.size), min(self.children * slots.stop + 1, self.size))

    def children_of(self, slot: int) -> range:
        return self.below(range(slot, slot + 1))

    def parent_of(self, slot: int) -> int | None:
        return (slot - 1) // self.children if slot else None

    def levels(self, top: range) -> list[range]:
        """From `top` down to the leaves."""
        levels = []
        while top:
            levels.append(top)
            top = self.below(top)
        return levels

    def inner(self, slots: range) -> range:
        """Those that have a child."""
        return range(slots.start, max(min(slots.stop, (self.size - 2) // self.children + 1), slots.start))

    def subtree_sizes(self) -> Array:
        sizes = np.ones(self.size, int)
        for level in self.levels(range(1))[:0:-1]:
            np.add.at(sizes, (np.array(level) - 1) // self.children, sizes[level.start : level.stop])
        return sizes


def placement(agents: int, seed: int | None) -> Array:
    """The agent in each slot. Without a seed the last agent is the root, as in the reference."""
    return np.arange(agents)[::-1] if seed is None else np.random.default_rng(seed).permutation(agents)
