"""A file as people save it gives the rows of a clean one, or one line that names the cause."""

import csv
import io
from pathlib import Path

import pandas as pd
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


@pytest.mark.parametrize("texts", [["one", "two"], [f"Act {i}\n  Exit." for i in range(10)]])
def test_plain_text_is_packed_by_line_or_paragraph(gpt2, texts):
    name = save("\n\n".join(texts).replace("\n", "\r\n"), "play.txt")
    ((ids, _),) = HFDataLoaders.from_file(name, gpt2, "causal_lm", valid_pct=0).train_ds
    assert gpt2.decode(ids.tolist()) == "".join(text + gpt2.eos_token for text in texts)


@pytest.mark.parametrize(
    ("labels", "message"), [(["pos", "Pos", "neg"], "differ only in letter case"), (["0", "1", "#N/A"], "not '#N/A'")]
)
def test_doubtful_labels_are_reported(gpt2, capsys, labels, message):
    load(DF[:3].assign(label=labels).to_csv(index=False), gpt2)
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
        ("a.parquet", CSV, "[Pp]arquet"),
        ("missing.csv", None, "No such file"),
        (".", None, "directory"),
    ],
)
def test_mistakes_take_one_line(gpt2, name, content, message):
    with pytest.raises(ValueError, match=message) as caught:
        HFDataLoaders.from_file(name if content is None else save(content, name), gpt2, "classification")
    assert str(caught.value).startswith(name) and "\n" not in str(caught.value)
