"""Gives each simulated device its phone model, country, zone, speed and links."""

import difflib
import functools
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any

from fedwatt_coordinator.delay import shannon_bps
from fedwatt_coordinator.simulation.fitting import Fit
from fedwatt_coordinator.simulation.hardware import Hardware
from fedwatt_coordinator.task.simulation import Simulation
from fedwatt_power import PowerError, find_country, find_phone
from fedwatt_power.countries import country_of_zone
from fedwatt_power.devices.catalogue import known_names, phone_names
from fedwatt_power.model import BUSY_CORES, EXACT, Link
from fedwatt_wire.messages import Device
from fedwatt_wire.schema import as_text

DEFAULT_SPEED_SPREAD = 4.0  # the quickest device is this many times as fast as the slowest, if no speed is known
DOWNLINK_FACTOR = 4  # a downlink is this many times as fast as the uplink, if only the uplink is given


@functools.cache
def _phone(name: str, link: Link) -> Device:
    """Return a device with the power figures of a phone in the catalogue. Its country is left as None."""
    if (profile := find_phone(name)) is None:
        nearest = difflib.get_close_matches(name, [each for names in known_names() for each in names], n=1)
        guess = f"did you mean {nearest[0]!r}? " if nearest else ""
        raise PowerError(f"simulation.phones: {name!r} is not in the catalogue; {guess}`fedwatt-power phones` lists it")
    return Device(as_text(name), None, BUSY_CORES, profile.power(link))


def _reliable_phones(link: Link) -> list[Device]:
    """Return the catalogue's phones whose power figures are neither imputed nor suspect, and so have no range."""
    phones = (_phone(names[0], link) for names in phone_names())
    return [phone for phone in phones if phone.power.cpu_spread == phone.power.radio_spread == EXACT]


def _spread_factors(factor: float, count: int, rng: Random) -> list[float]:
    """Return shuffled factors, evenly spaced on a log scale around 1. The largest is `factor` times the least."""
    factors = [factor ** (index / (count - 1) - 0.5) for index in range(count)] if count > 1 else [1.0]
    rng.shuffle(factors)
    return factors


def _location(
    base: Device, countries: Sequence[str], zones: Sequence[str], index: int
) -> tuple[str | None, str | None]:
    """Return the country and zone of the device with this index. Without either list, they are those of `base`."""
    if not countries and not zones:
        return base.country, base.zone
    zone = zones[index % len(zones)].strip() if zones else None
    if countries:
        return countries[index % len(countries)], zone or None
    return country_of_zone(zone) or base.country, zone or None


def assign_hardware(simulation: Simulation, names: Sequence[str], fit: Fit | None, seed: int) -> dict[str, Hardware]:
    """Return the hardware of each named device.

    `fit` is hardware that was fitted to real runs. A device starts as a copy of the one with its name there, or else
    of one taken in turn. Without a fit, it starts as a random phone. Each list in [simulation] overrides one property,
    and the devices take its values in turn. Last, speeds and links are spread out by random factors. Each property has
    its own random numbers, so that changing one leaves the others as they were.
    """
    count, radio = len(names), simulation.radio
    default_spread = 1.0 if fit or simulation.gflops else DEFAULT_SPEED_SPREAD
    speeds = _spread_factors(simulation.speed_spread or default_spread, count, Random(f"{seed}/speeds"))
    links = _spread_factors(simulation.link_spread, count, Random(f"{seed}/links"))
    uplinks_bps = [mbps * 1e6 for mbps in simulation.uplink_mbps]
    if radio:
        at_gain = functools.partial(shannon_bps, radio.bandwidth_hz, radio.power_w)
        uplinks_bps = [at_gain(gain_db, radio.noise_dbm_per_hz) for gain_db in radio.gain_db]
    # What [simulation] gives for each field of `Hardware`. An empty list leaves that field as it is.
    stated: dict[str, Sequence[Any]] = {
        "device": [_phone(name, simulation.link) for name in simulation.phones],
        "flops": [gflops * 1e9 for gflops in simulation.gflops],
        "step_overhead_s": simulation.step_overhead_s,
        "memory_bytes": [megabytes * 1e6 for megabytes in simulation.memory_mb],
        "uplink_bps": uplinks_bps,
        "downlink_bps": [mbps * 1e6 for mbps in simulation.downlink_mbps] or [DOWNLINK_FACTOR * b for b in uplinks_bps],
        "latency_s": simulation.latency_s,
    }
    countries = [find_country(name).code for name in simulation.countries]
    if fit:
        fitted = list(fit.hardware.values())
        bases = [fit.hardware.get(name) or fitted[index % len(fitted)] for index, name in enumerate(names)]
    else:
        bases = Random(f"{seed}/phones").choices(list(map(Hardware, _reliable_phones(simulation.link))), k=count)
    # Cached, so that millions of devices share a few objects.
    located = functools.cache(lambda device, country, zone: replace(device, country=country, zone=zone))
    fleet = {}
    for index, (name, base, speed, link) in enumerate(zip(names, bases, speeds, links, strict=True)):
        fields = {key: values[index % len(values)] if values else getattr(base, key) for key, values in stated.items()}
        fields["device"] = located(fields["device"], *_location(base.device, countries, simulation.zones, index))
        factors = {"flops": speed, "step_overhead_s": 1 / speed, "uplink_bps": link, "downlink_bps": link}
        fields |= {key: fields[key] * factor for key, factor in factors.items()}
        fleet[name] = replace(base, **fields)
    return fleet
