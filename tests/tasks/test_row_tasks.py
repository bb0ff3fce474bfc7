"""Pairs against the tokenizers' own, and every way to give several labels or numbers."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from datasets import ClassLabel, Dataset, List
from encoders import FRAME, MOODS, TEXTS, bert_tokenizer, encoder_loaders, encoder_model
from fastai.data.all import CategoryBlock, ColReader, DataBlock
from texts import word_tokenizer

from blurr_mp.all import HFDataLoaders, HFTextBlock, hf_learner

TOKENIZER = bert_tokenizer()


def loaders(data, task="classification", tokenizer=TOKENIZER, **kwargs):
    load = HFDataLoaders.from_file if isinstance(data, str) else HFDataLoaders.from_dataset
    return load(data, tokenizer, task, **{"valid_pct": 0, "seed": 0, "device": "cpu"} | kwargs)


def labelled(labels):
    return pd.DataFrame({"text": "w5", "label": pd.Series(labels, dtype=object)})


def in_dataset(labels):
    return Dataset.from_dict({"text": ["w5"] * len(labels), "label": labels})


def targets(dls):
    return [target.tolist() for _, target in dls.train_ds]


def as_lists(inputs):
    return {name: tensor.tolist() for name, tensor in inputs.items()}


# Pairs

PAIRS = pd.DataFrame(
    [
        ("Why?", "Because the night is long and dark.", "a"),
        ("It is a very long way home.", "Yes.", "b"),
        ("A", "B", "a"),
    ],
    columns=["first", "second", "label"],
)


@pytest.mark.parametrize("name", ["google-bert/bert-base-cased", "FacebookAI/roberta-base"])
def test_pairs_are_the_tokenizers_own(name, capsys):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    splits = {"train": PAIRS, "validation": PAIRS}
    dls = loaders(splits, tokenizer=tokenizer, text_col=("first", "second"), max_length=10)
    assert "Truncated 4 of 6 rows to 10 tokens" in capsys.readouterr().out
    blocks = HFTextBlock(tokenizer, max_length=10), CategoryBlock
    getters = [lambda row: (row["first"], row["second"]), ColReader("label")]
    block = DataBlock(blocks, getters=getters, splitter=lambda _: ([0, 1, 2], [0, 1, 2]))
    from_block = block.dataloaders(PAIRS, device="cpu")
    assert tokenizer.backend_tokenizer.truncation is None

    expected = tokenizer(list(PAIRS["first"]), list(PAIRS.second), truncation=True, max_length=10, padding=True)
    items = list(zip(PAIRS["first"], PAIRS.second, strict=True))
    for loader in (
        dls.valid,
        from_block.valid,
        dls.test_dl(PAIRS),
        from_block.test_dl(PAIRS),
        from_block.test_dl(items),
    ):
        assert as_lists(loader.one_batch()[0]) == dict(expected)
        loader.show_batch()
        assert "A | B" in capsys.readouterr().out


def test_pairs_from_every_source_and_item():
    expected = as_lists(encoder_loaders("pairs").one_batch()[0])
    Path("rows.csv").write_bytes(
        b"\xef\xbb\xbf" + FRAME.rename(columns=str.upper).to_csv(lineterminator="\r\n").encode()
    )
    FRAME.to_json("rows.jsonl", orient="records", lines=True)
    for source in ("rows.csv", "rows.jsonl", Dataset.from_pandas(FRAME[["label", "second", "text"]])):
        assert as_lists(encoder_loaders("pairs", source).one_batch()[0]) == expected
    dls = HFDataLoaders.from_csv("rows.csv", TOKENIZER, "classification", ["text", "second"], device="cpu")

    items = [(("w5", "w6"), "pos"), ("w5", "w6", "pos"), {"SECOND": "w6", "TEXT": "w5", "LABEL": "pos"}]
    inputs, labels = dls.test_dl(items, with_labels=True).one_batch()
    assert inputs["input_ids"].tolist() == [[2, 5, 3, 6, 3]] * 3 and labels.tolist() == [2] * 3
    with pytest.raises(ValueError, match="pairs of texts"):
        dls.test_dl(["w5"])


def test_doubtful_pairs(capsys):
    dls = encoder_loaders("pairs", FRAME.assign(second=[None, " ", *TEXTS[2:]]), valid_pct=0)
    assert (
        len(dls.train_ds) == 22 and "Dropped 2 of 24 rows with an empty 'text' or 'second'" in capsys.readouterr().out
    )
    assert len(dls.test_dl([("", ""), ("w5", None)]).dataset) == 2
    with pytest.warns(UserWarning, match="nothing between the two texts"):
        loaders(FRAME, tokenizer=word_tokenizer(), text_col=("text", "second"))
    assert loaders(FRAME, text_col=("text",), label_col=["label"]).task == "classification"


# Several labels

FLAGS = [[float(mood in moods) for mood in MOODS] for moods in FRAME.moods]


def test_every_way_to_give_several_labels(capsys):
    indices = [[MOODS.index(mood) for mood in moods] for moods in FRAME.moods]
    named = Dataset.from_dict({"text": TEXTS, "label": indices}).cast_column("label", List(ClassLabel(names=MOODS)))
    columns = pd.DataFrame(FLAGS, columns=MOODS).astype({"odd": bool, "sad": int}).assign(text=TEXTS)
    FRAME.to_json("rows.jsonl", orient="records", lines=True)
    columns.to_csv("columns.csv")
    labelled(list(FRAME.moods)).to_csv("lists.csv")
    labelled(list(map(np.array, FRAME.moods))).to_csv("arrays.csv")
    recognised = [
        (FRAME, {"label_col": "moods"}),
        (named, {}),
        ("rows.jsonl", {"label_col": "moods"}),
        (labelled([moods[0] if len(moods) == 1 else set(moods) for moods in FRAME.moods]), {}),
        (labelled(list(FRAME.moods.map(" ".join))), {"label_delim": " "}),
        (columns, {"label_col": MOODS}),
        (Dataset.from_pandas(columns), {"label_col": MOODS}),
        ("columns.csv", {"label_col": MOODS}),
    ]
    for data, options in recognised:
        dls = loaders(data, **options)
        assert (dls.task, list(dls.vocab), targets(dls)) == ("multi_label", MOODS, FLAGS)
        assert "so the task is 'multi_label'" in capsys.readouterr().out
    for data in ("lists.csv", "arrays.csv", labelled(list(FRAME.moods.map("; ".join)))):
        dls = loaders(data, "multi_label")
        assert (list(dls.vocab), targets(dls)) == (MOODS, FLAGS)
    assert "Took ';' as the separator" in (out := capsys.readouterr().out) and "Kept 3 of 24 rows" in out
    for numbers in (indices, FLAGS, [str(np.array(flags)) for flags in FLAGS]):
        dls = loaders(labelled(numbers), "multi_label")
        assert (list(dls.vocab), targets(dls)) == (["0", "1", "2"], FLAGS)


def test_a_missing_label_is_not_an_empty_one():
    assert targets(loaders(labelled([["a"], None, [], ["b", "b"]]))) == [[1, 0], [0, 0], [0, 1]]
    dls = loaders(pd.DataFrame({"text": "w5", "a": [1, None], "b": [0, 1]}), label_col=["a", "b"])
    assert targets(dls) == [[1, 0]]
    assert dls.test_dl([("w5", [0, 1]), ("w5", 1, 1)], with_labels=True).one_batch()[1].tolist() == [[0, 1], [1, 1]]


# Numbers


def test_numbers(capsys):
    scores = [index / 8 - 2 for index in range(60)]
    Path("scores.csv").write_text(
        labelled(scores).astype({"label": float}).to_csv(sep=";", decimal=",", float_format="%.4f")
    )
    for data in (labelled(scores), Dataset.from_dict({"text": ["w5"] * 61, "label": [*scores, np.nan]}), "scores.csv"):
        dls = loaders(data)
        assert (dls.task, dls.c, targets(dls)) == ("regression", 1, [[score] for score in scores])
        assert "so the task is 'regression'" in capsys.readouterr().out
    several = [[0.5, 1], [2, -3]]
    for dls in (loaders(labelled(several)), loaders(pd.DataFrame(several).assign(text="w5"), label_col=[0, 1])):
        assert (dls.task, dls.c, targets(dls)) == ("regression", 2, several)
    assert targets(loaders(labelled([1, 5, 5]), "regression")) == [[1], [5], [5]]


@pytest.mark.parametrize(
    ("labels", "advice"), [([1.5, 2.0, 1.5], "regression"), (["['a']", "['a', 'b']"], "multi_label")]
)
def test_labels_that_can_be_classes_stay_classes(labels, advice, capsys):
    dls = loaders(labelled(labels))
    assert (dls.task, dls.c) == ("classification", 2) and f"use the task '{advice}'" in capsys.readouterr().out


@pytest.mark.parametrize(("kind", "item"), [("multi_label", "w5"), ("pairs", ["w5", "w6"])])
def test_predict_tells_of_the_inputs_that_it_leaves_out(kind, item, recwarn):
    learn = hf_learner(encoder_loaders(kind), encoder_model(kind))
    learn.predict(item)
    assert not any("first of these" in str(warning.message) for warning in recwarn)
    with pytest.warns(UserWarning, match="only the first of these 3"):
        learn.predict([item] * 3)


def test_a_missing_flag_drops_only_its_row():
    assert targets(loaders(labelled([[0, None, 0], [1, 1, 0], [0, 1, 0]]), "multi_label")) == [[1, 1, 0], [0, 1, 0]]


def test_flags_in_tensors():
    assert targets(loaders(labelled(list(torch.eye(3))))) == torch.eye(3).tolist()


@pytest.mark.parametrize("kind", [tuple, set, lambda names: list(np.array(names, dtype=str))])
def test_labels_as_pandas_writes_them(kind):
    labelled([kind(names) for names in (["a, b", "c (d)"], ["c (d)"], [])]).to_csv("rows.csv")
    dls = loaders("rows.csv", "multi_label")
    assert (dls.vocab, targets(dls)) == (["a, b", "c (d)"], [[1, 1], [0, 1], [0, 0]])


@pytest.mark.parametrize("dtype", [int, float, bool])
def test_numpys_flags_as_pandas_writes_them(dtype):
    labelled([list(row) for row in np.eye(3, dtype=dtype)]).to_csv("rows.csv")
    assert targets(loaders("rows.csv", "multi_label")) == np.eye(3).tolist()


def test_a_column_of_classes_for_the_other_tasks(capsys):
    stars = in_dataset([1, 0, -1]).cast_column("label", ClassLabel(names=["1 star", "2 stars"]))
    assert targets(loaders(stars, "regression")) == [[1], [0]]
    assert "learns their numbers, from 0" in capsys.readouterr().out
    assert loaders(stars.take(2), "multi_label").vocab == ["1 star", "2 stars"]


CHAT = [{"Role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("data", "task", "options", "message"),
    [
        (labelled([1, "high"]), "regression", {}, "Row 2: The label 'high' is not a number"),
        (labelled([1, "inf"]), "regression", {}, "Row 2: The label 'inf' is not a number"),
        (labelled([1, "1,234"]), "regression", {}, "Row 2: .* may mean 1234 or 1.234"),
        (labelled([1, 1e60]), "regression", {}, "Row 2: .* too large"),
        (labelled([[1], [1, 2], [3, 4]]), "regression", {}, "Row 1: It has 1 numbers, and each row needs 2"),
        (labelled(range(99)), "classification", {}, "for numbers 'regression'"),
        (FRAME.assign(a=1, b=[0, 3] * 12), "classification", {"label_col": ["a", "b"]}, "Row 2: .*'3'.*'regression'"),
        (labelled([["a"], [["b"]]]), "classification", {}, "Row 2: Expected one text or label"),
        (labelled([["a"], ["a"]]), "multi_label", {}, "two different labels"),
        (labelled(["a", "b"]), "multi_label", {"label_delim": ""}, "label_delim is ''"),
        (labelled([CHAT, CHAT]), "classification", {}, "Row 1: .*'chat'"),
        (Dataset.from_dict({"text": ["w5"], "label": [CHAT]}), "multi_label", {}, "Row 1: .*'chat'"),
        (pd.DataFrame({"text": [CHAT], "label": "a"}), "seq2seq", {}, "Row 1: .*'chat'"),
        (FRAME.assign(second=["w5", ["w6"]] * 12), "classification", {"text_col": ("text", "second")}, "Row 2: "),
        (FRAME, "classification", {"text_col": ("text", "second", "moods")}, "one column, or two"),
        (FRAME, "classification", {"text_col": ("text", "text")}, "'text' is given twice"),
        (FRAME, "classification", {"text_col": ("text", "second"), "max_length": 4}, "at least 5 tokens"),
        (FRAME, "seq2seq", {"label_col": ["label", "second"]}, "'seq2seq' takes one column"),
        (FRAME, "regression", {"label_col": []}, "list of columns is empty"),
        (FRAME, "classification", {"chat_template": "chatml"}, "'chat_template' is no .* which has 'label_delim'\\."),
        (FRAME, "classification", {"classes": ["pos", "neg", "odd"]}, "'classes' is no argument"),
        (FRAME, "regression", {"label_delim": ";"}, "'regression', which has none"),
        (FRAME, "masked_lm", {"batch_size": 2}, "'batch_size' .* which has 'mask_pct'\\."),
        (in_dataset([None, {"a": 1}]), "classification", {}, "^Row 2: Expected one text or label"),
        (in_dataset([None, {"a": 1}]), "multi_label", {}, "^Row 2: Expected one text or label"),
        (
            {"train": in_dataset(["a", "b"]), "validation": in_dataset([None, b"a"])},
            "classification",
            {},
            "^In the validation split: Row 2: ",
        ),
        (labelled([[0, 1, 0], [1, 1, 0], [0, 1]]), "multi_label", {}, "Row 3: It has 2 labels, and needs a 0 or 1"),
        (labelled([[0, 1, 0], [0, 2, 0], [1, 1, 0]]), "multi_label", {}, "Row 2: It has the label '2'"),
        (labelled([[0, 0.5, 0], [1, 1, 0]]), "multi_label", {}, "Row 1: .*'0.5'.*'regression'"),
    ],
)
def test_refusals(data, task, options, message):
    with pytest.raises(ValueError, match=message):
        loaders(data, task, **options)
