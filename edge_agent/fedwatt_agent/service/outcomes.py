"""What an agent tells its owner and the coordinator when a session ends, and what it does about a failure."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path

from fedwatt_agent.data import DataError
from fedwatt_agent.data.source import Source
from fedwatt_agent.device.state import State
from fedwatt_agent.privacy.demands import OwnerDeclinedError
from fedwatt_agent.runtimes.errors import UnusableError
from fedwatt_agent.service.declines import UNUSABLE_DATA, Declines
from fedwatt_agent.service.worker import NoSuchDatasetError
from fedwatt_agent.training.loop import TrainingError
from fedwatt_agent.training.row_floor import TooLittleDataError
from fedwatt_agent.training.transforms import TransformError
from fedwatt_common.logs import event as log_event
from fedwatt_wire.messages import DECLINED, Assign, Log
from fedwatt_wire.schema import as_text

log = logging.getLogger(__name__)


class Failures:
    """Decides whether a failed session stops the agent, makes it decline the run, or only ends that session.

    An agent stops only if it has one dataset, a coordinator with one task, and an error in data that it has never
    trained on. That is most likely a mistake in setting up, and it has no other work to do.
    """

    def __init__(self, sources: Mapping[str, Source], state: State) -> None:
        self.declines, self._state, self._has_one_dataset = Declines(sources), state, len(sources) == 1
        first = next(iter(sources.values()))
        self._data_file = str(first.resolve()) if isinstance(first, Path) else ""
        # Whether the only dataset has ever been trained on, also before a restart.
        self._has_trained = bool(self._data_file) and state.recall("trained_on") == self._data_file
        self._last_error = ""

    def note_success(self, assign: Assign) -> None:
        self._last_error = ""
        if assign.final:
            return
        self.declines.forget(assign.run)
        if self._has_one_dataset and not self._has_trained:
            self._state.remember("trained_on", self._data_file)
            self._has_trained = True

    def is_fatal(self, assign: Assign, error: BaseException) -> bool:
        is_new_data = self._is_only_work(assign) and not self._has_trained
        return isinstance(error, DataError) and is_new_data and not assign.final

    def note(self, assign: Assign, error: BaseException) -> None:
        """Log an error in full for the owner, unless it is a repeat. Decline the run if it would happen again."""
        message = _with_task(assign, str(error) or type(error).__name__)
        if message != self._last_error:
            self._last_error = message
            log.error("%s", message)
        if isinstance(error, NoSuchDatasetError) or (isinstance(error, OwnerDeclinedError) and error.is_lasting):
            self.declines.add(assign, as_text(str(error)), time.monotonic())
        elif isinstance(error, DataError | TooLittleDataError) and not (assign.final or self._is_only_work(assign)):
            self.declines.add_for_data(assign, time.monotonic())

    def _is_only_work(self, assign: Assign) -> bool:
        return self._has_one_dataset and not assign.task


def public_detail(error: BaseException, *, is_private: bool = False) -> str:
    """Return what the coordinator is told about an error, which must reveal nothing about the data.

    Under privacy terms, it is not even told whether the data is too short or does not fit.
    """
    if is_private and isinstance(error, DataError | TooLittleDataError):
        return UNUSABLE_DATA.removeprefix(DECLINED)
    if isinstance(error, DataError):
        return "its data does not fit the model; the agent's output says why"
    if isinstance(error, TransformError):
        return f"the transform {error.name} failed; the agent's output says why"
    if isinstance(error, TrainingError | UnusableError):
        return as_text(str(error))
    return f"{type(error).__name__}; the agent's output says why"


def log_outcome(assign: Assign, record: Log) -> None:
    version, usage = assign.version, record.usage
    message = f"version {version}: {record.outcome}, {usage.steps} steps in {usage.compute_s:.2f} s"
    if assign.final:
        outcome = "stored, for `fedwatt-agent predict`" if record.outcome == "completed" else record.outcome
        message = f"the final model, version {version}: {outcome}"
    if usage.loss is not None:
        message += f", loss {usage.loss:.4f}"
    if record.outcome == "timed_out":
        message += f"; {record.detail}"
    fields = {"task": assign.task} if assign.task else {}
    event = log_event("session", session=record.session, version=version, outcome=record.outcome, **fields)
    log.info("%s", _with_task(assign, message), extra=event)


def _with_task(assign: Assign, message: str) -> str:
    return f"task {assign.task}: {message}" if assign.task else message
