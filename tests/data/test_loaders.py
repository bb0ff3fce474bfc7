"""Batches against the tokenizer's own output."""

import copy
import pickle
import random

import pandas as pd
import pyarrow as pa
import pytest
import torch
from datasets import ClassLabel, Dataset, DatasetDict, load_from_disk
from hypothesis import given
from hypothesis import strategies as st

from blurr_mp.all import HFDataLoaders
from blurr_mp.data.batches import grouped_order
from blurr_mp.data.tokens import MAX_TEXT_CHARS, Encoder

TEXTS = [f"Row {i}{' and on' * (i * 5 % 9)}" for i in range(20)]
DF = pd.DataFrame({"text": TEXTS, "label": ["no", "yes please"] * 10})


def make(data, tokenizer, task="classification", **kwargs):
    return HFDataLoaders.from_dataset(data, tokenizer, task, **{"device": "cpu", "seed": 0, **kwargs})


def test_causal_rows_end_in_a_real_eos_and_pad_right(gpt2):
    tokenizer = copy.deepcopy(gpt2)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    dls = make(DF, tokenizer, "causal_lm")
    inputs, targets = dls.test_dl(TEXTS[:3], with_labels=True).one_batch()
    expected = tokenizer([t + tokenizer.eos_token for t in TEXTS[:3]], padding=True, padding_side="right")
    assert {k: v.tolist() for k, v in inputs.items()} == dict(expected)
    assert torch.equal(targets, inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100))
    assert type(targets) is torch.Tensor
    assert dls.train.longest == (max(x["input_ids"].shape[1] for x, _ in dls.train),) * 2
    ((prompt,),) = dls.test_dl(["Row"])
    assert prompt["input_ids"].tolist() == [gpt2("Row").input_ids]


def test_seq2seq(t5):
    dls = pickle.loads(pickle.dumps(make(DF, t5, "seq2seq").new_empty()))
    dl = dls.test_dl(list(DF.itertuples(index=False))[:2], with_labels=True)
    inputs, targets = dl.one_batch()
    assert inputs["input_ids"].tolist() == t5(TEXTS[:2], padding=True).input_ids
    no, yes = t5(["no", "yes please"]).input_ids
    assert targets.tolist() == [[*no, -100], yes]
    assert dl.longest == (inputs["input_ids"].shape[1], 3)
    assert dls.decode_batch((inputs, targets))[1] == (TEXTS[1], "yes please")


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_equals_the_tokenizers(gpt2, t5, side):
    for tokenizer in map(copy.deepcopy, (gpt2, t5)):
        tokenizer.truncation_side = side
        assert Encoder(tokenizer, 5).encode(TEXTS)[0] == tokenizer(TEXTS, truncation=True, max_length=5).input_ids


@pytest.mark.parametrize("width", [2, 7, 1000])
def test_packing_keeps_every_token_in_its_split(gpt2, width):
    packed, plain = make(DF, gpt2, "causal_lm", pack=True, max_length=width), make(DF, gpt2, "causal_lm")
    for packed_dl, plain_dl in zip(packed.loaders, plain.loaders, strict=True):
        stream = [i for ids, _ in plain_dl.dataset for i in ids.tolist()]
        expected = [stream[at : at + width] for at in range(0, len(stream) - 1, width)]
        assert [ids.tolist() for ids, _ in packed_dl.dataset] == expected
        assert packed_dl.longest == (len(expected[0]),) * 2


@given(st.lists(st.integers(1, 99), max_size=200), st.integers(1, 9), st.integers())
def test_grouping_is_a_permutation(sizes, bs, seed):
    assert sorted(grouped_order(sizes, bs, random.Random(seed))) == list(range(len(sizes)))


def test_grouping_saves_padding():
    sizes = random.Random(0).choices(range(1, 200), k=2000)
    order = grouped_order(sizes, 8, random.Random(0))
    widths = [max(sizes[i] for i in order[at : at + 8]) for at in range(0, 2000, 8)]
    assert 8 * sum(widths) < 1.05 * sum(sizes) and widths[0] == max(sizes)


def test_lost_rows_are_reported(gpt2, capsys):
    df = pd.DataFrame({"text": ["a", None, " ", "b c d e", "f", 12], "label": [10, 2, 2, -1, None, 2]})
    dls = make(df, gpt2, max_length=3, valid_pct=0)
    out = capsys.readouterr().out
    assert "Dropped 3 of 6 rows" in out and "Truncated 1 of 3 rows to 3 tokens" in out
    assert list(dls.vocab) == ["-1", "2", "10"] and dls.c == 3 and list(dls.valid) == []
    assert [dls.train_ds.decode(sample) for sample in dls.train_ds] == [("a", "10"), ("b c d", "-1"), ("12", "2")]


def test_tiny_data_gives_batches(gpt2):
    dls = make(DF[:2], gpt2)
    assert [len(y) for dl in dls.loaders for _, y in dl] == [1, 1]


def test_ranks_agree_and_only_the_first_speaks(gpt2, monkeypatch, capsys):
    def run(rank):
        monkeypatch.setenv("RANK", str(rank))
        dls = make(DF, gpt2, seed=None, max_length=9)
        return list(dls.valid.items.text), dls.train.get_idxs(), capsys.readouterr()

    assert run(0)[:2] != run(0)[:2]
    monkeypatch.setenv("WORLD_SIZE", "2")
    other, first = run(1), run(0)
    assert first[:2] == other[:2] and tuple(other[2]) == ("", "")
    assert "Truncated" in first[2].out and "Tokenizing" in first[2].err


def test_dataset_dict_keeps_splits_and_class_names(gpt2):
    data = Dataset.from_dict({"text": TEXTS, "label": [0, 1] * 9 + [1, -1]})
    data = data.cast_column("label", ClassLabel(names=["z", "a", "unused"])).with_format("torch")
    dls = make(DatasetDict(train=data.select(range(9, 20)), validation=data.select([3, 0])), gpt2)
    assert list(dls.vocab) == ["z", "a", "unused"] and len(dls.train_ds) == 10
    expected = [(TEXTS[3], "a"), (TEXTS[0], "z")]
    for items in dls.valid.items, expected:
        assert list(dls.decode_batch(dls.test_dl(items, with_labels=True).one_batch())) == expected
    withheld = make(DatasetDict(train=data, test=data.select([19])), gpt2)
    assert len(withheld.valid_ds) == 3


def test_dataset_on_disk_stays_there_and_is_tokenized_once(gpt2, capsys):
    Dataset.from_dict({"text": [" word" * 200] * 1000}).save_to_disk("corpus")
    before = pa.total_allocated_bytes()
    dls = make(load_from_disk("corpus"), gpt2, "causal_lm")
    assert pa.total_allocated_bytes() - before < dls.train_ds.table.nbytes / 10
    assert "Tokenizing" in capsys.readouterr().err
    make(load_from_disk("corpus"), gpt2, "causal_lm")
    assert "Tokenizing" not in capsys.readouterr().err
    assert make(load_from_disk("corpus"), gpt2, "causal_lm", max_length=9).train.longest == (9, 9)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (DF, {"task": "lm"}, "choose one of 'classification'"),
        (DF, {"text_col": "body"}, "no column 'body'. The columns are 'text', 'label'"),
        (DF, {"text_col": 1}, "both column 'label'"),
        (DF, {"bs": 0}, "bs is 0"),
        (DF, {"valid_pct": 20}, "valid_pct is 20"),
        (DF, {"max_length": 0}, "max_length is 0"),
        (DF, {"pack": True}, "Only the task 'causal_lm'"),
        (DF[:0], {}, "no rows"),
        (TEXTS, {}, "got a list"),
        ({"dev": DF}, {}, "no split 'train', only 'dev'"),
        (DF.assign(text=""), {}, "every row has an empty"),
        (DF.assign(label="a"), {}, "two different labels; found 'a'"),
        (DF.assign(text=[["a", "b"]] * 20), {}, "Row 1: Expected one text"),
        (pd.DataFrame({"text": "a", "label": range(99)}), {}, "99 different labels in 99 rows"),
        (DF[:2].assign(text=["a", "b" * (MAX_TEXT_CHARS + 1)]), {}, "Row 2 .* the limit is 1,000,000"),
    ],
)
def test_refusals(gpt2, data, options, message):
    with pytest.raises(ValueError, match=message):
        make(data, gpt2, **options)


def test_test_rows_are_never_dropped(gpt2):
    dls = make(DF, gpt2)
    assert [len(dls.test_dl(items).dataset) for items in ([], "one", ["", None, "a"], DF.text, DF)] == [0, 1, 3, 20, 20]
    with pytest.raises(ValueError, match="'maybe' is not among the classes 'no', 'yes please'"):
        dls.test_dl([("a", "maybe")], with_labels=True)
    with pytest.raises(ValueError, match="Row 1 has no label"):
        dls.test_dl([("a", None)], with_labels=True)
