"""The `fedwatt-agent predict` command."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from fedwatt_agent.cli.options import default_state_root
from fedwatt_agent.device.cores import big_cores
from fedwatt_agent.device.final_model import INDEX_FILES, MODEL_FOLDER
from fedwatt_agent.prediction.decoding import Row
from fedwatt_common.console import PATH, json_option, print_json
from fedwatt_common.spreadsheet import write_csv
from fedwatt_wire import FedwattError


def _only_state() -> Path:
    """Return the one default state folder that has a final model. They are named FLEET/DEVICE."""
    root = default_state_root()
    found = sorted({path.parent.parent for path in root.glob(f"*/*/{MODEL_FOLDER}/{INDEX_FILES}")})
    if len(found) > 1:
        raise FedwattError(f"several agents have a final model; choose with --state {' or '.join(map(str, found))}")
    if not found:
        raise FedwattError(f"{root}: no agent there has a final model yet; wait for a run to end, or give --state")
    return found[0]


def _print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print aligned columns. Text with a control character, such as a predicted line break, is quoted."""
    lines = [[text if (text := str(cell)).isprintable() else repr(text) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())


def _show(rows: Sequence[Row]) -> None:
    """Print a table on a terminal, and CSV anywhere else. A list goes into its cell as JSON."""
    header = [name for name, cell in rows[0].items() if cell is not None]
    cells = [
        [json.dumps(row[name], ensure_ascii=False) if isinstance(row[name], list) else row[name] for name in header]
        for row in rows
    ]
    if sys.stdout.isatty():
        _print_table(header, cells)
    else:
        write_csv(None, header, cells)


@click.command()
@click.option("--state", type=PATH, help="The agent's state folder. [default: the only one that has a model]")
@click.option("--data", type=PATH, required=True, help="A path as for `run`, or one photo. It needs no labels.")
@click.option("--task", metavar="NAME", help="The task or dataset whose model to use, if the device has several.")
@click.option("--threads", type=click.IntRange(1, 1024), default=big_cores, help="[default: all fast cores]")
@click.option("--global", "is_global", is_flag=True, help="Use the fleet's model, even if there is a personal one.")
@json_option
def predict(state: Path | None, data: Path, task: str | None, threads: int, is_global: bool, as_json: bool) -> None:
    """Predict each row of the data with a final model that this device got. It needs no network."""
    from fedwatt_agent.prediction.loading import load_predictor

    _, predictor = load_predictor(state or _only_state(), threads, task, personal=not is_global)
    # All rows are predicted first, so that a bad one leaves no half-written output.
    rows = predictor.predictions(data) if as_json else [about | row for about, row in predictor.rows(data)]
    if not rows:
        raise FedwattError(f"{data}: it has no rows; add some")
    if as_json:
        print_json(rows)
    else:
        _show(rows)
