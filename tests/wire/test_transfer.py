from random import Random

import pytest

from fedwatt_wire.files import blob_of
from fedwatt_wire.messages import CHUNK_BYTES, MAX_WANTED_CHUNKS, Chunk, Want
from fedwatt_wire.transfer import Inbound, Outbound


def endpoints(tmp_path, size_bytes):
    data = Random(0).randbytes(size_bytes)
    (tmp_path / "source").write_bytes(data)
    return data, Inbound(blob_of(data), tmp_path / "copy"), Outbound()


@pytest.mark.parametrize("seed", range(20))
def test_a_blob_arrives_whole_despite_loss_duplicates_and_reordering(tmp_path, seed):
    rng = Random(seed)
    size_bytes = rng.choice([1, CHUNK_BYTES, CHUNK_BYTES + 1, rng.randrange(40 * CHUNK_BYTES)])
    data, inbound, outbound = endpoints(tmp_path, size_bytes)
    in_flight, now_s = [], 0.0
    while not inbound.is_complete:
        now_s += 0.1
        assert now_s < 3000
        if (want := inbound.want(now_s)) and rng.random() > 0.2:
            assert len(want.chunks) <= MAX_WANTED_CHUNKS
            outbound.add("peer", want, inbound.blob, tmp_path / "source")
        while outbound:
            in_flight += [outbound.pop()[1]] * rng.choice([0, 1, 1, 1, 2])
        if in_flight:
            inbound.accept(in_flight.pop(rng.randrange(len(in_flight))), now_s)
    assert inbound.is_intact()
    assert inbound.path.read_bytes() == data


@pytest.mark.parametrize("chunk_s", [2, 5, 10, 20])  # down to 50 kbit/s
def test_a_slow_link_is_not_flooded_with_repeats(tmp_path, chunk_s):
    data, inbound, _ = endpoints(tmp_path, 30 * CHUNK_BYTES)
    asked, sent = [], 0
    for now_s in range(1, 1000):
        asked += want.chunks if (want := inbound.want(now_s)) else ()
        assert len(asked) - sent <= 12
        if now_s % chunk_s == 0 and sent < len(asked):
            index, sent = asked[sent], sent + 1
            inbound.accept(Chunk(inbound.blob.sha256, index, data[index * CHUNK_BYTES :][:CHUNK_BYTES]), now_s)
    assert inbound.is_intact()
    assert len(asked) <= 38


def test_a_pause_costs_one_chunk_a_try_and_a_lost_window_is_asked_for_at_once(tmp_path):
    data, inbound, _ = endpoints(tmp_path, 100 * CHUNK_BYTES)
    asked = []

    def arrives(index, now_s):
        inbound.accept(Chunk(inbound.blob.sha256, index, data[index * CHUNK_BYTES :][:CHUNK_BYTES]), now_s)

    for _ in range(20):
        asked += want.chunks if (want := inbound.want(0)) else ()
        arrives(asked.pop(0), 0)
    assert len(asked) > 10
    assert [inbound.want(now_s).chunks for now_s in (5, 15)] == [(asked[-1],)] * 2
    arrives(asked.pop(), 15)
    assert inbound.want(15).chunks == tuple(asked)


def test_a_peer_that_asks_again_and_again_does_not_starve_the_next(tmp_path):
    _, inbound, outbound = endpoints(tmp_path, 4 * CHUNK_BYTES)
    served = []
    for peer in "greedy", "honest", *["greedy"] * 50:
        outbound.add(peer, Want(inbound.blob.sha256, (0, 1, 2, 3)), inbound.blob, tmp_path / "source")
        served.append(outbound.pop()[0])
    assert served.index("honest") == 4 + MAX_WANTED_CHUNKS


def test_chunks_that_were_not_asked_for_are_ignored(tmp_path):
    _, inbound, _ = endpoints(tmp_path, 10)
    inbound.want(0)
    for chunk in (
        Chunk("0" * 64, 0, bytes(10)),
        Chunk(inbound.blob.sha256, 10**6, b""),
        Chunk(inbound.blob.sha256, 0, b"x"),
    ):
        inbound.accept(chunk, 0)
    assert not inbound.is_complete
    assert inbound.path.stat().st_size == 0


def test_the_first_to_ask_goes_first_and_repeats_are_sent_once(tmp_path):
    _, inbound, outbound = endpoints(tmp_path, 4 * CHUNK_BYTES)

    def ask(**wants):
        for peer, chunks in wants.items():
            outbound.add(peer, Want(inbound.blob.sha256, chunks), inbound.blob, tmp_path / "source")

    def sent(count):
        return [f"{peer}{chunk.index}" for peer, chunk in (outbound.pop() for _ in range(count))]

    ask(c=(0, 0, 99), b=(0, 1, 2), a=(0,))
    assert sent(2) == ["c0", "b0"]
    ask(c=(1, 2), b=(1,))
    assert sent(1) == ["c1"]
    outbound.forget("c")
    ask(c=(3,))
    assert sent(4) == ["b1", "b2", "a0", "c3"]
    assert not outbound


def test_a_transfer_resumes_with_only_what_is_missing(tmp_path):
    data, first, _ = endpoints(tmp_path, 5 * CHUNK_BYTES + 1)

    def pull(inbound, lost=()):
        asked = []
        while want := inbound.want(0):
            asked += want.chunks
            for index in set(want.chunks) - set(lost):
                inbound.accept(Chunk(inbound.blob.sha256, index, data[index * CHUNK_BYTES :][:CHUNK_BYTES]), 0)
        return asked

    pull(first, lost=(1, 3, 4, 5))
    second = Inbound(first.blob, first.path, resumes=True)
    assert pull(second) == [1, 3, 4, 5]
    assert second.is_intact()
