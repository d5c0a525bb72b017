"""The seeded fault test, on many seeds.

Usage: python benchmarks/faults.py [service] [SEEDS [FIRST]]

Each run has three agents and 30 versions, and six processes are killed in it. tests/support/chaos.py has the audit.
With `service`, three tasks of 30 versions share 12 agents, and each kind of process is killed twice or more. Every
third seed has no aggregators, and the others two. tests/support/service_chaos.py has that audit.
"""

import shutil
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import ROOT, export_once, work_folder

sys.path.insert(0, str(ROOT))

from fedwatt_wire.bundle import Bundle
from tests.support import chaos, service_chaos


def small_model() -> tuple:
    from tests.support.zoo import build

    return build("mlp")


def survive_as_service(folder: Path, bundle: Bundle, seed: int) -> tuple[Counter, int]:
    return service_chaos.survive(folder, bundle, seed, versions=30, rounds=2, aggregators=0 if seed % 3 == 2 else 2)


def main(survive: Callable, at_once: int, seeds: int, first: int = 0) -> None:
    folder = work_folder("faults")
    export_once(folder / "bundle", small_model)

    def one(seed: int) -> Counter:
        shutil.rmtree(own := folder / f"seed-{seed}", ignore_errors=True)
        own.mkdir()
        start_s = time.monotonic()
        try:
            kills, records = survive(own, Bundle.open(folder / "bundle"), seed)
        except Exception:
            print(f"seed {seed} failed; see {own}\n{traceback.format_exc()}", flush=True)
            return Counter(failed=1)
        print(f"seed {seed} passed in {time.monotonic() - start_s:.0f} s", flush=True)
        shutil.rmtree(own)
        return kills + Counter(passed=1, records=records)

    with ThreadPoolExecutor(at_once) as executor:
        totals = sum(executor.map(one, range(first, first + seeds)), Counter())
    passed, failed, records = (totals.pop(key, 0) for key in ("passed", "failed", "records"))
    kills = ", ".join(f"{victim} {count}" for victim, count in sorted(totals.items()))
    print(f"{passed} of {seeds} passed, with {records} acknowledged records; kills: {kills}")
    sys.exit(failed > 0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["service"]:
        main(survive_as_service, 1, *map(int, sys.argv[2:] or [2]))
    else:
        main(chaos.survive, 3, *map(int, sys.argv[1:] or [60]))
