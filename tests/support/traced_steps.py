"""A model's traced step on ONNX Runtime, without the rest of export, so that a test can afford many random models."""

import copy

import numpy as np
import torch

from fedwatt_agent.runtimes.errors import explained
from fedwatt_agent.runtimes.noise import draw
from fedwatt_agent.runtimes.onnx import session_with_constants
from fedwatt_export.inspection.example import Example
from fedwatt_export.inspection.preparation import prepared
from fedwatt_export.model_spec import ModelSpec
from fedwatt_export.to_onnx.convert import to_onnx
from fedwatt_export.tracing.noise import ExplicitNoise
from fedwatt_export.tracing.training_step import trace_training

RATE = 2.0**20  # so that the rounding of the weights hides no gradient


class TracedStep:
    """Every parameter of the model must train. A batch is the model's inputs, and then the target."""

    def __init__(self, model, batch, loss_fn):
        self.model, self.loss_fn = model, loss_fn
        with prepared(model):
            self.graph = trace_training(ModelSpec(model, Example((batch[:-1], batch[-1])), loss_fn)).graphs["sgd"]
        self.onnx = to_onnx(self.graph)
        self._session, _ = session_with_constants(self.onnx, {}, 1, "cpu")

    def _noise(self, batch):
        return draw(self.graph.noise, len(batch[0]), np.random.default_rng(0))

    def ours(self, batch):
        """Return the loss and each parameter's gradient."""
        weights = [parameter.detach().numpy() for parameter in self.model.parameters()]
        data = [*(tensor.numpy() for tensor in batch), *self._noise(batch)]
        feeds = {f"d{at}": each for at, each in enumerate(data)} | {f"w{at}": each for at, each in enumerate(weights)}
        with explained("ONNX Runtime"):
            loss, *updated = self._session.run(None, feeds | {"lr": np.array(RATE, np.float32)})
        return [loss, *((old - new) / RATE for old, new in zip(weights, updated, strict=True))]

    def pytorch(self, batch):
        """Return the same from PyTorch in float64."""
        model = copy.deepcopy(self.model).double()
        *inputs, target = (tensor.double() if tensor.is_floating_point() else tensor for tensor in batch)
        with ExplicitNoise(self._noise(batch)):
            loss = self.loss_fn(model(*inputs), target)
        return [each.detach().numpy() for each in (loss, *torch.autograd.grad(loss, list(model.parameters())))]

    def assert_same(self, batch, tolerance=1e-4):
        """The `tolerance` is a share of each tensor's largest value."""
        names = ["the loss", *dict(self.model.named_parameters())]
        for name, ours, expected in zip(names, self.ours(batch), self.pytorch(batch), strict=True):
            atol = tolerance * np.abs(expected).max() + 1e-8
            np.testing.assert_allclose(ours, expected, rtol=0, atol=atol, err_msg=name, equal_nan=False)
