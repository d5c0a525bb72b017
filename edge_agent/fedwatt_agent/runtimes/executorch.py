"""Training on ExecuTorch with XNNPACK. Its Python wheel needs PyTorch, so this module is imported only on use."""

import gc
import logging
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from executorch.extension.pybindings import portable_lib

from fedwatt_agent.optimizers import GRADIENT_ONLY, Optimizer, optimizer_for
from fedwatt_agent.runtimes import hyperparameters, proximal_pull
from fedwatt_agent.runtimes.errors import explained
from fedwatt_wire.manifest import Array, Manifest
from fedwatt_wire.messages import LocalConfig

_LIBRARY = "ExecuTorch"
_OVERREAD_VALUES = 16  # XNNPACK may read a few bytes past the end of a tensor
log = logging.getLogger(__name__)
_pool_users: WeakSet[object] = WeakSet()  # the trainers that hold a pointer to this process's one thread pool
_pool_lock = threading.Lock()


@contextmanager
def _silenced() -> Iterator[None]:
    """Discard what is written straight to standard error, as the thread pool's debugging notes are."""
    with Path(os.devnull).open("wb") as nowhere, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


def _join_thread_pool(trainer: object, threads: int) -> None:
    """Give the pool this many threads, unless another trainer uses it: resizing frees it, and that one would hang."""
    with _pool_lock, _silenced():
        if _pool_users and portable_lib._threadpool_get_thread_count() != threads:
            gc.collect()  # a trainer may be garbage that has not been collected yet
        if not _pool_users:
            portable_lib._unsafe_reset_threadpool(threads)
        _pool_users.add(trainer)
    if (current := portable_lib._threadpool_get_thread_count()) != threads:
        log.warning("ExecuTorch keeps %d threads, not %d, as other trainers may share them", current, threads)


def _copied(array: Array) -> torch.Tensor:
    """Return a copy that a program may read in place."""
    copy = np.empty(array.size + _OVERREAD_VALUES, array.dtype)[: array.size].reshape(array.shape)
    copy[...] = array
    return torch.from_numpy(copy)


class ExecuTorchTrainer:
    """A `Trainer` on ExecuTorch. Its state is the weights, followed by any momentum buffers.

    The program takes the batch, hyperparameters, frozen tensors and state, and returns the loss and the next state.
    That stays in the program's memory, from where the next step reads it.
    """

    label = "executorch/xnnpack"

    def __init__(self, graph: Path, manifest: Manifest, frozen: Iterable[Array], threads: int) -> None:
        self._manifest = manifest
        self._frozen = list(map(_copied, frozen))
        self._hyperparameters: list[torch.Tensor] = []
        self._state: list[torch.Tensor] = []
        self._outputs: list[torch.Tensor] = []
        self._pulls: list[Array] = []  # FedProx's constant for each parameter; empty without FedProx
        self._optimizer: Optimizer | None = None  # None while the program's own SGD does the update
        self._file = graph.read_bytes()  # which the program reads for as long as it runs
        with explained(_LIBRARY):
            _join_thread_pool(self, threads)
            self._step: Any = portable_lib._load_program_from_buffer(self._file).load_method("forward")
        metadata = self._step.method_meta()
        # Any outputs beyond the loss and the weights are momentum buffers.
        self._has_momentum = metadata.num_outputs() > 1 + len(manifest.weights)
        # A program from an earlier export copies its inputs into memory that its outputs share, so those need copies.
        self._copies_state = metadata.input_tensor_meta(metadata.num_inputs() - 1).is_memory_planned()

    def start(self, weights: Iterable[Array], local: LocalConfig) -> None:
        self._optimizer, self._state = None, list(map(_copied, weights))
        parameters = [tensor.numpy() for tensor in self._state[: len(self._manifest.parameters)]]
        if local.needs_gradients:
            self._optimizer, local = optimizer_for(local, parameters), GRADIENT_ONLY
        self._hyperparameters = list(map(_copied, hyperparameters(local).values()))
        self._pulls = [proximal_pull(local, array) for array in parameters] if local.proximal_mu else []
        if self._has_momentum:
            self._state += [_copied(np.broadcast_to(np.float32(0), array.shape)) for array in parameters]

    def step(self, batch: Sequence[Array], is_last: bool = False) -> float:
        # FedProx pulls each parameter towards its received value. The constant part of that pull enters the step
        # through the momentum buffers, which come after the weights in the state.
        for momentum, pull in zip(self._state[len(self._manifest.weights) :], self._pulls, strict=False):
            momentum.numpy()[...] += pull
        data = [torch.from_numpy(np.require(array, requirements=["C", "W"])) for array in batch]
        with explained(_LIBRARY):
            self._step.set_inputs([*data, *self._hyperparameters, *self._frozen, *self._state])
            self._step.execute()
            if self._copies_state or not self._outputs:
                self._outputs = self._step.get_outputs(clone_outputs=self._copies_state)
        loss, *state = self._outputs
        if self._optimizer:
            # The optimiser updates the parameters in place, and turns the gradients into a momentum of 0.
            self._state[len(self._manifest.parameters) :] = state[len(self._manifest.parameters) :]
            self._optimizer.step([tensor.numpy() for tensor in state[len(self._manifest.weights) :]], is_last)
        else:
            self._state = state
        return float(loss)

    def weights(self) -> list[Array]:
        # Copies, as nothing would keep the program's memory alive for a view of it.
        return [tensor.numpy().copy() for tensor in self._state[: len(self._manifest.weights)]]
