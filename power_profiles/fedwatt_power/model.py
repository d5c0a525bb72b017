"""Watts and seconds to joules, and joules to grams."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Basis = Literal["profile", "imputed"]

J_PER_KWH = 3.6e6
# Access point, switch, gateway, two edge routers, three core routers, data-centre switch.
NETWORK_NJ_PER_BIT = 263.2
SERVER_CORE_W = 10.0
SERVER_PUE = 1.09


@dataclass(frozen=True)
class DevicePower:
    """`cpu_w[k]` is the draw with k busy cores, the fastest first. `findings` say what was mended or assumed."""

    cpu_w: tuple[float, ...]
    wifi_rx_w: float
    wifi_tx_w: float
    cpu_basis: Basis
    wifi_basis: Basis
    findings: tuple[str, ...] = ()


def compute_energy_j(cpu_w: Sequence[float], compute_s: float, cpu_s: float) -> float:
    """Charge the cores that were busy on average, between the points of the curve or along its last stretch."""
    if compute_s <= 0:
        return 0.0
    busy_cores = cpu_s / compute_s
    whole = int(min(busy_cores, len(cpu_w) - 2))
    next_core_w = max(cpu_w[whole + 1] - cpu_w[whole], 0.0)
    return cpu_w[whole] * compute_s + next_core_w * (cpu_s - whole * compute_s)


def network_energy_j(size_bytes: int, nj_per_bit: float) -> float:
    return size_bytes * 8 * nj_per_bit * 1e-9


def co2e_g(energy_j: float, g_per_kwh: float) -> float:
    return energy_j / J_PER_KWH * g_per_kwh
