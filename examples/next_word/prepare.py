"""Split a play by speaker. SOURCE is text such as Tiny Shakespeare: speeches between blank lines, each after NAME:."""

import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from model import ALPHABET, LETTERS, PADDING, VOCABULARY, WORDS

sys.path.append(str(Path(__file__).parents[1]))
import shards

START = "^"


def encode(speeches: list[list[str]], vocabulary: dict[str, int]) -> shards.Examples:
    """Each word's letters as input and the next word as label. Letter 0 is padding and word 0 is any rare word."""
    xs, ys = [], []
    for words in speeches:
        for at in range(0, len(words), WORDS):
            x, y = np.zeros((WORDS, LETTERS), np.int64), np.full(WORDS, PADDING)
            for step, (word, following) in enumerate(zip([START, *words][at:], words[at : at + WORDS], strict=False)):
                x[step, : len(word)] = [ord(letter) % (ALPHABET - 1) + 1 for letter in word[:LETTERS]]
                y[step] = vocabulary.get(following, 0)
            xs.append(x)
            ys.append(y)
    return np.stack(xs), np.stack(ys)


if __name__ == "__main__":
    args = shards.arguments(__file__, __doc__)
    parts = (speech.partition(":\n") for speech in args.source.read_text("utf-8").split("\n\n"))
    speeches = [(speaker, re.findall(r"[a-z']+|[.,!?;:]", text.lower())) for speaker, _, text in parts]
    test, train = speeches[::10], [speech for index, speech in enumerate(speeches) if index % 10]
    common = Counter(word for _, words in train for word in words).most_common(VOCABULARY - 1)
    vocabulary = {word: index for index, (word, _) in enumerate(common, start=1)}
    speakers = sorted({speaker for speaker, _ in train})
    groups = [set(speakers[device :: shards.DEVICES]) for device in range(shards.DEVICES)]
    devices = [encode([words for speaker, words in train if speaker in group], vocabulary) for group in groups]
    shards.save(args.out, devices, encode([words for _, words in test], vocabulary))
    # For simulations, in which each speaker is a device.
    by_speaker = np.repeat([speaker for speaker, _ in train], [-(-len(words) // WORDS) for _, words in train])
    x, y = encode([words for _, words in train], vocabulary)
    np.savez(args.out / "train.npz", x=x, y=y, speaker=by_speaker)
