"""The checks of `fedwatt-agent doctor`: what works on this device, and how to fix the rest."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from fedwatt_agent.cli.doctor import device
from fedwatt_agent.cli.doctor.broker import check_broker
from fedwatt_agent.cli.doctor.check import Check
from fedwatt_agent.cli.options import Options
from fedwatt_power import PowerError
from fedwatt_wire import FedwattError
from fedwatt_wire.messages import DEFAULT_DATASET


def examine(options: Options, data: Mapping[str, Path]) -> Iterator[Check]:
    """Run every check in turn. An error in one becomes its failure, and the others still run."""
    # These are generators, so no check runs until the `try` below.
    parts = [
        ("runtime", device.check_runtime(options)),
        *(("data", device.check_data(options, name, data.get(name))) for name in data or [DEFAULT_DATASET]),
        ("tags", device.check_tags(options)),
        ("transforms", device.check_transforms(options)),
        ("disk", device.check_disk(options, data)),
        ("memory", device.check_memory(options)),
        ("privacy", device.check_privacy(options, data)),
        ("power", device.check_power(options)),
        ("rails", device.check_rails(options)),
        ("conditions", device.check_conditions(options)),
        ("termux", device.check_termux()),
        ("broker", check_broker(options)),
    ]
    for name, checks in parts:
        try:
            yield from checks
        except (FedwattError, PowerError) as error:
            yield Check(name, "fail", str(error))
        except OSError as error:
            yield Check(name, "fail", f"{error.filename}: {error.strerror}; check the path and its permissions")
