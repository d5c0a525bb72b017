"""The rule that keeps full garbage collections short. It runs in a process of its own, as it changes the collector."""

import subprocess
import sys

PROGRAM = """
import gc, time, weakref
from fedwatt_common import garbage

class Cycle:
    def __init__(self):
        self.itself = self

def abandoned_survivor():
    cycle = Cycle()
    reference = weakref.ref(cycle)
    gc.collect()
    del cycle
    gc.collect()
    return reference

garbage.keep_collections_short()
garbage.SLOW_S = float("inf")
assert abandoned_survivor()() is None
garbage.SLOW_S = 0
frozen = abandoned_survivor()
assert frozen() is not None
tomorrow_s = time.monotonic() + garbage.THAW_EVERY_S
time.monotonic = lambda: tomorrow_s
gc.collect()
assert frozen() is None
"""


def test_what_survives_a_slow_collection_is_skipped_until_the_next_day():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
