"""Every agent's state, by slot, and the passes over the tree that change it."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedwatt_epos import step
from fedwatt_epos.costs import Array, Cost
from fedwatt_epos.step import Plans, Weights
from fedwatt_epos.tree import Tree

BLOCK_VALUES = 2**21


@dataclass(frozen=True)
class _Block:
    """Agents of one level that decide together. `holons` are the slots of their holons' roots."""

    slots: slice
    inner: slice
    below: slice
    holons: Array
    counts: Array
    plans: Plans
    weights: Weights
    inner_weights: Weights


class State:
    def __init__(self, tree: Tree, agents: Array, plans: Plans, cost: Cost, weights: Weights, seed: int) -> None:
        self.tree, self._agents, self._plans, self._cost, self._weights, self._seed = (
            tree,
            agents,
            plans,
            cost,
            weights,
            seed,
        )
        self._sizes, self._width = tree.subtree_sizes(), plans.values.shape[1]
        # The last parent may lack children. Rows of zeros stand in for them.
        self.sums, self._proposed = np.zeros((2, tree.size + tree.children, self._width))
        self.picks, self._proposed_picks = np.zeros((2, tree.size), int)
        self._accepted = np.ones(tree.size + tree.children, bool)
        self._blocks: dict[range, list[_Block]] = {}
        self._sweeps = 0
        self.messages = self.synchronised_messages = 0

    def _split(self, roots: range) -> Iterator[_Block]:
        tree, patterns = self.tree, 2 ** min(self.tree.children, step.MAX_EXHAUSTIVE_CHILDREN)
        most = max(BLOCK_VALUES // (self._width * max(int(self._plans.counts.mean()), patterns, tree.children)), 1)
        for depth, level in enumerate(tree.levels(roots)):
            for start in range(0, len(level), most):
                part = level[start : start + most]
                inner, holons = tree.inner(part), np.array(part)
                for _ in range(depth if roots.start else 0):
                    holons = (holons - 1) // tree.children
                holons *= bool(roots.start)
                slots, parents = slice(part.start, part.stop), slice(inner.start, inner.stop)
                below = slice(tree.children * inner.start + 1, tree.children * inner.stop + 1)
                weights = self._weights[slots], self._weights[parents]
                yield _Block(slots, parents, below, holons, self._sizes[holons], self._plans[slots], *weights)

    def _blocks_under(self, roots: range) -> list[_Block]:
        if roots not in self._blocks:
            self._blocks[roots] = list(self._split(roots))
        return self._blocks[roots]

    def _by_parent(self, rows: Array) -> Array:
        return rows.reshape(-1, self.tree.children, *rows.shape[1:])

    def _chances(self) -> Array:
        self._sweeps += 1
        return step.luck(self._seed, self._sweeps - 1, self._agents)

    def _propose(self, block: _Block, totals: Array, chances: Array, is_first: bool) -> None:
        slots, parents = block.slots, block.inner.stop - block.inner.start
        others, counts = totals - self.sums[slots], self._sizes[slots] if is_first else block.counts
        if parents:
            old, new = self._by_parent(self.sums[block.below]), self._by_parent(self._proposed[block.below])
            if not is_first:
                judged = totals[:parents], counts[:parents], new - old, chances[0, block.inner]
                accepted = step.judge(
                    self._cost, block.inner_weights, *judged, block.plans.scales(self._cost)[:parents]
                )
                self._accepted[block.below], new = accepted.ravel(), np.where(accepted[..., None], new, old)
            others[:parents] += (beneath := functools.reduce(np.add, new.transpose(1, 0, 2)))
        picks = step.choose(self._cost, block.weights, others, counts, block.plans, chances[1, slots])
        self._proposed_picks[slots] = picks
        block.plans.values.take(block.plans.starts + picks, 0, self._proposed[slots], "clip")
        if parents:
            self._proposed[block.inner] += beneath

    def _take(self, roots: range, picks: Array, sums: Array, *, where_accepted: bool) -> None:
        """Top-down. A slot counts as accepted if it and all between it and its root are."""
        self._accepted[roots.start : roots.stop], is_touched = True, np.zeros(self.tree.size, bool)
        for block in self._blocks_under(roots):
            self._by_parent(self._accepted[block.below])[...] &= self._accepted[block.inner, None]
            is_touched[block.slots] = True
        taken = np.flatnonzero(is_touched & (self._accepted[: self.tree.size] == where_accepted))
        self.picks[taken], self.sums[taken] = picks[taken], sums[taken]

    def iterate(self, roots: range = range(1), priced: Array | None = None) -> None:
        """One iteration in each holon under `roots`. The whole tree may go by a `priced` total instead of its own."""
        is_first, chances = not self._sweeps, self._chances()
        whole = np.broadcast_to(self.sums[0] if priced is None else priced, self.sums.shape)
        for block in reversed(self._blocks_under(roots)):
            totals = self.sums[block.holons] if roots.start else whole[: len(block.holons)]
            self._propose(block, totals, chances, is_first)
        self._take(roots, self._proposed_picks, self._proposed, where_accepted=True)
        links = self._sizes[roots.start : roots.stop] - 1
        self.messages += 2 * int(links.sum())
        self.synchronised_messages += 2 * int(links.max())

    def veto(self, roots: range, picks: Array, sums: Array) -> None:
        """Each root may send a child back to the state in `picks` and `sums`, which is the last that it agreed to."""
        chances, blocks = self._chances(), self._blocks_under(roots)
        self._accepted[:] = True
        for block in (block for block in blocks if block.slots.stop <= roots.stop):
            changes = self._by_parent(self.sums[block.below] - sums[block.below])
            judged = sums[block.slots], block.counts, changes, chances[0, block.slots]
            accepted = step.judge(self._cost, block.weights, *judged, block.plans.scales(self._cost))
            self._accepted[block.below] = accepted.ravel()
            self.sums[block.slots] = sums[block.slots] + (changes * accepted[..., None]).sum(1)
        self._take(roots, picks, sums, where_accepted=False)

    def climb(self, branch: int | None, inner_iterations: int) -> None:
        """A holarchic iteration: ever larger holons, in one `branch` of the root or in all, then the whole tree."""
        tree, before = self.tree, (self.picks.copy(), self.sums.copy())
        top = tree.children_of(0) if branch is None else tree.children_of(0)[branch : branch + 1]
        for level in [*tree.levels(top)[::-1], range(1)]:
            if roots := tree.inner(level):
                self.veto(roots, *before)
                for _ in range(inner_iterations):
                    self.iterate(roots)
