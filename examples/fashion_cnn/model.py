"""The CNN of the FedAvg paper (McMahan et al. 2017): 1,663,370 parameters."""

import torch
from torch import nn


class FedAvgCnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 32, 5, padding=2)
        self.conv2 = nn.Conv2d(32, 64, 5, padding=2)
        self.hidden = nn.Linear(64 * 7 * 7, 512)
        self.scores = nn.Linear(512, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # Scaling inside the model lets devices keep their images as bytes.
        x = (images.float() - 73) / 90
        x = nn.functional.max_pool2d(self.conv1(x).relu(), 2)
        x = nn.functional.max_pool2d(self.conv2(x).relu(), 2)
        return self.scores(self.hidden(x.flatten(1)).relu())


def build() -> tuple[nn.Module, tuple[torch.Tensor, torch.Tensor]]:
    torch.manual_seed(0)
    return FedAvgCnn(), (torch.randint(256, (8, 1, 28, 28), dtype=torch.uint8), torch.arange(8))
