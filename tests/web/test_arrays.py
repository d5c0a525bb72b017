"""The browser's reading of arrays, labels and outputs, held to the Python agent's on the same seeded cases."""

import io
import itertools
import zipfile
from contextlib import closing
from dataclasses import replace
from functools import partial
from random import Random
from typing import get_args

import numpy as np
import pytest

from fedwatt_agent.data import DataError, Dataset, hold_out
from fedwatt_agent.data.classes import Classes
from fedwatt_agent.data.inputs import input_blocks
from fedwatt_agent.data.padding import row_lengths
from fedwatt_agent.prediction.decoding import Decoder
from fedwatt_agent.prediction.predictor import Predictor
from fedwatt_agent.training.augmentation import augment, draw_windows
from fedwatt_agent.training.row_floor import has_rows
from fedwatt_wire import FedwattError
from fedwatt_wire.bundle import read_tensors
from fedwatt_wire.images import Images
from fedwatt_wire.manifest import WEIGHTS_FILE, Column, DType, Labels
from fedwatt_wire.messages import LocalConfig
from fedwatt_wire.prediction import Prediction
from tests.support.web_data import array_of, assert_same_batch, case, for_photos, in_node, npz_of

pytestmark = pytest.mark.slow

CODES = ["b1", *(f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)), "f2", "f4", "f8"]
EDGES = [-1, 2, 3, 0.5, -100, 127, 128, 255, 256, -129, 2**15, 2**31, 2**53 + 1, 2**63, 6e-8, 1e39, np.nan, np.inf]
HOLDOUT, FLOORS = 0.3, [1, 3, 6]


@pytest.fixture
def base(mlp_bundle):
    return replace(mlp_bundle.manifest, min_batch=1, class_names=(), prediction=None)


def assert_loads_as_in_python(folder, pairs, min_share=0.25):
    """Each pair is a manifest and a file. Both agents must refuse it, or give the same rows. Both must be common."""
    path, refused = folder / "data.npz", 0
    loads = [case("load", manifest, npz=content, holdout=HOLDOUT, floors=FLOORS) for manifest, content in pairs]
    outcomes = in_node(loads + [each | {"job": "check"} for each in loads])
    for at, (manifest, content) in enumerate(pairs):
        loaded, checked, context = outcomes[at], outcomes[len(pairs) + at], (at, manifest.columns)
        path.write_bytes(content)
        try:
            data = Dataset(path, manifest)
        except DataError as error:
            assert "refusal" in loaded, (context, error)
            assert "refusal" in checked, (context, error)
            assert loaded["detail"] == "its data does not fit the model; the page says why"
            refused += 1
            continue
        with closing(data):
            assert "value" in loaded, (context, loaded)
            found, batch = loaded["value"], data.take(np.arange(data.size))
            assert checked == {"value": data.size}
            assert_same_batch([*found["batch"], found["targets"]], [*batch, batch[-1]], context)
            held = hold_out(data, HOLDOUT, manifest.min_batch)[1]
            assert_same_batch(found["heldOut"] or [], held.take(np.arange(held.size)) if held else [], context)
            assert found["lengths"] == row_lengths(manifest, data).tolist()
            assert found["meetsFloor"] == [has_rows(data, manifest, floor) for floor in FLOORS]
    assert min_share <= refused / len(pairs) <= 1 - min_share or (not min_share and not refused)


def test_every_type_and_order_becomes_each_type_of_column(base, tmp_path):
    random, pairs = Random(0), []
    for code, dtype, _ in itertools.product(CODES, get_args(DType), range(5)):
        x = np.random.default_rng(len(pairs)).integers(2, size=(7, 2, 3)).astype(random.choice("<>") + code)
        with np.errstate(all="ignore"):
            x[4, 1, 2] = np.array(random.choice(EDGES)).astype(code)
        column = Column("x", dtype, (2, 3), random.choice([None, None, None, 3]), random.random() < 0.3)
        arrays = {"x": np.asarray(x, order=random.choice("CF"))}
        manifest = replace(base, inputs=(column,), target=column, labels=None)
        pairs.append((manifest, npz_of(arrays, random.choice([np.savez, np.savez_compressed]))))
    assert_loads_as_in_python(tmp_path, pairs)


def test_every_half_float_is_read_exactly(base, tmp_path):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    column = Column("x", "float32", (), allows_nan=True)
    manifest = replace(base, inputs=(column,), target=column, labels=None)
    assert_loads_as_in_python(tmp_path, [(manifest, npz_of({"x": halves[~np.isinf(halves)]}))], min_share=0)


def test_names_shapes_and_labels_follow_the_same_rules(base, tmp_path):
    random, pairs = Random(1), []

    def usually(value, *others):
        return value if random.random() < 0.6 else random.choice(others)

    for seed in range(500):
        rng = np.random.default_rng(seed)
        shape = usually((8, 2, 3), (8, 1, 2, 3), (8, 2, 3, 1), (8, 2, 1, 3), (8, 6), (8, 3, 2), (7, 2, 3), ())
        y = rng.choice(usually([0, 1, 2], [-100, -100, 1], [255, 0], [0, 3], [0.0, 2.0], ["a"]), usually(8, (8, 1)))
        arrays = {
            usually("notes", "X", "labels", "ñ/é"): usually(np.arange(8) % 3, np.array([{}, 1]), np.array(["a"])),
            usually("x", "X", "X", "arr_0"): rng.normal(size=shape),
            usually("y", "Y", "labels", "Labels"): y,
        }
        target = Column(usually("y", "labels"), usually("int64", "float32"), usually((), (1,)))
        labels = usually(Labels(3, 1, -100), Labels(3, 1), Labels(3, 1, -100, also_ignored=(255,)))
        manifest = replace(base, inputs=(Column("x", "float32", (2, 3)),), target=target, labels=labels)
        pairs.append((manifest, npz_of(arrays)))
    assert_loads_as_in_python(tmp_path, pairs)


def random_sequences(base, seed):
    """Return a model of free length, and rows that are padded on either side, or are empty or too long."""
    random, rng = Random(seed), np.random.default_rng(seed)
    width, pad = random.choice([1, 4, 6, 7, 9]), random.choice([0, 1])
    is_real = np.arange(width) < rng.integers(0, width + 1, (7, 1))
    is_real = is_real[:, ::-1] if random.random() < 0.4 else is_real
    ids = np.where(is_real, rng.integers(1, 9, is_real.shape), pad)
    arrays = {"ids": ids, "mask": is_real, "frames": ids[..., None] * [1.0, 0.0], "y": ids[:, 0] % 2}
    arrays["tags"] = np.where(is_real, ids % 2, -100)[:, : random.choice([width] * 7 + [3])]
    tokens, mask = Column("ids", "int64", (6,), 9, padding=pad), Column("mask", "int64", (6,), padding=0, is_mask=True)
    inputs = random.choice([(tokens,), (tokens, mask), (Column("frames", "float32", (6, 2), padding=0), tokens)])
    tags, ignoring = Column("tags", "int64", (6,), padding=-100), Labels(2, 1, -100)
    target, labels = random.choice([(Column("y", "int64", ()), ignoring), (tags, ignoring), (tags, None)])
    return replace(base, inputs=inputs, target=target, labels=labels, min_length=random.choice([1, 5])), npz_of(arrays)


def test_sequences_are_padded_and_counted_alike(base, tmp_path):
    assert_loads_as_in_python(tmp_path, [random_sequences(base, seed) for seed in range(300)], min_share=0.15)


def test_inputs_for_prediction_need_no_labels(base, tmp_path):
    manifest, path = replace(base, inputs=(Column("x", "float32", (3,)),), min_batch=4), tmp_path / "data.npz"
    path.write_bytes(npz_of({"X": np.arange(6).reshape(2, 3), "y": np.array(["unknown"])}))
    (outcome,) = in_node([case("inputs", manifest, npz=path.read_bytes())])
    assert_same_batch(outcome["value"], next(input_blocks(path, manifest, tmp_path, 10)).inputs)


class Unseekable(io.BytesIO):
    def seek(self, *_):
        raise OSError


def zipped(arrays, kind=io.BytesIO, version=None, method=zipfile.ZIP_DEFLATED, comment=b"", **extra):
    with zipfile.ZipFile(file := kind(), "w", method) as archive:
        archive.comment = comment
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, array, version)
        for name, content in extra.items():
            archive.writestr(name, content)
    return file.getvalue()


def test_real_pictures_load_however_their_file_was_written(base, real_data, tmp_path, monkeypatch):
    cifar = np.load(real_data / "images/cifar10_jpeg_subset.npz")
    arrays = {"x": cifar["x_test"][::25].transpose(0, 3, 1, 2), "y": cifar["y_test"][::25], "classes": cifar["classes"]}
    manifest = replace(base, inputs=(Column("x", "float32", (3, 32, 32)),), labels=Labels(10, 1))
    write = partial(zipped, arrays)
    files = [npz_of(arrays), npz_of(arrays, np.savez_compressed), write(Unseekable), write(version=(2, 0))]
    files += [write(version=(3, 0)), write(comment=b"from the lab" * 99, README="Photos")]
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)  # so that every size and offset is written as beyond 4 GiB
    files += [npz_of(arrays), npz_of(arrays, np.savez_compressed)]
    assert_loads_as_in_python(tmp_path, [(manifest, file) for file in files], min_share=0)


def test_a_refusal_names_the_cause(base):
    x, y = np.zeros((8, 3), np.float32), np.zeros(8, int)
    sound, ragged = npz_of({"x": x, "y": y}), np.array([[1], [2, 3]] * 4, object)
    np.save(single := io.BytesIO(), x)
    refusals = {
        "is empty": b"",
        "another kind of file": b"x,y\n1,2\n",
        "single array, from numpy.save": single.getvalue(),
        "cut short": sound[:-30],
        "holds no arrays": zipped({}, **{"data.csv": "1"}),
        "compressed in a way": zipped({"x": x, "y": y}, method=zipfile.ZIP_BZIP2),
        "more than 1000 arrays": npz_of({f"a{at}": y for at in range(1001)}),
        "pickled": npz_of({"x": ragged, "y": y}),
        "classes as 0, 1, 2": npz_of({"x": x, "y": np.array(["cat"] * 8)}),
        "records": npz_of({"x": np.zeros(8, [("shape", "f4", 3)]), "y": y}),
        "complex": npz_of({"x": x + 1j, "y": y}),
        "long doubles": npz_of({"x": x.astype(np.longdouble), "y": y}),
        'no array "x", only "arr_0", "y". Rename one': npz_of({"arr_0": x, "y": y}),
        'no array "y", only "x". Add it': npz_of({"x": x}),
        "shape (8, 2), but the model takes (N, 3)": npz_of({"x": x[:, :2], "y": y}),
        "differ in length (x: 8, y: 7)": npz_of({"x": x, "y": y[1:]}),
        "NaN": npz_of({"x": x + np.nan, "y": y}),
        "the label 77, but the model has 3 classes": npz_of({"x": x, "y": y + 77}),
        "0 examples": npz_of({"x": x[:0], "y": y[:0]}),
    }
    manifest = replace(base, inputs=(Column("x", "float32", (3,)),), labels=Labels(3, 1))
    outcomes = in_node([case("load", manifest, npz=file) for file in refusals.values()])
    for cause, outcome in zip(refusals, outcomes, strict=True):
        assert cause in outcome["refusal"]


def test_labels_become_the_same_classes(base):
    random, cases = Random(2), []
    spellings = [
        ["cat", " Cat ", "DOG", "owl", "'owl", '="dog"', "ｃａｔ"],  # noqa: RUF001
        [0, 1, 2, "1", "02", "2.0", "1,0", "1.000", "2e+00", -100, 3, 1.5, "+1", "-0"],
        ["true", "FALSE", True, 0],
        ["Straße", "STRASSE", "ΟΔΟΣ", "οδος", "big  cat", "big\ncat", "\U0001f600", "\uf8ff", "é", "e\u0301"],
    ]
    names = [(), (), ("cat", "dog", "owl"), ("1", "2", "3"), ("0", "1", "2"), ("cat", "Cat", "dog"), ("no", "yes")]
    for _ in range(1500):
        pool = random.choice(spellings) + (random.choice(spellings) if random.random() < 0.2 else [])
        class_names = random.choice([*names, ("strasse", "Οδοσ", "Big Cat", "É")])
        labels = Labels(len(class_names) or random.choice([2, 3]), 1, -100)
        cases.append((replace(base, class_names=class_names, labels=labels), random.choices(pool, k=3)))
    outcomes, accepted = in_node([case("classes", manifest, labels=labels) for manifest, labels in cases]), 0
    for (manifest, labels), outcome in zip(cases, outcomes, strict=True):
        try:
            expected = [Classes(manifest, labels.copy).number(label) for label in labels]  # in whichever order
            accepted += 1
        except ValueError:
            expected = None
        assert outcome.get("value") == expected, (manifest.class_names, labels, outcome)
    assert 200 < accepted < 1300


def test_flips_and_crops_move_the_same_pixels(base):
    cases, expected = [], []
    for seed, (channels, is_last, dtype, crop) in enumerate(
        itertools.product(["grey", "rgb"], [False, True], ["float32", "uint8", "int64"], [0, 0.6])
    ):
        rng, ones = np.random.default_rng(seed), (1.0,) * (1 if channels == "grey" else 3)
        manifest = for_photos(base, Images(5, 7, channels, (7,), "bilinear", ones, ones, is_last), dtype)
        manifest = replace(manifest, target=manifest.inputs[0]) if seed % 5 == 0 else manifest
        batch = [rng.integers(256, size=(4, *manifest.images.shape)).astype(dtype), np.arange(4)]
        flips, windows = np.array([True, False, True, False]), draw_windows(4, LocalConfig(crop=crop), rng)
        given = {"flips": flips.tolist(), "windows": windows.tolist() if crop else None}
        cases.append(case("augment", manifest, batch=batch, **given))
        expected.append(augment(batch, manifest, flips, windows))
    for outcome, batch in zip(in_node(cases), expected, strict=True):
        for found, wanted in zip(map(array_of, outcome["value"]), batch, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-4, strict=True)


def assert_close(found, expected, context):
    """Compare nested predictions. A probability may differ in its last digit."""
    if isinstance(expected, dict | list):
        assert type(found) is type(expected), context
        assert len(found) == len(expected), context
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_close(found[key], expected[key], context)
    else:
        assert found == (pytest.approx(expected, abs=3e-6) if isinstance(expected, float) else expected), context


def random_output(base, seed):
    """Return a manifest, an output for three rows in one of the layouts that models have, and the rows' lengths."""
    random = Random(seed)
    kind = random.choice(["classes", "classes", "next_token", "yes_no", "values", None])
    with_classes = [((3, 4), 0, 1), ((3, 4, 5), 0, 1), ((5, 3, 4), 1, 2), ((15, 4), 0, 1), ((3, 4, 1, 2), 0, 1)]
    without = [((3,), 0, None), ((3, 1), 0, None), ((3, 4), 0, None), ((5, 3, 1), 1, None), ((15,), 0, None)]
    shape, batch_axis, class_axis = random.choice(without if kind in ("yes_no", "values") else with_classes)
    output = np.random.default_rng(seed).normal(0, 4, shape).astype(np.float32)
    if are_probabilities := random.random() < 0.3:
        output = np.exp(output) / np.exp(output).sum(class_axis, keepdims=True)
    output.flat[0] = random.choice([output.flat[0]] * 12 + [np.nan, np.inf, -np.inf])
    per_token = 5 in shape or 15 in shape
    how = Prediction(kind, (), 0, batch_axis, class_axis, random.choice([0, -1]), are_probabilities, per_token)
    labels = random.choice([None, Labels(4, 1), Labels(4), Labels(2, threshold=0.5), Labels(2, threshold=0.0)])
    names = random.choice([(), ("no", "yes"), tuple("abcd")])
    manifest = replace(base, prediction=how if kind else None, class_names=names, labels=labels)
    return manifest, output if kind or not batch_axis else output.swapaxes(0, 1), random.choice([None, [2, 0, 5]])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_outputs_become_the_same_predictions(base):
    cases = [random_output(base, seed) for seed in range(600)]
    outcomes = in_node([case("decode", each, output=output, count=3, lengths=ends) for each, output, ends in cases])
    for (manifest, output, lengths), outcome in zip(cases, outcomes, strict=True):
        try:
            expected = Decoder(manifest).rows([output], 3, lengths and np.array(lengths))
        except FedwattError:
            expected = None
        assert_close(outcome.get("value"), expected, (manifest.prediction, output, outcome))

    named, labels = replace(base, class_names=("a", "b")), [np.array([1, 0, 2]), np.eye(4, dtype=int)[:, None]]
    outcomes = in_node([case("decodeLabels", named, output=each) for each in labels])
    assert [outcome["value"] for outcome in outcomes] == list(map(Decoder(named).labels, labels))


def test_a_real_model_predicts_as_in_python(mlp_bundle, tmp_path):
    manifest, folder, path = mlp_bundle.manifest, mlp_bundle.folder, tmp_path / "data.npz"
    np.savez(path, x=np.random.default_rng(0).normal(size=(30, *manifest.inputs[0].shape)))
    weights = list(read_tensors(manifest.weights, folder / WEIGHTS_FILE))
    (outcome,) = in_node([case("predict", manifest, npz=path.read_bytes(), bundle=str(folder))])
    assert_close(outcome["value"], Predictor(manifest, weights, folder.joinpath).predictions(path), outcome)
