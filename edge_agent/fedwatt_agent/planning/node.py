"""One agent of I-EPOS. It does no I/O: it takes a message or the time, and returns what to send to whom.

A parent drives its children in numbered waves, and repeats itself until they answer. A child reports its subtree's
sum as it is, so the parent remembers nothing that a failure could make untrue. Whoever hears nothing from its parent
leads its own subtree, a holon, until the parent's next wave.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from fedwatt_epos import step
from fedwatt_epos.costs import Array, Cost
from fedwatt_wire.planning import Alive, PeerMessage, Place, Placed, PlanningMessage, Proposal, Tally, Verdict
from fedwatt_wire.vectors import from_vector, to_vector

REPEATS_IN_PATIENCE = 5
MIN_HOLON_ITERATIONS = 5
Sends = list[tuple[str | None, PlanningMessage]]  # None is the coordinator


@dataclass
class _Lead:
    """What only the root of a holon keeps."""

    price: step.Price
    last_iteration: int
    best: tuple[int, float] = (0, np.inf)  # agents, cost
    held: Verdict | None = None  # the last, until the coordinator asks


@dataclass
class _Wave:
    verdict: Verdict
    sent: dict[str, Verdict]
    answers: dict[str, Proposal] = field(default_factory=dict)
    result: Proposal | None = None
    pick: int | None = None
    accepted: set[str] = field(default_factory=set)


class Node:
    def __init__(self, place: Place, plans: step.Plans, cost: Cost, weights: step.Weights, now_s: float) -> None:
        self.place, self._plans, self._cost, self._weights = place, plans, cost, weights
        self._size, self._parent = plans.values.shape[1], place.parent
        self._heard_s = dict.fromkeys((*place.children, place.parent), now_s)
        self._pick: int | None = None
        self._best_pick: int | None = None
        self._wave: _Wave | None = None
        self._lead: _Lead | None = None
        self._waves = self._parents_wave = 0
        self._is_asked = False
        self._repeat_s = now_s

    @property
    def is_final(self) -> bool:
        return bool(self._wave and self._wave.verdict.is_last)

    @property
    def wake_s(self) -> float:
        return self._repeat_s

    @property
    def pick(self) -> int:
        """With no iteration behind it, the best plan by itself."""
        if self._pick is None:
            self._pick = self._choose(np.zeros(self._size), 1, 0)
        return self._pick

    def tick(self, now_s: float) -> Sends:
        sends = self._advance(now_s)
        if now_s >= self._repeat_s:
            self._repeat_s = now_s + self.place.patience_s / REPEATS_IN_PATIENCE
            alive, wave = Alive(self.place.plan), self._wave
            sends += [(c, wave.sent[c] if wave and c not in wave.answers else alive) for c in self.place.children]
            sends += self._answer() or [(self._parent, alive)] * self._is_attached(now_s)
        return sends

    def ask(self, now_s: float) -> Sends:
        """The coordinator asks only where it gets no tally from above, so the parent is left for good."""
        self._is_asked, self._parent = True, None
        return self._advance(now_s) + (self._answer() or [(None, Placed(self.place.plan))])

    def handle(self, sender: str, message: PeerMessage, now_s: float) -> Sends:
        if sender not in self._heard_s:
            return []
        self._heard_s[sender], wave, sends = now_s, self._wave, Sends()
        match message:
            case Verdict() if (
                sender == self._parent and message.wave > self._parents_wave and self._is_sound(message.total)
            ):
                follows = self._lead is None and message.wave == self._parents_wave + 1
                self._parents_wave, self._lead = message.wave, None
                sends = (
                    self._answer()
                    if self.is_final
                    else self._begin(replace(message, is_approved=message.is_approved and follows))
                )
            case Proposal() if wave and not wave.result and sender in wave.sent and message.wave == self._waves:
                if self._is_sound(message.current) and self._is_sound(message.proposed):
                    wave.answers[sender] = message
        return sends + self._advance(now_s)

    def _is_sound(self, vector: str) -> bool:
        return from_vector(vector, self._size) is not None

    def _vector(self, vector: str) -> Array:
        return np.asarray(from_vector(vector, self._size))

    def _is_alive(self, neighbour: str, now_s: float) -> bool:
        return now_s - self._heard_s[neighbour] < self.place.patience_s

    def _is_attached(self, now_s: float) -> bool:
        return self._parent is not None and self._lead is None and self._is_alive(self._parent, now_s)

    def _answer(self) -> Sends:
        if self._wave is None or (result := self._wave.result) is None:
            return []
        if self._is_asked and self.is_final:
            return [(None, Tally(result.plan, result.current, result.agents, result.missing))]
        is_owed = self._parent and self._lead is None and self._parents_wave
        return [(self._parent, replace(result, wave=self._parents_wave))] if is_owed else []

    def _begin(self, verdict: Verdict) -> Sends:
        """Top-down."""
        done = self._wave if verdict.is_approved and self._wave and self._wave.result else None
        if done and done.pick is not None:
            self._pick = done.pick
        if verdict.is_best:
            self._best_pick = self._pick
        if verdict.returns_to_best and self._best_pick is not None:
            self._pick = self._best_pick
        self._waves += 1
        accepted = done.accepted if done else set()
        sent = {c: replace(verdict, wave=self._waves, is_approved=c in accepted) for c in self.place.children}
        self._wave = _Wave(verdict, sent)
        return list(sent.items())

    def _advance(self, now_s: float) -> Sends:
        sends = Sends()
        if self._lead is None and not self.is_final and not self._is_attached(now_s):
            sends += self._begin(self._take_the_lead())
        while wave := self._wave:
            if wave.result is None:
                if any(c not in wave.answers and self._is_alive(c, now_s) for c in self.place.children):
                    break
                self._decide(wave)
                sends += self._answer()
            if self._lead is None or self.is_final:
                break
            verdict = self._lead.held or self._next_verdict(self._lead, wave)
            if verdict.is_last and not self._is_asked:
                self._lead.held = verdict
                break
            sends += self._begin(verdict)
        return sends

    def _take_the_lead(self) -> Verdict:
        place, wave = self.place, self._wave
        iteration = wave.verdict.iteration if wave else 0
        last = max(place.iterations, iteration + MIN_HOLON_ITERATIONS * bool(wave))
        self._lead = _Lead(step.Price(last), last)
        # The first wave only finds out who is left, so there is no total to go by.
        return Verdict(place.plan, 1, iteration, False, to_vector(np.zeros(self._size)), agents=0)

    def _next_verdict(self, lead: _Lead, wave: _Wave) -> Verdict:
        place, result, iteration = self.place, wave.result, wave.verdict.iteration + 1
        assert result is not None
        total = self._vector(result.proposed)
        cost = self._weights.combined(self._cost(total[None, :-2]), total[None], result.agents).item()
        if is_best := result.agents != lead.best[0] or cost < lead.best[1]:
            lead.best = result.agents, cost
        is_last = iteration >= lead.last_iteration
        handed = lead.price.added_to(total, iteration) if place.is_priced else total
        returns = is_last and place.is_priced and lead.best[1] < cost
        return Verdict(place.plan, 1, iteration, True, to_vector(handed), result.agents, is_best, is_last, returns)

    def _chances(self, iteration: int) -> Array:
        return step.luck(self.place.seed, iteration, np.array([self.place.agent]))

    def _choose(self, others: Array, agents: int, iteration: int) -> int:
        chances = self._chances(iteration)[1]
        return int(step.choose(self._cost, self._weights, others[None], np.array([agents]), self._plans, chances)[0])

    def _decide(self, wave: _Wave) -> None:
        """Bottom-up. It is the solver's step, with zeros for the children that are not there."""
        place, verdict, values = self.place, wave.verdict, self._plans.values
        old, new = np.zeros((2, 1, max(place.fanout, len(place.children)), self._size))
        for at, child in enumerate(place.children):
            if answer := wave.answers.get(child):
                old[0, at], new[0, at] = self._vector(answer.current), self._vector(answer.proposed)
        agents, beneath = 1 + sum(answer.agents for answer in wave.answers.values()), old.sum(1)[0]
        total = self._vector(verdict.total) if verdict.agents and not verdict.is_last else None
        if self._pick is None:  # as in iteration 0, which needs no approval
            self._pick, total = self._choose(beneath, agents, verdict.iteration), None
        current = proposed = values[self._pick] + beneath
        if total is not None:
            if place.children:
                judged = total[None], np.array([verdict.agents]), new - old, self._chances(verdict.iteration)[0]
                accepted = step.judge(self._cost, self._weights, *judged, self._plans.scales(self._cost))
                wave.accepted = {
                    child for child, is_in in zip(place.children, accepted[0], strict=False) if is_in
                } & wave.answers.keys()
                beneath = np.where(accepted[..., None], new, old).sum(1)[0]
            wave.pick = self._choose(total - current + beneath, verdict.agents, verdict.iteration)
            proposed = values[wave.pick] + beneath
        missing = [n for c in place.children for n in (wave.answers[c].missing if c in wave.answers else [c])]
        wave.result = Proposal(
            place.plan, 1, to_vector(current), to_vector(proposed), agents, tuple(missing * verdict.is_last)
        )
