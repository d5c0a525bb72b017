"""The dispatcher on a real broker, with its tasks behind pipes."""

import multiprocessing
import threading
import time
from contextlib import ExitStack, closing

import pytest

from fedwatt_coordinator.dispatch import pipes, sharing
from fedwatt_coordinator.dispatch.dispatcher import Dispatcher
from fedwatt_coordinator.dispatch.notices import Interest, Turn
from fedwatt_wire.broker import Broker
from fedwatt_wire.link import Link, Received
from fedwatt_wire.messages import Chunk, Hello, Release, Want
from fedwatt_wire.topics import Topics
from tests.support.samples import DEVICE
from tests.support.waiting import until

SHA256 = "0" * 64


@pytest.fixture
def served(start_mosquitto):
    """The link of the device "a", the ports of the tasks "x" and "y", and the service's ends of their pipes."""
    broker = Broker.parse(start_mosquitto().url)
    dispatcher, device = Dispatcher(broker, Topics()), Link(broker, Topics(), "a", "a")
    ends = [multiprocessing.Pipe() for _ in "xy"]
    task_pipes = [pipes.TaskPipe(dispatcher, ours) for ours, _ in ends]

    def serve():
        while not dispatcher.link.is_stopped:
            dispatcher.poll(0.2)
            for pipe in task_pipes:
                pipe.pump()

    with ExitStack() as stack:
        for link in dispatcher.link, device:
            stack.enter_context(closing(link)).open()
        ports = [stack.enter_context(closing(pipes.PipePort(theirs))) for _, theirs in ends]
        (thread := threading.Thread(target=serve)).start()
        stack.callback(thread.join)
        stack.callback(dispatcher.link.stop)
        device.send("a", Hello(DEVICE, capabilities=("tasks",)))
        for run, port in zip("xy", ports, strict=True):
            port.attach(Interest(run))
            assert next_of(port, Hello).run == run
        yield device, ports, task_pipes


def next_of(source, kind):
    def look():
        events = [event.message if isinstance(event, Received) else event for event in source.poll(0.05)]
        return [event for event in events if isinstance(event, kind)]

    return until(look)[0]


def test_a_device_passes_from_task_to_task_and_is_freed_when_its_task_dies(served, monkeypatch):
    device, (x, y), _ = served
    monkeypatch.setattr(sharing, "MAX_TURN_S", 600.0)  # only a task's answer or its end may pass the turn on
    assert (x.reserve({"a": "x-1"}), y.reserve({"a": "y-1"})) == ({"a"}, set())
    x.send("a", Release("x-1", "received", ""))
    x.poll(0)
    assert next_of(y, Turn) == Turn("a")
    assert (y.reserve({"a": "y-1"}), x.reserve({"a": "x-2"})) == ({"a"}, set())
    device.send("a", Want(SHA256, (0,)))
    assert next_of(y, Want).chunks == (0,)
    y.close()
    assert next_of(x, Turn) == Turn("a")
    assert x.reserve({"a": "x-2"})


def test_chunks_are_paced_and_a_task_that_reads_nothing_holds_up_no_other(served, monkeypatch):
    device, (x, y), (x_pipe, y_pipe) = served
    monkeypatch.setattr(pipes, "MAX_BACKLOG_BYTES", 2**20)
    assert y.reserve({"a": "y-1"})
    for index in range(50):
        device.send("a", Chunk(SHA256, index, bytes(100_000)))
    until(lambda: (list(device.poll(0.01)), y_pipe.is_stuck)[1])
    while x.has_room():
        x.send("a", Chunk(SHA256, 7, b"weights"))
    until(lambda: (x.poll(0.05), x.has_room())[1])
    assert next_of(device, Chunk).data == b"weights"
    assert not x_pipe.is_stuck


def test_the_tasks_share_the_dispatchers_cpu_time_equally(request):
    start_s = time.process_time()  # this process stands in for the service's
    _, ports, _ = request.getfixturevalue("served")
    busy_s = time.process_time() + 0.2
    while time.process_time() < busy_s:
        pass
    until(lambda: all((port.poll(0.05), port.service_cpu_s >= 0.1)[1] for port in ports))
    assert sum(port.service_cpu_s for port in ports) < time.process_time() - start_s


def test_a_message_that_cannot_be_sent_marks_only_its_task(served):
    device, (x, y), (x_pipe, y_pipe) = served
    x.send("a", Release("x-1", "received", float("nan")))
    x.flush()
    until(lambda: x_pipe.is_faulty)
    y.send("a", Release("y-1", "received", ""))
    y.flush()
    assert next_of(device, Release).session == "y-1"
    assert not y_pipe.is_faulty


def test_a_task_is_silent_only_while_it_does_not_poll(served, monkeypatch):
    _, (x, _), (x_pipe, _) = served
    monkeypatch.setattr(pipes, "ALIVE_EVERY_S", 0)
    until(lambda: x_pipe.silent_s > 0.5)
    until(lambda: x.poll(0.01) is not None and x_pipe.silent_s < 0.5)
