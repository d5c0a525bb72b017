"""The conditions for training, and the thread that keeps an eye on them."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from fedwatt_agent.guest import readings

Condition = Literal["charging", "idle", "unmetered", "cool"]
CONDITIONS: tuple[Condition, ...] = get_args(Condition)
MAX_BATTERY_C, MAX_CHIP_C = 40.0, 85.0
COOL_DOWN_C = 3.0  # or it would start and stop with every breath
WORKING_EVERY_S, WAITING_EVERY_S = 2.0, 30.0


@dataclass(frozen=True)
class Manners:
    """By default all conditions are `required` of a device with a battery, and none of any other."""

    required: tuple[Condition, ...] | None = None
    max_battery_c: float | None = None
    max_chip_c: float | None = None
    root: Path = Path("/")

    def in_force(self, has_battery: bool) -> set[Condition]:
        chosen = set(CONDITIONS * has_battery if self.required is None else self.required)
        return chosen | {"cool"} if self.max_battery_c or self.max_chip_c else chosen


@dataclass(frozen=True)
class Finding:
    """The coordinator hears the `obstacle`, if there is one. `seen` is None where the platform cannot tell."""

    condition: Condition
    seen: str | None
    obstacle: str = ""


class Watch:
    def __init__(self, manners: Manners) -> None:
        self._manners, self._load = manners, readings.Load(manners.root)
        self.conditions = manners.in_force(manners.required is None and readings.battery(manners.root) is not None)
        self._is_warm = self._is_working = self._is_closed = False
        self._nudge = threading.Event()
        self.blocker: Finding | None = None

    def start(self, on_change: Callable[[], None]) -> None:
        if self.conditions:
            self._look()
            threading.Thread(target=self._watch, args=[on_change], name="watch", daemon=True).start()

    def set_working(self, is_working: bool) -> None:
        """Looking costs energy too, so it is frequent only during a session."""
        self._is_working = is_working
        if is_working:
            self._nudge.set()

    def close(self) -> None:
        self._is_closed = True
        self._nudge.set()

    def findings(self) -> Iterator[Finding]:
        root, wanted = self._manners.root, self.conditions
        battery = readings.battery(root) if wanted & {"charging", "cool"} else None
        if "charging" in wanted:
            # A battery that has stopped answering may well be running down.
            seen = {True: "plugged in", False: "on battery", None: "its battery does not answer"}
            state = battery.is_charging if battery else True
            yield Finding("charging", seen[state] if battery else "it has no battery", "" if state else seen[state])
        if "cool" in wanted:
            yield self._heat(battery.temperature_c if battery else None, readings.chip_temperature_c(root))
        if "idle" in wanted:
            signs = {"its screen is on": readings.is_screen_on(root), "other programs are busy": self._load.is_busy()}
            sign = next((sign for sign, holds in signs.items() if holds), None)
            yield Finding("idle", sign or ("not in use" if False in signs.values() else None), "in use" * bool(sign))
        if "unmetered" in wanted:
            is_metered = readings.is_metered(root)
            network = None if is_metered is None else "on a metered network" if is_metered else "on a free network"
            yield Finding("unmetered", network, "on a metered network" * bool(is_metered))

    def _heat(self, battery_c: float | None, chip_c: float | None) -> Finding:
        margin_c, manners = COOL_DOWN_C * self._is_warm, self._manners
        parts = [
            (name, degrees_c, limit_c - margin_c)
            for name, degrees_c, limit_c in (
                ("battery", battery_c, manners.max_battery_c or MAX_BATTERY_C),
                ("chip", chip_c, manners.max_chip_c or MAX_CHIP_C),
            )
            if degrees_c is not None
        ]
        self._is_warm = any(degrees_c > limit_c for _, degrees_c, limit_c in parts)
        seen = ", ".join(f"{name} at {degrees_c:.0f} C, limit {limit_c:g}" for name, degrees_c, limit_c in parts)
        return Finding("cool", seen or None, "too warm" * self._is_warm)

    def _look(self) -> None:
        self.blocker = next((finding for finding in self.findings() if finding.obstacle), None)

    def _watch(self, on_change: Callable[[], None]) -> None:
        pause = threading.Event()
        while not self._is_closed:
            self._nudge.wait(WORKING_EVERY_S if self._is_working else WAITING_EVERY_S)
            self._nudge.clear()
            before = self.blocker
            self._look()
            if self.blocker != before:
                on_change()
            pause.wait(WORKING_EVERY_S / 2)  # short sessions nudge it many times a second
