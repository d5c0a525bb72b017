"""Keeps track of which layer each traced operator comes from, so that an error message can name the layer."""

import bisect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn


def _base_name(operator: Any) -> str:
    """Return the name that an operator shares with its overloads and its in-place version."""
    return str(getattr(operator, "overloadpacket", operator)).rstrip("_")


class LayerAttribution:
    """Records which layer of `model` is running during one trace, in the forward and in the backward pass."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._stack = ["the loss"]  # the running layers, innermost last; what runs outside the model is the loss
        # Autograd numbers its nodes in order of creation, so a node's number tells which layer made it. Each
        # entry is the first number of a stretch, and the layer that ran during that stretch.
        self._timeline: list[tuple[int, str]] = []
        self._origins: dict[str, str] = {}  # for each operator's name, the first layer that used it
        self._is_following = False

    @property
    def layer(self) -> str:
        """The layer that is running or, after an exception, the one that raised it."""
        node = torch._C._current_autograd_node()
        if node is None or not self._timeline:  # autograd has a current node only in the backward pass
            return self._stack[-1]
        next_stretch = bisect.bisect(self._timeline, node._sequence_nr(), key=lambda entry: entry[0])
        return self._timeline[max(next_stretch - 1, 0)][1]

    def origin(self, operator: Any) -> str:
        """Return the first layer that put `operator` in the graph."""
        return self._origins.get(_base_name(operator), "the model")

    def note_operator(self, operator: Any) -> None:
        """Credit an operator that has entered the graph to the running layer, if that is the first to use it."""
        if self._is_following and (name := _base_name(operator)) not in self._origins:
            self._origins[name] = self.layer

    @contextmanager
    def following(self) -> Iterator[None]:
        """Follow the model while it is traced inside this context."""
        with ExitStack() as stack:
            stack.enter_context(patch.object(self, "_is_following", True))
            for name, module in self._model.named_modules():
                label = f"layer {name!r} ({type(module).__name__})" if name else f"{type(module).__name__}.forward"
                stack.enter_context(module.register_forward_pre_hook(lambda *_, label=label: self._note_layer(label)))
                stack.enter_context(module.register_forward_hook(lambda *_: self._note_layer(None)))
            yield

    def _note_layer(self, entered: str | None) -> None:
        """Note that a layer was entered or, with None, that the innermost layer returned."""
        self._stack[:] = [*self._stack, entered] if entered else self._stack[:-1]
        self._timeline.append((torch._C._autograd._get_sequence_nr(), self._stack[-1]))
