"""JSON Lines goes to disk, and comes back as exactly the values in the file."""

import copy
import gzip
import json
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import datasets
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blurr_mp.all import HFDataLoaders
from blurr_mp.data.readers import json_lines, text
from blurr_mp.data.readers.json import json_values
from blurr_mp.data.readers.tables import read_table
from blurr_mp.data.readers.text import reading
from blurr_mp.tasks.classification import Classification

ROWS = [
    {"text": "007", "label": 1, "calls": [{"name": "f", "arguments": {"z": 0.1234567890123456, "a": None}}]},
    {"text": "2024-01-01 é\u2028", "label": "1", "calls": [{"arguments": {"id": 2**70, "A": [1, "x", {}]}}, {}]},
    {"text": '{"a": 1}', "label": [1.0, True], "calls": "[1]"},
    {"text": "null", "label": "\ud83d", "calls": [], "late": 1e-320},
]
LINES = "\n".join(json.dumps(row, ensure_ascii=row is ROWS[-1]) for row in ROWS) + "\n"
PAIRS = '{"text": "a", "label": "x"}\n{"text": "b", "label": "y"}\n'


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def read(content, name="a.jsonl"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with reading(name) as path:
        return read_table(path, ["text"])


def never(*args, **kwargs):
    raise AssertionError("The cache was not used.")


SAVED = {
    "clean.jsonl": LINES,
    "named.json": LINES.strip(),
    "windows.jsonl": "\ufeff\r\n" + LINES.replace("\n", "\r\n \r\n") + "\x1a",
    "mac.jsonl": LINES.replace("\n", "\r"),
    "wide.jsonl": LINES.encode("utf-16"),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "commas.jsonl": LINES.replace("\n", ",\n"),
    "indented.jsonl": "".join(json.dumps(row, indent=2) for row in ROWS),
    "batches.jsonl": f"{json.dumps(ROWS[:3])}\n{json.dumps(ROWS[3:])}",
}


@pytest.mark.parametrize("name", SAVED)
def test_cells_are_the_values_in_the_file(name, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 7)  # Blocks end within characters, lines and values.
    monkeypatch.setattr(json_lines, "_PART_CHARS", 500)
    table = read(SAVED[name], name)
    assert table.cache_files
    assert repr(list(table)) == repr([row | {"late": row.get("late")} for row in ROWS])  # With order and types


@pytest.mark.parametrize(
    "cells", [[["a", "1"], []], [[1], [-2]], [[1], [2**63]], [[1, 0.5], [True, None, "1"]], [["a"], [1]], [[], "a"]]
)
def test_flat_lists_keep_their_items(cells):
    table = read("\n".join(json.dumps({"text": cell}) for cell in [*cells, None]))
    assert repr(table["text"][:]) == repr([*cells, None])
    assert isinstance(table.features["text"], datasets.List) == (cells[-1] != "a")


def test_parse_is_given_those_values(gpt2, monkeypatch):
    seen = []
    plain = Classification.parse
    monkeypatch.setattr(Classification, "parse", lambda task, cells: seen.append(cells[0]) or plain(task, ["a", "x"]))
    rows = [row | {"label": label} for row, label in zip(ROWS, "xyxy", strict=True)]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    HFDataLoaders.from_file("a.jsonl", gpt2, "classification", "calls")
    assert repr(seen) == repr([row["calls"] for row in ROWS])


def test_a_key_in_two_spellings_is_one_column_unless_a_row_has_both():
    rows = ['{"text": "a", "id": 1, "ID": 2}', '{"TEXT": "b", "ID": 3}']
    assert read("\n".join(rows))[:] == {"text": ["a", "b"], "id": [1, None], "ID": [2, 3]}
    assert read(f"[{','.join(rows)}]")["text"].tolist() == ["a", "b"]


values = st.recursive(
    st.none() | st.integers() | st.text('a"\n{', max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=1), inner),
    max_leaves=5,
)


@given(st.lists(st.dictionaries(st.text("ab", max_size=1), values) | st.lists(values), max_size=4))
def test_a_value_may_be_cut_at_any_line(rows):
    content = " ".join(json.dumps(row, indent=1, separators=("\n,\n", "\n:\n")) for row in rows)
    assert list(json_values(content.splitlines(keepends=True))) == rows


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "a"', r"is not valid JSON \(it ends before its brackets"),
        (b'{"text": [{"a": 1},', r"is not valid JSON \(it ends before its brackets"),
        (b'{"text": "two\nlines"}', r"is not valid JSON \(it ends inside a text"),
        (b"{'text': 'a'}", r"is not valid JSON \(Expecting property name .*, column 2"),
        (b"7", "is not an object"),
        (b'{"text": "\xff"}', "is not valid utf-8"),
        (b'{"text": "\0"}', "holds a NUL byte"),
    ],
)
def test_mistakes_are_named_by_line_and_leave_no_entry(line, cause, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 100)
    good = '{"text": "é"}\r\n\r\n'.encode() * 20
    for after in (good, b""):
        with pytest.raises(ValueError, match=f"^a.jsonl: Line 41 {cause}"):
            read(good + line + b"\r\n" + after)
    assert {path.suffix for path in Path("cache").rglob("*.*")} <= {".lock"}


def test_a_second_run_neither_parses_nor_tokenizes(gpt2, monkeypatch):
    def texts(**options):
        dls = HFDataLoaders.from_file("a.jsonl", gpt2, "classification", valid_pct=0, **options)
        return [dls.train_ds.decode(sample) for sample in dls.train_ds]

    Path("a.jsonl").write_text(PAIRS.replace('"a"', '"a b c"'))
    assert texts() == [("a b c", "x"), ("b", "y")]
    monkeypatch.setattr(json_lines, "_copy", never)
    assert texts(max_length=2) == [("a b", "x"), ("b", "y")]
    monkeypatch.setattr(Classification, "encode", never)
    assert texts() == [("a b c", "x"), ("b", "y")]


def test_another_template_is_not_served_from_the_cache(gpt2):
    tokenizer = copy.deepcopy(gpt2)
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    Path("a.jsonl").write_text(json.dumps({"messages": messages}) * 2)
    for mark in "!?":
        tokenizer.chat_template = "{% for m in messages %}{{ m.content }}" + mark + "{{ eos_token }}{% endfor %}"
        ids, _ = HFDataLoaders.from_file("a.jsonl", tokenizer, "chat").train_ds[0]
        assert tokenizer.decode(ids, skip_special_tokens=True) == f"a{mark}b{mark}"


def test_a_changed_file_is_read_again_even_with_the_same_size_and_time():
    assert read(PAIRS)["text"] == ["a", "b"]
    before = os.stat("a.jsonl")
    Path("a.jsonl").write_text(PAIRS.replace('"b"', '"c"'))
    os.utime("a.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read_table(Path("a.jsonl"), [])["text"] == ["a", "c"]


@pytest.mark.parametrize(
    "later", [PAIRS.replace('"b"', '"c"'), PAIRS.replace("label", "new"), PAIRS.replace('"b"', "7")]
)
def test_a_file_that_changes_while_it_is_read_is_not_cached(later, monkeypatch):
    survey = json_lines._survey
    with monkeypatch.context() as patch:
        patch.setattr(json_lines, "_survey", lambda records: (survey(records), Path("a.jsonl").write_text(later))[0])
        with pytest.raises(ValueError, match="changed while it was read"):
            read(PAIRS)
    assert read(PAIRS)["text"] == ["a", "b"]


def test_of_several_readers_one_writes(monkeypatch):
    copies = []
    real = json_lines._copy
    monkeypatch.setattr(json_lines, "_copy", lambda *args: copies.append(1) or real(*args))
    Path("a.jsonl").write_text(PAIRS * 5000)
    with ThreadPoolExecutor(4) as pool:
        tables = list(pool.map(lambda _: read_table(Path("a.jsonl"), []), range(4)))
    assert len(copies) == 1 and [len(table) for table in tables] == [10_000] * 4


def test_a_cache_that_cannot_be_made_is_done_without():
    Path("cache").write_text("A file is in the way.")
    assert read(PAIRS)["text"] == ["a", "b"]


def test_the_file_is_never_in_memory(monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 2**16)
    monkeypatch.setattr(json_lines, "_PART_CHARS", 2**16)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**23))
    packed = gzip.compress((json.dumps({"messages": [{"content": "word " * 2000}]}) + "\n").encode() * 2000, 1)
    tracemalloc.start()
    try:
        table = read(packed, "a.jsonl.gz")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(table) == 2000 and peak < table.data.nbytes / 4
