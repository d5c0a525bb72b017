"""Measures the CPU time and memory of a service's inventory with a large fleet.

python benchmarks/inventory.py [--devices 1000000]

The peer is the parsing of the same check-ins, which a service must do whether or not it records them.
"""

import argparse
import resource
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_coordinator.inventory.listing import listing
from fedwatt_coordinator.inventory.query import Query
from fedwatt_coordinator.inventory.recorder import ALIVE_EVERY_S, WRITE_EVERY_S, Recorder
from fedwatt_wire.messages import Device, Hello, Power
from fedwatt_wire.schema import from_json, to_json

POWER = Power((0.5, 1, 2, 3, 4), 0.3, 0.6, "profile", "profile")
HELLOS = [Hello(Device(f"Phone {n}", "FR", 4, POWER, 2**33), datasets=("photos",), tags=("lab",)) for n in range(500)]
PARSED, IDLE_WRITES = 10_000, 100


def cpu_s(work: Callable[[], object]) -> float:
    began_s = time.process_time()
    work()
    return time.process_time() - began_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1_000_000)
    count = parser.parse_args().devices
    with tempfile.TemporaryDirectory() as scratch, (folder := ServiceFolder(Path(scratch), create=True)).lock():
        recorder, text = Recorder(folder), to_json(HELLOS[0])

        def check_in() -> None:
            for number in range(count):  # all before one write, which takes the most memory
                recorder.changed(f"phone-{number * 7919 % count}", HELLOS[number % len(HELLOS)], "ready")
            recorder.write()

        def read(query: Query, *, with_counts: bool = True) -> None:
            recorder.note_connected()
            recorder.write()
            with listing(folder) as inventory:
                deque(inventory.devices(query), maxlen=0)
                if with_counts:
                    inventory.count(query)
                    inventory.counts()

        parse_s = cpu_s(lambda: [from_json(text, Hello) for _ in range(PARSED)]) / PARSED
        before_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        record_s = cpu_s(check_in) / count
        idle_s = cpu_s(lambda: [recorder.write() for _ in range(IDLE_WRITES)]) / IDLE_WRITES
        print(f"recording a check-in: {record_s * 1e6:.1f} us, {record_s / parse_s:.2f} times its parsing")
        print(f"an idle fleet: {idle_s / (ALIVE_EVERY_S - WRITE_EVERY_S):.3%} of a core")
        print(f"a page of the dashboard: {cpu_s(lambda: read(Query(limit=50))):.2f} s")
        print(f"a search: {cpu_s(lambda: read(Query(search='phone 499', limit=50))):.2f} s")
        print(f"all devices: {cpu_s(lambda: read(Query(), with_counts=False)):.2f} s")
        print(f"peak memory: {(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kb) / 1000:.0f} MB more")
        print(f"on disk: {(folder.path / 'inventory.db').stat().st_size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
