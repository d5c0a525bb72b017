"""The CPU's watts from any of the four dialects. Currents are in mA and speeds in kHz."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import median

from fedwatt_power.model import BUSY_CORES, EXACT, Cpu, Part, watts_of
from fedwatt_power.profiles.values import Values

Shape = tuple[tuple[int, int], ...]  # each cluster's cores and top MHz, the fastest first

MIN_BIG_CORE_MA, SUSPECT_CORE_MA, MAX_STEP_MA = 15, 1200, 5000
MAX_CLUSTER_MA = 4000  # 15 W, more than a phone can shed
SUSPECT_BUSY_W = 10
MAX_OVERHEAD_MA = 500
MIN_AWAKE_MA = 1
MAX_KHZ, DEFAULT_TABLE_KHZ = 6e6, 400_000
MAX_CLUSTERS, MAX_CORES, USUAL_CORES = 16, 32, 4
# Vendors copy the tables of Android's unit tests, and stretch them between the same two ends.
_SAMPLE_ENDS_MA = ([10, 30], [25, 60])


@dataclass(frozen=True)
class _Dialect:
    name: str
    currents: str
    speeds: str
    overheads: str
    awake: tuple[str, str]


_OLD_AWAKE, _NEW_AWAKE = ("cpu.idle", "cpu.awake"), ("cpu.suspend", "cpu.idle")
_DIALECTS = (
    _Dialect(
        "policy",
        "cpu.scaling_step_power.policy",
        "cpu.core_speeds.cluster",
        "cpu.scaling_policy_power.policy",
        _NEW_AWAKE,
    ),
    _Dialect(
        "Android 9+", "cpu.core_power.cluster", "cpu.core_speeds.cluster", "cpu.cluster_power.cluster", _NEW_AWAKE
    ),
    _Dialect("clustered", "cpu.active.cluster", "cpu.speeds.cluster", "cpu.cluster_power.cluster", _OLD_AWAKE),
    _Dialect("oldest", "cpu.core_power", "cpu.core_speeds", "cpu.cluster_power.cluster", _NEW_AWAKE),
    _Dialect("oldest", "cpu.active", "cpu.speeds", "cpu.cluster_power.cluster", _OLD_AWAKE),
)


@dataclass(frozen=True, order=True)
class _Cluster:
    top_khz: float
    core_ma: float
    number: int
    cores: int


class _PlaceholderError(Exception):
    pass


def _falls(numbers: list[float]) -> bool:
    """By most of its steps, so that one wrong value cannot turn a table round."""
    return sum((a > b) - (a < b) for a, b in pairwise(numbers)) > 0


def _speeds_khz(values: Values, key: str, findings: list[str]) -> list[float]:
    stated = [speed if speed > 0 else 0 for speed in values.array(key)]
    usual = median(stated) if stated else 0
    speeds = [min(speed * (1e3 if usual < 1e4 else 1e-3 if usual > 1e8 else 1), 1e12) for speed in stated]
    slow_end = len(speeds) - 1 if _falls(speeds) else 0
    for at in range(len(speeds)):
        neighbours = speeds[max(at - 1, 0) : at] + speeds[at + 1 : at + 2]
        can_judge = len(speeds) > 3 and (len(neighbours) == 2 or at == slow_end) and min(neighbours) > 0
        while speeds[at] > MAX_KHZ or (can_judge and speeds[at] > 3 * max(neighbours)):
            speeds[at] /= 10
    if speeds != stated:
        findings.append(f"{key} has speeds with too many or too few zeros: rescaled")
    return speeds


def _top_current_ma(key: str, currents: list[float], speeds: list[float], findings: list[str]) -> float:
    if speeds and len(speeds) != len(currents):
        findings.append(f"{key} has {len(currents)} currents for {len(speeds)} speeds: aligned at the top speed")
    if _falls(speeds):
        findings.append(f"the speeds of {key} descend")
        currents, speeds = currents[::-1], speeds[::-1]
    if speeds != sorted(speeds):
        findings.append(f"the speeds of {key} are out of order")
    if _falls(currents):
        findings.append(f"{key} runs opposite to its speeds: reversed")
        currents = currents[::-1]
    steps_from_end = speeds[::-1].index(max(speeds)) if speeds else 0
    top_ma = currents[-1 - min(steps_from_end, len(currents) - 1)]
    if top_ma < max(currents) / 2:
        findings.append(f"{key} has only {top_ma:g} mA at its top speed: its highest current is used")
        return max(currents)
    return top_ma


def _cores(values: Values, dialect: _Dialect, numbers: list[int], position: int, findings: list[str]) -> int:
    counts = values.array("cpu.clusters.cores")
    if dialect.name == "policy" and position + 1 < len(numbers):  # a policy is named after its first core
        return min(numbers[position + 1] - numbers[position], MAX_CORES)
    if dialect.name != "oldest" and position < len(counts) and 1 <= counts[position] <= MAX_CORES:
        return int(counts[position])
    cores = 8 - numbers[position] if dialect.name == "policy" and 0 < numbers[position] < 8 else USUAL_CORES
    findings.append(f"no core count for cluster {numbers[position]}: {cores} assumed")
    return cores


def _clusters(values: Values, dialect: _Dialect, findings: list[str]) -> list[_Cluster]:
    """The fastest first; none if the dialect is absent. A garbage current is 0."""
    is_oldest = dialect.name == "oldest"
    # Without cpu.speeds, a lone cpu.active is the newer dialects' overhead.
    is_there = len(values.array(dialect.currents)) > (not values.array(dialect.speeds))
    numbers = ([0] if is_there else []) if is_oldest else values.numbers_after(dialect.currents)[:MAX_CLUSTERS]
    if numbers and not is_oldest and dialect.name != "policy":
        numbers = sorted({*numbers, *values.numbers_after(dialect.speeds)[:MAX_CLUSTERS]})
    clusters = []
    for position, number in enumerate(numbers):
        suffix = "" if is_oldest else number
        key, currents = f"{dialect.currents}{suffix}", values.array(f"{dialect.currents}{suffix}") or [math.nan]
        speeds = _speeds_khz(values, f"{dialect.speeds}{position if dialect.name == 'policy' else suffix}", findings)
        if sorted((currents[0], currents[-1])) in _SAMPLE_ENDS_MA or (
            speeds == [DEFAULT_TABLE_KHZ] and len(currents) == 1
        ):
            raise _PlaceholderError(f"{key} holds Android's sample values")
        is_sound = all(0 <= current <= MAX_STEP_MA for current in currents)
        if not is_sound:
            findings.append(f"{key} is missing or holds garbage")
        core_ma = _top_current_ma(key, currents, speeds, findings) if is_sound else 0
        clusters.append(
            _Cluster(max(speeds, default=0), core_ma, number, _cores(values, dialect, numbers, position, findings))
        )
    if clusters and all(cluster.core_ma for cluster in clusters) and max(clusters).core_ma < MIN_BIG_CORE_MA:
        raise _PlaceholderError(f"{dialect.currents} is a placeholder of {max(clusters).core_ma:g} mA")
    if not all(cluster.top_khz for cluster in clusters):
        findings.append("no speeds: the cluster that draws most counts as the fastest")
        clusters = [_Cluster(0, each.core_ma, each.number, each.cores) for each in clusters]
    return sorted(clusters, reverse=True)


def _overhead_ma(values: Values, key: str, findings: list[str]) -> float:
    if 0 <= values.item(key) <= MAX_OVERHEAD_MA:
        return values.item(key)
    findings.append(f"{key} is not a plausible current: left out")
    return 0


def _watts(
    values: Values, dialect: _Dialect, clusters: list[_Cluster], has_overheads: bool, findings: list[str]
) -> Part[Cpu]:
    def overhead_ma(key: str) -> float:
        return _overhead_ma(values, key, findings) if has_overheads else 0

    big = clusters[0]
    if big.top_khz and big.number != max(cluster.number for cluster in clusters):
        findings.append(f"the fastest cluster is number {big.number}, not the last")
    steps_ma, spread = [], EXACT
    for cluster in clusters:
        core_ma = cluster.core_ma
        if core_ma * cluster.cores > MAX_CLUSTER_MA and cluster.cores > 1:
            findings.append(f"{core_ma:g} mA is too much for each of {cluster.cores} cores: read as their sum")
            core_ma, spread = core_ma / cluster.cores, (1.0, float(cluster.cores))
        elif core_ma > SUSPECT_CORE_MA:
            findings.append(f"{core_ma:g} mA for one core is suspect: kept")
        steps_ma += [overhead_ma(f"{dialect.overheads}{cluster.number}") + core_ma] + [core_ma] * (cluster.cores - 1)
    if spread == EXACT and (busy_w := watts_of(sum(steps_ma[:BUSY_CORES]))) > SUSPECT_BUSY_W:
        findings.append(
            f"{busy_w:.0f} W for {BUSY_CORES} cores is suspect, and may be a whole cluster's for each: kept"
        )
        spread = (1 / BUSY_CORES, 1.0)
    active_ma = 0 if dialect.currents == "cpu.active" else overhead_ma("cpu.active")
    steps_ma[0] += active_ma
    awake_keys = dialect.awake if values.array("cpu.suspend") or dialect.awake is _OLD_AWAKE else _OLD_AWAKE
    awake_ma = max(sum(_overhead_ma(values, key, findings) for key in awake_keys), MIN_AWAKE_MA)
    own_ma = overhead_ma(f"{dialect.overheads}{big.number}")
    listed = ", ".join(
        f"{c.cores} x {c.core_ma:g} mA" + (f" at {c.top_khz / 1000:.0f} MHz" if c.top_khz else "") for c in clusters
    )
    return Part(
        Cpu(tuple(map(watts_of, accumulate(steps_ma, initial=awake_ma))), watts_of(active_ma + own_ma + big.core_ma)),
        f"{dialect.name} dialect, at 3.8 V: cores {listed}; fastest cluster {own_ma:g} mA, active {active_ma:g} mA, "
        f"awake {awake_ma:g} mA",
        spread=spread,
    )


def read_cpu(values: Values, findings: list[str]) -> tuple[Shape, Part[Cpu] | None]:
    """The newest usable dialect counts. Real speeds beside garbage currents still give the shape."""
    shape: Shape = ()
    has_overheads = True
    for dialect in _DIALECTS:
        own_findings: list[str] = []
        try:
            clusters = _clusters(values, dialect, own_findings)
        except _PlaceholderError as placeholder:
            findings.append(str(placeholder))
            has_overheads = has_overheads and dialect.awake is _OLD_AWAKE  # they came with the sample block
            continue
        if not clusters:
            continue
        findings += own_findings
        own_shape = tuple((cluster.cores, round(cluster.top_khz / 1000)) for cluster in clusters)
        if all(cluster.core_ma for cluster in clusters):
            return own_shape, _watts(values, dialect, clusters, has_overheads, findings)
        shape = shape or own_shape
    findings.append("no usable CPU currents")
    return shape, None
