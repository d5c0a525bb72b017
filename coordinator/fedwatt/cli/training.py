"""Commands that make a bundle or a run: `export`, `serve`, `simulate` and `demo`."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, get_args

import click

import fedwatt
from fedwatt.cli.aggregator import aggregator_options
from fedwatt.cli.fleet import fleet_dir_option
from fedwatt.cli.results import dashboard_option, show_report
from fedwatt.extras import require
from fedwatt_agent.cli.access import Access, access_options, allow_plain_option
from fedwatt_common import console, logs
from fedwatt_common.allocator import use_one_heap
from fedwatt_common.console import PATH, json_option, print_json
from fedwatt_common.garbage import keep_collections_short
from fedwatt_common.launch import INTERRUPTED_STATUS, SLOW_THREAD
from fedwatt_wire.manifest import Runtime

log = logging.getLogger(__name__)


@contextmanager
def interruptible(message: str = "interrupted") -> Iterator[None]:
    """Within the block, let Ctrl-C or SIGTERM end the command with `message` and the usual exit status."""
    try:
        # Python's default handler for SIGINT raises KeyboardInterrupt.
        with console.stopping_on_signals(lambda: signal.default_int_handler(signal.SIGINT, None)):
            yield
    except KeyboardInterrupt:
        log.info("%s", message)
        # A background thread may still be running a user's algorithm part. If that is inside PyTorch, Python's normal
        # shutdown would abort the process, so exit without the shutdown.
        if any(thread.name == SLOW_THREAD for thread in threading.enumerate()):
            sys.stdout.flush()
            os._exit(INTERRUPTED_STATUS)
        sys.exit(INTERRUPTED_STATUS)


@click.command()
@click.argument("source", metavar="FILE.py:FUNC")
@click.option("--out", type=PATH, required=True, metavar="BUNDLE", help="The folder to write.")
@click.option(
    "--runtime",
    "runtimes",
    type=click.Choice(get_args(Runtime)),
    multiple=True,
    default=["onnx"],
    show_default=True,
    help="The library that devices will train with. Repeat the option to export for both.",
)
@click.option(
    "--max-batch",
    type=click.IntRange(1),
    help="The largest batch size on ExecuTorch.  [default: 128, or 32 for text; less if that takes over 4 GiB]",
)
@click.option("--schema", type=PATH, help="A file from `fedwatt schema`, so that devices can train on CSV files.")
@click.option(
    "--tokenizer",
    metavar="NAME_OR_FOLDER",
    help="A Hugging Face tokenizer, so that devices can train on text.  [default: the model's own]",
)
@click.option(
    "--max-length",
    type=click.IntRange(1),
    help="The most tokens in a row of text.  [default: up to 512, or 128 for a language model or ExecuTorch]",
)
@click.option("--classes", metavar="A,B,...", help="The names of the classes, in the order of the model's outputs.")
@click.option(
    "--preprocessor",
    metavar="NAME|FOLDER|JSON",
    help="How a photo becomes the model's input.  [default: the model's own, or by the example]",
)
@click.option("--quantize", type=click.Choice(["int8"]), help="Give devices the frozen weights in 8 bits.")
@json_option
def export(source: str, out: Path, schema: Path | None, as_json: bool, **options: Any) -> None:
    """Make a training bundle.

    FUNC() returns (model, (x, y)), (model, (x, y), loss_fn), or a Hugging Face or peft model as it is.
    """
    require("export")
    if "executorch" in options["runtimes"]:
        require("executorch")
    table = None
    if schema:
        require("coordinator")
        from fedwatt_coordinator.tables.schema_file import load_schema

        table = load_schema(schema)
    from fedwatt_export.source import load

    with redirect_stdout(sys.stderr):  # the user's code may print
        model, example, *loss_fn = load(source, table)
        exported = fedwatt.export(model, example, out, *loss_fn, schema=table, **options)
    manifest = exported.bundle.manifest
    parameters = sum(tensor.size for tensor in manifest.parameters)
    size_bytes = sum(tensor.size_bytes for tensor in manifest.weights)
    if as_json:
        sizes = {"parameters": parameters, "update_bytes": size_bytes}
        print_json({"bundle": str(out), "max_abs_diff": exported.max_abs_diff, **sizes})
    else:
        size = f"{parameters:,} parameters, {size_bytes / 1e6:.3g} MB an update"
        click.echo(f"Wrote {out}: {size}, within {exported.max_abs_diff:.1e} of PyTorch.")


@click.command()
@click.argument("task", metavar="TASK.toml", type=PATH)
@click.option("--out", type=PATH, required=True, metavar="RUN", help="The run folder, new or to resume.")
@fleet_dir_option
@access_options
@dashboard_option
@aggregator_options
@logs.format_option
@json_option
def serve(
    task: Path,
    out: Path,
    fleet_dir: Path | None,
    access: Access,
    dashboard: str | None,
    aggregators: int,
    remote_aggregators: bool,
    as_json: bool,
) -> None:
    """Coordinate a task until a stop rule is met. The same command again resumes."""
    use_one_heap()  # saves memory, as otherwise each thread keeps what it has freed
    keep_collections_short()
    with interruptible("interrupted; the same command resumes"):
        fedwatt.serve(
            task,
            out,
            dashboard=dashboard or True,
            progress=False,
            fleet_dir=fleet_dir,
            aggregators=aggregators,
            remote_aggregators=remote_aggregators,
            **vars(access),
        )
    show_report(out, as_json)


@click.command()
@click.argument("task", metavar="TASK.toml", type=PATH)
@click.option("--out", type=PATH, required=True, metavar="RUN", help="The run folder, new or to resume.")
@click.option("--threads", type=click.IntRange(1, 1024), help="Sessions to train at once. [default: all cores]")
@click.option("--scheduler", metavar="ADDRESS", help="A Dask scheduler to train on, such as tcp://HOST:8786.")
@json_option
def simulate(task: Path, out: Path, threads: int | None, scheduler: str | None, as_json: bool) -> None:
    """Train a task on the virtual fleet of its [simulation] table, under a virtual clock. The same command resumes."""
    with interruptible("interrupted; the same command resumes"):
        fedwatt.simulate(task, out, threads=threads, scheduler=scheduler, progress=False)
    show_report(out, as_json)


@click.command()
@click.option("--out", type=PATH, metavar="RUN", help="A new folder to keep the run in. [default: runs/demo-TIME]")
@click.option("--devices", type=click.IntRange(1, 64), default=5, show_default=True, help="How many agents to start.")
@click.option("--broker", metavar="URL", help="An MQTT broker to use. [default: start one on a free loopback port]")
@click.option("--browsers", type=click.IntRange(0, 16), default=0, help="Print this many links, and wait for them.")
@click.option("--host", help="This machine's address, at which to serve their page to phones. [default: loopback]")
@click.option("--page-url", metavar="URL", help="The https:// address of a tunnel or proxy to their page.")
@click.option("--page-port", type=click.IntRange(1, 65535), help="The port of their page. [default: 8480]")
@allow_plain_option
@json_option
def demo(
    out: Path | None,
    devices: int,
    broker: str | None,
    browsers: int,
    host: str | None,
    page_url: str | None,
    page_port: int | None,
    allow_plain: bool,
    as_json: bool,
) -> None:
    """Run the whole system on this machine: export, broker, coordinator, agents and any browsers."""
    if (host or page_url or page_port) and not browsers:
        raise click.UsageError("--host, --page-url and --page-port are for browsers; add --browsers 1")
    if host and page_url:
        raise click.UsageError("give --host to serve phones directly, or --page-url for a tunnel, but not both")
    require("demo")
    from fedwatt.demo.browsers import Browsers
    from fedwatt.demo.launcher import run_demo

    out = out or Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
    with interruptible():
        run_demo(out, devices, broker, allow_plain, Browsers(browsers, host, page_url, page_port, as_json))
    show_report(out, as_json)
    priced = "priced as phones, and each browser as its own device" if browsers else "priced as phones"
    log.info("The agents were timed on this machine and %s. The run and its model are in %s", priced, out)
