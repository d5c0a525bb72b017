"""Split the letters A to I of the Letter data. SOURCE is LetterRecognition.rda, from Debian's r-cran-mlbench."""

import sys
from pathlib import Path

import numpy as np
import rdata

sys.path.append(str(Path(__file__).parents[1]))
import shards

DEBIAN_FILE = Path("/usr/lib/R/site-library/mlbench/data/LetterRecognition.rda")
FEATURES, CLASSES = 25, 9

if __name__ == "__main__":
    args = shards.arguments(__file__, __doc__, DEBIAN_FILE)
    table = rdata.read_rda(args.source, default_encoding="ascii")["LetterRecognition"]
    y = table.pop("lettr").cat.codes.to_numpy()
    x, y = (table.to_numpy(np.float32)[y < CLASSES] - 7.5) / 3, y[y < CLASSES]  # features run from 0 to 15
    # The study's table is not public. This one has 16 features, so the model's other inputs stay 0.
    x = np.pad(x, [(0, 0), (0, FEATURES - x.shape[1])])
    cut = len(y) * 4 // 5
    shards.save(args.out, shards.dealt(x[:cut], y[:cut]), (x[cut:], y[cut:]))
