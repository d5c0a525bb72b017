"""Turns a session's seconds and bytes into joules and grams of CO2e.

The same code prices one session for a coordinator, or NumPy arrays of sessions for a ledger, so the two always agree.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedwatt_power.model import Method, Spread
from fedwatt_wire.messages import Power

J_PER_KWH = 3.6e6
# The energy that the internet spends on a bit between device and server. It is the sum over a typical path: access
# point, switch, gateway, two edge routers, three core routers and a data-centre switch.
NETWORK_NJ_PER_BIT = 263.2
SERVER_CORE_W = 10.0  # the assumed draw of one busy core of the coordinator's machine
SERVER_PUE = 1.09  # power usage effectiveness: a data centre's whole draw over that of its computers
# The seconds and bytes of a session that sent no usage record are imputed. The device's true energy is taken to lie
# between these multiples of the estimate, as it may have done nothing, or have been slower than usual. The network's
# energy gets no range.
IMPUTED_USAGE_SPREAD: Spread = (0.0, 2.0)
# A phone's screen at half brightness: the median of screen.on + screen.full / 2, at 3.8 V, over the 134 distinct pairs
# in public power profiles. A page cannot read the brightness, so the range is from the dimmest setting of the phone at
# the 10th percentile to the brightest of that at the 90th.
SCREEN_W = 0.93
SCREEN_SPREAD: Spread = (0.2, 2.3)

PHASES = ("download", "compute", "upload")
BASES = ("measured", "profile", "imputed")  # where a figure can come from: a sensor, a power profile, or an estimate
GPU_ONLY_SENSOR = "nvml"  # the name of the sensor that measures an NVIDIA GPU, and not the CPU
# The figures that `price` returns. `energy_j` is the sum of the three phases and of the network's two figures. The
# device's own joules are also split by basis. `low_` and `high_` are the ends of the likely range.
PRICED = (
    *(f"{part}_j" for part in (*PHASES, "download_network", "upload_network", *BASES)),
    *("energy_j", "low_j", "high_j", "g_per_kwh", "co2e_g", "low_g", "high_g"),
)


@dataclass(frozen=True)
class Grid:
    """An electricity grid's carbon intensity in g CO2e/kWh, with its likely range, as numbers or arrays.

    `low` and `high` differ from `g_per_kwh` only where the country is not known.
    """

    g_per_kwh: Any
    low: Any
    high: Any


def co2e_g(energy_j: Any, g_per_kwh: Any) -> Any:
    return energy_j / J_PER_KWH * g_per_kwh


def server_energy_j(cpu_s: float, core_w: float, pue: float) -> float:
    """Return the energy of a server's CPU time, with its share of the data centre's overhead."""
    return cpu_s * core_w * pue


def compute_energy_j(cpu_w: tuple[float, ...], compute_s: Any, cpu_s: Any) -> Any:
    """Return the energy of `compute_s` seconds in which `cpu_s / compute_s` cores were busy on average.

    `cpu_w[k]` is the draw with k busy cores. It is interpolated between those points, and extended beyond the last.
    """
    curve_w = np.asarray(cpu_w)
    # The busy cores rounded down, but no further than the start of the curve's last segment.
    whole_cores = np.minimum(cpu_s / np.maximum(compute_s, 1e-9), len(curve_w) - 2).astype(int)
    next_core_w = np.maximum(curve_w[whole_cores + 1] - curve_w[whole_cores], 0)
    # That many cores draw all the time. The CPU time that is left over is charged at the draw of one more core.
    return curve_w[whole_cores] * compute_s + next_core_w * (cpu_s - whole_cores * compute_s)


def _where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Do what `np.where` does, but in plain Python for a single session, which is many times quicker."""
    if isinstance(condition, np.ndarray):
        return np.where(condition, if_true, if_false)
    return if_true if condition else if_false


def price(work: Mapping[str, Any], power: Power, grid: Grid, method: Method, nj_per_bit: Any) -> dict[str, Any]:
    """Return the `PRICED` figures of one session, or of arrays of sessions that have the same `power`.

    `work` has `PHASE_s` and `measured_PHASE_j` for each of `PHASES`, and `cpu_s`, `screen_s`, `download_bytes`,
    `upload_bytes`, the name of the `sensor`, and whether these figures are `imputed`. `nj_per_bit` is the network's
    energy. A lit screen counts as compute, and is always imputed.

    A phase that a sensor measured keeps its measurement. Any other phase is modelled from the watts in `power`, by the
    `method` "android" (by the number of busy cores) or "paper" (one fastest core, as in "Green Federated Learning").
    """
    if method == "paper" and power.paper_w:
        cpu_w, rx_w, tx_w = power.paper_w
        cpu_j = cpu_w * work["compute_s"]
    else:
        cpu_j, rx_w, tx_w = compute_energy_j(power.cpu_w, work["compute_s"], work["cpu_s"]), power.rx_w, power.tx_w
    modelled = {  # each phase's joules, their basis, and the multiples of them that bound the likely range
        "download": (rx_w * work["download_s"], power.radio_basis, power.radio_spread),
        "compute": (cpu_j, power.cpu_basis, power.cpu_spread),
        "upload": (tx_w * work["upload_s"], power.radio_basis, power.radio_spread),
    }
    usage_low, usage_high = (_where(work["imputed"], factor, 1.0) for factor in IMPUTED_USAGE_SPREAD)
    measures_only_gpu = work["sensor"] == GPU_ONLY_SENSOR
    figures: dict[str, Any] = dict.fromkeys(PRICED, 0.0)

    def add(**joules: Any) -> None:
        for name, amount in joules.items():
            figures[name] = figures[name] + amount

    for phase, (model_j, basis, (low, high)) in modelled.items():
        sensed_j = work[f"measured_{phase}_j"]
        sensed_j = 0.0 if sensed_j is None else np.nan_to_num(np.asarray(sensed_j, float))
        # A measurement of 0 J counts as missing. A GPU's sensor leaves out the CPU, so the model's joules are added.
        model_j = _where((sensed_j == 0) | measures_only_gpu, model_j, 0.0)
        imputed_j = model_j if basis == "imputed" else _where(work["imputed"], model_j, 0.0)
        add(**{f"{phase}_j": sensed_j + model_j}, energy_j=sensed_j + model_j)
        add(measured_j=sensed_j, profile_j=model_j - imputed_j, imputed_j=imputed_j)
        add(low_j=sensed_j + model_j * low * usage_low, high_j=sensed_j + model_j * high * usage_high)
    screen_j, (low, high) = SCREEN_W * work["screen_s"], SCREEN_SPREAD
    add(compute_j=screen_j, energy_j=screen_j, imputed_j=screen_j)
    add(low_j=screen_j * low * usage_low, high_j=screen_j * high * usage_high)
    for phase in "download", "upload":
        network_j = work[f"{phase}_bytes"] * (8e-9 * nj_per_bit)  # 8 bits a byte, and 1e-9 J a nanojoule
        add(**{f"{phase}_network_j": network_j}, energy_j=network_j, low_j=network_j, high_j=network_j)
    return figures | {
        "g_per_kwh": grid.g_per_kwh,
        "co2e_g": co2e_g(figures["energy_j"], grid.g_per_kwh),
        "low_g": co2e_g(figures["low_j"], grid.low),
        "high_g": co2e_g(figures["high_j"], grid.high),
    }
