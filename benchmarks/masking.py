"""What masking costs a device, beside Flower's SecAgg+ functions, and what it costs a keeper.

Usage: python benchmarks/masking.py

Both sides mask an update of the FedAvg CNN, each in a process of its own, and they take turns. Training, transport and
the update's own memory are left out on both sides. Flower is installed under runs/, where flower.py finds it too.

With glibc's defaults, Flower gets much of its memory from the system again in each round. So it also runs in a process
that keeps its heap, and the ratios are to that one with 3 shares, which is its cheapest case.

The last table has the figures by which the simulator prices masking, in simulation/masking.py and hardware.py.
"""

import json
import os
import statistics
import subprocess
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import Device, example_model, export_once, print_table, work_folder
from flower import QUIET, install_flower

from fedwatt_agent.optimizers.cost import step_operations
from fedwatt_common.allocator import return_large_blocks
from fedwatt_coordinator.fleet.authority import Authority
from fedwatt_coordinator.fleet.register import new_user
from fedwatt_coordinator.keeper.folder import KeeperFolder
from fedwatt_coordinator.keeper.rules import Keeper
from fedwatt_coordinator.privacy.planning import make_plan
from fedwatt_coordinator.task import Task
from fedwatt_privacy.clipping import clip
from fedwatt_privacy.fixed_point import Contribution, word_count
from fedwatt_privacy.tickets import Binding, Signer
from fedwatt_privacy.upload import mask
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.keepers import Entry, Request
from fedwatt_wire.manifest import Array
from fedwatt_wire.messages import LocalConfig
from fedwatt_wire.privacy import Ticket
from fedwatt_wire.schema import to_json
from fedwatt_wire.tensor_bytes import bytes_of

TURNS, KEEPER_VERSIONS = 31, 7
DEVICES, GOAL, EXAMPLES, KEEPERS = 3000, 100, 20, 2
SHARES = 3, 11  # Flower takes no fewer than 3
MODES = {"masking alone": {"masking": True}, "masking and differential privacy": {"masking": True, "epsilon": 2}}
LOCAL = LocalConfig(batch_size=32)
KEPT_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**30)}
FLEET, RUN, SHA256 = "fleet", "run", "ab" * 32
# For each line of input, this runs the four stages of one client's round, with the defaults of `SecAggPlusWorkflow`.
# Its neighbours' work is not counted, and none of them drops out.
FLOWER_CLIENT = """
import importlib, json, sys, time, tracemalloc, numpy as np
from flwr.common import ndarrays_to_parameters
from flwr.common.secure_aggregation.secaggplus_constants import Key
from flwr.server.workflow import SecAggPlusWorkflow
mod = importlib.import_module("flwr.client.mod.secure_aggregation.secaggplus_mod")
update, examples = list(np.load(sys.argv[1]).values()), int(sys.argv[2])

def size(value):
    if isinstance(value, list):
        return sum(map(size, value))
    return len(value) if isinstance(value, bytes) else 8

for line in sys.stdin:
    shares, traces = json.loads(line)
    server = SecAggPlusWorkflow(shares, shares // 2 + 1)
    settings = {
        Key.SAMPLE_NUMBER: shares, Key.SHARE_NUMBER: shares, Key.THRESHOLD: server.reconstruction_threshold,
        Key.CLIPPING_RANGE: server.clipping_range, Key.TARGET_RANGE: server.quantization_range,
        Key.MOD_RANGE: server.modulus_range, Key.MAX_WEIGHT: server.max_weight,
    }
    states, cost = [mod.SecAggPlusState(nid=nid) for nid in range(shares)], [0.0, 0, 0]
    own = states[shares // 2]

    def stage(function, state, *arguments):
        if state is not own:
            return function(state, *arguments)
        if traces:
            tracemalloc.start()
        start_s = time.process_time()
        reply = function(state, *arguments)
        cost[0] += time.process_time() - start_s
        cost[1] += size(list(reply.values()))
        cost[2] = max(cost[2], tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        return reply

    keys = {str(state.nid): list(stage(mod._setup, state, settings).values()) for state in states}
    sent = {state.nid: stage(mod._share_keys, state, keys) for state in states}
    del sent[own.nid]
    texts = [each[Key.CIPHERTEXT_LIST][each[Key.DESTINATION_LIST].index(own.nid)] for each in sent.values()]
    received = {Key.CIPHERTEXT_LIST: texts, Key.SOURCE_LIST: list(sent)}
    stage(mod._collect_masked_vectors, own, received, examples, ndarrays_to_parameters(update))
    stage(mod._unmask, own, {Key.ACTIVE_NODE_ID_LIST: list(range(shares)), Key.DEAD_NODE_ID_LIST: []})
    print(json.dumps(cost), flush=True)
"""


class Cost(NamedTuple):
    """Of one round on one device. `peak_bytes` is known only if allocations were traced, which spoils the time."""

    cpu_s: float
    sent_bytes: int
    peak_bytes: int


def cpu_s_of(work: Callable[[], object]) -> float:
    start_s = time.process_time()
    work()
    return time.process_time() - start_s


class MaskedRun:
    """A run with enrolled devices, and keepers whose state is in `folder`. Its terms are planned from `privacy`."""

    def __init__(self, bundle: Bundle, update: list[Array], privacy: dict, folder: Path) -> None:
        self._manifest, self._update, self._authority = bundle.manifest, update, Authority.create(FLEET)
        self._folders = [KeeperFolder(folder / f"keeper-{number}") for number in range(KEEPERS)]
        self._keepers = [
            Keeper(each.path.name, each.key(), FLEET, self._authority.certificate) for each in self._folders
        ]
        task = Task(str(bundle.folder), privacy=privacy, server={"aggregation_goal": GOAL})
        self._terms = make_plan(task, self._manifest, DEVICES, tuple(each.address for each in self._keepers)).terms
        self.words = word_count(self._manifest, self._terms)

    def _identity(self, device: str) -> bytes:
        return self._authority.issue(new_user(device)).pem()

    def _mask(self, device: str, identity: bytes, changes: list[Array]) -> tuple[Ticket, Iterator[Array]]:
        binding = Binding(FLEET, RUN, SHA256, self._terms, self.words, device, device, 0, SHA256)
        return mask(self._manifest, Contribution(changes, (), EXAMPLES, 1.0), binding, Signer.parse(identity))

    def device_cost(self, traces: bool) -> Cost:
        """Do what masking adds to an agent's session: clip, read the key, seal and sign a ticket, and mask."""
        identity, changes = self._identity("device-1"), [array.copy() for array in self._update]
        if traces:
            tracemalloc.start()
        start_s = time.process_time()
        if self._terms.clip_norm:
            clip(changes, self._terms.clip_norm)
        ticket, blocks = self._mask("device-1", identity, changes)
        sent_bytes = len(to_json(ticket)) + sum(bytes_of(block).nbytes for block in blocks)
        cost = Cost(time.process_time() - start_s, sent_bytes, tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        return cost

    def keeper_cpu_s(self, version: int) -> tuple[float, float]:
        """Return the time that one keeper takes to check a full set, and to release it and store its state."""
        names = [f"device-{version}-{number}" for number in range(GOAL)]
        tickets = [self._mask(name, self._identity(name), self._update)[0] for name in names]
        entries = tuple(Entry(name, name, 0, SHA256, ticket) for name, ticket in zip(names, tickets, strict=True))
        check, release = (
            Request(step, RUN, SHA256, self._terms, self.words, version, entries) for step in ("check", "release")
        )
        reply = partial(self._folders[0].reply, self._keepers[0])
        return cpu_s_of(partial(reply, check)), cpu_s_of(partial(reply, release))


def flower_cost(client: subprocess.Popen, shares: int, traces: bool) -> Cost:
    print(json.dumps([shares, traces]), file=client.stdin, flush=True)
    return Cost(*json.loads(client.stdout.readline()))


def compare_devices(ours: dict[str, MaskedRun], clients: dict[str, subprocess.Popen]) -> None:
    sides = {
        f"{name}, {shares} shares": partial(flower_cost, client, shares)
        for name, client in clients.items()
        for shares in SHARES
    }
    sides |= {f"fedwatt, {mode}": run.device_cost for mode, run in ours.items()}
    turns = [[measure(traces=False) for measure in sides.values()] for _ in range(TURNS)]
    rows = []
    for at, (side, measure) in enumerate(sides.items()):
        cpu_s, traced = statistics.median(turn[at].cpu_s for turn in turns), measure(traces=True)
        low, ratio, high = statistics.quantiles(turn[at].cpu_s / turn[0].cpu_s for turn in turns)
        times = f"{cpu_s * 1000:.1f}", f"{ratio:.3f} ({low:.3f} to {high:.3f})"
        sizes = f"{traced.sent_bytes:,}", f"{traced.sent_bytes / turns[0][0].sent_bytes:.3f}"
        rows.append([side, *times, *sizes, f"{traced.peak_bytes / 1e6:.1f}"])
    print_table(["Side", "CPU ms", "Ratio (quartiles)", "Bytes sent", "Ratio", "Peak allocation, MB"], rows)


def keeper_constants(alone: MaskedRun, noised: MaskedRun) -> list[list[str]]:
    """Split a keeper's time into that of tickets, masks and noise, by the differences between its requests."""
    versions = range(1, KEEPER_VERSIONS + 1)
    turns = [(*alone.keeper_cpu_s(version), noised.keeper_cpu_s(version)[1]) for version in versions]
    check_s, release_s, noised_s = np.median(turns, axis=0)
    print(f"A keeper checks {GOAL} tickets in {check_s:.3f} s, and releases in {release_s:.3f} s, or {noised_s:.3f} s")
    return [
        ["TICKET_S", f"{check_s / GOAL:.2g}"],
        ["MASK_WORD_S", f"{(release_s - check_s) / (GOAL * alone.words):.2g}"],
        ["NOISE_WORD_S", f"{(noised_s - release_s) / noised.words:.2g}"],
    ]


def mask_operations(bundle: Bundle, run: MaskedRun) -> float:
    """Return how many operations of a training step take as long as quantising one value, or adding one mask to it."""
    rows, rng = LOCAL.batch_size, np.random.default_rng(0)
    step = partial(
        Device(bundle, LOCAL).step, [rng.integers(0, 256, (rows, 1, 28, 28), np.uint8), np.arange(rows) % 10]
    )
    steps = statistics.median(run.device_cost(traces=False).cpu_s / cpu_s_of(step) for _ in range(TURNS))
    return steps * step_operations(bundle.manifest, LOCAL).of(1, rows) / (run.words * (1 + KEEPERS))


def main() -> None:
    folder, rng = work_folder("flower"), np.random.default_rng(0)
    export_once(folder / "bundle", lambda: example_model("fashion_cnn"))
    bundle = Bundle.open(folder / "bundle")
    return_large_blocks()  # as `fedwatt-agent` does
    update = [rng.normal(0, 1e-3, tensor.shape).astype(np.float32) for tensor in bundle.manifest.parameters]
    np.savez(folder / "update.npz", *update)
    print(f"The update has {sum(array.size for array in update):,} values")
    command = [install_flower(folder), "-c", FLOWER_CLIENT, folder / "update.npz", str(EXAMPLES)]
    start = partial(subprocess.Popen, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with tempfile.TemporaryDirectory() as scratch:
        ours = {mode: MaskedRun(bundle, update, privacy, Path(scratch, mode)) for mode, privacy in MODES.items()}
        with start(env=os.environ | QUIET | KEPT_HEAP) as keeping, start(env=os.environ | QUIET) as usual:
            compare_devices(ours, {"Flower keeping its heap": keeping, "Flower": usual})
        alone, noised = ours.values()
        constants = [*keeper_constants(alone, noised), ["MASK_OPERATIONS", f"{mask_operations(bundle, noised):.0f}"]]
    print_table(["Constant", "Measured"], constants)


if __name__ == "__main__":
    main()
