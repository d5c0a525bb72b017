"""Holds the Python side to tests/vectors/messages.json. edge_agent/web/test/messages.test.js reads the same file."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from fedwatt_wire.envelope import decode, encode
from fedwatt_wire.messages import Chunk
from fedwatt_wire.schema import SchemaError

VECTORS = json.loads((Path(__file__).parents[1] / "vectors/messages.json").read_text())


def payload_of(vector):
    if "payload_hex" in vector:
        return bytes.fromhex(vector["payload_hex"])
    body = VECTORS["examples"][vector["kind"]] | vector.get("with", {})
    return json.dumps({key: value for key, value in body.items() if key != vector.get("without")}).encode()


def narrowed(found, expected):
    """Return the parts of `found` that `expected` has too."""
    if isinstance(expected, dict):
        return {key: narrowed(found[key], value) for key, value in expected.items()}
    return list(found) if isinstance(found, tuple) else found


def case_of(vector):
    return f"{vector.get('kind', 'chunk')}: {vector['case']}"


@pytest.mark.parametrize("vector", VECTORS["valid"], ids=case_of)
def test_a_valid_message_is_read(vector):
    assert narrowed(asdict(decode(vector["kind"], payload_of(vector))), vector["reads"]) == vector["reads"]


@pytest.mark.parametrize("vector", VECTORS["invalid"], ids=case_of)
def test_an_invalid_message_is_refused(vector):
    with pytest.raises(SchemaError):
        decode(vector["kind"], payload_of(vector))


@pytest.mark.parametrize("vector", VECTORS["chunks"], ids=case_of)
def test_a_chunk_has_its_bytes(vector):
    chunk = Chunk(vector["sha256"], vector["index"], bytes.fromhex(vector["data_hex"]))
    assert encode(chunk) == ("chunk", payload_of(vector))
    assert decode("chunk", payload_of(vector)) == chunk


def test_a_payload_may_reach_the_limit_but_not_pass_it():
    payload = b'{"run": "a"}'.ljust(VECTORS["max_payload_bytes"])
    assert decode("call", payload).run == "a"
    with pytest.raises(SchemaError, match="longer"):
        decode("call", payload + b" ")
