"""A small MLP for any table: its first and last layers take their sizes from the schema."""

import torch
from torch import nn


def build(schema) -> tuple:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(schema.features, 32), nn.ReLU(), nn.Linear(32, schema.outputs))
    return model, schema.example()
