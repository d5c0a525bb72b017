"""A bundle's manifest: it describes the model's data, tensors and graphs.

It fixes the tensors' names, shapes and types, so weights can travel as bare bytes. `docs/protocol.md` specifies it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from fedwatt_wire.accumulation import Accumulation
from fedwatt_wire.adapter import Adapter
from fedwatt_wire.images import Images
from fedwatt_wire.messages import Blob, LocalConfig, Name
from fedwatt_wire.prediction import PREDICT_GRAPH, Prediction
from fedwatt_wire.schema import (
    Count,
    PositiveCount,
    Rule,
    SchemaError,
    Sha256,
    between,
    omit_if_default,
    parse_json,
    structure,
)
from fedwatt_wire.statistics import ClassOutputs
from fedwatt_wire.table import Table
from fedwatt_wire.text import TOKENIZER_FILE, Text

Array = NDArray[Any]
DType = Literal["float32", "float64", "int64", "int32", "int16", "int8", "uint8", "bool"]
Runtime = Literal["onnx", "executorch"]
StepKind = Literal["sgd", "momentum"]  # which of a bundle's two training graphs; see `step_kind`
Combination = Literal["sum", "max", "min", "size", "rows", "fixed"]  # see `Part`

BUNDLE_FORMAT = 2
# All that `Manifest.features` can list.
BUNDLE_FEATURES: tuple[str, ...] = (
    "int8",
    "free_length",
    "table",
)  # fmt: skip
HYPERPARAMETERS = ("lr", "momentum", "weight_decay")  # the scalar inputs of a training graph
MIN_MOMENTUM = 1e-12  # stands in for a momentum of 0 wherever momentum is a divisor
MAX_MANIFEST_BYTES = 16 * 2**20
MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "weights.bin"
FROZEN_FILE = "frozen.bin"  # the tensors that training never changes
EVAL_GRAPH = "evaluate.onnx"
PREFIX_GRAPH = "prefix.onnx"  # see `Prefix`
MAX_SCORING_BYTES = 2**30  # the memory allowed for scoring with a loss that needs all the rows at once
_SUFFIXES: dict[Runtime, str] = {"onnx": "onnx", "executorch": "pte"}
_REQUIRED = (WEIGHTS_FILE, FROZEN_FILE, EVAL_GRAPH)
_HAS_REQUIRED_FILES = Rule(f"a table with {', '.join(_REQUIRED)}", lambda files: files.keys() >= set(_REQUIRED))


def graph_file(runtime: Runtime, kind: StepKind) -> str:
    """Return the name of a training graph's file in the bundle."""
    return f"train_{kind}.{_SUFFIXES[runtime]}"


def suffix_file(name: str) -> str:
    """Return the name of the file that has the suffix of the graph `name`. See `Prefix`."""
    return f"suffix_{name}"


def session_files(runtime: Runtime, local: LocalConfig, only_scores: bool = False) -> list[str]:
    """Return the bundle's files that a device needs for a session, besides the manifest and the current weights.

    A session that `only_scores` evaluates the weights on held-out rows, and does not train.
    """
    training = [] if only_scores else [graph_file(runtime, step_kind(local))]
    scoring = [EVAL_GRAPH] if local.holdout else []
    return [*training, *scoring, FROZEN_FILE]


def step_kind(local: LocalConfig) -> StepKind:
    """Return which training graph to use. "momentum" can do everything; "sgd" is plain SGD, in less memory."""
    is_plain = local.momentum == local.weight_decay == local.proximal_mu == 0 and not local.needs_gradients
    return "sgd" if is_plain else "momentum"


BUNDLE_FILES = (
    *_REQUIRED,
    TOKENIZER_FILE,
    *(graph_file(runtime, kind) for runtime in _SUFFIXES for kind in get_args(StepKind)),
)
BUNDLE_FILES += (PREDICT_GRAPH,)
BUNDLE_FILES += (PREFIX_GRAPH, *(suffix_file(name) for name in BUNDLE_FILES if name.startswith(("train", "eval"))))


@dataclass(frozen=True)
class Column:
    """One array of the data: a model input or the target. `shape` is that of one example.

    If the model uses the array's values as indices, such as into an embedding, they must be below `limit`.
    `allows_nan` is set if the example batch at export had a NaN in this array. Otherwise data with a NaN is refused.

    If `padding` is set, the first axis of `shape` is a sequence of any length up to `shape[0]`. All such columns of a
    batch have the length of its longest row, and shorter rows are filled up at the end with `padding`. The one that
    `is_mask` is the attention mask, which says where each row ends.
    """

    name: Name
    dtype: DType
    shape: tuple[Count, ...]
    limit: PositiveCount | None = None
    allows_nan: bool = False
    padding: int | None = None
    is_mask: bool = False

    def shape_at(self, length: int) -> tuple[int, ...]:
        """Return the shape of one example in a batch of sequences of this length."""
        return self.shape if self.padding is None else (length, *self.shape[1:])


omit_if_default(Column, "padding", "is_mask")


@dataclass(frozen=True)
class Tensor:
    """A parameter or buffer. `keys` are its `state_dict` entries: several if tied, none if not persistent.

    A frozen tensor may also be one that export derived from the model's own. It has no keys either.
    """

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
    """Describes a target that holds class numbers, from 0 to `classes` - 1.

    `axis` is the axis of the model's output that runs over the classes. A model with a single yes-or-no score has a
    `threshold` for that score instead. `ignored` and `also_ignored` are labels that the loss skips, such as PyTorch's
    -100. `is_cross_entropy` says that the loss is just the mean cross-entropy of these labels.
    """

    classes: PositiveCount
    axis: PositiveCount | None = None
    ignored: int | None = None
    is_cross_entropy: bool = False
    threshold: float | None = None
    also_ignored: tuple[int, ...] = ()  # since bundle format 2

    def is_ignored(self, target: Array) -> Array:
        """Return which of the labels the loss ignores."""
        if self.ignored is not None and not self.also_ignored:  # the usual case, in which == is much faster than `isin`
            return np.asarray(target == self.ignored)
        return np.isin(target, [] if self.ignored is None else [self.ignored, *self.also_ignored])


@dataclass(frozen=True)
class Part:
    """An intermediate value of the loss, such as its numerator, that the evaluation graph outputs for each batch.

    It is unrelated to a part of the algorithm. `combine` says how the batches' values become one for all the data:

    - `sum`, `max`, `min`: element by element.
    - `size`: the value is a count, such as of rows, and is summed.
    - `rows`: the values are concatenated along `axis`.
    - `fixed`: the value is the same in every batch.
    """

    combine: Combination
    dtype: DType
    axis: Count | None = None
    shape: tuple[Count, ...] = ()  # of any part but `rows`


@dataclass(frozen=True)
class Scoring:
    """How to compute the loss and accuracy of a whole dataset exactly, while running only one batch at a time.

    The evaluation graph outputs the `parts` for each batch. They are combined across batches, and `finish`, a small
    ONNX graph in Base64, turns them into the figures. It takes the parts of at most `max_rows` rows.

    If the loss `is_poolable`, each part is one number. Devices then send their parts, so that the coordinator can
    compute the loss over all their rows together. `has_cross_entropy` says that `finish` also outputs the
    cross-entropy, from which perplexity is computed.
    """

    parts: tuple[Part, ...]
    finish: str
    max_rows: PositiveCount
    is_poolable: bool
    labels_per_row: Count  # 0 if the model is no classifier
    has_cross_entropy: bool
    classes: ClassOutputs | None = None  # None if the model is no classifier
    estimate: Name | None = None  # otherwise, the graph's output that estimates the target, if any
    masked_targets: tuple[tuple[float, float], ...] = ()  # closed ranges of that target, which the loss skips


omit_if_default(Scoring, "classes", "estimate", "masked_targets")


@dataclass(frozen=True)
class Noise:
    """A random input of a graph, such as for dropout, that is drawn afresh for every step.

    It is a flat float32 array of `fixed` + `per_example` x batch size values. For sequences, `by_length` has further
    such pairs. The first is multiplied by the batch's length, and the second by its square, as in attention.
    """

    kind: Literal["uniform", "normal"]
    fixed: int
    per_example: int
    by_length: tuple[tuple[int, int], ...] = ()

    def size(self, batch_size: int, length: int = 1) -> int:
        terms = enumerate([(self.fixed, self.per_example), *self.by_length])
        return int(sum((fixed + per_example * batch_size) * length**power for power, (fixed, per_example) in terms))


@dataclass(frozen=True)
class PerBatch:
    """A cost of running a graph on one batch, in operations or bytes: `fixed` + `per_example` x batch size.

    For sequences, that is the cost at the greatest length. `by_length` then lists (length, fixed, per_example) from the
    least length to the greatest.
    """

    fixed: Count
    per_example: Count
    by_length: tuple[tuple[Count, Count, Count], ...] = ()

    def at(self, length: float | None) -> "PerBatch":
        """Return the cost of batches that are padded to `length`, by interpolation. None means the greatest length."""
        if length is None or not self.by_length:
            return self
        lengths, *columns = zip(*self.by_length, strict=True)
        fixed, per_example = (math.ceil(np.interp(length, lengths, np.array(each, float))) for each in columns)
        return PerBatch(fixed, per_example)

    def of(self, steps: int, batched: int) -> int:
        """Return the cost of `steps` batches that have `batched` rows in all."""
        return self.fixed * steps + self.per_example * batched


omit_if_default(Noise, "by_length")
omit_if_default(PerBatch, "by_length")


@dataclass(frozen=True)
class KnownAnswer:
    """What PyTorch computed in a few training steps on made-up weights and inputs. A device checks its runtime by it.

    The question is `recipe`, the local training config; `seed`, from which the weights and inputs are made; and
    `ranges`, the lowest and highest value of each made-up tensor. The answer is each step's loss in `losses`, and a few
    numbers that summarise each tensor's update in `sketches`. See `fedwatt_agent.runtimes.known_answer`.
    """

    recipe: LocalConfig
    seed: Count
    ranges: tuple[tuple[float, float], ...]
    losses: tuple[float, ...]
    sketches: tuple[tuple[float, ...], ...]
    # Set only for a quantised graph, whose result no two machines share exactly: the relative error to allow.
    tolerance: Annotated[float, between(0, 1)] | None = None


omit_if_default(KnownAnswer, "tolerance")


@dataclass(frozen=True)
class Prefix:
    """Describes a model whose first part never changes and treats each row alone, so that its output can be cached.

    Beside the graphs of the whole model, the bundle then has that part as `prefix.onnx`, which gives the `features`.
    For each training graph and the evaluation graph, it also has the *suffix*: the same graph, with the features in
    place of the model's inputs. A device may use either form, and gets the same result.

    `constants` has the positions, in `Manifest.frozen`, of the prefix's weights. Its file holds only their names.
    """

    features: tuple[Column, ...]
    constants: tuple[Count, ...]
    operations: PerBatch
    working_bytes: PerBatch
    suffix_train_operations: dict[StepKind, PerBatch]
    suffix_eval_operations: PerBatch
    suffix_eval_bytes: PerBatch
    suffix_train_bytes: dict[StepKind, PerBatch] | None = None


omit_if_default(Prefix, "suffix_train_bytes")


@dataclass(frozen=True)
class Manifest:
    """The content of a bundle's `manifest.json`."""

    format: int
    inputs: tuple[Column, ...]
    target: Column
    labels: Labels | None  # None unless the target holds class numbers
    min_batch: PositiveCount  # the smallest batch that the model can train on
    train_noise: tuple[Noise, ...]
    eval_noise: tuple[Noise, ...]
    parameters: tuple[Tensor, ...]
    buffers: tuple[Tensor, ...]
    frozen: tuple[Tensor, ...]  # tensors that training never changes
    files: Annotated[dict[Name, Blob], _HAS_REQUIRED_FILES]
    executorch_max_batch: PositiveCount | None
    known_answers: dict[StepKind, KnownAnswer]
    train_operations: dict[StepKind, PerBatch]  # the arithmetic of one step
    train_bytes: dict[StepKind, PerBatch]  # the peak memory of one step
    eval_operations: PerBatch
    table: Table | None = None  # the schema, if the model trains on CSV files
    scoring: Scoring | None = None  # since bundle format 2
    # For each of `frozen`, its hash, or None if no graph reads it. See `fedwatt_wire.frozen`.
    frozen_hashes: tuple[Sha256 | None, ...] = ()
    quantization: Literal["int8"] | None = None  # the type in which the graphs read large frozen tensors
    integer_check: str | None = None  # with that, an ONNX graph in Base64 by which a device tests its integer products
    eval_bytes: PerBatch | None = None  # the peak memory of evaluating a batch, without the model's tensors
    images: Images | None = None  # set if the model's only input is a picture
    prefix: Prefix | None = None
    prediction: Prediction | None = None
    adapter: Adapter | None = None  # set for a peft model
    min_length: PositiveCount = 1  # a batch of sequences is padded to at least this length
    class_names: tuple[str, ...] = ()  # in the order of the classes' numbers
    text: Text | None = None  # set if the bundle has a tokenizer, so that devices can train on texts
    accumulation: Accumulation | None = None  # set if a step may be taken in micro-batches
    executorch_row_bytes: Count = 0  # the working memory that ExecuTorch sets aside for each row of its largest batch

    def __post_init__(self) -> None:
        for name, tensors in (WEIGHTS_FILE, self.weights), (FROZEN_FILE, self.frozen):
            if sum(tensor.size_bytes for tensor in tensors) != self.files[name].size_bytes:
                raise SchemaError(f"its tensors do not add up to the size of {name}")
        if self.frozen_hashes and len(self.frozen_hashes) != len(self.frozen):
            raise SchemaError("it does not give one hash for each frozen tensor")
        if self.text and (TOKENIZER_FILE not in self.files or len(self.text.roles) != len(self.inputs)):
            raise SchemaError(f"its text needs {TOKENIZER_FILE}, and a role for each input")
        if (split := self.accumulation) and (
            self.buffers
            or len(split.noise_groups) != len(self.train_noise)
            or len(self.inputs) <= max((0, *split.inputs))
        ):
            raise SchemaError("its accumulation does not match its buffers, noise or inputs")

    @property
    def weights(self) -> tuple[Tensor, ...]:
        """The tensors that training changes, in the order in which they travel: parameters, then buffers."""
        return self.parameters + self.buffers

    @property
    def runtimes(self) -> list[Runtime]:
        """The runtimes that the bundle has training graphs for, the fastest first."""
        return [r for r in _SUFFIXES if all(graph_file(r, kind) in self.files for kind in get_args(StepKind))]

    @property
    def features(self) -> list[str]:
        """What this bundle uses that not every client supports. Each is a capability, `bundle.NAME`."""
        uses: dict[str, object] = {
            "int8": self.quantization,
            "free_length": self.max_length,
            "table": self.table,
        }
        return [feature for feature, is_used in uses.items() if is_used]

    @property
    def has_accuracy(self) -> bool:
        return self.scoring.labels_per_row > 0 if self.scoring else self.labels is not None

    @property
    def has_perplexity(self) -> bool:
        return self.scoring.has_cross_entropy if self.scoring else self.is_plain_cross_entropy

    @property
    def is_plain_cross_entropy(self) -> bool:
        """Whether the loss is the mean cross-entropy of the labels, and so the mean of its batches' losses."""
        return self.labels is not None and self.labels.is_cross_entropy

    @property
    def columns(self) -> tuple[Column, ...]:
        """The arrays of a batch, in order."""
        return (*self.inputs, self.target)

    @property
    def max_length(self) -> int | None:
        """The greatest length of a row, if the model takes sequences of any length. See `Column.padding`."""
        return next((column.shape[0] for column in self.inputs if column.padding is not None), None)

    def length_of(self, batch: Sequence[Array]) -> int:
        """Return the length to which a batch of sequences is padded, or 1 if the model's shapes are fixed."""
        pairs = zip(self.inputs, batch, strict=False)
        return next((array.shape[1] for column, array in pairs if column.padding is not None), 1)


omit_if_default(
    Manifest,
    "frozen_hashes",
    "quantization",
    "integer_check",
    "eval_bytes",
    "images",
    "prefix",
    "prediction",
    "adapter",
    "min_length",
    "class_names",
    "text",
    "accumulation",
    "executorch_row_bytes",
)


def parse_manifest(payload: bytes) -> Manifest:
    """Read a manifest. Raise `SchemaError` if it is invalid or of a newer format."""
    data = parse_json(payload)
    found = data.get("format") if isinstance(data, dict) else None
    if type(found) is int and found > BUNDLE_FORMAT:
        raise SchemaError(f"bundle format {found} is newer than {BUNDLE_FORMAT}; upgrade fedwatt")
    return structure(data, Manifest)
