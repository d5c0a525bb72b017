"""The seeded fault test, on many seeds.

Usage: python benchmarks/faults.py [SEEDS [FIRST]]

Each run has three agents and 30 versions, and six processes are killed in it. tests/support/chaos.py has the audit.
"""

import shutil
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from common import ROOT, export_once, work_folder

sys.path.insert(0, str(ROOT))

from fedwatt_wire.bundle import Bundle
from tests.support.chaos import survive

AT_ONCE = 3


def small_model() -> tuple:
    from tests.support.zoo import build

    return build("mlp")


def main(seeds: int = 60, first: int = 0) -> None:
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

    with ThreadPoolExecutor(AT_ONCE) as executor:
        totals = sum(executor.map(one, range(first, first + seeds)), Counter())
    print(
        f"{totals['passed']} of {seeds} passed, with {totals['coordinator']} kills of the coordinator, "
        f"{totals['broker']} of the broker and {totals['agent']} of agents; {totals['records']} acknowledged records"
    )
    sys.exit(totals["failed"] > 0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
