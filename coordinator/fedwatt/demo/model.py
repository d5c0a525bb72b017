"""The demo's model: a small CNN that takes images as bytes."""

import torch
from torch import nn

CLASSES = ("T-shirt", "Trousers", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")


class SmallCnn(nn.Module):
    """Classifies 28 x 28 greyscale images into ten classes."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 5, stride=2, padding=2),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(16 * 7 * 7, 64),
            nn.ReLU(),
            nn.Linear(64, 10),
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # Standardise by the mean and standard deviation of Fashion-MNIST's pixels.
        scores: torch.Tensor = self.layers((images.float() - 73) / 90)
        return scores


def build() -> tuple[nn.Module, tuple[torch.Tensor, torch.Tensor]]:
    """Return the model and an example batch, as `fedwatt export` expects."""
    torch.manual_seed(0)
    return SmallCnn(), (torch.randint(256, (8, 1, 28, 28), dtype=torch.uint8), torch.arange(8))
