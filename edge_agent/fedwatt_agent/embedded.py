"""An agent inside an app's own process. `fedwatt.Agent` is this class."""

import atexit
import logging
import math
import threading
import time
from typing import TYPE_CHECKING, Any

from fedwatt_agent.cli.options import Options
from fedwatt_agent.data.names import as_datasets
from fedwatt_agent.device.final_model import FinalModel, ModelStore
from fedwatt_agent.service import Agent
from fedwatt_wire import FedwattError

if TYPE_CHECKING:
    from fedwatt_agent.prediction.predictor import Predictor

log = logging.getLogger(__name__)

MODEL_POLL_S = 0.1


def _no_data() -> None:
    raise FedwattError("an agent without data can only predict; give it data=... to start it")


class EmbeddedAgent:
    """Trains on an app's data in the background, whenever a coordinator asks.

        with fedwatt.Agent(data=(x, y), broker="mqtt://localhost", name="a"):
            ...

    `data` is one of these:

    - The path of an `.npz`, `.csv` or `.jsonl` file.
    - The path of a folder with a subfolder of photos for each class.
    - Arrays: `(x, y)`, `((x1, x2), y)` or a dict by column name, each a NumPy array, a list, a PyTorch tensor or
      numeric pandas columns. They are copied at once, checked as a file is, and never written to disk.
    - Strings, for a bundle with a tokenizer: `texts` or `(texts, labels)`. They are treated as arrays are.
    - A function that returns any of these. It is called on the training thread for each session, so the data may
      change. It must not call `stop`, which waits for that thread.
    - A dict of any of these by name, such as `{"digits": (x, y), "chat": "chat.jsonl"}`. A task picks one by its
      `dataset`. Data without a name is called "default".
    - None, for an agent that is never started and only calls `predict`.

    The other keywords are the options of `fedwatt-agent run`, with the same defaults and checks: `min_rows=1` is
    `--min-rows 1`, and `sensors=False` is `--no-sensors`. Only `name` (`--id`), `tags` (`--tag`), `keepers`
    (`--keeper`) and `transforms` (`--transform`) are spelt differently. `transforms` lists `DeviceTransform` objects,
    their classes or `"FILE.py:NAME"`.

    With `threads=1`, a session's CPU time is that of its training thread alone. With more threads, other work of this
    process can be counted in, up to `threads` times the training thread's time. If other agents or a coordinator run in
    this process, no CPU time is charged to more than one of them. A power sensor sees the whole machine.
    """

    def __init__(self, data: Any = None, **options: Any) -> None:
        self._has_data, sources = data is not None, as_datasets(_no_data if data is None else data)
        self._settings = Options.from_keywords(options).settings(sources, is_embedded=True)
        self.name = self._settings.name  # if none was given, `start` makes one up
        self._running: tuple[Agent, threading.Thread] | None = None
        self._error: Exception | None = None
        self._models = ModelStore(self._settings.state)
        self._seen_tags = self._tags_of(None)  # of the final models that the app knows of
        self._loaded: tuple[FinalModel, bool, Predictor] | None = None  # with the value of `personal`

    def __enter__(self) -> "EmbeddedAgent":
        return self.start()

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            self.stop()
        except Exception:
            if error is None:  # otherwise the app's own error goes first; ours is in the log
                raise

    def start(self) -> "EmbeddedAgent":
        """Connect, then train in the background. Raise if the data, the state folder or the broker is unusable.

        It does nothing if the agent is running. An agent that is still running when the app exits is stopped then.
        If an error ended the agent and has not been raised yet, this raises it instead of starting again.
        """
        if not self.wait(0):  # it is still running
            return self
        if not self._has_data:
            _no_data()
        agent = Agent(self._settings)
        agent.connect()
        thread = threading.Thread(target=self._serve, args=[agent], name=f"agent {agent.name}", daemon=True)
        self.name, self._running = agent.name, (agent, thread)
        thread.start()
        atexit.register(self.stop)
        return self

    def stop(self) -> None:
        """Drop any session after its current step, disconnect and release the state folder. Raises as `wait` does."""
        if self._running:
            self._running[0].stop()
        self.wait()

    def wait(self, timeout_s: float | None = None) -> bool:
        """Block until the agent has ended, and return whether it has. Raise, once, the error that ended it.

        An agent ends only on `stop` or on an error. When a run finishes, it waits for the next one.
        """
        if self._running:
            thread = self._running[1]
            thread.join(timeout_s)
            if thread.is_alive():
                return False
        atexit.unregister(self.stop)
        error, self._error, self._running = self._error, None, None
        if error:
            raise error
        return True

    def wait_for_model(self, timeout_s: float | None = None, *, new: bool = False, task: str | None = None) -> bool:
        """Block until this device has a final model, and return whether it has. One comes when a run ends.

        With `new`, a model counts only if it came after this object was made, and after the last wait that returned
        True. With `task`, only the model of that task or dataset counts. If the agent is not running, it returns at
        once. Raises as `wait` does.
        """
        deadline_s = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        is_over = False
        while not (tags := self._tags_of(task)) or (new and tags <= self._seen_tags):
            if is_over:
                return False
            left_s = max(deadline_s - time.monotonic(), 0)
            is_over = self.wait(min(MODEL_POLL_S, left_s)) or left_s <= MODEL_POLL_S
        self._seen_tags |= tags
        return True

    def predict(self, data: Any, *, personal: bool = True, task: str | None = None) -> list[dict[str, Any]]:
        """Return `{"predicted": ..., "probability": ...}` for each row, by the final model that this device has.

        `data` needs no labels. It is a path, a text or a list of texts, a list of the paths of photos, or the model's
        inputs: `x`, a tuple of several, or a dict by name. This works offline, whether or not the agent is running,
        and in any later process with the same `state` or `name`. It raises `FedwattError` if no model has come.

        The device's personal model is used if it has one, unless `personal` is False. If the device has the models of
        several tasks, `task` names one, or its dataset. Without it, a device whose data has no name uses the latest.
        """
        from fedwatt_agent.prediction.loading import choose_model, load_predictor

        state, loaded = self._settings.state, self._loaded
        if loaded is None or loaded[:2] != (choose_model(state, task), personal):
            loaded = self._loaded = None  # free the old model first
            model, predictor = load_predictor(state, self._settings.description.device.threads, task, personal=personal)
            loaded = self._loaded = model, personal, predictor
        return loaded[2].predictions(data)

    def _tags_of(self, task: str | None) -> set[str]:
        return {model.tag for model in self._models.whole_models() if task is None or model.is_called(task)}

    def _serve(self, agent: Agent) -> None:
        try:
            agent.serve()
        except Exception as error:
            log.error("the agent %s has stopped: %s", agent.name, error)
            self._error = error
