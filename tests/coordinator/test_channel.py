"""The pipe between a service and a task."""

import multiprocessing
from contextlib import closing
from random import Random

from fedwatt_coordinator.dispatch.channel import Channel


def test_lists_of_any_size_arrive_whole_and_in_order_and_neither_end_waits():
    rng, received = Random(0), []
    sent = [[rng.randbytes(rng.choice([0, 1, 5000, 3_000_000]))] * rng.randrange(2) for _ in range(30)]
    ours, theirs = map(Channel, multiprocessing.Pipe())
    with closing(ours), closing(theirs):
        for items in sent:
            ours.put(items)
            ours.write()
        assert ours.unwritten_bytes
        while ours.unwritten_bytes:
            received += theirs.read()
            ours.write()
        assert not theirs.is_broken
        ours.close()
        theirs.put(["too late"])
        theirs.write()
        assert [*received, *theirs.read()] == sent
        assert theirs.is_broken
        assert not theirs.unwritten_bytes
