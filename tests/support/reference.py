import copy

import numpy as np
import torch

from fedwatt_agent.runtimes import choice
from fedwatt_export.eager import EagerTrainer
from fedwatt_export.example import Example
from fedwatt_export.subject import Subject
from fedwatt_wire.manifest import draw, graph_file, step_kind
from fedwatt_wire.messages import Recipe

RECIPES = Recipe(lr=0.005), Recipe(lr=0.002, momentum=0.8, weight_decay=0.01)
BATCH_SIZES = 7, 2, 13, 32  # export traces at 5, and tries 8, 3 and 16


def trainer_for(bundle, recipe, runtime="onnx", provider="cpu"):
    graph = bundle.folder / graph_file(runtime, step_kind(recipe))
    return choice.load(runtime, provider, graph, bundle.manifest, bundle.frozen(), threads=1)


def eager_for(bundle, model, example, loss_fn=None):
    return EagerTrainer(Subject(model, Example(example), loss_fn), bundle.manifest)


def assert_same_steps(ours, theirs, bundle, example, recipe):
    for trainer in ours, theirs:
        trainer.start(bundle.initial_weights(), recipe)
    for seed, size in enumerate(BATCH_SIZES, start=100):
        batch = [tensor.numpy() for tensor in Example(example).batch(size, seed)]
        batch += draw(bundle.manifest.train_noise, size, np.random.default_rng(seed))
        np.testing.assert_allclose(ours.step(batch), theirs.step(batch), rtol=1e-4, atol=1e-4)
    for tensor, got, expected in zip(bundle.manifest.weights, ours.weights(), theirs.weights(), strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4, err_msg=tensor.name, strict=True)
    assert any((old != new).any() for old, new in zip(bundle.initial_weights(), ours.weights(), strict=True))


def fedavg_in_pytorch(model, shards, rounds, steps, server_lr=1.0, proximal_mu=0.0, **sgd):
    total = sum(len(y) for _, y in shards)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for _ in range(rounds):
        states = []
        for x, y in shards:
            local = copy.deepcopy(model)
            optimizer = torch.optim.SGD(local.parameters(), **sgd)
            for _ in range(steps):
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(local(torch.from_numpy(x)), torch.from_numpy(y))
                if proximal_mu:
                    pairs = zip(local.parameters(), model.parameters(), strict=True)
                    loss += proximal_mu / 2 * sum((new - old.detach()).square().sum() for new, old in pairs)
                loss.backward()
                optimizer.step()
            states.append((local.state_dict(), len(y) / total))
        new = {}
        for key, old in model.state_dict().items():
            mean = sum(state[key].double() * share for state, share in states)
            mean = old + server_lr * (mean - old) if key in parameters else mean
            new[key] = mean if old.is_floating_point() else mean.round()
        model.load_state_dict(new)
    return model
