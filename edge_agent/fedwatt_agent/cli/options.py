"""The options of `fedwatt-agent run`. `doctor` takes them too, and so does an embedded agent, as keywords."""

import hashlib
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_args

import click

from fedwatt_agent.cli.access import access_options, identity_option
from fedwatt_agent.data.names import checked_tags
from fedwatt_agent.data.source import Source
from fedwatt_agent.device.cores import big_cores
from fedwatt_agent.device.description import Description, describe_device
from fedwatt_agent.eligibility.conditions import CONDITIONS, MAX_BATTERY_C, MAX_CHIP_C, Condition, TrainingConditions
from fedwatt_agent.planning.availability import parse_hours
from fedwatt_agent.privacy.demands import FIRST_RELEASE_WITH_HPKE, Demands, can_mask
from fedwatt_agent.runtimes.selection import AUTO, PROVIDERS, RUNTIMES, RuntimeSelection
from fedwatt_agent.service import AgentSettings
from fedwatt_agent.service.cache import DEFAULT_MAX_DISK_MB
from fedwatt_agent.training.row_floor import DEFAULT_MIN_ROWS
from fedwatt_agent.training.transforms import by_name, load_transform
from fedwatt_common.console import PATH, with_options
from fedwatt_power.model import Link
from fedwatt_wire import FedwattError
from fedwatt_wire.privacy import KEEPER, MAX_DEVICES_IN_SUM, split_addresses

_DEGREES = click.IntRange(10, 150)

compute_options = with_options(
    click.option(
        "--threads", type=click.IntRange(1, 1024), default=big_cores, help="Training threads. [default: all fast cores]"
    ),
    click.option("--runtime", type=click.Choice(RUNTIMES), default=AUTO, show_default=True, help="Training library."),
    click.option(
        "--provider", type=click.Choice(PROVIDERS), default=AUTO, show_default=True, help="Where ONNX Runtime computes."
    ),
    click.option("--max-memory-mb", type=click.IntRange(1), help="Most memory to take. [default: what is free]"),
)


def _parse_conditions(
    _context: click.Context, _option: click.Parameter, typed: tuple[str, ...]
) -> tuple[Condition, ...] | None:
    """Read the values of --require. None means that it was not given, and an empty tuple that it said "none"."""
    words = " ".join(typed).lower().replace(",", " ").split()
    if words in (["nothing"], ["none"]):
        return ()
    if unknown := set(words) - set(CONDITIONS):
        raise click.BadParameter(f"{min(unknown)!r} is no condition; list any of {', '.join(CONDITIONS)}, or say none")
    return tuple(condition for condition in CONDITIONS if condition in words) or None


def _parse_keepers(_context: click.Context, _option: click.Parameter, typed: tuple[str, ...]) -> tuple[str, ...]:
    addresses = split_addresses(typed)
    if wrong := [address for address in addresses if not KEEPER.holds(address)]:
        raise click.BadParameter(f"{wrong[0]!r:.150} is not {KEEPER.meaning}")
    if typed and not addresses:  # as from a shell variable that is unset, which must not lift the pin
        raise click.BadParameter(f"it is empty; give {KEEPER.meaning}")
    return addresses


def _parse_epsilon(_context: click.Context, _option: click.Parameter, epsilon: float | None) -> float | None:
    if epsilon is not None and not 0 < epsilon < math.inf:
        raise click.BadParameter("it must be a number above 0, such as 8")
    return epsilon


# Every option of `run` except --data.
agent_options = with_options(
    identity_option,
    access_options,
    click.option("--id", "name", metavar="NAME", help="A unique name. [default: the identity's, or made up once]"),
    click.option(
        "--tag", "tags", multiple=True, metavar="NAME", help="A word by which tasks may pick this device. Repeat it."
    ),
    click.option("--state", type=PATH, help="Folder for the cache and log. [default: the user's state folder]"),
    click.option(
        "--power-profile", type=PATH, help="A power_profile.xml, APK or dumpsys output. [default: the phone's own]"
    ),
    click.option("--device-model", help='Such as "Pixel 8" or "Jetson Nano". A known model needs no power profile.'),
    click.option(
        "--watts", type=float, metavar="W", help="What this machine draws while it trains. It replaces any sensor."
    ),
    click.option(
        "--standby-watts", type=float, metavar="W", help="What it draws while on and idle. [default: its model's]"
    ),
    click.option(
        "--country", help="Name or ISO code, for carbon intensity. [default: the zone's, or the world average]"
    ),
    click.option("--zone", metavar="NAME", help="The electricity grid, such as US-CAL-CISO. [default: the country's]"),
    click.option(
        "--link",
        type=click.Choice(get_args(Link)),
        default="wifi",
        show_default=True,
        help="The radio whose watts are counted.",
    ),
    click.option("--sensors/--no-sensors", default=True, help="Measure energy where a power sensor is readable."),
    click.option("--available", multiple=True, metavar="22:00-07:00", help="Local hours for training. [default: any]"),
    click.option(
        "--require",
        multiple=True,
        callback=_parse_conditions,
        envvar="FEDWATT_REQUIRE",
        show_envvar=True,
        metavar=",".join(CONDITIONS),
        help="What must hold for it to train, or 'none'. [default: all with a battery; only 'cool' without one]",
    ),
    click.option(
        "--max-battery-c",
        type=_DEGREES,
        help=f"Stop above this battery temperature. [default: {MAX_BATTERY_C:g}, unless --require leaves out cool]",
    ),
    click.option(
        "--max-chip-c",
        type=_DEGREES,
        help=f"Stop above this CPU or GPU temperature. [default: {MAX_CHIP_C:g}, unless --require leaves out cool]",
    ),
    click.option(
        "--max-disk-mb",
        type=click.IntRange(1),
        default=DEFAULT_MAX_DISK_MB,
        show_default=True,
        help="Most disk space for a model's files.",
    ),
    click.option(
        "--min-rows",
        type=click.IntRange(1),
        default=DEFAULT_MIN_ROWS,
        show_default=True,
        help="Send no update or score that comes from fewer distinct rows.",
    ),
    click.option(
        "--keeper",
        "keepers",
        multiple=True,
        callback=_parse_keepers,
        metavar="NAME:KEY",
        help="Send only updates that are masked for this keeper. Repeat the option for each one.",
    ),
    click.option(
        "--min-devices",
        type=click.IntRange(2, MAX_DEVICES_IN_SUM),
        help="Send only masked updates, for sums of at least this many devices.",
    ),
    click.option(
        "--max-epsilon",
        type=float,
        callback=_parse_epsilon,
        help="Train only under differential privacy, and up to this total over all runs.",
    ),
    click.option(
        "--transform", "transforms", multiple=True, metavar="FILE.py:NAME", help="A DeviceTransform that tasks may use."
    ),
    compute_options,
    click.option("--root", type=PATH, default="/", hidden=True),
)


def default_state_root() -> Path:
    """Return the folder under which each agent that is given no --state has one of its own."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "fedwatt")


def _as_tuple(value: object) -> tuple[object, ...]:
    return tuple(value) if isinstance(value, tuple | list | set) else (value,)


def _as_arguments(option: Any, value: object) -> list[str]:
    """Return the words of a command line that give a click `option` this value."""
    if option.is_flag:
        if not isinstance(value, bool):
            raise FedwattError(f"{option.name} must be True or False, not {value!r}")
        # For --sensors/--no-sensors, `opts` is the first spelling and `secondary_opts` the second.
        return list(option.opts if value else option.secondary_opts)
    values = _as_tuple(value) if option.multiple else (value,)
    if option.name == "require" and not values:
        values = ("none",)
    return [f"{option.opts[0]}={each}" for each in values]


class Options(SimpleNamespace):
    """The parsed values of `agent_options`, as attributes. `root` is where sysfs and procfs are mounted.

    The options for reaching the broker are gathered in `access`, which is an `Access`.
    """

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        """Parse Python keywords as a command line, so that they get the same defaults and checks. None is unset."""
        # A throwaway command that has the agent's options, and just returns their parsed values.
        command = click.command()(agent_options(lambda **given: given))
        known = {str(option.name): option for option in command.params}
        if unknown := keywords.keys() - known.keys():
            raise FedwattError(f"an agent has no option {min(unknown)!r}; the options are {', '.join(known)}")
        given = {name: value for name, value in keywords.items() if value is not None}
        transforms = _as_tuple(given.pop("transforms", ()))  # these may be objects, which no command line can hold
        arguments = [word for name, value in given.items() for word in _as_arguments(known[name], value)]
        try:
            with command.make_context("agent", arguments) as context:
                return cls(**command.invoke(context) | {"transforms": transforms})
        except click.UsageError as error:
            raise FedwattError(error.format_message()) from None

    def settings(self, data: Mapping[str, Source], *, is_embedded: bool = False) -> AgentSettings:
        """Return the agent's settings, checked as far as is possible without the data, state folder and broker."""
        broker, topics, name = self.access.device_route(self.identity, self.name)
        RuntimeSelection(self.threads, self.runtime, self.provider, self.root)  # raises if the choice is not installed
        for hours in self.available:
            parse_hours(hours)  # raises if malformed
        state = self.state_folder(topics.fleet, name, data)
        keys = "runtime", "provider", "available", "max_disk_mb", "max_memory_mb", "min_rows"
        as_given = {key: getattr(self, key) for key in keys}
        settings = AgentSettings(data, state, broker, topics, self.describe(), name, **as_given)
        transforms = tuple(by_name(map(load_transform, self.transforms)).values())
        settings = replace(settings, demands=self.demands(), tags=checked_tags(self.tags))
        return replace(settings, conditions=self.conditions(), transforms=transforms, is_embedded=is_embedded)

    def demands(self) -> Demands:
        """Return what the owner requires of a run's privacy. Raise if this device could never meet that."""
        demands = Demands(self.keepers, self.min_devices, self.max_epsilon)
        if demands.need_masking and not can_mask():
            fix = "in fedwatt's folder, run: pip install '.[privacy]'"
            raise FedwattError(
                f"--keeper and --min-devices need cryptography {FIRST_RELEASE_WITH_HPKE} or later; {fix}"
            )
        return demands

    def state_folder(self, fleet: str, name: str | None, data: Mapping[str, Source]) -> Path:
        """Return --state, or else a folder of this device's own in the user's state folder.

        Without a `name`, a device is told apart by its data file's path, or else by the working directory. Of several
        datasets, the first that has a folder counts, so a device keeps its state when it is given another.
        """
        paths = [source if isinstance(source, Path) else Path() for source in data.values()] or [Path()]
        hashes = (hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:8] for path in paths)
        folders = [self.state or default_state_root() / fleet / (name or f"data-{each}") for each in hashes]
        return next(filter(os.path.isdir, folders), folders[0])

    def describe(self) -> Description:
        given = self.device_model, self.country, self.power_profile, self.link, self.sensors, self.root, self.watts
        return describe_device(self.threads, *given, zone=self.zone, standby_watts=self.standby_watts)

    def conditions(self) -> TrainingConditions:
        return TrainingConditions(self.require, self.max_battery_c, self.max_chip_c, self.root)
