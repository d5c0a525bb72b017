"""What Chromium and Firefox make of photos, held to the Python agent's pixels for the same files."""

import base64
import io
import itertools
import struct
from contextlib import closing
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms
from sklearn.datasets import load_sample_images

from fedwatt_agent.data import Dataset, hold_out
from fedwatt_agent.data.images import decoding
from fedwatt_wire.images import Images, Resample
from fedwatt_wire.manifest import Column
from tests.support.browser import Browser, Firefox
from tests.support.photos import picture, write_photos
from tests.support.web import Site
from tests.support.web_data import MODULE, array_of, assert_same_batch, case, for_photos

pytestmark = pytest.mark.slow

# With this mean and deviation, the model's input is the picture's own bytes.
BYTES = Images(24, 24, "rgb", (28,), "bilinear", (0.0,) * 3, (1 / 255,) * 3, channels_last=True)
ORIENTATION = ExifTags.Base.Orientation


@pytest.fixture(scope="module")
def real_photos():
    return [Image.fromarray(pixels) for pixels in load_sample_images().images]


def runner(kind, is_installed, profile):
    if not is_installed:
        pytest.skip(f"{kind.__name__} is not installed")
    with Site() as site, closing(kind(profile)) as browser:
        yield lambda cases, in_worker=True: site.run(browser, f"/web/{MODULE}", cases, in_worker)


@pytest.fixture(scope="module")
def in_chromium(tmp_path_factory):
    yield from runner(Browser, Browser.is_installed(), tmp_path_factory.mktemp("profile"))


@pytest.fixture(scope="module")
def in_firefox(tmp_path_factory):
    yield from runner(Firefox, Firefox.program(), tmp_path_factory.mktemp("profile"))


@pytest.fixture
def manifest(mlp_bundle):
    return for_photos(replace(mlp_bundle.manifest, min_batch=1), BYTES, "uint8")


def file_of(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def exif_of(orientation, endian=">"):
    exif = Image.Exif()
    exif.endian, exif[ORIENTATION], exif[ExifTags.Base.Model] = endian, orientation, "Secret Camera"
    return exif


def kinds_of_file(photo):
    """Return a photo as files of each kind that people have, and how far a byte may be from Pillow's."""
    faded, wide_gamut = photo.convert("RGBA"), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    faded.putalpha(Image.linear_gradient("L").resize(photo.size))
    wide_gamut = wide_gamut.replace(b"rXYZ", b"tXYZ").replace(b"gXYZ", b"rXYZ").replace(b"tXYZ", b"gXYZ")
    files = {
        **{kind: (file_of(photo, kind), 0) for kind in ("JPEG", "PNG", "BMP", "GIF")},
        "WebP": (file_of(photo, "WEBP"), 1),
        "AVIF": (file_of(photo, "AVIF", subsampling="4:4:4"), 2),
        "lossless WebP": (file_of(photo, "WEBP", lossless=True), 0),
        "progressive": (file_of(photo, "JPEG", progressive=True, subsampling=0), 0),
        "with a profile": (file_of(photo, "JPEG", icc_profile=wide_gamut), 0),
        "with a video after it": (file_of(photo, "JPEG") + b"\0\0\0\x18ftypmp42" + bytes(range(256)), 0),
        "CMYK": (file_of(photo.convert("CMYK"), "JPEG"), 2),
        "grey": (file_of(photo.convert("L"), "JPEG"), 0),
        "16 bits": (file_of(Image.fromarray(np.asarray(photo.convert("L"), np.uint16) * 257), "PNG"), 0),
        "transparent": (file_of(faded, "PNG"), 1),
        "transparent grey": (file_of(faded.convert("LA"), "PNG"), 1),
        "transparent WebP": (file_of(faded, "WEBP", lossless=True), 1),
        "transparent palette": (file_of(photo.quantize(8), "PNG", transparency=2), 0),
        "one pixel": (file_of(photo.resize((1, 1)), "PNG"), 0),
        "panorama": (file_of(photo.resize((4000, 30)), "PNG"), 1),
        "several strips": (file_of(photo.resize((1100, 1300)), "JPEG", exif=exif_of(6)), 0),
        "several turned strips": (file_of(photo.resize((800, 900)), "PNG", exif=exif_of(7), compress_level=1), 0),
    }
    for kind, orientation in itertools.product(["JPEG", "PNG", "WEBP"], range(10)):
        exif = exif_of(orientation, "<>"[orientation % 2])
        files[f"{kind} turned {orientation}"] = file_of(photo, kind, exif=exif, lossless=True), 0
    return files


def broken_files(photo):
    """Return files that are no usable photo, and the cause that each must be given."""
    jpeg, png = file_of(photo, "JPEG"), file_of(photo, "PNG")
    return [
        (b"", "not a photo"),
        (b"<svg xmlns='http://www.w3.org/2000/svg' width='9' height='9'/>", "not a photo"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(99), "cannot read this HEIC photo. Save it as JPEG"),
        (file_of(photo, "TIFF"), "cannot read this TIFF"),
        (jpeg[:20], "JPEG file is damaged"),
        (jpeg[: len(jpeg) // 2], "JPEG file is damaged or incomplete"),
        (png[: len(png) // 2], "PNG file is damaged or incomplete"),
        (file_of(photo, "WEBP")[:-500], "WebP file is damaged or incomplete"),
        (file_of(photo, "BMP")[:-9000], "BMP file is damaged or incomplete"),
        (png[:16] + struct.pack(">II", 30_000, 30_000) + png[24:], "more than 70 megapixels"),
    ]


@pytest.mark.parametrize("browser_name", ["in_chromium", "in_firefox"])
def test_each_kind_of_file_gives_the_pixels_of_pillow_or_its_cause(browser_name, request, manifest, real_photos):
    photo = real_photos[0].resize((160, 107))
    files, broken = kinds_of_file(photo), broken_files(photo)
    contents = [content for content, _ in (*files.values(), *broken)]
    outcomes = request.getfixturevalue(browser_name)([case("inputs", manifest, photos=[each]) for each in contents])
    faults = {}
    for (name, (content, tolerance)), outcome in zip(files.items(), outcomes, strict=False):
        difference = abs(array_of(outcome["value"][0])[0].astype(int) - decoding.decode(content, BYTES)).max()
        if difference > tolerance:
            faults[name] = difference
    for (_, cause), outcome in zip(broken, outcomes[len(files) :], strict=True):
        if cause not in outcome.get("refusal", ""):
            faults[cause] = outcome.get("refusal")
    assert not faults, str(faults)


def test_a_browser_that_hides_a_canvas_is_refused_rather_than_trained_on_noise(manifest, tmp_path):
    if not Firefox.program():
        pytest.skip("Firefox is not installed")
    with Site() as site, closing(Firefox(tmp_path)) as browser:
        with (tmp_path / "user.js").open("a") as preferences:
            preferences.write('user_pref("privacy.resistFingerprinting", true);')
        cases = [case("load", manifest, photos=[file_of(picture(0), "PNG")], labels=[0])]
        (outcome,) = site.run(browser, f"/web/{MODULE}", cases, in_worker=True)
    assert "protection against fingerprinting" in outcome["refusal"]


def test_every_filter_and_layout_gives_the_same_input(in_chromium, manifest, real_photos):
    contents = [file_of(real_photos[0].resize((301, 200)), "JPEG"), file_of(real_photos[1].resize((15, 23)), "PNG")]
    cases, expected = [], []
    shapes = [((28,), 24, 24), ((33,), 20, 30), ((31, 45), 28, 40), ((16,), 24, 19), ((23, 15), 23, 15)]
    for at, (resample, (resize, height, width)) in enumerate(itertools.product(get_args(Resample), shapes)):
        channels = ("rgb", "bgr", "grey")[at % 3]
        mean, std = ((0.5,), (0.25,)) if channels == "grey" else ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        images = Images(height, width, channels, resize, resample, mean, std, at % 4 == 0, ("down", "even")[at % 2])
        model = for_photos(manifest, images)
        cases.append(case("inputs", model, photos=contents))
        pixels = np.stack([decoding.decode(content, images) for content in contents])
        expected.append((decoding.normalise(pixels, images, model.inputs[0]), images))
    for outcome, (batch, images) in zip(in_chromium(cases), expected, strict=True):
        assert_same_batch(outcome["value"], [batch], images)


@pytest.mark.parametrize("target", ["number", "one-hot", "picture"])
def test_the_same_photos_are_labelled_and_held_out(in_chromium, manifest, tmp_path, target):
    changes = {"one-hot": Column("y", "float32", (3,)), "picture": manifest.inputs[0]}
    manifest = replace(manifest, target=changes[target], labels=None) if target in changes else manifest
    with closing(Dataset(write_photos(tmp_path, range(20)), manifest)) as data:
        paths, (_, held) = data.photos.paths, hold_out(data, 0.3, 1)
        photos, labels = [b"junk", *(path.read_bytes() for path in paths)], [0, *(path.parent.name for path in paths)]
        (outcome,) = in_chromium([case("load", manifest, photos=photos, labels=labels, holdout=0.3)])
        assert_same_batch(outcome["value"]["batch"], data.take(np.arange(20)))
        assert_same_batch(outcome["value"]["heldOut"], held.take(np.arange(held.size)))
    assert outcome["value"]["note"].startswith("Photo 1 is left out. The file is not a photo.")


def test_a_photo_is_decoded_once_and_forgotten_when_it_is_removed(in_chromium, manifest):
    first, second, third = (base64.b64encode(file_of(picture(seed), "PNG")).decode() for seed in range(3))
    sessions = [
        {"photos": [first, second], "labels": ["cat", "dog"]},
        {"photos": [first, second], "labels": [" CAT", 1]},
        {"photos": [first, second], "labels": ["cat", "owl"]},
        {"photos": [third, second], "labels": ["cat", "owl"]},
        {"photos": [first, second], "labels": ["cat", "dog"]},
    ]
    results = in_chromium([case("reload", manifest, sessions=sessions)])[0]["value"]
    fingerprints = [result["fingerprint"] for result in results]
    assert [result["decodes"] for result in results] == [2, 0, 0, 1, 1]
    assert list(map(fingerprints.index, fingerprints)) == [0, 0, 2, 3, 0]


def test_photos_that_do_not_fit_are_refused(in_chromium, manifest, mlp_bundle):
    photo, large = file_of(picture(0), "PNG"), for_photos(manifest, replace(BYTES, height=4000, width=4000))
    refusals = {
        "takes no photos": case("load", mlp_bundle.manifest, photos=[photo], labels=[0]),
        "2 photos, but 1 labels": case("load", manifest, photos=[photo, photo], labels=["cat", None]),
        '"fox" is none of the classes cat, dog, owl': case("load", manifest, photos=[photo], labels=["fox"]),
        "No photo can be read. The file is not a photo": case("load", manifest, photos=[b"junk"], labels=[0]),
        "Photo 2: The file is not a photo": case("inputs", manifest, photos=[photo, b"junk"]),
        "may use 512 MiB": case("load", large, photos=[photo] * 12, labels=[0] * 12),
    }
    for cause, outcome in zip(refusals, in_chromium(list(refusals.values())), strict=True):
        assert cause in outcome["refusal"]


def test_a_stored_copy_is_small_upright_and_without_metadata(in_chromium, real_photos):
    large = file_of(real_photos[1].resize((1600, 1200)), "JPEG", exif=exif_of(6), comment="Secret place")
    small = file_of(picture(0), "JPEG", exif=exif_of(3))
    junk, *outcomes = in_chromium([case("shrink", photo=each) for each in (b"junk", large, small)], in_worker=False)
    assert "not a photo" in junk["refusal"]
    for original, outcome, size, tolerance in zip(
        (large, small), outcomes, [(512, 683), (40, 30)], (1, 0), strict=True
    ):
        photo, thumbnail = (base64.b64decode(outcome["value"][name]) for name in ("photo", "thumbnail"))
        assert b"Secret" not in photo + thumbnail
        assert [Image.open(io.BytesIO(each)).size for each in (photo, thumbnail)] == [size, (160, 160)]
        assert abs(decoding.decode(photo, BYTES).astype(int) - decoding.decode(original, BYTES)).mean() <= tolerance
