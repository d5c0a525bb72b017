"""Runs the stages of export in order, and writes the bundle only after it has been verified."""

import gc
import logging
import math
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from fedwatt_agent.training.step_memory import default_batch_size
from fedwatt_export.accumulation import add_accumulation
from fedwatt_export.class_names import class_names, given_names
from fedwatt_export.errors import ExportError, explaining_untested_pytorch
from fedwatt_export.frozen.folding import fold
from fedwatt_export.frozen.quantization import Quantization, check_request, quantized
from fedwatt_export.frozen.store import FrozenStore
from fedwatt_export.images import describe_images, image_size, in_words
from fedwatt_export.inspection.default_loss import default_loss
from fedwatt_export.inspection.example import Example
from fedwatt_export.inspection.free_length import LengthRequest, build_at_best_length, lengths_to_check
from fedwatt_export.inspection.model_runner import LossFn
from fedwatt_export.inspection.packing import padding_to_width_if_safe
from fedwatt_export.inspection.preparation import prepared
from fedwatt_export.model_spec import ModelSpec
from fedwatt_export.prefix.stage import add_prefix, finish_prefix
from fedwatt_export.pretrained.adapter import AdapterSource, find_adapter
from fedwatt_export.pretrained.made_up_example import made_up_example, with_labels
from fedwatt_export.pretrained.settings import name_problem_type
from fedwatt_export.progress import report, showing_progress
from fedwatt_export.text.layout import describe_text, pad_id, text_in_words
from fedwatt_export.text.tokenizer import find_tokenizer
from fedwatt_export.to_onnx.convert import to_onnx
from fedwatt_export.tracing.cost_model import count_operations, peak_bytes
from fedwatt_export.tracing.runtimes import trace_for_runtimes
from fedwatt_export.verification.parity import Parity
from fedwatt_wire import manifest as bundle_format
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.files import blob_of
from fedwatt_wire.manifest import EVAL_GRAPH, MANIFEST_FILE, Manifest, Runtime, graph_file
from fedwatt_wire.prediction import PREDICT_GRAPH
from fedwatt_wire.schema import to_json
from fedwatt_wire.table import Table
from fedwatt_wire.tensor_bytes import pack
from fedwatt_wire.text import TOKENIZER_FILE


@dataclass(frozen=True)
class Exported:
    """The result of `export`."""

    bundle: Bundle
    max_abs_diff: float  # the largest difference from PyTorch in any weight, after a few steps of training


@contextmanager
def _export_settings() -> Iterator[None]:
    """Set PyTorch up for export and silence its notices. Afterwards, restore the user's settings and random state."""
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        # Tracing makes millions of small objects, and at its usual pace the collector takes an eighth of the time.
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(max(gc.get_threshold()[0], 20_000))
        # Distributions check their arguments' values in Python, which cannot be traced.
        stack.enter_context(patch.object(torch.distributions.Distribution, "_validate_args", False))
        # PyTorch's inference-only attention kernels cannot be traced, and treat padding otherwise than training does.
        torch.backends.mha.set_fastpath_enabled(False)
        logging.disable(logging.ERROR)
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.enable_grad():
            warnings.simplefilter("ignore")
            yield


def _check_replaceable(out: Path) -> None:
    """Refuse to overwrite anything but an earlier bundle."""
    names = {path.name for path in out.iterdir()} if out.is_dir() else set()
    is_bundle = names >= {MANIFEST_FILE, EVAL_GRAPH} and names <= {MANIFEST_FILE, *bundle_format.BUNDLE_FILES}
    if out.is_file() or (names and not is_bundle):
        raise ExportError(f"{out}: it holds something other than a bundle; choose a new or empty folder")


def _check_fits_schema(spec: ModelSpec, schema: Table) -> None:
    """Refuse a model whose input or output does not match the rows of the table that `schema` describes."""
    fix = "build the model from schema.features, schema.outputs and schema.example()"
    batch, classifier = spec.example.batch(2), spec.classifier
    # A table's batch is one input and the target, so any further tensor is refused.
    x, *_, y = batch
    if len(batch) > 2 or x[0].numel() != schema.features or not x.is_floating_point() or y[0].numel() != 1:
        raise ExportError(f"the schema gives {schema.features} floats and one label a row, unlike the example; {fix}")
    with spec.fresh_state(training=False).active():
        _, output = spec.run(batch)
    cross_entropies = default_loss, nn.functional.cross_entropy
    if schema.label.kind == "category":
        # The schema numbers its categories from 0, so the classifier must number its classes in the same way.
        # `labels` is set only for class numbers from 0. `lowest` is the label of the first class.
        counts_from_0 = classifier and (classifier.labels or (classifier.class_axis and not classifier.lowest))
        if not classifier or not counts_from_0 or classifier.classes != schema.outputs:
            raise ExportError(f"the schema has {schema.outputs} labels, but the model has other classes or none; {fix}")
    elif not y.is_floating_point() or (spec.loss_fn in cross_entropies and not spec.passes_labels):
        raise ExportError("the schema's label is a number; give a float target, and a loss such as nn.MSELoss()")
    elif [tensor.shape for tensor in spec.predictions(output)] != [y.shape]:
        raise ExportError(f"the model must return one number a row, shaped like its target; {fix}")


def _write(folder: Path, manifest: Manifest, files: dict[str, bytes]) -> Bundle:
    """Write the manifest and the files, and open the folder as a bundle. `files` is emptied, to free its memory."""
    for name, data in files.items():
        (folder / name).write_bytes(data)
    files.clear()
    (folder / MANIFEST_FILE).write_text(to_json(manifest, indent=1))
    return Bundle.open(folder)


def _updated(bundle: Bundle, manifest: Manifest) -> Bundle:
    """Return the bundle with the `manifest` that a later stage gave, which is written if it is a new one."""
    return bundle if manifest is bundle.manifest else _write(bundle.folder, manifest, {})


def _build(
    spec: ModelSpec,
    folder: Path,
    runtimes: Sequence[Runtime],
    max_batch: int | None,
    schema: Table | None,
    described: dict[str, Any],
    extra_files: dict[str, bytes],
    quantize: Quantization | None,
    adapter: AdapterSource | None,
) -> float:
    """Trace, convert and verify a bundle in `folder`. Return the largest difference from PyTorch in any weight.

    `described` holds further fields of the manifest, and `extra_files` further files. Neither depends on
    the graphs.
    """
    steps, evaluation = trace_for_runtimes(spec, runtimes, is_table=schema is not None)
    step = steps.get("onnx") or steps["executorch"]  # the manifest gives the costs of this one
    # The parity check also tries these batch sizes, at which the model's Python code could take another branch.
    batch_sizes = evaluation.branch_batch_sizes.union(*(each.branch_batch_sizes for each in steps.values()))
    branch_lengths = evaluation.branch_lengths.union(*(each.branch_lengths for each in steps.values()))
    lengths = lengths_to_check(spec.example, branch_lengths)
    report("Converting the graphs")
    # Every graph of the bundle must be in this list, as devices fetch only the frozen tensors that these read.
    training = {id(graph): graph for each in steps.values() for graph in each.graphs.values()}  # runtimes may share one
    graphs = [*training.values(), evaluation.graph, *filter(None, [evaluation.predict_graph])]
    store = FrozenStore(spec.describe(step.frozen), spec.arrays(step.frozen))
    fold(graphs, store)
    folder.mkdir()
    streamed = {bundle_format.FROZEN_FILE: store.write(folder / bundle_format.FROZEN_FILE)}
    files = {
        **extra_files,
        EVAL_GRAPH: to_onnx(evaluation.graph),
        bundle_format.WEIGHTS_FILE: pack(spec.arrays(spec.trained + step.buffers)),
    }
    if evaluation.predict_graph:
        files[PREDICT_GRAPH] = to_onnx(evaluation.predict_graph)
    manifest = Manifest(
        format=bundle_format.BUNDLE_FORMAT,
        inputs=spec.inputs,
        target=spec.target,
        labels=spec.labels,
        min_batch=spec.min_batch,
        train_noise=step.graphs["sgd"].noise,
        eval_noise=evaluation.graph.noise,
        parameters=spec.describe(spec.trained),
        buffers=spec.describe(step.buffers),
        frozen=tuple(store.tensors.values()),
        frozen_hashes=store.hashes({name for graph in graphs for name in graph.inputs}),
        files={name: blob_of(data) for name, data in files.items()} | streamed,
        executorch_max_batch=None,
        known_answers={},
        train_operations={kind: count_operations(graph.module) for kind, graph in step.graphs.items()},
        train_bytes={kind: peak_bytes(graph.module) for kind, graph in step.graphs.items()},
        eval_operations=evaluation.operations,
        eval_bytes=evaluation.working_bytes,
        min_length=spec.example.min_length,
        table=schema,
        scoring=evaluation.scoring,
        prediction=evaluation.prediction,
        **described,
    )
    if adapter:
        manifest = replace(manifest, adapter=adapter.described(manifest))
    if "onnx" in runtimes:
        files |= {graph_file("onnx", kind): to_onnx(graph) for kind, graph in step.graphs.items()}
    if "executorch" in runtimes:
        from fedwatt_export.to_executorch.convert import planned_batch, to_executorch

        needs = peak_bytes(steps["executorch"].graphs["momentum"].module)
        max_batch = planned_batch(needs, manifest.max_length, max_batch)
        batch_sizes.add(max_batch)
        row_bytes = {}
        for kind, graph in steps["executorch"].graphs.items():
            files[graph_file("executorch", kind)], row_bytes[kind] = to_executorch(graph, manifest, max_batch)
        manifest = replace(manifest, executorch_max_batch=max_batch, executorch_row_bytes=max(row_bytes.values()))
    manifest = replace(manifest, files={name: blob_of(data) for name, data in files.items()} | streamed)
    # The check needs a bundle on disk. It also gives the known answers: PyTorch's results for a few steps on made-up
    # data, by which a device tests its runtime. They are then added to the manifest.
    max_abs_diff, answers = Parity(spec, _write(folder, manifest, files), batch_sizes, lengths).check()
    bundle = _write(folder, replace(manifest, known_answers=answers), {})
    bundle = _updated(bundle, add_accumulation(spec, bundle, step.graphs["sgd"], store))
    if all(each is step for each in steps.values()):  # as it is whenever ExecuTorch would gain from a prefix
        bundle = _updated(bundle, add_prefix(spec, bundle, step.graphs, evaluation.graph))
    if quantize:
        bundle = _updated(bundle, quantized(spec, bundle, store))
    _updated(bundle, finish_prefix(spec, bundle))
    return max_abs_diff


def _state_choices(manifest: Manifest) -> None:
    """Show what export has chosen by itself, so that the user can check it."""
    if manifest.images:
        print(in_words(manifest.images), file=sys.stderr)
    if manifest.text:
        print(text_in_words(manifest), file=sys.stderr)
    if manifest.max_length and not manifest.prefix:
        needs = manifest.train_bytes["momentum"]
        row = f"{needs.per_example / 1e6:,.1f} MB for each row of {manifest.max_length} tokens"
        default = f"The default of local.batch_size is {default_batch_size(manifest)}."
        print(f"A step needs about {needs.fixed / 1e6:,.1f} MB of memory, plus {row}. {default}", file=sys.stderr)
    if manifest.executorch_max_batch:
        print(f"On ExecuTorch, local.batch_size may be up to {manifest.executorch_max_batch}.", file=sys.stderr)
    if manifest.prefix:
        size_bytes = sum(math.prod(each.shape) * np.dtype(each.dtype).itemsize for each in manifest.prefix.features)
        print(f"Devices run the frozen layers once for each row, and keep {size_bytes / 1e3:,.1f} kB.", file=sys.stderr)


def export(
    model: nn.Module,
    example: Any = None,
    out: str | os.PathLike[str] = "bundle",
    loss_fn: LossFn | None = None,
    *,
    runtimes: Sequence[Runtime] = ("onnx",),
    max_batch: int | None = None,
    schema: Table | None = None,
    tokenizer: Any = None,
    max_length: int | None = None,
    classes: Sequence[str] | None = None,
    quantize: Quantization | None = None,
    preprocessor: Any = None,
    progress: bool = True,
) -> Exported:
    """Write a bundle that devices can train without PyTorch. The model is not changed.

    Args:
        model: The model, with its initial weights. Weights in 16 bits are exported in float32.
        example: One realistic batch, `(x, y)`. `x` is a tensor, a tuple of tensors for several arguments, or a dict for
            keyword arguments. With None for `y`, the first input is also the target. No row of it enters the bundle.
            A dict alone may hold the target as `labels`. A Hugging Face or peft model needs no example.
        out: The folder to write. An earlier bundle there is replaced.
        loss_fn: Called as `loss_fn(output, y)`. The default is the model's own loss, or else cross-entropy.
        runtimes: The runtimes to make training graphs for: "onnx", "executorch" or both.
        max_batch: The largest batch on ExecuTorch, which plans its memory ahead. The default is 128, or 32 for text of
            free length, and is halved while it would take over 4 GiB.
        schema: A table's schema, from `fedwatt schema`. It lets devices train on CSV files.
        tokenizer: A tokenizer's name on the Hugging Face Hub, its folder, or the object itself. It lets devices train
            on text. The default is that of a Hugging Face model, if it has one.
        max_length: The most tokens in a row. Devices pad a batch only to its longest row, if padding does not change
            the model's result. The default is 512, or 128 for a language model or ExecuTorch, or less if the model or
            its tokenizer takes less.
        classes: The names of the classes, in the order of the model's outputs, so that data may give labels by name.
            The default is the `id2label` of a Hugging Face model.
        quantize: With "int8", devices get the frozen weights in 8 bits, and train faster on them. It needs ONNX Runtime
            on a CPU. A layer stays more precise if that would spoil the gradient.
        preprocessor: How a photo becomes the model's input: a model's name or folder, an image processor, or a dict
            such as `{"resize": 256, "mean": 0.5, "std": 0.5}`. The default is the model's own, or follows the example.
        progress: Whether to show each stage on standard error. A small model that exports quickly shows none in a log.

    Raises:
        ExportError: The model cannot be exported, or does not train as in PyTorch on one of the `runtimes`. Nothing is
            written.
    """
    if isinstance(example, str | os.PathLike):
        raise ExportError("the second argument is the example; give the folder by name, as in export(model, out=...)")
    if not runtimes or not set(runtimes) <= set(get_args(Runtime)):
        raise ExportError(f"runtimes must be a list of some of {get_args(Runtime)}, not {runtimes!r}")
    check_request(quantize, runtimes)
    _check_replaceable(Path(out))
    folder, names = Path(out).resolve(), given_names(classes)
    if names and schema:
        raise ExportError("the schema already names the classes; leave out --classes")
    request = LengthRequest(max_length, is_example_made_up=example is None, is_for_executorch="executorch" in runtimes)
    if tokenizer is not None and schema:
        raise ExportError("a model takes either a table or text; leave out --schema or --tokenizer")

    def build(sized: Example) -> float:
        spec = ModelSpec(model, sized, loss_fn)
        if schema:
            _check_fits_schema(spec, schema)
        described: dict[str, Any] = {"class_names": () if schema else class_names(spec, names)}
        described["images"] = describe_images(model, sized, preprocessor)
        extra_files = {}
        if found and (text := describe_text(spec, found)):
            described["text"], extra_files[TOKENIZER_FILE] = text, found.file
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".fedwatt-", dir=folder.parent) as scratch:
            max_abs_diff = _build(
                spec, Path(scratch, "new"), runtimes, max_batch, schema, described, extra_files, quantize, adapter
            )
            # An earlier bundle moves into the scratch folder, and is deleted with that folder.
            if folder.exists():
                folder.rename(Path(scratch, "old"))
            Path(scratch, "new").rename(folder)
        return max_abs_diff

    adapter = find_adapter(model)  # before `prepared`, as it compares the model's own tensors with their checkpoint
    with explaining_untested_pytorch(), _export_settings(), prepared(model), showing_progress(model, progress):
        report("Inspecting the model")
        if found := find_tokenizer(model, tokenizer):
            padding, is_given = pad_id(model, found), not found.is_default
            request = replace(request, pad_id=padding, tokenizer_limit=found.max_length, has_tokenizer=is_given)
        if example is None:
            example = made_up_example(model, image_size=image_size(model, preprocessor))
        elif loss_fn is None:
            example = with_labels(model, example)
        given = Example(example)
        name_problem_type(model, given.tensors[-1])
        with padding_to_width_if_safe(model, given, loss_fn):
            max_abs_diff = build_at_best_length(build, model, given, loss_fn, request)
    bundle = Bundle.open(folder)
    if progress:
        _state_choices(bundle.manifest)
    return Exported(bundle, max_abs_diff)
