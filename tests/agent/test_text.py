"""Texts, in files as people save them or in an app's memory, become the right batches."""

import csv
import io
import json
import sys
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedwatt_agent.data import DataError, Dataset, hold_out
from fedwatt_agent.data.inputs import input_blocks
from fedwatt_agent.data.rows import Rows
from fedwatt_agent.data.source import Arrays
from fedwatt_agent.data.text import tokenizer as tokenizer_module
from fedwatt_agent.data.text.batches import tokenizer_files
from fedwatt_agent.data.text.records import read_records
from fedwatt_agent.data.text.tokenizer import Tokenizer
from fedwatt_agent.service import workspace
from fedwatt_agent.service.worker import Worker
from fedwatt_agent.training import row_floor
from fedwatt_wire.manifest import Column, Labels
from fedwatt_wire.text import TOKENIZER_FILE, Text
from tests.support.samples import BLOB
from tests.support.samples import assign as sample_assign

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", "c", ",", "é"]
PAD, UNK, CLS, SEP, A, B, C, COMMA, E_ACUTE = range(len(WORDS))
LENGTH = 6
CLEAN = 'text,label\na b,cat\n"é, c",dog\nb,fox\n'
EXPECTED = [[[CLS, A, B, SEP, PAD], [CLS, E_ACUTE, COMMA, C, SEP], [CLS, B, SEP, PAD, PAD]], [0, 1, 2]]
ROWS = [{"text": "a b", "label": "cat"}, {"text": "é, c", "label": "dog"}, {"text": "b", "label": "fox"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


class Device:
    """Reads data for a classifier of cats, dogs and foxes, or for that model with `changes` to its manifest."""

    def __init__(self, folder, manifest):
        self.folder, self.tokenizer_path = folder, folder / TOKENIZER_FILE
        model = {"type": "WordLevel", "vocab": {word: at for at, word in enumerate(WORDS)}, "unk_token": "[UNK]"}
        content = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
        self.tokenizer_path.write_text(json.dumps(content))
        self.manifest = replace(
            manifest,
            inputs=(Column("ids", "int64", (LENGTH,), padding=PAD), Column("mask", "int64", (LENGTH,), padding=0)),
            target=Column("y", "int64", ()),
            labels=Labels(3, 1, -100),
            class_names=("cat", "dog", "fox"),
            files=manifest.files | {TOKENIZER_FILE: BLOB},
            text=Text(("ids", "mask"), "label", PAD, (CLS,), (SEP,), (0, 0, 0)),
        )

    def source(self, content, name):
        if not isinstance(content, str | bytes):
            return Arrays(content)
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return self.folder / name

    def open(self, content, name="t.csv", memory_bytes=2**20, **changes):
        manifest = replace(self.manifest, **changes)
        tokenizer = Tokenizer(self.tokenizer_path, manifest.text)
        return closing(Dataset(self.source(content, name), manifest, self.folder, memory_bytes, tokenizer=tokenizer))

    def read(self, content, name="t.csv", **changes):
        """Return the ids and the targets of all the rows."""
        with self.open(content, name, **changes) as data:
            ids, *_, targets = data.take(np.arange(data.size))
        return [ids.tolist(), targets.tolist()]


@pytest.fixture
def device(tmp_path, mlp_bundle):
    return Device(tmp_path, mlp_bundle.manifest)


def language_model(kind):
    target = Column("y", "int64", (LENGTH,), padding=-100)
    return {"text": Text(("ids", "mask"), kind, PAD), "target": target, "class_names": ()}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("\n", "\r"),
        "Text;LABEL\na b;Cat \né, c;1\n;\nb;2,0\n",
        "My notes, with text\n\nid\tlabels\t Text\n1\tcat\ta b\n2\tdog\té, c\t\n3\tfox\tb\n",
        'label, text\ncat, a b\ndog, "é, c"\nfox, b\n',
        'text,label\n"a\n\nb",cat\n"é,\r\nc",dog\n\ufefftext,label\nb,fox\n',
        CLEAN + " ,cat\nc,\nc,N/A\nSource: a survey\n",
        CLEAN + '"a, b',
        CLEAN + "a b",
        CLEAN + "a b,do",
        CLEAN.replace("label", "label,date") + "a b,do",
        CLEAN.encode() + "aé".encode()[:-1],
    ],
    ids=lambda content: repr(content[-20:]),
)
def test_a_csv_file_reads_the_same_however_it_was_saved(device, content):
    assert device.read(content) == EXPECTED


@pytest.mark.parametrize(
    "content",
    [
        JSONL,
        JSONL.rstrip(),
        JSONL.replace("\n", "\r\n\n").encode("utf-16"),
        JSONL.replace('"text"', '"id": [1], "Text"').replace('"label"', '"LABELS"').encode("utf-8-sig"),
        JSONL + '{"text": "a"}\n{"text": null, "label": 1}\n{"text": "a", "label": NaN}\n',
        JSONL + '{"text": "a b", "lab',
        JSONL.encode() + '{"text": "é'.encode()[:-1],
    ],
    ids=lambda content: repr(content[-20:]),
)
def test_a_jsonl_file_reads_the_same_however_it_was_saved(device, content):
    assert device.read(content, "t.jsonl") == EXPECTED


def test_strings_in_memory_read_like_a_file_and_stay_off_the_disk(device, monkeypatch):
    texts, labels = [row["text"] for row in ROWS], [row["label"] for row in ROWS]
    monkeypatch.delattr("tempfile.TemporaryFile")
    for data in (texts, labels), (np.array(texts), np.arange(3)), {"Text": texts, "label": labels}, ROWS:
        assert device.read(data, memory_bytes=0) == EXPECTED
    assert device.read(["a b", "b c"], **language_model("same"))[0] == [[A, B], [B, C]]
    with pytest.raises(DataError, match="differ in number"):
        Arrays((texts, labels[1:]))


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (CLEAN + "a,owl\n", "t.csv", "line 5, the label 'owl' is none of the classes cat, dog, fox"),
        (CLEAN + "a,owl", "t.csv", "line 5, the label 'owl'"),
        (CLEAN + "a, b,cat\n", "t.csv", "line 5 has more cells"),
        (CLEAN + '"a,cat\nb,dog\nb,dog', "t.csv", "a quote in line 5 is not closed"),
        (CLEAN + '"a,cat\nb "c" a,dog\n', "t.csv", "a quote in line 5 is not closed"),
        (CLEAN.encode("cp1252"), "t.csv", "line 3 is not UTF-8"),
        (CLEAN + "a\0,cat\n", "t.csv", "a NUL character"),
        ("sentence,label\na,cat\n", "t.csv", "no column 'text', only .'sentence', 'label'"),
        ("text,kind\na,cat\n", "t.csv", "no 'label', only 'text', 'kind'"),
        ("text,label,text\na,cat,b\n", "t.csv", "two columns are called 'text'"),
        ("", "t.csv", "it is empty"),
        ("", "t.jsonl", "it has 0 examples"),
        (JSONL + "{broken\n" + JSONL, "t.jsonl", "line 4 is not one JSON object"),
        (json.dumps(ROWS), "t.json", "it is a JSON array"),
        ('{"body": "a", "label": 0}\n', "t.jsonl", "no 'text', only 'body', 'label'"),
        ('{"text": ["a"], "label": 0}\n', "t.jsonl", "line 1, its text is a list"),
        ('{"text": "a", "label": [0, 1]}\n', "t.jsonl", "2 labels, but the model takes one"),
        pytest.param("a" * 2**24, "t.jsonl", "longer than", id="long"),
    ],
    ids=lambda value: repr(value[-20:]),
)
def test_a_mistake_is_explained(device, content, name, message):
    with pytest.raises(DataError, match=message):
        device.read(content, name)


def test_what_is_left_out_or_truncated_is_counted_in_the_log(device, caplog):
    ids, _ = device.read(CLEAN + ",cat\nc,\n" + "a b " * 50_000 + ",cat\n")
    assert ids[-1] == [CLS, A, B, A, B, SEP]
    for remark in "1 of 6 rows are truncated to the model's 6 tokens", "have no text", "have no label":
        assert remark in caplog.text


@settings(max_examples=40)
@given(
    st.lists(st.text(st.sampled_from('ab é,;"\t\n\u2028\ufffd'), min_size=1).filter(str.strip), min_size=1),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_being_saved(tmp_path_factory, texts, separator):
    folder, table = tmp_path_factory.getbasetemp(), io.StringIO()
    csv.writer(table, delimiter=separator).writerows([("text", "label"), *((text, 1) for text in texts)])
    lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    for name, content in ("any.csv", table.getvalue()), ("any.jsonl", lines):
        (folder / name).write_bytes(content.encode())
        assert [record.text for record in read_records(folder / name)] == texts


def test_a_file_of_one_column_needs_no_quotes(device):
    texts = ["a", "Call, text, or write", 'b; "c"']
    path = device.source("\n".join(["text", *texts]), "t.csv")
    assert [record.text for record in read_records(path)] == texts


def test_a_label_may_be_a_quantity_or_a_list(device):
    quantity = {"target": Column("y", "float32", ()), "labels": None, "class_names": ()}
    assert device.read("text;label\na;1,5\nb;1,250\nc;-2\n", **quantity)[1] == [1.5, 1.25, -2]
    assert device.read("text,label\na,1.250\n", **quantity)[1] == [1.25]
    for label, message in ("1,250", "decimals or thousands"), ("cat", "not a number"), ("1e99", "does not fit"):
        with pytest.raises(DataError, match=message):
            device.read(f"text;label\na;{label}\n", **quantity)
    several, expected = {"target": Column("y", "float32", (3,)), "labels": None}, [[1, 0, 1], [0, 1, 0], [0, 0, 0]]
    for labels in [["cat", "Fox"], "dog", []], [[0, 2], [1], []], expected:
        assert device.read((list("abc"), labels), **several)[1] == expected
    assert device.read("text,label\na,cat|fox\nb,['dog']\nc,[]\n", **several)[1] == expected
    for cells in ("['cat' 'fox']", "['dog']"), ("[0 2]", "[1]"), ("[1. 0. 1.]", "[0 1 0]"), ("1;0;1", "0;1;0"):
        assert device.read("text,label\na,{}\nb,{}\nc,[]\n".format(*cells), **several)[1] == expected
    with pytest.raises(DataError, match="line 2, the label '0;0;1' has a number for each class, but '0;1' in another"):
        device.read("text,label\na,0;0;1\nb,0;1\n", **several)


@pytest.mark.parametrize("kind", ["same", "next"])
@pytest.mark.parametrize("memory_bytes", [0, 2**20])
def test_every_token_of_a_long_text_is_predicted_once(device, monkeypatch, kind, memory_bytes):
    monkeypatch.setattr(tokenizer_module, "PIECE_CHARS", 300)
    tokens = np.random.default_rng(0).integers(A, C + 1, 503).tolist()
    content = "text\n" + " ".join(WORDS[token] for token in tokens) + "\na\nb, c\n"
    ids, targets = map(np.array, device.read(content, memory_bytes=memory_bytes, **language_model(kind)))
    before, predicted = (ids[:, :-1], targets[:, 1:]) if kind == "same" else (ids, targets)
    assert predicted[predicted != -100].tolist() == [*tokens[1:], COMMA, C]
    assert before[predicted != -100].tolist() == [*tokens[:-1], B, COMMA]


@pytest.fixture
def encoded(monkeypatch):
    """A list of what the tokenizer's library is given."""
    texts, encode = [], Tokenizer._encode
    monkeypatch.setattr(Tokenizer, "_encode", lambda self, text: texts.append(text) or encode(self, text))
    return texts


def test_a_text_without_spaces_is_tokenised_in_pieces_too(device, encoded, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "MAX_PIECE_CHARS", 100)
    ids, _ = Tokenizer(device.tokenizer_path, device.manifest.text).ids("a," * 120)
    assert (ids.tolist(), list(map(len, encoded))) == ([CLS, *[A, COMMA] * 120, SEP], [100, 100, 40])


@pytest.mark.parametrize("memory_bytes", [0, 2**20])
def test_an_agent_goes_on_tokenising_where_it_left_off(device, encoded, monkeypatch, memory_bytes):
    monkeypatch.setattr(workspace, "MAX_IN_MEMORY_BYTES", memory_bytes)
    cache = SimpleNamespace(path=lambda _: device.tokenizer_path, folder=device.folder)
    assign = replace(sample_assign(), only_scores=True)

    def cancel_after_two():
        if len(encoded) == 2:
            raise CancelledError

    def session(content, checkpoint=lambda: None):
        """Return the texts that a session tokenises, and check its rows against a first reading."""
        encoded.clear()
        data, _ = worker.workspace(assign).split_data(
            device.source(content, "t.csv"), assign, device.manifest, checkpoint
        )
        texts, (ids, _, targets) = encoded.copy(), data.take(np.arange(data.size))
        assert [ids.tolist(), targets.tolist()] == device.read(content, "other.csv")
        return texts

    with closing(Worker("a", device.folder, cache, device.folder, None, 1, {})) as worker:
        with pytest.raises(CancelledError):
            session(CLEAN, cancel_after_two)
        assert session(CLEAN) == ["b"]
        assert session(CLEAN.replace("cat", "dog") + "c c,cat\n") == ["c c"]
        assert session(CLEAN.replace("é, c", "a") + "c c,cat\n") == ["a", "b", "c c"]
        assert session("text,label\na b,fox\n") == []
        assert session(CLEAN) == ["é, c", "b"]


def test_a_wrong_header_shows_before_the_model_is_downloaded(device):
    cache, path = (
        SimpleNamespace(manifest=lambda _: device.manifest, folder=device.folder),
        device.source("body,label\na,cat\n", "t.csv"),
    )
    worker = Worker("a", path, cache, device.folder, None, 1, {})
    with closing(worker), pytest.raises(DataError, match="no column 'text'"):
        worker.screen(sample_assign())


def test_threads_may_share_rows_that_are_on_disk(tmp_path):
    values, wanted = np.arange(64 * 4096).reshape(64, -1), np.random.default_rng(0).integers(64, size=(200, 8))
    with closing(Rows(4096, 0, tmp_path)) as rows, ThreadPoolExecutor(4) as threads:
        rows.append(values)
        assert all(threads.map(lambda numbers: (rows.take(numbers) == values[numbers]).all(), wanted))
        assert all(threads.map(lambda at: rows.stretch(at, 2000)[0] == at, 4096 * wanted[:, 0]))


def test_the_windows_of_one_text_count_once_and_are_held_out_together(device):
    with device.open(["a b c " * 20] * 7, **language_model("same")) as data:
        assert data.size == 7 * 12
        assert row_floor.has_rows(data, device.manifest, 7)
        assert not row_floor.has_rows(data, device.manifest, 8)
        training, held = hold_out(data, 0.3, 1)
        assert (training.size, held.size) == (5 * 12, 2 * 12)
        assert not row_floor.has_rows(held, device.manifest, 3)


def test_prediction_has_one_row_for_each_row_of_the_file(device):
    path = device.source("label,text\nowl,a\ncat,\n\n,a b c a b c\n", "t.csv")
    (first, about), (second, more) = input_blocks(path, device.manifest, device.tokenizer_path, rows=2)
    assert about["line"] + more["line"] == [2, 3, 5]
    assert [array.tolist() for array in first] == [[[CLS, A, SEP], [CLS, SEP, PAD]], [[1, 1, 1], [1, 1, 0]]]
    assert second[0].tolist() == [[CLS, A, B, C, A, SEP]]


def test_prediction_takes_texts_in_every_form_that_training_does(device):
    def ids(data):
        (block,) = input_blocks(data, device.manifest, device.tokenizer_path, rows=8)
        return block.inputs[0].tolist()

    texts = [row["text"] for row in ROWS]
    for data in texts, tuple(texts), ROWS, {"text": texts}, (np.array(texts), np.arange(3)), (texts, None):
        assert ids(data) == EXPECTED[0]
    assert ids([float("nan"), "a"]) == [[CLS, SEP, PAD], [CLS, A, SEP]]
    assert ids(device.source('{"id": 1}\n{"text": "a"}\n', "t.jsonl")) == [[CLS, SEP, PAD], [CLS, A, SEP]]
    with pytest.raises(DataError, match="no 'text', only 'id'"):
        ids(device.source('{"id": 1}\n{"id": 2}\n', "t.jsonl"))
    assert ids("a b") == [[CLS, A, B, SEP]]
    assert ids(str(device.source(JSONL, "t.ndjson"))) == EXPECTED[0]


def test_an_app_that_has_no_texts_yet_declines():
    with pytest.raises(row_floor.DeclinedError):
        row_floor.check_source(Arrays([]), 1)


def test_a_table_in_utf16_is_refused_at_start_up_and_texts_are_not(device):
    assert row_floor.may_have_rows(device.source(CLEAN.encode("utf-16"), "t.csv"), 3)
    with pytest.raises(DataError, match="save it as CSV UTF-8"):
        row_floor.may_have_rows(device.source("age,label\n1,cat\n".encode("utf-16"), "t.csv"), 1)


def test_half_an_emoji_is_an_unknown_token(device):
    assert device.read('{"text": "a \\ud83d", "label": 0}\n', "t.jsonl")[0] == [[CLS, A, UNK, SEP]]


def test_a_missing_library_or_tokenizer_is_explained(device, mlp_bundle, monkeypatch):
    path = device.source(JSONL, "t.jsonl")
    with pytest.raises(DataError, match="export the model with --tokenizer"):
        Dataset(path, mlp_bundle.manifest)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(DataError, match=r"needs fedwatt\[text\]"):
        row_floor.may_have_rows(path, 1)
    with pytest.raises(DataError, match=r"needs fedwatt\[text\]"):  # only the bundle shows that this is no table
        tokenizer_files(device.source(CLEAN, "t.csv"), device.manifest)
