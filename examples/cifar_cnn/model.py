"""A small CNN with BatchNorm for 32 x 32 colour images."""

import torch
from torch import nn


def block(channels_in: int, channels_out: int) -> list[nn.Module]:
    return [
        nn.Conv2d(channels_in, channels_out, 3, padding=1),
        nn.BatchNorm2d(channels_out),
        nn.ReLU(),
        nn.MaxPool2d(2),
    ]


class CifarCnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(*block(3, 32), *block(32, 64), *block(64, 64))
        self.scores = nn.Linear(64 * 4 * 4, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.scores(self.features((images.float() - 120) / 64).flatten(1))


def build() -> tuple[nn.Module, tuple[torch.Tensor, torch.Tensor]]:
    torch.manual_seed(0)
    return CifarCnn(), (torch.randint(256, (16, 3, 32, 32), dtype=torch.uint8), torch.randint(10, (16,)))
