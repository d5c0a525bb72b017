import torch
from torch import nn

from tests.support.samples import CLASSES, FEATURES


def mlp():
    """Its weights fill two chunks."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, CLASSES))
    return model, (torch.randn(8, FEATURES), torch.arange(8) % CLASSES)


class Awkward(nn.Module):
    """Every kind of state: BatchNorm's statistics and counter, tied, frozen, unused and constant tensors."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(FEATURES, 16).requires_grad_(False)
        self.norm = nn.BatchNorm1d(16)
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)
        self.second.weight = self.first.weight
        self.unused = nn.Linear(2, 2)
        self.head = nn.Linear(16, CLASSES)
        self.register_buffer("floor", torch.full((16,), -torch.inf))
        self.register_buffer("scale", torch.tensor(0.5), persistent=False)

    def forward(self, x):
        x = self.norm(self.frozen(x * self.scale))
        return self.head(self.second(torch.maximum(self.first(x), self.floor).tanh()))


def awkward():
    torch.manual_seed(0)
    return Awkward(), (torch.randn(8, FEATURES), torch.arange(8) % CLASSES)
