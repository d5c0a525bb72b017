"""The two halves of a model that has a frozen prefix. `Prefix` in `fedwatt_wire.manifest` describes the cut."""

from collections.abc import Sequence
from dataclasses import replace

from fedwatt_wire.manifest import PREFIX_GRAPH, Manifest, suffix_file


def with_halves(manifest: Manifest, names: Sequence[str]) -> list[str]:
    """Return the `names` of a bundle's files, followed by the two halves of those graphs that have been cut."""
    suffixes = [suffix_file(name) for name in names if suffix_file(name) in manifest.files]
    return [*names, PREFIX_GRAPH, *suffixes] if suffixes else list(names)


def suffix_of(manifest: Manifest) -> Manifest:
    """Return the manifest of the suffix: a model with the same weights, whose inputs are the prefix's features.

    Training and scoring then need not know about the cut. In its `files`, each graph's name stands for the suffix's.
    """
    prefix, files = manifest.prefix, manifest.files
    assert prefix is not None
    # The features cannot stand in for an input that the loss's divisors read.
    accumulation = None if manifest.accumulation and manifest.accumulation.inputs else manifest.accumulation
    return replace(
        manifest,
        inputs=prefix.features,
        files={name: files.get(suffix_file(name), blob) for name, blob in files.items()},
        train_operations=prefix.suffix_train_operations,
        # For an earlier bundle, the forward pass is all that is known of the suffix's memory.
        train_bytes=prefix.suffix_train_bytes or dict.fromkeys(manifest.train_bytes, prefix.suffix_eval_bytes),
        accumulation=accumulation,
        executorch_row_bytes=0,  # with a prefix the runtimes share one graph, so `train_bytes` suits both
        eval_operations=prefix.suffix_eval_operations,
        eval_bytes=prefix.suffix_eval_bytes,
        prefix=None,
        images=None,
        text=None,
    )
