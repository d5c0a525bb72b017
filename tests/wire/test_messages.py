import contextlib
import json
from dataclasses import replace
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedwatt_wire import envelope, keepers, planning
from fedwatt_wire import messages as m
from fedwatt_wire.privacy import Masking, Mechanism, Terms, Ticket
from fedwatt_wire.schema import SchemaError
from tests.support.samples import BLOB, DEVICE, assign

TERMS = Terms(0.5, Mechanism(7, 300, 12, 20, (0.9,), (0.5,)), Masking((f"k:{BLOB.sha256}",), 3, 100, 2**20))
SAMPLES = [
    m.Call("run"),
    m.Hello(DEVICE, "run", "s-1"),
    m.Bye(),
    assign(),
    m.Offer("s-1", BLOB, 10, 2, 0.5),
    m.Release("s-1", "rejected", "wrong size"),
    m.Log("run", "s-1", DEVICE, m.Usage(compute_s=1.5, steps=3), "completed"),
    replace(assign(), privacy=TERMS),
    m.Stale("s-1", 2),
    m.Offer("s-1", BLOB, ticket=Ticket(("QUJD",), "QQ==", "Qg==")),
    keepers.Query(BLOB),
    keepers.Response(BLOB.sha256, BLOB, DEVICE, 0.5, 0.25),
    m.Receipt("s-1"),
    m.Want(BLOB.sha256, (0, 5)),
    m.Claim("abc", True),
    planning.Place("p", 3, "a", ("b", "c"), 2, 40, 0, False, 10, 600, planning.Goal("rss", (1.5, 2))),
    planning.Verdict("p", 1, 0, True, "AAAA", 3),
    planning.Tally("p", "AAAA", 3, ("b",)),
]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.parametrize("message", [*SAMPLES, m.Chunk(BLOB.sha256, 3, bytes(m.CHUNK_BYTES))], ids=type)
def test_a_message_survives_the_round_trip(message):
    assert envelope.decode(*envelope.encode(message)) == message


def test_each_message_has_a_kind_of_its_own():
    assert len(envelope.KINDS) == len(get_args(envelope.Message))


@given(st.sampled_from(SAMPLES), st.data())
def test_any_value_in_any_field_is_refused_or_gives_a_valid_message(message, data):
    kind, payload = envelope.encode(message)
    root = place = {"": json.loads(payload)}
    key = ""
    while isinstance(place[key], dict) and place[key] and data.draw(st.integers(0, 4)):
        place, key = place[key], data.draw(st.sampled_from(sorted(place[key])))
    place[key] = data.draw(JSON)
    with contextlib.suppress(SchemaError):
        decoded = envelope.decode(kind, json.dumps(root[""]).encode())
        assert envelope.decode(*envelope.encode(decoded)) == decoded


@given(st.binary(max_size=50), st.integers(0, 10**6))
def test_a_damaged_chunk_is_never_taken_for_the_original(data, position):
    chunk = m.Chunk(BLOB.sha256, 1, data)
    payload = bytearray(envelope.encode(chunk)[1])
    payload[position % len(payload)] ^= 1
    with contextlib.suppress(SchemaError):
        decoded = envelope.decode("chunk", bytes(payload))
        assert (decoded.sha256, decoded.index) != (chunk.sha256, chunk.index)


@pytest.mark.parametrize(
    ("kind", "payload"),
    [
        ("call", b"[" * 60_000),
        ("call", b'{"run": "a"}' + b" " * 130_000),
        ("call", b'{"run": "../../x"}'),
        ("call", b'{"run": "a\\n"}'),
        ("release", b'{"session": "a", "verdict": "b", "detail": "\\u001b[2J"}'),
        ("release", b'{"session": "a", "verdict": "b", "detail": "\\ud800"}'),
        ("want", json.dumps({"sha256": BLOB.sha256, "chunks": [0] * 33}).encode()),
        ("want", json.dumps({"sha256": BLOB.sha256, "chunks": [1.5]}).encode()),
        ("chunk", b"short"),
        ("other", b"{}"),
    ],
    ids=range(10),
)
def test_a_bad_message_is_refused(kind, payload):
    with pytest.raises(SchemaError):
        envelope.decode(kind, payload)


def test_unknown_fields_are_skipped():
    assert envelope.decode("call", b'{"run": "a", "later": 1}') == m.Call("a")
