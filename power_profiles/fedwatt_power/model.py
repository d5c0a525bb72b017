"""A device's watts, and where each came from."""

from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar, cast, get_args

from fedwatt_power.errors import PowerError

Basis = Literal["profile", "imputed"]
Method = Literal["android", "paper"]
Link = Literal["wifi", "cellular"]
Spread = tuple[float, float]
T = TypeVar("T")

BATTERY_V = 3.8
BUSY_CORES = 4  # as the Green FL study saw in training; assumed where the CPU time is not known
EXACT: Spread = (1.0, 1.0)


@dataclass(frozen=True)
class Cpu:
    """`curve_w[k]` is the draw with k busy cores, the fastest first. `paper_w` is the Green FL formula's figure."""

    curve_w: tuple[float, ...]
    paper_w: float

    def watts(self, busy_cores: int) -> float:
        """Beyond the known cores, each costs as much as the last."""
        last = len(self.curve_w) - 1
        return self.curve_w[min(busy_cores, last)] + max(busy_cores - last, 0) * (self.curve_w[-1] - self.curve_w[-2])


@dataclass(frozen=True)
class Radio:
    rx_w: float
    tx_w: float
    paper_rx_w: float
    paper_tx_w: float


@dataclass(frozen=True)
class Part(Generic[T]):
    """The true watts are likely between `spread` times these. `origin` says how they were worked out."""

    watts: T
    origin: str
    basis: Basis = "profile"
    spread: Spread = EXACT


@dataclass(frozen=True)
class DevicePower:
    """What pricing needs, for one link. It has the fields of the wire's `power`."""

    cpu_w: tuple[float, ...]
    rx_w: float
    tx_w: float
    cpu_basis: Basis
    radio_basis: Basis
    cpu_spread: Spread = EXACT
    radio_spread: Spread = EXACT
    paper_w: tuple[float, float, float] | None = None


@dataclass(frozen=True)
class Profile:
    """`findings` list what was odd in the source, and what was done about it."""

    cpu: Part[Cpu]
    wifi: Part[Radio]
    modem: Part[Radio]
    findings: tuple[str, ...] = field(default=())

    def power(self, link: Link = "wifi") -> DevicePower:
        cpu, radio = self.cpu, self.wifi if link == "wifi" else self.modem
        return DevicePower(
            cpu.watts.curve_w,
            radio.watts.rx_w,
            radio.watts.tx_w,
            cpu.basis,
            radio.basis,
            cpu.spread,
            radio.spread,
            (cpu.watts.paper_w, radio.watts.paper_rx_w, radio.watts.paper_tx_w),
        )

    def figures(self, method: Method = "android") -> dict[str, float]:
        """The headline watts. Android's CPU figure is for four busy cores, or all if there are fewer."""
        cpu, is_paper = self.cpu.watts, check_method(method) == "paper"
        figures = {"cpu_w": cpu.paper_w if is_paper else cpu.curve_w[: BUSY_CORES + 1][-1]}
        for name, radio in ("wifi", self.wifi.watts), ("modem", self.modem.watts):
            figures[f"{name}_rx_w"] = radio.paper_rx_w if is_paper else radio.rx_w
            figures[f"{name}_tx_w"] = radio.paper_tx_w if is_paper else radio.tx_w
        return figures

    @property
    def parts(self) -> dict[str, Part[Cpu] | Part[Radio]]:
        return {"cpu": self.cpu, "wifi": self.wifi, "modem": self.modem}


def check_method(method: str) -> Method:
    if method not in get_args(Method):
        raise PowerError(f"unknown method {method!r}; give 'android' or 'paper'")
    return cast(Method, method)


def watts_of(current_ma: float, volts: float = BATTERY_V) -> float:
    return round(current_ma * volts / 1000, 6)
