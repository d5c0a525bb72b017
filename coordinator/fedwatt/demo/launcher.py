"""Runs the demo: starts a broker and agents, exports a model, and serves a task to the agents."""

import logging
import secrets
import tempfile
from contextlib import ExitStack, closing
from importlib.resources import files
from itertools import cycle
from pathlib import Path

import numpy as np

import fedwatt
from fedwatt.demo.browsers import AfterBrowsers, Browsers
from fedwatt.demo.children import Children
from fedwatt.running import coordinate
from fedwatt_coordinator.fleet.serving import SERVING_FOLDER
from fedwatt_coordinator.service import Coordinator
from fedwatt_wire import FedwattError
from fedwatt_wire.broker import Broker
from fedwatt_wire.link import Link
from fedwatt_wire.topics import Topics

log = logging.getLogger(__name__)

PHONES = ("Pixel 3", "Pixel 7", "Fairphone 5", "Pixel 9 Pro", "Pixel 5", "Fairphone 4", "Pixel 6", "Pixel 4")
COUNTRIES = ("France", "India", "United States", "Brazil", "Poland", "Kenya", "Japan", "Australia", "Sweden")


def _write_data(folder: Path, names: list[str]) -> None:
    """Split the sample of Fashion-MNIST into a file for each device, and one of held-out data."""
    with files(__package__).joinpath("fashion_sample.npz").open("rb") as file, np.load(file) as sample:
        np.savez(folder / "test.npz", x=sample["test_x"], y=sample["test_y"])
        shards = zip(names, *(np.array_split(sample[key], len(names)) for key in "xy"), strict=True)
    for name, x, y in shards:
        np.savez_compressed(folder / f"{name}.npz", x=x, y=y)


def _task(folder: Path, devices: int, browsers: Browsers) -> fedwatt.Task:
    """Return the demo's task, whose bundle and held-out data are in `folder`."""
    # With enough devices, start one more than a round waits for, so that the report shows what over-selection wastes.
    goal = devices - 1 if devices > 4 else devices
    server: dict[str, object] = {"concurrency": devices, "aggregation_goal": goal}
    if browsers.count:  # each round waits for every device, or a browser would always be the one that is too slow
        server = {"concurrency": devices + browsers.count, "selector": AfterBrowsers(browsers.names)}
    return fedwatt.Task(
        bundle=folder / "bundle",
        eval_data=folder / "test.npz",
        local={"batch_size": 32, "steps": 60, "lr": 0.03, "momentum": 0.9},
        server=server | {"session_timeout_s": 60},
        stop={"target": 0.85, "max_versions": 20, "max_hours": 24 if browsers.count else 0.1},
    )


def _start_agents(children: Children, folder: Path, names: list[str], broker_url: str, options: list[str]) -> None:
    """Start the agents, each posing as another phone in another country. All get the command-line `options`."""
    # The machine that shows the demo is in use, so the agents must not wait for it to be idle.
    options = [*options, "--require", "none", "--threads", "1", "--stop-with-parent"]
    for name, phone, country in zip(names, cycle(PHONES), cycle(COUNTRIES)):
        identity = ["--id", name, "--device-model", phone, "--country", country]
        paths = ["--data", folder / f"{name}.npz", "--state", folder / name]
        children.start(name, "fedwatt_agent", "run", *identity, *paths, *options, broker_url=broker_url)
        log.info("%s poses as a %s in %s", name, phone, country)


def _export(folder: Path) -> None:
    """Export the demo's model into `folder`/bundle."""
    log.info("exporting a small CNN and checking it against PyTorch")
    from fedwatt.demo.model import CLASSES, build  # PyTorch is slow to import, so the agents start first

    exported = fedwatt.export(*build(), folder / "bundle", classes=CLASSES)
    log.info("the bundle is within %.1e of PyTorch", exported.max_abs_diff)


def run_demo(out: Path, devices: int, broker_url: str | None, allow_plain: bool, browsers: Browsers) -> None:
    """Run the demo into the new folder `out`. Raise KeyboardInterrupt if a signal ends it early."""
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise FedwattError(f"{out}: it is not empty; choose a new folder for --out")
    # A fleet name of its own keeps the demo apart from real agents on the user's broker.
    topics = Topics(f"demo-{secrets.token_hex(4)}")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedwatt-demo-")))
        children = stack.enter_context(closing(Children(folder)))
        if broker_url is None:
            output = children.start("broker", "fedwatt.demo.broker").stdout
            broker_url = output.readline().strip() if output else ""
            if not broker_url:
                raise children.failure() or FedwattError("the embedded broker did not start; use --broker")
        broker = Broker.parse(broker_url, allow_plain=allow_plain)
        with closing(Link(broker, topics, topics.fleet)) as probe:
            probe.open()  # fail now if the broker cannot be reached
        log.info("the broker is %s", broker)
        phones = [f"phone-{number}" for number in range(1, devices + 1)]
        _write_data(folder, phones + browsers.names)
        page_folder = stack.enter_context(browsers.serving(folder, topics.fleet, broker)) if browsers.count else None
        options = ["--fleet", topics.fleet]
        if allow_plain:
            options.append("--allow-plain")
        _start_agents(children, folder, phones, broker_url, options)
        _export(folder)
        if failure := children.failure():
            raise failure
        summary_path = page_folder.path / SERVING_FOLDER if page_folder else None
        coordinator = Coordinator(_task(folder, devices, browsers), out, broker, topics, summary_path=summary_path)
        coordinate(coordinator, out, on_start=lambda: browsers.invite(page_folder) if page_folder else None)
