"""A training step's time in Chromium, on WebAssembly, divided by that of the Python agent on as many threads.

Usage: python benchmarks/browser_step.py [--threads N ...] [--bundles FOLDER] [MODEL[:BATCH] ...]

A model is an example, a network of tests/support/zoo.py, or `demo`. Both sides run the same graph on the same batch,
after the known-answer test and a warm-up, and draw a step's random inputs themselves. They take turns, and each side's
median counts. It needs Chromium, its driver, and `make node_modules`.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from common import ROOT, Device, export_once, print_table

from fedwatt_agent.runtimes.known_answer import made_up_batch
from fedwatt_common.allocator import return_large_blocks
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.manifest import step_kind
from fedwatt_wire.messages import LocalConfig

sys.path.insert(0, str(ROOT))

from tests.support.browser import Browser
from tests.support.web import Site

CASES = ["cifar_cnn:32", "fashion_cnn:32", "demo:32", "consumer_mlp:128", "next_word:16"]
RECIPES = LocalConfig(lr=1e-4), LocalConfig(lr=1e-4, momentum=0.9)
WARM_UP_S, TURNS, TURN_S = 1.0, 7, 0.2
WORKER = "/web/test/support/timed_steps.js"
ASK = """
const [url, message, done] = arguments;
window.worker ??= new Worker(url, {type: "module"});
worker.onmessage = ({data}) => done(data);
worker.postMessage(message);"""


def build(name: str) -> tuple:
    from fedwatt.demo import model
    from tests.support import zoo

    return model.build() if name == "demo" else zoo.build(name)


def ask(browser: Browser, **message: object) -> dict:
    answer = browser.driver.execute_async_script(ASK, WORKER, message)
    if "error" in answer:
        sys.exit(answer["error"])
    return answer


def native_turn(step: Callable[[], None], duration_s: float) -> list[float]:
    """Return the seconds of each step of a turn."""
    step()  # the caches hold the other side's data
    times_s, end_s = [], time.perf_counter() + duration_s
    while (start_s := time.perf_counter()) < end_s or not times_s:
        step()
        times_s.append(time.perf_counter() - start_s)
    return times_s


def measure(browser: Browser, bundle: Bundle, rows: int, local: LocalConfig, threads: int) -> tuple[float, float]:
    """Return the median seconds of a step of the Python agent, and of the browser."""
    manifest, kind = bundle.manifest, step_kind(local)
    device = Device(bundle, local, threads=threads)
    batch = made_up_batch(manifest, rows, manifest.known_answers[kind].seed)[: len(manifest.columns)]
    session = {"folder": f"/bundles/{bundle.folder.name}", "kind": kind, "local": asdict(local), "rows": rows}
    if ask(browser, start=session | {"threads": threads})["threads"] != threads:
        sys.exit(f"the browser cannot use {threads} threads here")
    native_turn(lambda: device.step(batch), WARM_UP_S)
    ask(browser, turnS=WARM_UP_S)
    native_s, browser_s = [], []
    for _ in range(TURNS):
        native_s += native_turn(lambda: device.step(batch), TURN_S)
        browser_s += ask(browser, turnS=TURN_S)["timesS"]
    return statistics.median(native_s), statistics.median(browser_s)


def compare(browser: Browser, site: Site, cases: list[str], bundles: Path, threads: int) -> list[list[object]]:
    browser.open(site.url)  # a new page, as a worker's number of threads is fixed
    table = []
    for name, _, rows in (case.partition(":") for case in cases):
        cells = [name, rows := int(rows or 32), threads]
        for local in RECIPES:
            native_s, browser_s = measure(browser, Bundle.open(bundles / name), rows, local, threads)
            cells += [f"{native_s * 1000:.3g}", f"{browser_s * 1000:.3g}", f"{browser_s / native_s:.2f}"]
        table.append(cells)
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--threads", type=int, action="append", help="may be repeated [default: 1, then 2]")
    parser.add_argument("--bundles", type=Path, help="keeps the bundles between runs")
    args = parser.parse_args()
    return_large_blocks()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.bundles or Path(scratch)
        for model_name in (case.partition(":")[0] for case in args.cases):
            export_once(folder / model_name, lambda name=model_name: build(name))
        with Site(bundles=folder) as served, closing(Browser(Path(scratch, "profile"))) as chromium:
            chromium.driver.set_script_timeout(300)
            tables = [compare(chromium, served, args.cases, folder, count) for count in args.threads or (1, 2)]
    header = ["Model", "Batch", "Threads", "SGD: native ms", "Browser ms", "Ratio"]
    print_table([*header, "Momentum: native ms", "Browser ms", "Ratio"], [row for table in tables for row in table])
