"""Building blocks for test models."""

import torch
from torch import nn


class Fn(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.inner = function, nn.ModuleList(modules)

    def forward(self, *inputs, **named):
        return self.function(*inputs, *self.inner, **named)


class Branches(nn.Module):
    """Each layer between two trained ones, so that both its input gradient and its own count."""

    def __init__(self, shape, layers):
        super().__init__()
        self.gains = nn.ParameterList(torch.randn(shape) for _ in layers)
        self.layers = nn.ModuleList(layer if isinstance(layer, nn.Module) else Fn(layer) for layer in layers)
        self.heads = nn.ModuleList(nn.LazyLinear(5) for _ in layers)

    def forward(self, x):
        parts = zip(self.gains, self.layers, self.heads, strict=True)
        return sum(head(layer(x * gain).flatten(1)) for gain, layer, head in parts)


def classify(model, *shape, count=20):
    x = torch.randn(count, *shape)
    with torch.no_grad():
        model(x)
    return model, (x, torch.randint(5, (count,)))
