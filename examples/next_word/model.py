"""The next-word model of the Green Federated Learning study: a character CNN, an LSTM and an MLP decoder."""

import torch
from torch import nn

WORDS, LETTERS = 16, 10  # in a sequence, and in a word
ALPHABET, VOCABULARY = 64, 1000
PADDING = -100  # the label that cross-entropy ignores


class NextWord(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.letters = nn.Embedding(ALPHABET, 16, padding_idx=0)
        self.filters = nn.Conv1d(16, width // 2, 3, padding=1)
        self.lstm = nn.LSTM(width // 2, width, batch_first=True)
        self.decoder = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, VOCABULARY))

    def forward(self, letters: torch.Tensor) -> torch.Tensor:
        """From (batch, WORDS, LETTERS) to scores of shape (batch, WORDS, VOCABULARY)."""
        spelled = self.letters(letters.flatten(0, 1)).transpose(1, 2)
        words = self.filters(spelled).relu().max(dim=2).values
        states, _ = self.lstm(words.unflatten(0, (-1, WORDS)))
        return self.decoder(states)


def loss(scores: torch.Tensor, words: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(scores.flatten(0, 1), words.flatten(), ignore_index=PADDING)


def build(width: int = 128) -> tuple:
    torch.manual_seed(0)
    example = torch.randint(ALPHABET, (16, WORDS, LETTERS)), torch.randint(VOCABULARY, (16, WORDS))
    return NextWord(width), example, loss
