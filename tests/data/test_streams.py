"""Streams against the same rows as a table, and against plain PyTorch."""

import gc
import pickle
import random
import weakref
from collections import Counter
from itertools import chain, count, cycle, islice
from pathlib import Path

import chats
import encoders
import pandas as pd
import pyarrow as pa
import pytest
import questions
import tagging
import texts
import torch
from datasets import ClassLabel, Dataset, IterableDataset, IterableDatasetDict, interleave_datasets, load_dataset
from fastai.data.load import DataLoader
from fastai.learner import load_learner
from fastai.optimizer import SGD
from hypothesis import example, given, settings
from hypothesis import strategies as st
from oracle import Record, assert_same, learner, own_loss, plain_run, weights
from streams import Rows, as_lists, numbered_row, numbered_rows, numbers_in, stream_loaders, through_a_file
from zoo import tiny

from blurr_mp.all import LMLoss, ModelParallelCallback
from blurr_mp.data.datasets_internals import has_exact_state
from blurr_mp.data.stream_batches import keeping_position
from blurr_mp.data.tokens import Encoder

CONVERSATIONS = pd.DataFrame({"messages": chats.CHATS})
TASKS = {
    "causal_lm": ("causal_lm", texts.FRAME, texts.word_tokenizer, {"max_length": 8}),
    "seq2seq": ("seq2seq", texts.FRAME, texts.word_tokenizer, {"label_col": "target"}),
    "classification": ("classification", texts.FRAME, texts.word_tokenizer, {}),
    "chat": ("chat", CONVERSATIONS, chats.chat_tokenizer, {"max_length": 80}),
    "preference": ("preference", chats.PAIRS, chats.chat_tokenizer, {"max_length": 40}),
    "tagging": (tagging.TASK, tagging.FRAME, tagging.pieces_tokenizer, {}),
    "questions": (questions.TASK, questions.FRAME, tagging.pieces_tokenizer, questions.WINDOWS),
    **{
        kind: (task, encoders.FRAME, encoders.bert_tokenizer, options | {"max_length": 9})
        for kind, (task, options, _) in encoders.KINDS.items()
    },
}


def samples_in(batches, kind=None):
    """Each row's tokens and targets, without padding."""
    for inputs, targets in batches:
        for ids, mask, target in zip(inputs["input_ids"], inputs["attention_mask"], targets, strict=True):
            if kind == "masked_lm":
                ids = target = torch.where(target == -100, ids, target)[mask == 1]
                yield tuple(ids.tolist())
            else:
                places = (target.reshape(-1) != -100).nonzero()[:, 0]
                yield str((ids[mask == 1].tolist(), places.tolist(), target.reshape(-1)[places].tolist()))


@pytest.mark.thinned
@pytest.mark.parametrize("kind", TASKS)
@pytest.mark.parametrize("has_features", [False, True])
def test_a_round_has_the_samples_of_the_table(kind, has_features):
    task, frame, make_tokenizer, options = TASKS[kind]
    rows = frame.to_dict("records")
    options = {"tokenizer": make_tokenizer(), "valid_pct": 0, "pool": 9} | options
    table = stream_loaders(frame, task, **options, max_steps=None)
    stream = Dataset.from_list(rows).to_iterable_dataset() if has_features else Rows(rows)
    dls = stream_loaders(stream, task, **options, bs=1, max_steps=len(table.train_ds))
    assert Counter(samples_in(dls.train, kind)) == Counter(samples_in(table.train, kind))

    before, after = (stream_loaders(stream, task, **options, max_steps=8).train for _ in range(2))
    list(islice(epoch := iter(before), 4))
    after.load_state_dict(through_a_file(before.state_dict()))
    assert as_lists(after) == as_lists(epoch)


def test_epochs_go_on_in_the_stream_and_group_by_length():
    dls = stream_loaders(Rows(), pool=40, bs=4, max_steps=15)
    first, second = list(dls.train), list(dls.train)
    assert len(dls.train) == len(first) == 15
    assert sorted(numbers_in(dls.valid)) == list(range(8))
    assert sorted(numbers_in(first + second)) == list(range(8, 128))
    lengths = torch.tensor([len(numbered_row(number)["text"].split()) for number in range(8, 128)]).view(-1, 4)
    padding_in_order = (lengths.amax(1, keepdim=True) - lengths).sum()
    assert sum((inputs["attention_mask"] == 0).sum() for inputs, _ in first + second) < 0.75 * padding_in_order


class Reshuffled(Rows):
    def __iter__(self):
        self.n_read += 1
        return iter(random.Random(self.n_read).sample(self.rows, len(self.rows)))


@pytest.mark.parametrize("kind", [Rows, Reshuffled])
def test_a_stream_starts_again_and_never_trains_on_held_out_rows(kind):
    dls = stream_loaders(kind(numbered_rows(35)), max_steps=31)
    held_out = set(numbers_in(dls.valid))
    assert len(held_out) == 4
    assert Counter(numbers_in(dls.train)) == dict.fromkeys(set(range(35)) - held_out, 3)


def test_a_stream_that_cannot_be_returned_to_is_told_of():
    dl = stream_loaders(Reshuffled(numbered_rows(99)), max_steps=25).train
    with keeping_position(dl):
        list(dl)
    with pytest.warns(UserWarning, match="begins with other rows"):
        list(dl)


def test_a_loader_can_be_pickled_and_given_another_batch_size():
    dl = stream_loaders(Rows(), max_steps=10).train
    dl.bs = 4
    assert sorted(numbers_in(dl)) == list(range(4, 44))
    assert as_lists(pickle.loads(pickle.dumps(dl))) == as_lists(dl)


def test_an_endless_stream_of_few_rows_trains():
    stream = IterableDataset.from_generator(lambda: cycle(numbered_rows(2)))
    assert set(numbers_in(stream_loaders(stream).train)) == {0, 1}


def test_joined_texts_lose_no_token_between_pools():
    dls = stream_loaders(Rows(), pack=True, valid_pct=0, pool=3, max_steps=12)
    tokenizer = dls.hf_tokenizer
    joined = [token for row in numbered_rows(99) for token in [*tokenizer(row["text"]).input_ids, 2]]
    rows = [row for _, targets in dls.train for row in targets.tolist()]
    assert sorted(rows) == sorted(joined[start : start + 12] for start in range(0, 36 * 12, 12))


def test_whole_rows_are_packed_once_each():
    dls = stream_loaders(Rows(), pack="whole", valid_pct=0, max_length=24, max_steps=12)
    batches = list(dls.train)
    rows = [ids for batch in batches for ids in chats.unpacked(batch)[0]["input_ids"].tolist() if ids[0]]
    numbers = [(ids[0] - 4) * 90 + ids[1] - 4 for ids in rows]
    assert len(set(numbers)) == len(numbers) > 100 and set(range(80)) <= set(numbers)
    for number, ids in zip(numbers, rows, strict=True):
        assert list(filter(None, ids)) == [*dls.hf_tokenizer(numbered_row(number)["text"]).input_ids, 2]
    assert all(len(targets) == 3 and targets.shape[1] <= 24 for _, targets in batches)


def test_masks_are_fresh_in_each_round_and_fixed_for_validation():
    rows = [{"text": encoders.TEXTS[2]}] * 2
    dls = stream_loaders(Rows(rows), "masked_lm", encoders.bert_tokenizer(), bs=1, max_length=20, mask_pct=0.5)
    assert len(set(map(str, as_lists(dls.train)))) == 5
    assert as_lists(dls.valid) == as_lists(dls.valid)


def test_a_validation_split_is_bounded_and_classes_come_from_the_features():
    names = ["rare", "b", "a"]
    stream = IterableDataset.from_generator(lambda: (numbered_row(row) | {"label": 1 + row % 2} for row in count()))
    features = Dataset.from_list([next(iter(stream))]).cast_column("label", ClassLabel(names=names)).features
    stream = stream.cast(features)
    dls = stream_loaders(IterableDatasetDict(train=stream, validation=stream.skip(500)), "classification", bs=4)
    assert list(dls.vocab) == names
    assert sorted(numbers_in(dls.valid)) == list(range(500, 520))
    assert sorted(numbers_in(dls.train)) == list(range(20))


def test_later_losses_are_reported_once(capsys):
    rows = ({"text": " "} if number > 30 and number % 7 == 0 else numbered_row(number) for number in count())
    list(stream_loaders(Rows(rows), max_steps=30).train)
    (line,) = capsys.readouterr().out.splitlines()
    assert "rows 25 to 44 of the stream" in line and "Dropped 2 of 20 rows" in line


LABELLED = [row | {"label": "ab"[number % 2]} for number, row in enumerate(numbered_rows(30))]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (lambda: None, {"max_steps": None}, "Give max_steps"),
        (lambda: None, {"max_steps": 0}, "max_steps is 0"),
        (lambda: None, {"num_workers": 2}, "Leave num_workers out"),
        (list, {}, "gave no rows"),
        (lambda: ["w5"], {}, "gave a str"),
        (lambda: iter(numbered_rows(9)), {}, "can be read only once"),
        (lambda: [{"text": ""}] * 9, {}, "every row has an empty 'text'"),
        (lambda: chain(numbered_rows(4), cycle([{"text": ""}])), {"pool": 2}, "no usable row for a long time"),
        (
            lambda: [*LABELLED, {"text": "w5", "label": "c"}],
            {"task": "classification", "max_steps": 20},
            "Row 31 of the stream: The label 'c' is not among .* ClassLabel",
        ),
    ],
)
def test_refusals(rows, options, message, monkeypatch):
    monkeypatch.setattr("blurr_mp.data.pools._MOST_EMPTY_CHUNKS", 5)
    with pytest.raises(ValueError, match=message):
        list(stream_loaders(Rows(rows()), **options).train)


def test_rows_need_a_limit():
    tokenizer = texts.word_tokenizer()
    tokenizer.model_max_length = 10**30
    with pytest.raises(ValueError, match="Give max_length"):
        stream_loaders(Rows(), tokenizer=tokenizer, max_length=None)


class Text(str):
    """A text that can be watched by a weak reference."""


def test_memory_does_not_grow():
    alive = weakref.WeakSet()

    def rows():
        for row in Rows():
            alive.add(text := Text(row["text"]))
            yield {"text": text}

    stream = Rows(rows())
    held = []
    for step, _ in enumerate(stream_loaders(stream, bs=5, max_steps=160).train, start=1):
        assert stream.n_read <= 4 + 5 * step + 20
        if step % 40 == 0:
            gc.collect()
            held.append((len(alive), pa.total_allocated_bytes()))
    assert all(n_rows <= 20 and n_bytes <= held[0][1] + 1000 for n_rows, n_bytes in held)


# Resuming


def _doubled(batch):
    return {"text": batch["text"] + batch["text"][:1]}


TABLE = Dataset.from_list(numbered_rows(47))
SOURCES = {
    "torch": lambda: Rows(numbered_rows(47)),
    "endless": lambda: IterableDataset.from_generator(lambda: map(numbered_row, count())),
    "shards": lambda: TABLE.to_iterable_dataset(3).map(dict).filter(lambda row: len(row["text"]) > 7),
    "shuffled": lambda: TABLE.to_iterable_dataset(3).shuffle(seed=1, buffer_size=9),
    "batched": lambda: TABLE.to_iterable_dataset().map(_doubled, batched=True, batch_size=7),
}
TOKENIZER = texts.word_tokenizer()


@settings(max_examples=12)
@example(source="shards", pack=True, bs=2, stops=[6, 12], pool=5)
@example(source="shuffled", pack="whole", bs=3, stops=[0, 7], pool=10)
@given(
    source=st.sampled_from(list(SOURCES)),
    pack=st.sampled_from([False, True, "whole"]),
    bs=st.integers(1, 4),
    stops=st.lists(st.integers(0, 12), min_size=1, max_size=2, unique=True).map(sorted),
    pool=st.integers(5, 16),
)
def test_stopping_anywhere_and_resuming_gives_the_unbroken_run(source, pack, bs, stops, pool):
    def new_loader():
        options = {"pack": pack, "bs": bs, "pool": pool, "max_steps": 6, "seed": None}
        return stream_loaders(SOURCES[source](), tokenizer=TOKENIZER, **options).train

    dl = new_loader()
    fingerprint, unbroken = dl.fingerprint(), dl.new()
    expected = [as_lists(unbroken) for _ in range(3)]
    epochs, epoch = [[]], iter(dl)
    while len(epochs) <= 3:
        if stops and sum(map(len, epochs)) == stops[0]:
            state, dl = through_a_file(dl.state_dict()), new_loader()
            assert dl.fingerprint() == fingerprint
            dl.load_state_dict(state)
            dl.one_batch()
            epoch, stops = iter(dl), stops[1:]
        if (batch := next(epoch, None)) is None:
            epochs, epoch = [*epochs, []], iter(dl)
        else:
            epochs[-1] += as_lists([batch])
    assert epochs[:3] == expected


@pytest.mark.parametrize("pack", [False, True])
def test_resuming_tokenizes_no_finished_row(pack, monkeypatch):
    before, after = (stream_loaders(Rows(), pack=pack, bs=2, max_steps=30).train for _ in range(2))
    finished = list(islice(iter(before), 24))
    encoded, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, rows, **kw: encoded.extend(rows) or encode(self, rows, **kw))
    after.load_state_dict(state := before.state_dict())
    assert len(list(after)) == 6 and encoded and len(pickle.dumps(state)) < 5000
    rows = [f" {' '.join(map(str, row))} " for _, targets in finished for row in targets.tolist()]
    for text in encoded:  # An end token has the id 2, and a word the id in its name.
        assert not any(f" {text.replace('w', '')} 2 " in row for row in rows)


def test_a_bookmark_spares_reading_from_the_start():
    pd.DataFrame(numbered_rows(100)).to_json("rows.jsonl", orient="records", lines=True)
    seen = []
    stream = load_dataset("json", data_files="rows.jsonl", streaming=True)["train"]
    stream = stream.map(lambda row: seen.append(row) or row)
    before, after = (stream_loaders(stream, bs=4, max_steps=20).train for _ in range(2))
    list(islice(epoch := iter(before), 17))
    seen.clear()
    after.load_state_dict(before.state_dict())
    assert seen == numbered_rows(84)[64:]
    assert as_lists(after) == as_lists(epoch)


@pytest.mark.parametrize("source", ["endless", "shards", "shuffled", "batched"])
def test_the_state_of_datasets_is_trusted_only_where_it_is_exact(source):
    stream, expected = SOURCES[source](), source in ("endless", "shards")
    assert has_exact_state(stream.with_format(None)) == expected
    if expected:
        list(islice(rows := iter(stream), 17))
        (resumed := SOURCES[source]()).load_state_dict(stream.state_dict())
        assert list(islice(resumed, 40)) == list(islice(rows, 40))


def test_readers_of_one_stream_do_not_disturb_each_other():
    stream = interleave_datasets([TABLE.to_iterable_dataset(9).map(dict)] * 2)
    expected = as_lists(stream_loaders(stream, pool=5, max_steps=12).train)
    for batches in zip(*(stream_loaders(stream, pool=5, max_steps=12).train for _ in range(2)), strict=True):
        next(iter(stream))
        assert as_lists(batches) == [expected.pop(0)] * 2


def test_other_data_is_told_apart():
    rows = numbered_rows(60)
    changes = [{}, {"bs": 2}, {"max_steps": 6}, {"seed": 1}, {"pack": True}, {"max_length": 13}, {"valid_pct": 0.1}]
    prints = [stream_loaders(Rows(rows), **change).train.fingerprint() for change in changes]
    prints.append(stream_loaders(Rows([*rows[:9], *rows[10:]])).train.fingerprint())
    assert len(set(prints)) == len(prints)

    before, after = (stream_loaders(Rows(data), max_steps=10).train for data in (rows, rows[:30] + rows[31:]))
    list(before)
    with pytest.raises(ValueError, match="does not have the rows that it had"):
        after.load_state_dict(before.state_dict())


# With a Learner


def sgd_learner(dls, model, **kwargs):
    return chats.quiet_learner(dls, model, opt_func=SGD, lr=0.1, **kwargs)


def test_training_equals_plain_pytorch_however_much_was_peeked():
    model, twin = tiny("gpt2"), stream_loaders(Rows()).train
    steps, trained = plain_run(model, [*twin, *twin], loss=own_loss)
    learn = sgd_learner(stream_loaders(Rows()), model)
    learn.dls.show_batch()
    next(iter(learn.dls.train))
    learn.lr_find(num_it=12, stop_div=False, end_lr=0.1, suggest_funcs=None, show_plot=False)
    learn.bs_find(max_bs=2)
    assert len(learn.get_preds(ds_idx=0)[0]) == 20
    learn.show_results(ds_idx=0)
    learn.add_cb(Record).fit(2)
    assert_same(learn.record.steps, steps)
    assert_same(weights(model), weights(trained))


def test_a_late_long_row_is_planned_for_and_the_learner_can_be_saved():
    rows = [{"text": "w5 w6"}] * 30 + [{"text": "w7 " * 40}] * 10
    learn = sgd_learner(stream_loaders(Rows(rows), max_length=None, max_steps=1), tiny("gpt2"))
    learn.fit_one_cycle(1)
    job = learn.model_parallel._driver.engine.job
    assert (job.sizes.rows, job.sizes.length, job.workload) == (3, 32, None)

    learn.export()
    learn.save_pretrained("folder")
    assert b"StreamDL" not in Path("export.pkl").read_bytes()
    assert load_learner("export.pkl").generate(["w5"], max_new_tokens=3) == learn.generate(["w5"], max_new_tokens=3)
    assert learn.predict("w5 w6")[2].shape[0] == 2


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_preferences_equal_two_plain_models(lora):
    def loaders():
        stream = Rows(chats.PAIRS.to_dict("records"))
        return stream_loaders(stream, "preference", chats.chat_tokenizer(), pool=3, bs=2, max_steps=2, max_length=40)

    model, twin = chats.chat_model(lora=lora), loaders().train
    steps, _ = plain_run(model, [*twin, *twin], loss=chats.plain_dpo_loss(chats.reference_of(model)))
    learn = sgd_learner(loaders(), model, cbs=[ModelParallelCallback, Record])
    learn.fit(2)
    assert_same([loss for loss, _ in learn.record.steps], [loss for loss, _ in steps], atol=1e-5)


def test_a_fastai_loader_of_an_iterable_trains():
    class Samples(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((ids := torch.arange(start, start + 6) % 90, ids) for start in count())

    model, dl = tiny("gpt2"), DataLoader(Samples(), bs=3, n=8)
    steps, _ = plain_run(model, [({"input_ids": ids}, targets) for ids, targets in dl])
    learn = learner(model, dl, loss_func=LMLoss(), cbs=[Record], valid=DataLoader(Samples(), bs=3, n=3))
    learn.fit(1)
    assert len(steps) == 3
    assert_same(learn.record.steps, steps)
