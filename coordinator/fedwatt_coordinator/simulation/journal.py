"""Records what a simulation's costly steps gave, without any arrays, so that a replay can skip them.

Those steps are training a session, aggregating a round, scoring a version and making a personal model. Each entry is a
line of JSON, `[kind, name, fields]`, in the order of the steps. `checkpoint.py` explains the whole scheme.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NoReturn, TypeVar

import numpy as np

from fedwatt_agent.training.loop import Progress
from fedwatt_coordinator.algorithms import Update
from fedwatt_coordinator.engine.events import Lease, Verdict
from fedwatt_coordinator.run.evaluation import Metrics
from fedwatt_coordinator.simulation.training import NO_FILE, Result
from fedwatt_wire.messages import Offer, PersonalScores, Score, Usage
from fedwatt_wire.schema import SchemaError, structure, to_json

T = TypeVar("T")
Fields = dict[str, Any]
DIVERGED = "its replay differs from the first run"
_UPDATE_FIELDS = [field.name for field in fields(Update) if field.name not in ("entry", "read_unscaled")]


class ReplayError(BaseException):
    """The simulation cannot be replayed up to its checkpoint. The message says why.

    It is no `Exception`, as it passes through users' parts, which must not catch it and go on without the arrays.
    """


def refuse_reading(*_: object) -> NoReturn:
    """Stand in for arrays that a replay does not have."""
    raise ReplayError("a selector, round policy or callback reads weights or deltas, which are not kept")


@dataclass(frozen=True)
class Outcome:
    """What the engine is told of a session that reached its end: its `update`, or else a `verdict` and its `detail`.

    `has_local` says whether the session left the device new local tensors.
    """

    progress: Progress
    has_local: bool = False
    update: Update | None = None
    verdict: Verdict = "failed"
    detail: str = ""


@dataclass(frozen=True)
class Aggregation:
    """What became of a round's updates, and the keepers' work on them."""

    counted: Sequence[Update]
    rejected: Sequence[Update]
    keeper_work: Sequence[Usage]


class Journal:
    """Runs each step and notes its result, or, while it replays, returns the noted result instead.

    It notes nothing until `is_recording` is set.
    """

    def __init__(self) -> None:
        self.is_recording = False
        self._new: list[tuple[str, str, Any]] = []  # kept as objects, so that a short simulation never encodes them
        self._lines: Iterator[bytes] | None = None

    @property
    def is_replaying(self) -> bool:
        return self._lines is not None

    def replay(self, lines: Iterator[bytes]) -> None:
        self._lines = lines

    def end_replay(self) -> None:
        """Go over to running the steps. Raise `ReplayError` if entries are left."""
        if self._lines and next(self._lines, None):
            raise ReplayError(DIVERGED)
        self._lines = None

    def new_lines(self) -> bytes:
        """Return the entries since the last call."""
        entries, self._new = self._new, []
        return "".join(json.dumps(entry, separators=(",", ":"), default=_plain) + "\n" for entry in entries).encode()

    def _recall(self, kind: str, name: str, read: Callable[[Any], T]) -> T:
        """Return what `read` makes of the next entry. Raise `ReplayError` unless it has this kind and name."""
        assert self._lines
        entry = json.loads(next(self._lines, b"[]"))
        if entry[:2] != [kind, name]:
            raise ReplayError(DIVERGED)
        try:
            return read(entry[2])
        except SchemaError as error:
            raise ReplayError(f"its journal has a value that {error}") from None

    def _step(
        self, kind: str, name: str, run: Callable[[], T], write: Callable[[T], Any], read: Callable[[Any], T]
    ) -> T:
        if self.is_replaying:
            return self._recall(kind, name, read)
        value = run()
        if self.is_recording:
            self._new.append((kind, name, write(value)))
        return value

    def session(self, lease: Lease, run: Callable[[], Outcome]) -> Outcome:
        return self._step("session", _name_of(lease), run, _write_outcome, _read_outcome)

    def personalised(self, lease: Lease, run: Callable[[], Result]) -> Result:
        return self._step("personal", _name_of(lease), run, _write_personal, _read_personal)

    def scores(self, version: int, run: Callable[[], Metrics]) -> Metrics:
        return self._step("scores", str(version), run, dict, dict)

    def weights_sha256(self, version: int, run: Callable[[], str]) -> str:
        return self._step("weights", str(version), run, str, str)

    def note_aggregation(self, version: int, aggregation: Aggregation) -> None:
        if self.is_recording:
            updates = [list(map(_write_update, each)) for each in (aggregation.counted, aggregation.rejected)]
            self._new.append(("aggregation", str(version), [*updates, list(aggregation.keeper_work)]))

    def recall_aggregation(self, version: int) -> Aggregation:
        return self._recall("aggregation", str(version), _read_aggregation)


def _name_of(lease: Lease) -> str:
    return f"{lease.session} {lease.device} {lease.version}"


def _plain(value: object) -> Any:
    """Return a NumPy number or a message's dataclass as JSON's types."""
    return value.item() if isinstance(value, np.generic | np.ndarray) else json.loads(to_json(value))


def _write_update(update: Update) -> Fields:
    return {name: getattr(update, name) for name in _UPDATE_FIELDS}


def _read_update(stored: Fields) -> Update:
    score = structure(stored["score"], Score) if stored["score"] is not None else None
    return replace(Update(**stored), score=score, norms=tuple(stored["norms"]), read_unscaled=refuse_reading)


def _write_outcome(outcome: Outcome) -> Fields:
    update = outcome.update and _write_update(outcome.update)
    return vars(outcome) | {"progress": vars(outcome.progress), "update": update}


def _read_outcome(stored: Fields) -> Outcome:
    update = stored["update"] and _read_update(stored["update"])
    return replace(Outcome(**stored), progress=Progress(**stored["progress"]), update=update)


def _write_personal(result: Result) -> Fields:
    return {"fault": result.fault, "progress": vars(result.progress), "scores": result.offer and result.offer.personal}


def _read_personal(stored: Fields) -> Result:
    offer = None
    if stored["scores"] is not None:
        offer = Offer("replayed", NO_FILE, personal=structure(stored["scores"], PersonalScores))
    return Result(stored["fault"], offer, Progress(**stored["progress"]))


def _read_aggregation(stored: list[list[Fields]]) -> Aggregation:
    counted, rejected, keeper_work = stored
    work = [structure(usage, Usage) for usage in keeper_work]
    return Aggregation(list(map(_read_update, counted)), list(map(_read_update, rejected)), work)
