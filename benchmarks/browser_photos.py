"""How far a browser's pixels are from the Python agent's on real photos, and its time and memory beside that agent's.

Usage: python benchmarks/browser_photos.py FOLDER [COPIES]

FOLDER holds JPEG files. Each is resized to 256 pixels and cropped to 224, as for a ResNet: directly, and from the copy
that the page stores. Time and memory are for COPIES of the largest file, made into a photo of 12 megapixels. Needs
Chromium, Firefox and `make node_modules`.
"""

import shutil
import sys
import tempfile
import threading
import time
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import psutil
from common import ROOT, print_table
from PIL import Image

sys.path.insert(0, str(ROOT))

from fedwatt_agent.data.images.decoding import decode
from fedwatt_wire.images import Images
from tests.support.browser import Browser, Firefox
from tests.support.web import Site

# With this mean and deviation, the model's input is the picture's own bytes.
IMAGES = Images(224, 224, "rgb", (256,), "bilinear", (0.0,) * 3, (1 / 255,) * 3, channels_last=True)
LARGE = "large.jpg"


def browser_mb() -> float:
    """Return the memory of this script's child processes, with each shared page counted once."""
    total_bytes = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total_bytes += child.memory_full_info().pss
    return total_bytes / 1e6


def with_growth_mb(work):
    """Return what `work` returns, and the most by which the browser's memory grew meanwhile."""
    samples, is_done = [browser_mb()], threading.Event()

    def sample() -> None:
        while not is_done.wait(0.5):
            samples.append(browser_mb())

    threading.Thread(target=sample, daemon=True).start()
    result = work()
    is_done.set()
    return result, max(samples) - samples[0]


def differences(results: list[dict], key: str, expected: list[np.ndarray]) -> str:
    gaps = abs(np.array([result[key] for result in results]) - np.reshape(expected, (len(results), -1)))
    return f"{gaps.mean():.2f} / {gaps.max()} / {np.sum(gaps.max(axis=1) == 0)}"


def pillow_s(content: bytes, repeats: int = 20) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        decode(content, IMAGES)
    return (time.perf_counter() - start) / repeats


def measure(kind: type, photos: Path, names: list[str], copies: int) -> list[object]:
    expected = [decode((photos / name).read_bytes(), IMAGES) for name in names]
    with (
        tempfile.TemporaryDirectory() as profile,
        Site(photos=photos, benchmarks=ROOT / "benchmarks") as site,
        closing(kind(Path(profile))) as browser,
    ):

        def run(**given: object) -> list:
            return site.run(browser, "/benchmarks/browser_photos.js", {"images": asdict(IMAGES), **given}, True, 900)

        run(names=[])
        (first_s, again_s), growth_mb = with_growth_mb(lambda: run(names=[LARGE], copies=copies))
        python_s = pillow_s((photos / LARGE).read_bytes())
        results = run(names=names)
    return [
        "Chromium" if kind is Browser else "Firefox",
        *(differences(results, key, expected) for key in ("direct", "stored")),
        f"{np.mean([result['stored_bytes'] for result in results]) / 1e3:.0f}",
        *(f"{1e3 * each_s / copies:.0f} ({each_s / copies / python_s:.2f})" for each_s in (first_s, again_s)),
        f"{growth_mb:.0f}",
    ]


def main(folder: str, copies: str = "200") -> None:
    files = sorted(Path(folder).rglob("*.jpg"))
    with tempfile.TemporaryDirectory() as scratch:
        photos = Path(scratch)
        names = [shutil.copy(file, photos / f"{at}.jpg").name for at, file in enumerate(files)]
        largest = max(files, key=lambda file: file.stat().st_size)
        Image.open(largest).resize((4032, 3024)).save(photos / LARGE, quality=85)
        print(f"{len(files)} photos; the one of 12 megapixels has {(photos / LARGE).stat().st_size / 1e6:.1f} MB")
        rows = [measure(kind, photos, names, int(copies)) for kind in (Browser, Firefox)]
    gap, time_ms = "mean / largest difference / photos without any", "ms a photo (x Python's)"
    header = [f"Original: {gap}", f"Stored copy: {gap}", "Its kB", f"First session, {time_ms}", f"Next, {time_ms}"]
    print_table(["Browser", *header, "Growth of memory, MB"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
