"""How files pass between a coordinator and its aggregators, and how their reports add up."""

from contextlib import closing
from random import Random

import pytest

from fedwatt_coordinator.aggregator.process import Aggregator
from fedwatt_coordinator.service.estimates import ObservedUsage
from fedwatt_coordinator.service.remote.exchange import Exchange
from fedwatt_coordinator.service.remote.pool import Pool
from fedwatt_wire.aggregators import MAX_ENTRIES, MAX_KEPT, Layout, Order, Orders, Progress, Report, Status, Work
from fedwatt_wire.broker import Broker
from fedwatt_wire.envelope import decode, encode
from fedwatt_wire.files import blob_of
from fedwatt_wire.messages import CHUNK_BYTES, Blob, Chunk
from fedwatt_wire.topics import Topics
from tests.support.samples import BLOB


@pytest.mark.parametrize("seed", range(6))
def test_files_arrive_whole_from_the_fallback_over_a_link_that_loses_and_damages_chunks(tmp_path, seed):
    rng, ends, contents = Random(seed), {}, {}
    for name in "source", "fetcher":
        (tmp_path / name).mkdir()
        ends[name] = Exchange("run", tmp_path / name)
    source, fetcher = ends.values()
    for _ in range(6):
        (tmp_path / "draft").write_bytes(data := rng.randbytes(rng.randrange(1, 3 * CHUNK_BYTES)))
        source.add(blob := blob_of(data), tmp_path / "draft")
        contents[blob] = data
        fetcher.fetch(blob, "a dead relay", fallback="source")
    for now_s in range(2000):
        for receiver, fetch in list(fetcher.messages(lambda: True, now_s)):
            if receiver == "source" and rng.random() > 0.2:
                source.serve("fetcher", fetch, source.files[fetch.want.sha256])
        for _, chunk in source.messages(lambda: True, now_s):
            data = chunk.data if rng.random() > 0.1 else bytes(len(chunk.data))
            for _ in range(rng.choice([0, 1, 1, 2])):
                fetcher.accept(Chunk(chunk.sha256, chunk.index, data), now_s)
    assert {file.blob: file.path.read_bytes() for file in fetcher.files.values()} == contents

    needed, latest, *_ = contents
    fetcher.fetch(latest, "source")
    fetcher.retain({needed.sha256}, spare=1)
    assert {path.name for path in (tmp_path / "fetcher").iterdir()} == {needed.sha256, latest.sha256}


def test_a_relay_gets_time_to_fetch_a_large_file_itself_unless_it_is_replaced(tmp_path):
    fetcher = Exchange("run", tmp_path)
    fetcher.fetch(Blob("0" * 64, 6_600_000), "relay", fallback="source")

    def asked_at(now_s):
        return [receiver for receiver, _ in fetcher.messages(lambda: True, now_s)]

    assert asked_at(0) == asked_at(6_600_000 / 500_000) == ["relay"]
    fetcher.fall_back()
    assert asked_at(20) == ["source"]


@pytest.mark.parametrize("fate", ["shared", "cleared", "no folder"])
def test_a_file_is_taken_from_the_shared_folder_or_else_downloaded(tmp_path, fate):
    for name in "source", "fetcher", *(["shared"] if fate != "no folder" else []):
        (tmp_path / name).mkdir()
    source, fetcher = (Exchange("run", tmp_path / name, tmp_path / "shared") for name in ("source", "fetcher"))
    (tmp_path / "draft").write_bytes(b"sum")
    source.add(blob := blob_of(b"sum"), tmp_path / "draft")
    if fate != "shared":
        source.clear_shared()
    file, requests = fetcher.fetch(blob, "source"), list(fetcher.messages(lambda: True, 0))
    source.retain(())
    source.clear_shared()
    assert (file and file.path.read_bytes(), len(requests)) == ((b"sum", 0) if fate == "shared" else (None, 1))


@pytest.mark.parametrize("seed", range(20))
def test_reports_that_are_repeated_or_late_count_each_byte_once(seed):
    rng, seen = Random(seed), ObservedUsage(0)
    for number in 1, 2:  # the session moves to a second aggregator, which counts from 0
        reports = [Progress(number, i / 10, 100 * i, upload_bytes=max(i - 5, 0)) for i in range(1, 11)] * 2
        last = Progress(number)
        for report in rng.sample(reports, len(reports)):
            last = seen.catch_up(last, report, 1)
    assert (seen.download_bytes, seen.upload_bytes, seen.download_s) == (2000, 10, pytest.approx(2))


@pytest.mark.parametrize("is_reported", [False, True])
def test_an_aggregator_never_serves_a_number_that_it_has_called_unknown(tmp_path, is_reported):
    """That report may come late, and the run would then give up the session or its finished update."""
    aggregator = Aggregator("x", tmp_path, None, Broker.parse("mqtt://127.0.0.1:1"), Topics(), 10)
    with closing(aggregator._link):  # which is never opened
        aggregator._on_orders(Orders("run", "instance", 2, Layout(BLOB), kept=(1,)))  # the first orders were lost
        run = aggregator._runs["run"]
        assert not is_reported or run.report().unknown == (1,)
        sessions = Order(1, "s-1", "a", BLOB), Order(2, "s-2", "b", BLOB)
        aggregator._on_orders(Orders("run", "instance", 3, Layout(BLOB), (1, 2), sessions))
        assert [served.order.number for served in aggregator._sessions] == [2]
        assert run.report().unknown == (1,)


def test_a_run_gets_its_share_of_an_aggregator_that_another_keeps_full():
    pools, waiting = {run: Pool(run, "instance", Layout(BLOB)) for run in ("first", "second")}, {}
    sessions = {"first": 8, "second": 0}
    for now_s in range(0, 40, 2):
        open_sessions = {run: number for run, number in sessions.items() if number}
        status = Status(8, open_sessions, waiting=tuple(run for run in waiting if waiting[run]))
        for run, pool in pools.items():
            pool.hear("_aggregator-x", status, now_s)
            [peer] = pool.alive
            peer.sessions = max(sessions[run] - 1, 0)  # one ends, and the run starts as many as it may
            peer.sessions = sessions[run] = peer.sessions + peer.room
            for _, orders in pool.orders(now_s):
                waiting[run] = orders.is_waiting
    assert (sessions, any(waiting.values())) == ({"first": 4, "second": 4}, False)


def test_the_fullest_orders_and_report_fit_in_a_message():
    name, numbers = "n" * 64, tuple(range(10**8, 10**8 + MAX_KEPT))
    sessions = (Order(10**8, name, name, BLOB, BLOB),) * MAX_ENTRIES
    progress = Progress(10**8, 1 / 3, 2**32, 1 / 3, 2**32, True, 1 / 3, 1 / 3, rejection="x" * 300)
    for message in (
        Orders(name, name, 10**8, Layout(BLOB, local=tuple(range(2000))), numbers, sessions),
        Report(name, name, Work(name), (progress,) * MAX_ENTRIES, unknown=numbers),
    ):
        assert decode(*encode(message)) == message
