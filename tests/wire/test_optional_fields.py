"""Whatever docs/protocol.md lets a client leave out may be absent."""

import json
import re
from pathlib import Path

import pytest

from fedwatt_wire import envelope, planning
from fedwatt_wire import messages as m
from fedwatt_wire.manifest import parse_manifest
from fedwatt_wire.schema import SchemaError, to_json
from tests.support.samples import BLOB, DEVICE, assign

PROTOCOL = (Path(__file__).parents[2] / "docs" / "protocol.md").read_text()
MESSAGES_PAGE, BUNDLE_PAGE = PROTOCOL.split("## Browsers")[0], PROTOCOL.split("## Bundle")[1]
POWER = {"cpu_w": [1, 2], "rx_w": 1, "tx_w": 1, "cpu_basis": "imputed", "radio_basis": "imputed"}
SMALLEST_DEVICE = {"threads": 1, "power": POWER}
SAMPLES = {
    "hello": m.Hello(DEVICE, "run", "s-1"),
    "probe": m.Probe("f00d"),
    "assign": assign(),
    "stale": m.Stale("s-1", 2),
    "offer": m.Offer("s-1", BLOB, 10, 2, 0.5, score=m.Score(3, 2, 0.5)),
    "log": m.Log("run", "s-1", DEVICE, m.Usage(), "completed"),
    "place": planning.Place("p", 3, "a", ("b",), 2, 40, 0, False, 10, 600),
}
PATHS = {
    "device": ("hello", "device"),
    "power": ("hello", "device", "power"),
    "recipe": ("assign", "recipe"),
    "score": ("offer", "score"),
    "usage": ("log", "usage"),
}


def marked_optional(page):
    """Each field with a question mark, and the first cell of its table row."""
    rows = re.findall(r"^\| (.+?) \|(.*)$", page, re.MULTILINE)
    return [(first.strip("`"), name) for first, rest in rows for name in re.findall(r"(\w+)\?", rest)]


@pytest.mark.parametrize(("row", "field"), marked_optional(MESSAGES_PAGE))
def test_a_field_with_a_question_mark_means_the_same_null_or_absent(row, field):
    kind, *path = PATHS.get(row, (row,))
    place = document = json.loads(to_json(sample := SAMPLES[kind]))
    for key in path:
        place, sample = place[key], getattr(sample, key)
    assert hasattr(sample, field) or (row == "device" and hasattr(m.UnpricedDevice("", None, 1), field))
    place[field] = None
    with_null = envelope.decode(kind, json.dumps(document).encode())
    del place[field]
    assert envelope.decode(kind, json.dumps(document).encode()) == with_null


def test_absent_texts_counts_and_spreads_have_their_stated_meaning():
    def decoded(kind, **fields):
        return envelope.decode(kind, json.dumps(fields).encode())

    device = m.Device("", None, 1, m.Power((1, 2), 1, 1, "imputed", "imputed", (1, 1), (1, 1)), 0)
    blob = json.loads(to_json(BLOB))
    assert decoded("hello", device=SMALLEST_DEVICE) == m.Hello(device, idle="")
    assert decoded("release", session="s", verdict="received").detail == ""
    assert decoded("refusal", instance="i").detail == ""
    log = decoded("log", run="r", session="s", device=SMALLEST_DEVICE, usage={}, outcome="failed")
    assert (log.detail, log.usage.runtime, log.usage.steps, log.usage.cpu_s) == ("", "", 0, 0)
    offer = decoded("offer", session="s", delta=blob, score={})
    assert offer == m.Offer("s", BLOB, examples=0, steps=0, rows=0, stepping_s=0, score=m.Score(0, 0))
    with pytest.raises(SchemaError, match="threads: is missing"):
        decoded("hello", device={"power": POWER})


def test_the_optional_fields_of_a_manifest_may_be_absent(mlp_bundle):
    document = json.loads((mlp_bundle.folder / "manifest.json").read_text())
    for field in re.findall(r"^\| `(\w+)\?`", BUNDLE_PAGE, re.MULTILINE):
        assert hasattr(mlp_bundle.manifest, field)
        document.pop(field, None)  # export leaves out some that have their default
    manifest = parse_manifest(json.dumps(document).encode())
    assert (manifest.labels, manifest.executorch_max_batch, manifest.table) == (None, None, None)


@pytest.mark.parametrize("field", ["datasets", "tags", "declines", "finals"])
def test_a_list_in_a_hello_may_be_absent_or_full_but_no_longer(field):
    def read(entries):
        return getattr(envelope.decode("hello", json.dumps(document | {field: entries}).encode()), field)

    document, name = json.loads(to_json(SAMPLES["hello"])), "a" * 64
    entry = {"run": name, "reason": "r" * 300} if field == "declines" else name
    assert field not in document
    assert len(read([entry] * m.MAX_LISTED)) == m.MAX_LISTED
    for entries in [entry] * (m.MAX_LISTED + 1), ["../a"], None:
        with pytest.raises(SchemaError):
            read(entries)
