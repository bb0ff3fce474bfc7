"""Tables with `max_steps`, and splits that are drawn again."""

import pickle
import random
from itertools import islice

import encoders
import pandas as pd
import pytest
import questions
import tagging
from chats import quiet_learner
from hypothesis import given
from hypothesis import strategies as st
from streams import as_lists, numbered_rows, numbers_in, stream_loaders
from zoo import tiny

from blurr_mp.data.batches import grouped_order, order_in_rounds
from blurr_mp.data.tokens import Encoder
from blurr_mp.tasks.drawn_splits import drawn_seed, redraw

FRAME = pd.DataFrame(numbered_rows(25))


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=30),
    st.integers(1, 7),
    st.integers(1, 30),
    st.randoms(use_true_random=True),
)
def test_each_round_has_every_row_once(sizes, bs, n_batches, rng):
    start, n_rows = rng.getstate(), len(sizes)
    order = order_in_rounds(sizes, bs, n_batches, rng)
    assert len(set(order)) == len(order) == bs * n_batches
    assert [index // n_rows for index in order] == [at // n_rows for at in range(len(order))]
    for at in range(0, len(order), bs):
        assert n_rows < bs or len({index % n_rows for index in order[at : at + bs]}) == bs
    rng.setstate(start)
    assert order[:n_rows] == grouped_order(sizes, bs, rng)[: len(order)]


def test_later_rounds_are_grouped_and_differ():
    sizes = [1, 9] * 400 + [5]
    order = [index % 801 for index in order_in_rounds(sizes, 4, 600, random.Random(0))]
    assert sum(len({sizes[row] for row in order[at : at + 4]}) > 1 for at in range(0, 2400, 4)) < 30
    assert order[:400] != order[801:1201]


@pytest.mark.parametrize("max_steps", [2, 20])
def test_an_epoch_has_max_steps_batches_and_follows_from_the_generator(max_steps):
    dls = stream_loaders(FRAME, max_steps=max_steps)
    dl, start = dls.train, dls.train.rng.getstate()
    batches = list(dl)
    assert len(dl) == len(batches) == max_steps and len(dls.valid) == 2
    assert numbers_in(batches)[:20] == numbers_in(stream_loaders(FRAME, max_steps=None).train)[: 3 * max_steps]
    assert sorted(numbers_in(dl.new(shuffle=False))) == sorted(dls.train_ds.items.index)

    dl.rng.setstate(start)
    sample = dl.sample
    dl.sample = lambda: islice(sample(), 3, None)
    assert as_lists(dl) == as_lists(batches[1:])


def test_each_round_has_fresh_masks():
    dls = encoders.encoder_loaders("masked_lm", encoders.FRAME[2:3], bs=1, max_steps=4, valid_pct=0)
    assert len(set(map(str, as_lists(dls.train)))) == 4


def test_a_schedule_spans_max_steps():
    learn = quiet_learner(stream_loaders(FRAME[:3], bs=4, max_steps=7), tiny("gpt2"))
    learn.fit_one_cycle(1, 1e-3)
    rates = learn.recorder.lrs
    assert len(rates) == 7 and rates[0] < rates[2] > rates[-1]
    assert len(learn.get_preds(ds_idx=0)[0]) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"data": FRAME},
        {"data": FRAME, "pack": True, "max_steps": None},
        {"data": FRAME, "pack": "whole", "max_steps": None},
        {"data": {"train": FRAME[:20], "valid": FRAME[20:]}},
        {"data": encoders.FRAME, "task": "masked_lm", "tokenizer": encoders.bert_tokenizer()},
        {"data": questions.FRAME, "task": questions.TASK, "tokenizer": tagging.pieces_tokenizer()},
    ],
)
def test_a_drawn_split_is_adopted_in_place(options, monkeypatch):
    earlier, later = (stream_loaders(**options, seed=None) for _ in range(2))
    seeded = stream_loaders(**options, seed=drawn_seed(earlier))
    assert drawn_seed(seeded) is None and drawn_seed(later) != drawn_seed(earlier)
    loaders = list(later.loaders)
    as_lists(later.train), as_lists(later.valid)
    monkeypatch.setattr(Encoder, "encode", None)
    redraw(later, drawn_seed(earlier))
    assert drawn_seed(later) == drawn_seed(earlier)
    for dl, expected in zip(loaders, earlier.loaders, strict=True):
        assert (len(dl), dl.longest, as_lists(dl)) == (len(expected), expected.longest, as_lists(expected))
    assert b"Draw" not in pickle.dumps(later.new_empty())
