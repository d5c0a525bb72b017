"""The MLP of the consumer-behaviour study: 25 features, hidden layers of 192, 96 and 48, and 9 classes."""

import torch
from torch import nn


def build() -> tuple[nn.Module, tuple[torch.Tensor, torch.Tensor]]:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(25, 192),
        nn.ReLU(),
        nn.Linear(192, 96),
        nn.ReLU(),
        nn.Linear(96, 48),
        nn.ReLU(),
        nn.Linear(48, 9),
    )
    return model, (torch.randn(32, 25), torch.randint(9, (32,)))
