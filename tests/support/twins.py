"""Twin devices with the same data and files: the Python agent's worker, and the browser library's engine."""

import base64
import json
import shutil
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from fedwatt_agent.runtimes.selection import RuntimeSelection
from fedwatt_agent.service.cache import Cache
from fedwatt_agent.service.worker import Worker
from fedwatt_wire.compression import encode
from fedwatt_wire.files import blob_of
from fedwatt_wire.frozen import locations
from fedwatt_wire.local_tensors import Split
from fedwatt_wire.messages import Assign, LocalConfig, Offer, Usage
from fedwatt_wire.schema import structure, to_json

MIN_ROWS = 8
CALL = """
const [module, name, argument, done] = arguments;
import(module).then((exports) => exports[name](argument)).then(
  (value) => done(JSON.stringify({value: value ?? null})),
  (error) => done(JSON.stringify({error: `${error}\\n${error?.stack}`})));"""


def call_in_page(browser, module, name, argument):
    """Return what a function of a module in edge_agent/web/test/support gives, in the page that is open."""
    text = browser.driver.execute_async_script(CALL, f"/web/test/support/{module}", name, argument)
    outcome = json.loads(text)
    assert "error" not in outcome, outcome["error"]
    return outcome["value"]


@dataclass
class Update:
    """What a session gave. `answer` is all that the browser's engine said."""

    offer: Offer
    delta: bytes
    model: bytes | None
    answer: dict | None = None


class Twins:
    """`folder` must lie directly in the one that the open page's site serves at /devices/."""

    def __init__(self, browser, folder, bundle, arrays, min_rows=MIN_ROWS, memory_bytes=None):
        self.browser, self.folder, self.bundle, self.manifest = browser, folder, bundle, bundle.manifest
        self.min_rows, self.memory_bytes, self._sessions = min_rows, memory_bytes, 0
        self.cache = Cache(folder / "cache")
        self.set_data(arrays)
        shutil.copy(bundle.folder / "manifest.json", self.cache.path(bundle.manifest_blob))
        for blob, path, offset in locations(bundle.manifest, bundle.folder).values():
            self.cache.path(blob).write_bytes(path.read_bytes()[offset : offset + blob.size_bytes])

    def set_data(self, arrays):
        np.savez(self.folder / "data.npz", **dict(zip((c.name for c in self.manifest.columns), arrays, strict=True)))

    def assign(self, recipe=None, **fields):
        """Return the next session's assignment, from the bundle's first weights."""
        self._sessions += 1
        blob = self.bundle.manifest_blob
        assign = Assign(
            "run", f"s{self._sessions}", 0, blob, blob, LocalConfig(**recipe or {}), 2**40 + self._sessions, 60
        )
        assign = replace(assign, **fields)
        weights = b"".join(encode(self.manifest, assign.compression.download, self.bundle.initial_weights()))
        self.cache.path(blob_of(weights)).write_bytes(weights)
        return replace(assign, weights=blob_of(weights))

    def in_python(self, assign):
        runtimes = RuntimeSelection(1, "onnx", "cpu")
        with closing(
            Worker("a", self.folder / "data.npz", self.cache, self.folder, runtimes, self.min_rows, {})
        ) as worker:
            offer = worker.submit(assign, lambda: None).result.result()
            delta = worker.delta_path.read_bytes() if offer.delta.size_bytes else b""
            personal = worker.models.read().personal if assign.final else None
            return Update(offer, delta, personal and worker.models.path(personal).read_bytes())

    def call(self, name, assign, module="engine_device.js", **more):
        folder, fields = f"/devices/{self.folder.name}", json.loads(to_json(assign))
        argument = {"folder": folder, "assign": fields, "minRows": self.min_rows, "memoryBytes": self.memory_bytes}
        return call_in_page(self.browser, module, name, argument | more)

    def in_browser(self, assign):
        """Return the update, whose offer and usage must be valid as the coordinator reads them."""
        answer = self.call("session", assign)
        assert "error" not in answer, answer["error"]
        delta = base64.b64decode(answer["delta"])
        structure(answer["usage"], Usage)
        offer = structure(answer["offer"] | {"session": assign.session, "delta": vars(blob_of(delta))}, Offer)
        return Update(offer, delta, answer["model"] and base64.b64decode(answer["model"]), answer)

    def shared(self, assign):
        """Return the manifest that gives the layout of this session's delta."""
        return Split(self.manifest, assign.personal.local if assign.personal else ()).shared
