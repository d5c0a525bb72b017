"""Loads the training data of a simulation, and gives each device its shard."""

import logging
import math
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from itertools import compress
from pathlib import Path

import numpy as np

from fedwatt_agent.data import DataError, Dataset, Examples, Subset
from fedwatt_agent.data.classes import Classes
from fedwatt_agent.data.images import photo_files
from fedwatt_agent.data.images.files import visible_entries
from fedwatt_agent.data.images.photos import nested_names
from fedwatt_agent.data.npz import read_blocks, read_headers
from fedwatt_agent.data.tables.features import Encoder
from fedwatt_agent.data.tables.sheet import is_sheet
from fedwatt_agent.data.text.batches import bundled_tokenizer, column_values
from fedwatt_agent.data.text.records import is_json_lines
from fedwatt_common import cells
from fedwatt_coordinator.run.evaluation import IN_MEMORY_BYTES
from fedwatt_coordinator.simulation import partition
from fedwatt_coordinator.task.simulation import Simulation
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.manifest import Array, Manifest
from fedwatt_wire.topics import check_name

log = logging.getLogger(__name__)

DEFAULT_DEVICES = 100
DEVICE_FILE_SUFFIXES = (".npz", ".csv", ".tsv", ".jsonl", ".ndjson")
DEFAULT_ALPHA = 0.3  # of the Dirichlet partition
LABEL_BLOCK_ROWS = 4096  # rows read at once to collect the labels, so that a large file need not fit in memory


def _are_classes(names: Collection[str], manifest: Manifest) -> bool:
    """Return whether there are `names`, and each stands for one of the model's classes."""
    try:
        return bool(list(map(Classes(manifest, lambda: names).number, names)))
    except ValueError:
        return False


def _photo_folders(folder: Path, manifest: Manifest) -> list[Path]:
    """Return the subfolders of `folder` if the classes are inside those, and otherwise `folder` itself."""
    subfolders = [entry for entry in visible_entries(folder) if entry.is_dir()]
    inner = nested_names(folder, (file.path for each in subfolders for file in photo_files(each)))
    outer_are_classes = manifest.class_names and _are_classes([each.name for each in subfolders], manifest)
    return subfolders if _are_classes(inner, manifest) and not outer_are_classes else [folder]


def _device_files(names: Sequence[str], manifest: Manifest) -> list[Path]:
    """Return the named data files, with each folder replaced by the data files or the folders of photos in it."""
    files: list[Path] = []
    for path in map(Path, names):
        inside = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in DEVICE_FILE_SUFFIXES)
        if manifest.text is None:  # a .jsonl file beside such a model's data is something else, perhaps a log
            inside = [file for file in inside if not is_json_lines(file)] or inside
        if path.is_dir() and manifest.images and not any(file.suffix.lower() == ".npz" for file in inside):
            inside = _photo_folders(path, manifest)
        if path.is_dir() and not inside:
            raise DataError(f"{path}: it holds no .npz, .csv or .jsonl file; put each device's data there")
        files += inside or [path]
    return files


def _labels(data: Dataset, path: Path, manifest: Manifest) -> Array:
    """Return each row's class, for partitions that skew the classes."""
    # Integer targets count as classes even if the model has no accuracy, as under a contrastive loss.
    has_classes = manifest.has_accuracy or not manifest.target.dtype.startswith("float")
    if not has_classes or np.prod(manifest.target.shape) != 1:
        raise DataError(f'{path}: this partition needs one class label a row; use partition = "iid" or "column"')
    blocks = np.array_split(np.arange(data.size), math.ceil(data.size / LABEL_BLOCK_ROWS))
    return np.concatenate([data.targets(rows).ravel() for rows in blocks]).astype(int)


def _users(data: Dataset, path: Path, manifest: Manifest, name: str) -> Array:
    """Return the user of each row, as the column or .npz array `name` gives it.

    A user is a value of `simulation.column`, such as the id of a writer. All rows of one user go to the same device.
    CSV rows without a label are skipped, as they are in training.
    """
    size = data.size
    if (texts := data.text_numbers(np.arange(size))) is not None:
        values = column_values(path, name)
        return np.array([cells.value_key("" if value is None else str(value)) for value in values], object)[texts]
    if path.is_dir():
        raise DataError(f"{path}: photos have no column {name!r}; give each user a folder of their own")
    if manifest.table and is_sheet(path):
        encoder = Encoder(manifest.table, path)
        column, users = encoder.sheet.index(name), list[str]()
        for block in encoder.sheet.blocks():
            has_label = encoder.labels(block)[1]
            users += map(cells.value_key, compress(block.columns[column], has_label))
        return np.array(users, object)
    headers = read_headers(path)
    header = headers.get(name) or {key.lower(): each for key, each in headers.items()}.get(name.lower())
    if header is None or header.shape not in ((size,), (size, 1)) or header.dtype.hasobject:
        raise DataError(f"{path}: it has no array {name!r} with one number or string a row; add one, and no objects")
    return np.frombuffer(b"".join(block.tobytes() for block in read_blocks(header)), header.dtype)


def _by_user(users: Array, devices: int | None, path: Path, rng: np.random.Generator) -> Array:
    """Return the device of each row, given its user. With fewer devices than users, users share devices."""
    owners = np.unique(users, return_inverse=True)[1]
    count = int(owners.max()) + 1
    if devices and devices > count:
        raise DataError(f"{path}: it has {count} users, too few for {devices} devices; drop simulation.devices")
    return partition.evenly(count, devices, rng)[owners] if devices and devices < count else owners


def _split_rows(
    data: Dataset, path: Path, manifest: Manifest, simulation: Simulation, default: int | None, rng: np.random.Generator
) -> list[Array]:
    """Split one file as [simulation] says, and return the indices of each device's rows.

    `default` is the number of devices if [simulation] gives none. Below, `owners` holds each row's device number.
    """
    rows = np.arange(data.size)
    if simulation.column is not None:
        owners = _by_user(_users(data, path, manifest, simulation.column), simulation.devices, path, rng)
    else:
        devices = simulation.devices or default or min(DEFAULT_DEVICES, data.size // manifest.min_batch)
        if simulation.examples_per_device:
            # Draw that many rows for each device. `resize` repeats the shuffled rows if the file has too few.
            rows = np.resize(rng.permutation(data.size), devices * simulation.examples_per_device)
        if len(rows) < devices * manifest.min_batch:
            raise DataError(
                f"{path}: {len(rows):,} rows are too few for {devices:,} devices; lower simulation.devices, "
                "or raise simulation.examples_per_device so that devices share rows"
            )
        if simulation.split == "iid":
            owners = partition.evenly(len(rows), devices, rng)
        elif simulation.split == "dirichlet":
            labels = _labels(data, path, manifest)[rows]
            owners = partition.dirichlet(labels, devices, simulation.alpha or DEFAULT_ALPHA, rng)
        else:  # "moderate" or "strong": this share of each class goes to the few devices that specialise in it
            share = partition.MODERATE_HOME_SHARE if simulation.split == "moderate" else 1.0
            owners = partition.skewed(_labels(data, path, manifest)[rows], devices, share, rng)
        owners = partition.topped_up(owners, devices, manifest.min_batch, rng)
    # Sort the rows by their device, and cut them into one shard for each.
    shards = np.split(rows[np.argsort(owners, kind="stable")], np.cumsum(np.bincount(owners))[:-1])
    usable = [shard for shard in shards if len(shard) >= manifest.min_batch]
    if not usable:
        raise DataError(f"{path}: no user has the {manifest.min_batch} rows that the model needs; set fewer devices")
    if len(usable) < len(shards):
        log.warning("%s: %d users have too few rows to train on, and get no device", path, len(shards) - len(usable))
    return usable


def load_shards(
    simulation: Simulation, bundle: Bundle, seed: int, fitted_devices: int | None, stack: ExitStack
) -> dict[str, Examples]:
    """Return each device's data, by device name.

    A single file or folder of photos is split among the devices. Of several, or of those in a folder, each is
    one device's data.
    `fitted_devices` is the number of devices in the real runs of `simulation.fit`, if any, and is the default for a
    split. The files stay open until `stack` is closed.
    """
    manifest = bundle.manifest
    files = _device_files(simulation.data, manifest)
    tokenizer = bundled_tokenizer(manifest, bundle.folder.joinpath)

    def opened(path: Path) -> Dataset:
        return stack.enter_context(closing(Dataset(path, manifest, memory_bytes=IN_MEMORY_BYTES, tokenizer=tokenizer)))

    if files == [Path(simulation.data[0])]:
        data = opened(files[0])
        # The 1 gives the split its own random stream, apart from others that are made from this seed.
        shards = _split_rows(data, files[0], manifest, simulation, fitted_devices, np.random.default_rng([seed, 1]))
        return {f"device-{number}": Subset(data, rows) for number, rows in enumerate(shards, start=1)}
    is_split = simulation.partition or simulation.split != "iid" or simulation.examples_per_device
    if is_split or simulation.devices not in (None, len(files)):
        raise DataError(f"simulation.data has {len(files)} files, one for each device; drop the keys that split a file")
    for path in files:
        check_name(f"{path}: the name of a device's file", path.stem)
    if len({path.stem for path in files}) < len(files):
        raise DataError("simulation.data has two files of one name, which is their device's; rename one")
    return {path.stem: opened(path) for path in files}
