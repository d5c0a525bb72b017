"""Puts a listed device into words, for both the terminal and the dashboard."""

import time
from collections.abc import Mapping
from typing import Any

from fedwatt_coordinator.report.formatting import counted, figure, whole_duration

HEADINGS = ("device", "state", "last contact", "version", "hardware", "datasets", "tags", "certificate")
COST_HEADINGS = ("sessions", "J", "g CO2e")


def _day(unix_s: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(unix_s))


def _last_contact(device: Mapping[str, Any]) -> str:
    if device["online"]:
        return "now"
    if (unix_s := device["last_contact_unix_s"]) is None:
        return "-"
    age_s = time.time() - unix_s
    return f"{whole_duration(age_s)} ago" if age_s < 2 * 86_400 else _day(unix_s)


def _hardware(model: str | None, threads: int | None, memory_bytes: int | None) -> str:
    parts = model, threads and counted(threads, "thread"), memory_bytes and f"{memory_bytes / 2**30:.1f} GiB"
    return ", ".join(part for part in parts if part) or "-"


def _certificate(expires_unix_s: float | None) -> str:
    if expires_unix_s is None:
        return "-"
    return f"{'until' if expires_unix_s > time.time() else 'expired'} {_day(expires_unix_s)}"


def cells(device: Mapping[str, Any]) -> list[str]:
    """Return a device's text under each of `HEADINGS` and `COST_HEADINGS`."""
    return [
        device["name"],
        device["state"],
        _last_contact(device),
        device["version"] or "unknown",
        _hardware(**device["hardware"]),
        ", ".join(device["datasets"]) or "-",
        ", ".join(device["tags"]) or "-",
        _certificate(device["certificate_expires_unix_s"]),
        f"{device['sessions']:,}",
        figure(device["energy_j"]),
        figure(device["co2e_g"]),
    ]
