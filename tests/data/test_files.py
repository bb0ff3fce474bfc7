"""A file as people save it gives the rows of a clean one, or one line that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import unicodedata
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import psutil
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blurr_mp.all import HFDataLoaders
from blurr_mp.data.readers.delimited import read_delimited

ROWS = [("Café, crème", "1"), ("NA", "-1"), ('"No"; never', "0"), ("null", "1"), ("two\nlines", "-1")]
DF = pd.DataFrame(ROWS, columns=["text", "label"])
CSV, BARE = DF.to_csv(index=False), DF.to_csv(index=False, header=False)


def save(content, name):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def rows_of(dls):
    return [dls.train_ds.decode(sample) for sample in dls.train_ds]


def load(content, tokenizer, *columns, name="data.csv", task="classification"):
    return rows_of(HFDataLoaders.from_file(save(content, name), tokenizer, task, *columns, valid_pct=0, device="cpu"))


SAVED = {
    "clean": CSV,
    **{encoding: CSV.encode(encoding) for encoding in ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"]},
    "crlf": CSV.replace("\n", "\r\n"),
    "semicolons": "sep=;\n" + DF.to_csv(index=False, sep=";"),
    "tabs": DF.to_csv(index=False, sep="\t"),
    "header spelling": " Text , LABEL \n" + BARE,
    "empty rows": "\n" + CSV.replace("NA", "\n,\n  \nNA") + "\n\n",
    "title": "Reviews,\n\n" + CSV,
    "label spelling": DF.assign(label=[" 1 ", "-1.0", "0.00E+00", "+1", "\N{MINUS SIGN}1"]).to_csv(index=False),
    "trailing delimiter": DF.assign(**{" ": ""}).to_csv(index=False),
    "joined files": DF[:2].to_csv(index=False) + DF[2:].to_csv(index=False),
}


@pytest.mark.parametrize("columns", [("text", "label"), ("0", "1")])
@pytest.mark.parametrize("how", SAVED)
def test_saved_forms(gpt2, how, columns):
    assert load(SAVED[how], gpt2, *columns) == ROWS


def test_no_header(gpt2):
    assert load(BARE, gpt2, 0, 1) == load("My reviews\n" + BARE, gpt2, 0, -1) == ROWS
    assert load("7\ta\tn/a\n8\tb\t1\n9\tc\t0\n", gpt2, "1", "2")[0] == ("a", "n/a")


def test_options_override_detection(gpt2):
    name = save("words|kind\nжди, a|x\nb, c|y\n".encode("cp1251"), "data.csv")
    dls = HFDataLoaders.from_csv(name, gpt2, "classification", 0, 1, 0, delimiter="|", header=True, encoding="cp1251")
    assert rows_of(dls) == [("жди, a", "x"), ("b, c", "y")]


def test_quotation_marks_are_text_in_a_raw_tsv(gpt2):
    rows = [('"so it opens', "0"), ("goes on", "1"), ('and ends"', "0")]
    assert load("".join(f"{text}\t{label}\n" for text, label in rows), gpt2, 0, 1, name="data.tsv") == rows


@pytest.mark.parametrize(
    ("lines", "rows"),
    [
        (['"opens\t0', "short", 'ends"\t1'], [('"opens', "0"), ('ends"', "1")]),
        (['"opens\t0', "on\t1", 'ends"\t1', "short"], [('"opens', "0"), ("on", "1"), ('ends"', "1")]),
        (['"opens\t0', 'short"', "on\t1"], [('"opens', "0"), ("on", "1")]),
        (['"two', 'lines"\t0', "short", "on\t1"], [("two\nlines", "0"), ("on", "1")]),
    ],
)
def test_stray_marks_beside_a_short_row(gpt2, lines, rows):
    assert load("\n".join(["text\tlabel", *lines]), gpt2, name="data.tsv") == rows


def test_a_csv_cell_that_holds_whole_rows_is_reported(gpt2, capsys):
    assert load('text,label\n"a,0\nb,1\nc",0\nd,1\n', gpt2) == [("a,0\nb,1\nc", "0"), ("d", "1")]
    assert "lines 2 to 4 as one row" in capsys.readouterr().out
    load('text,label\n"Roses, red\nviolets, blue",0\nd,1\n', gpt2)
    assert "one row" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "texts",
    [
        ["Well, well", "Long, and dull", "Short, but sweet"],
        ["No comma", "One, here", "Another, there", "One, two, three"],
        ["First; second", "Third; fourth"],
        ['"Stop", he said', "Yes, sir", "A\ttab, too"],
    ],
)
def test_lines_of_prose_are_not_cut(gpt2, texts):
    assert [text for text, _ in load("\n".join(texts), gpt2, 0, task="causal_lm")] == texts
    assert [text for text, _ in load("\n".join(["text", *texts]), gpt2, task="causal_lm")] == texts


@pytest.mark.parametrize("content", ["a,x\nb,y\n", "a, 1\nb, 0\n", "text, label\na, x\nb, y\n"])
def test_the_first_column_of_a_table_is_still_one(gpt2, content):
    assert [text for text, _ in load(content, gpt2, 0, task="causal_lm")] == ["a", "b"]


@pytest.mark.parametrize("texts", [["a, b", "two\nlines", 'say "x"'], ["a\tb", "c, d"]])
def test_one_column(gpt2, texts):
    content = pd.DataFrame({"text": texts}).to_csv(index=False)
    assert [text for text, _ in load(content, gpt2, task="causal_lm")] == texts


cells = st.text('ab ,;"\n\t', min_size=1, max_size=8).map(lambda text: f"x{text}".strip())


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=6), st.sampled_from(",;\t|"))
def test_what_csv_writes_is_read_back(rows, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows([("text", "label"), *rows])
    assert list(read_delimited(file.getvalue(), ["text", "label"]).itertuples(index=False, name=None)) == rows


def test_other_formats(gpt2):
    numbers = DF.astype({"label": int})
    assert load(numbers.to_json(orient="records", lines=True), gpt2, name="data.jsonl") == ROWS
    assert load(numbers.to_json(orient="records", indent=2), gpt2, name="data.json") == ROWS
    assert load(numbers.to_parquet(), gpt2, name="data.parquet") == ROWS


@pytest.mark.parametrize("columns", [("text", "label"), (0, 1)])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
def test_every_json_layout_of_pandas(gpt2, orient, columns):
    shuffled_index = DF.set_axis([10, 2, 33, 1, 0])
    assert load(shuffled_index.to_json(orient=orient), gpt2, *columns, name="data.json") == ROWS


def test_other_json_layouts(gpt2):
    assert load(DF.to_json(orient="values"), gpt2, 0, 1, name="data.json") == ROWS
    assert load("\n".join(map(json.dumps, ROWS)), gpt2, 0, 1, name="data.jsonl") == ROWS
    assert load(json.dumps(DF.to_dict("list")), gpt2, name="data.json") == ROWS
    assert load(json.dumps({"version": 1, "rows": DF.to_dict("records")}), gpt2, name="data.json") == ROWS
    assert load(DF.to_json(orient="records", lines=True), gpt2, name="data.txt") == ROWS
    assert load('["one", "two"]', gpt2, name="data.json", task="causal_lm") == [("one", "one"), ("two", "two")]


@pytest.mark.parametrize("orient", ["columns", "list", "row"])
def test_lists_as_cells_in_json(gpt2, orient):
    frame = pd.DataFrame({"tokens": [["In", "Oslo"]], "ner_tags": [["O", "B-LOC"]]})
    content = {"columns": frame.to_dict(), "list": frame.to_dict("list"), "row": frame.iloc[0].to_dict()}[orient]
    assert load(json.dumps(content), gpt2, name="a.json", task="token_classification") == [(" In Oslo", "LOC: Oslo")]


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def workbook(**sheets):
    with pd.ExcelWriter(buffer := io.BytesIO(), engine="openpyxl") as writer:
        for name, rows in sheets.items():
            pd.DataFrame(rows).to_excel(writer, sheet_name=name, header=False, index=False)
    return buffer.getvalue()


SHEET = [("Reviews", None), (None, None), (" Text", "LABEL"), *((text, float(label)) for text, label in ROWS)]
PACKED = {
    "a.csv.gz": gzip.compress(CSV.encode("utf-16")),
    "a.CSV.BZ2": bz2.compress(CSV.encode()),
    "a.json.xz": lzma.compress(DF.to_json().encode()),
    "a.csv.zst": pa.compress(CSV.encode(), "zstd", asbytes=True),
    "a.csv.lz4": pa.compress(CSV.encode(), "lz4", asbytes=True),
    "a.zip": zipped({"folder/": "", "folder/b.parquet": DF.to_parquet(), "__MACOSX/folder/._b.parquet": "x"}),
    "packed.csv": gzip.compress(CSV.encode()),
    "unpacked.csv.gz": CSV,
    "a.parquet.gzip": DF.to_parquet(compression="gzip"),
    "a.xlsx": workbook(Notes=[["Made in May"]], Empty=[], Rows=SHEET),
    "workbook.csv": workbook(Rows=SHEET),
}


@pytest.mark.parametrize("name", PACKED)
def test_compressed_files_and_workbooks(gpt2, name):
    assert load(PACKED[name], gpt2, name=name) == ROWS


def test_every_reader_takes_compressed_files(gpt2):
    DF.to_csv("a.csv.tar.gz", index=False)
    assert rows_of(HFDataLoaders.from_csv("a.csv.tar.gz", gpt2, "classification", valid_pct=0)) == ROWS
    tagged = load(gzip.compress(b"In\tO\nOslo\tB-LOC\n"), gpt2, name="a.tsv.gz", task="token_classification")
    assert tagged == [(" In Oslo", "LOC: Oslo")]
    assert load(gzip.compress(b"a, b\nc, d\n"), gpt2, name="a.txt.gz", task="causal_lm")[0][0] == "a, b\n\nc, d"


def test_unpacking_stops_at_what_memory_holds(gpt2, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**23))
    with pytest.raises(ValueError, match=r"unpacks to over 2 MiB.*from_dataset"):
        load(gzip.compress(b"a,1\n" * 2**20), gpt2, name="a.csv.gz")


def test_names_that_look_the_same_are_the_same(gpt2):
    decomposed = unicodedata.normalize("NFD", "café")
    content = f"text,{decomposed}\na,café\nb,{decomposed}\nc,\u200bcafé\nd,thé\n"
    assert [label for _, label in load(content, gpt2, "text", "café")] == ["café", "café", "café", "thé"]


@pytest.mark.parametrize("texts", [["one", "two"], [f"Act {i}\n  Exit." for i in range(10)]])
def test_plain_text_is_packed_by_line_or_paragraph(gpt2, texts):
    name = save("\n\n".join(texts).replace("\n", "\r\n"), "play.txt")
    ((ids, _),) = HFDataLoaders.from_file(name, gpt2, "causal_lm", valid_pct=0).train_ds
    assert gpt2.decode(ids.tolist()) == "".join(text + gpt2.eos_token for text in texts)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["pos", "Pos", "neg"], "differ only in letter case"),
        (["pos", "pos.", "neg"], "'pos', 'pos.' differ only"),
        (["0", "1", "#N/A"], "not '#N/A'"),
        ([0, 1] * 15 + [15], "Only one row each has the labels '15'"),  # A spreadsheet's total
    ],
)
def test_doubtful_labels_are_reported(gpt2, capsys, labels, message):
    load(pd.DataFrame({"text": "a", "label": labels}).to_csv(index=False), gpt2)
    assert message in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "empty"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "body;stars\na;1\n", "no column 'text'. The columns are 'body', 'stars'"),
        ("a.csv", "text,TEXT ,label,text\na,b,c,d\n", "all named 'text'"),
        ("a.csv", "text,label\na,1\nb, c,0\n", "Row 3 has more cells"),
        ("a.csv", "text,label\n" + "a,1\n" * 60 + "b," * 9 + "0\n", "Row 62 has more cells"),
        ("a.csv", "text,label\n" + '"a,\n,""b",1\n' * 60 + "b," * 19 + "0\n", "Row 62 has more cells"),
        ("a.csv", 'text,label\n"a,1\nb,0\n"c",1\n', "Line 2 opens a quotation mark"),
        ("a.csv", "text,label\nééé,1\n".encode() + b"\xff,0\n", "Line 3 is not valid utf-8"),
        ("a.xlsx", b"PK\x03\x04\x00\x00", "workbook"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": \n', "not valid JSON"),
        ("a.jsonl", '"a"\n', "Line 1 is not an object"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b\\ud83d", "label": 0}', "Row 2: Character 2 .* surrogate"),
        ("a.jsonl", "{}\n" + "[" * 100_000, "line 2 is nested too deeply"),
        ("a.jsonl", '{}\n{"text": ' + "9" * 5000 + "}", "line 2 has too long a number"),
        ("a.json", '[{"text": "a"}, 7]', "Row 2 is not an object"),
        ("a.json", '{"text": ["a", "b"], "label": [1]}', "'text' has 2, 'label' has 1"),
        ("a.csv.gz", gzip.compress(CSV.encode())[:-12], "cannot be unpacked"),
        ("a.csv.zst", PACKED["a.csv.zst"][:-12], "cannot be unpacked"),
        ("a.zip", PACKED["a.zip"][:-30], "cannot be unpacked"),
        ("a.zip", zipped({"train.csv": CSV, "test.csv": CSV}), "2 files .'train.csv', 'test.csv'"),
        ("a.xlsx", workbook(Rows=[("body", "stars"), ("a", 1)]), "no column 'text'. The columns are 'body', 'stars'"),
        ("a.parquet", CSV, "[Pp]arquet"),
        ("missing.csv", None, "No such file"),
        (".", None, "directory"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else str(value)[:30],  # Archives hold the time.
)
def test_mistakes_take_one_line(gpt2, name, content, message):
    with pytest.raises(ValueError, match=message) as caught:
        HFDataLoaders.from_file(name if content is None else save(content, name), gpt2, "classification")
    assert str(caught.value).startswith(name) and "\n" not in str(caught.value)
