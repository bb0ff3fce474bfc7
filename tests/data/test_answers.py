"""Answers in every layout, their offsets, their windows and their files."""

import gzip
import json
from pathlib import Path

import pandas as pd
import pytest
import transformers as hf
from datasets import Dataset
from questions import FRAME, TASK, WINDOWS, own_windows, pieces_tokenizer

from blurr_mp.all import HFDataLoaders
from blurr_mp.data.answers import Answer, find_answer, read_answers
from blurr_mp.tasks.registry import task_class


def loaders(data, tokenizer=None, **kwargs):
    options = {"valid_pct": 0, "seed": 0, "device": "cpu"} | WINDOWS | kwargs
    load = HFDataLoaders.from_file if isinstance(data, str) else HFDataLoaders.from_dataset
    return load(data, tokenizer or pieces_tokenizer(), TASK, **options)


def samples(dls):
    return [(ids.tolist(), target.tolist()) for ids, target in dls.train_ds]


def frame(*answers, context="saw oslo too, left oslo"):
    return pd.DataFrame({"question": "where?", "context": context, "answers": list(answers)})


# Windows


@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-cased", "FacebookAI/roberta-base", "distilbert/distilgpt2", "google-t5/t5-small"]
)
def test_windows_and_targets_equal_the_tokenizers_own(name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    context = "Zoé Quixley-Brandt left  New York (in 1984) for Oslo, and didn't ever come back to New York."
    for text in ("Zoé", "New York", "1984", "Oslo"):
        start, end = context.rindex(text), context.rindex(text) + len(text)
        dls = loaders(frame({"text": [text], "answer_start": [start]}, context=context), tokenizer)
        expected = own_windows(tokenizer, "where?", context)
        inputs, targets = dls.train_ds.collate(list(dls.train_ds))
        assert len(targets) == len(expected.input_ids) > 2
        assert inputs.keys() == set(tokenizer.model_input_names)
        for window, target in enumerate(targets.tolist()):
            for key, rows in inputs.items():
                assert rows[window][inputs["attention_mask"][window] == 1].tolist() == expected[key][window]
            first, last = (expected.char_to_token(window, at, sequence_index=1) for at in (start, end - 1))
            assert target == [0, 0] if None in (first, last) else target[1] == last and target[0] <= first
        assert text in {dls.valid_ds.decode(sample)[1] for sample in dls.train_ds}


def test_windows_stay_on_one_side():
    dls = loaders(FRAME, valid_pct=0.5)
    train, valid = dls.train_ds.items.index, dls.valid_ds.items.index
    assert set(train).isdisjoint(valid) and len(set(valid)) == 6 and len(train) + len(valid) > len(FRAME)


def test_a_long_question_is_cut_and_counted(capsys):
    dls = loaders(frame("left", context="saw " * 20 + "left").assign(question="who " * 30))
    assert "Truncated 1 of 1 rows" in capsys.readouterr().out
    assert dls.train.longest[0] == 16 and dls.train_ds.decode(dls.train_ds[len(dls.train_ds) - 1])[1] == "left"


def test_a_long_answer(capsys):
    data = frame("saw " * 40, context="too " + "saw " * 40)
    assert loaders(data, max_length=60).row_format.max_answer_length == 40
    assert loaders(data).train_ds.n_questions == 1
    assert "In 1 of 1 rows, no window holds the whole answer" in capsys.readouterr().out


# Offsets


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (Answer("cat", 4), (4, 7, False, False)),
        (Answer(" cat ", 32), (33, 36, False, False)),
        (Answer("cat", 31), (33, 36, True, False)),
        (Answer("cat", 999), (33, 36, True, False)),
        (Answer("cat", -1), (20, 23, True, True)),
        (Answer("cat"), (20, 23, False, True)),
        (Answer("HAD  a cafe\u0301"), (37, 47, True, False)),
        (Answer("c.t", 4), None),
    ],
)
def test_finding_an_answer(answer, expected):
    assert find_answer(answer, "The cathedral had a cat, and the cat had\na café.") == expected


def test_what_is_mended_and_dropped_is_counted(capsys):
    right, wrong, absent = ({"text": text, "answer_start": at} for text, at in [("oslo", 19), ("oslo", 17), ("an", 3)])
    dls = loaders(frame([right], [wrong], [absent], [absent], [absent, wrong], None, "oslo", []))
    out = capsys.readouterr().out
    assert "Corrected 2 of 8 rows" in out and "Dropped 2 of 8 rows whose answer is not in the context" in out
    assert "In 1 of 8 rows, one answer is not" in out and "In 1 of 8 rows, the answer has no offset" in out
    assert "Dropped 1 of 8 rows with an empty" in out and "write []" in out
    assert [target for _, target in samples(dls)] == [[10, 11]] * 3 + [[5, 6], [0, 0]]
    assert dls.row_format.allow_no_answer and not loaders(frame("oslo")).row_format.allow_no_answer


def test_offsets_in_a_column_of_their_own(capsys):
    flat = frame("oslo", "too", "[]").rename(columns={"answers": "Answer_Text"}).assign(answer_start=[19, None, None])
    flat.to_csv("flat.csv")
    flat.to_json("flat.jsonl", orient="records", lines=True)
    for source in (flat, Dataset.from_pandas(flat), "flat.csv", "flat.jsonl"):
        assert [target for _, target in samples(loaders(source))] == [[10, 11], [7, 7], [0, 0]]
    assert capsys.readouterr().out == "" and flat.Answer_Text[0] == "oslo"


@pytest.mark.parametrize("text", ["[1]", '["sic"', "{a}", "1984"])
def test_a_plain_answer_that_looks_like_json(text):
    assert read_answers(text, f"It says {text}.") == [Answer(text)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answers": '[{"text": "oslo"'}, "not valid JSON"),
        ({"answers": {"text": ["oslo"], "answer_start": [1, 2]}}, "1 texts and 2 starts"),
        ({"answers": {"answer": "oslo"}}, "no 'text', only 'answer'"),
        ({"answers": [{"text": "oslo", "answer_start": "first"}]}, "'first' is not a number"),
        ({"context": ["saw", "oslo"]}, "context is a list"),
    ],
)
def test_a_bad_row_is_named(change, message):
    good = frame("oslo").iloc[0].to_dict()
    with pytest.raises(ValueError, match=f"Row 3: .*{message}"):
        loaders(pd.DataFrame([good, good, good | change]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 12}, "stride is 12.*try 4"),
        ({"stride": -1}, "at least 0"),
        ({"max_length": 4}, "at least 5"),
        ({"text_col": ("context", "Context")}, "given twice"),
        ({"tokenizer": hf.ByT5Tokenizer()}, "ByT5Tokenizer cannot tell where"),
        ({"text_col": ("a", "b", "c")}, "give two columns"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        loaders(FRAME, **options)


# Sources


def as_objects(answers):
    return [dict(zip(answers, values, strict=True)) for values in zip(*answers.values(), strict=True)]


def articles():
    paragraphs = [
        {"context": context, "qas": [{"question": question, "answers": as_objects(answers)}]}
        for question, context, answers in FRAME.to_numpy()
    ]
    paragraphs[2]["qas"][0] |= {"is_impossible": True, "answers": [{"text": "too", "answer_start": 0}]}
    return [{"title": "A", "paragraphs": paragraphs[:5]}, {"title": "B", "paragraphs": paragraphs[5:]}]


def test_every_source_gives_the_same_samples(capsys):
    expected, dataset = samples(loaders(FRAME)), Dataset.from_pandas(FRAME)
    squad = json.dumps({"version": "v2.0", "data": articles()}, indent=1)
    files = {
        "squad.json": squad,
        "windows.json": "\ufeff" + squad.replace("\n", "\r\n\r\n"),
        "capitals.json": squad.upper().replace("TRUE", "true"),
        "articles.jsonl": "\n\n".join(map(json.dumps, articles())),
        "rows.jsonl": FRAME.to_json(orient="records", lines=True),
        "json.csv": FRAME.assign(answers=FRAME.answers.map(json.dumps)).to_csv(),
        "python.tsv": FRAME.rename(columns=str.title).to_csv(sep="\t"),
        "arrays.csv": dataset.to_pandas().to_csv(),
    }
    for name, text in files.items():
        Path(name).write_bytes(text.encode())
    Path("squad.json.gz").write_bytes(gzip.compress(squad.encode()))
    dataset.to_parquet("rows.parquet")
    plain = FRAME.assign(answers=[answers["text"][0] if answers["text"] else [] for answers in FRAME.answers])
    tables = [dataset, dataset.to_pandas(), FRAME.assign(answers=FRAME.answers.map(as_objects)), plain]
    for source in [*files, "squad.json.gz", "rows.parquet", pd.read_json("squad.json"), *tables]:
        assert samples(loaders(source)) == expected, source
    renamed = FRAME.set_axis(["q", "c", "a"], axis=1)
    assert samples(loaders(renamed, text_col=("q", "c"), label_col="a")) == expected
    assert capsys.readouterr().out == ""


def test_a_broken_squad_file_is_named_by_its_place():
    data = articles()
    del data[1]["paragraphs"][2]["qas"]
    Path("squad.json").write_text(json.dumps({"data": data}))
    with pytest.raises(ValueError, match=r"squad\.json: Entry 2, item 3 of 'paragraphs', has no .* only 'context'"):
        loaders("squad.json")


def test_recognising_the_columns():
    recognises = task_class(TASK).recognises
    assert recognises(["id", "Question", "Context", "Answers"]) and recognises(["title", "paragraphs"])
    assert not recognises(["question", "answers"]) and not recognises(["data", "label"])
