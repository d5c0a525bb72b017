"""A bundle's manifest. It fixes tensor names, shapes and types, so weights travel as bare bytes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedwatt_wire.messages import Blob, Name, Recipe
from fedwatt_wire.schema import Count, PositiveCount, Rule, SchemaError, parse_json, structure

Array = NDArray[Any]
DType = Literal["float32", "float64", "int64", "int32", "int16", "int8", "uint8", "bool"]

BUNDLE_FORMAT = 1
MAX_MANIFEST_BYTES = 16 * 2**20
MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "weights.bin"
FROZEN_FILE = "frozen.bin"
SGD_GRAPH = "train_sgd.onnx"
MOMENTUM_GRAPH = "train_momentum.onnx"
EVAL_GRAPH = "evaluate.onnx"
BUNDLE_FILES = (WEIGHTS_FILE, FROZEN_FILE, SGD_GRAPH, MOMENTUM_GRAPH, EVAL_GRAPH)


@dataclass(frozen=True)
class Column:
    """An array of a data file. `shape` is that of one example."""

    name: Name
    dtype: DType
    shape: tuple[Count, ...]


@dataclass(frozen=True)
class Tensor:
    """A parameter or buffer. `keys` are its `state_dict` entries: several if tied, none if not persistent."""

    name: str
    keys: tuple[str, ...]
    dtype: DType
    shape: tuple[Count, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Labels:
    """Present when `y` holds class numbers, 0 to `classes` - 1, or the `ignored` value."""

    classes: PositiveCount
    axis: PositiveCount
    ignored: int | None = None


@dataclass(frozen=True)
class Manifest:
    format: int
    inputs: tuple[Column, ...]
    target: Column
    labels: Labels | None
    min_batch: PositiveCount
    parameters: tuple[Tensor, ...]
    buffers: tuple[Tensor, ...]
    frozen: tuple[Tensor, ...]
    files: Annotated[
        dict[Name, Blob],
        Rule(f"a table with {', '.join(BUNDLE_FILES)}", lambda files: files.keys() >= set(BUNDLE_FILES)),
    ]

    def __post_init__(self) -> None:
        for name, tensors in (WEIGHTS_FILE, self.weights), (FROZEN_FILE, self.frozen):
            if sum(tensor.size_bytes for tensor in tensors) != self.files[name].size_bytes:
                raise SchemaError(f"its tensors do not add up to the size of {name}")

    @property
    def weights(self) -> tuple[Tensor, ...]:
        """What training changes, in the order in which it travels."""
        return self.parameters + self.buffers

    @property
    def columns(self) -> tuple[Column, ...]:
        """The arrays of a batch, in order."""
        return (*self.inputs, self.target)


def parse_manifest(payload: bytes) -> Manifest:
    data = parse_json(payload)
    found = data.get("format") if isinstance(data, dict) else None
    if type(found) is int and found > BUNDLE_FORMAT:
        raise SchemaError(f"bundle format {found} is newer than {BUNDLE_FORMAT}; upgrade fedwatt")
    return structure(data, Manifest)


def graph_for(recipe: Recipe) -> str:
    return SGD_GRAPH if recipe.is_plain_sgd else MOMENTUM_GRAPH


def pack(arrays: Iterable[Array]) -> bytes:
    return b"".join(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes() for array in arrays)
