"""Ranks act as one although their seeds, data and callbacks differ."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from oracle import assert_same, plain_run
from spreading import DP, OVERLAP, PP, TP, CheckPlan, assert_weights, everyones, layouts, spread, whole_weights
from zoo import batch, batches, tiny

from blurr_mp.all import ModelParallelCallback
from blurr_mp.engines.ranks.world import World

pytestmark = pytest.mark.on_ranks


@layouts(DP, PP, TP, OVERLAP)
def test_dropout_keeps_copies_equal(layout):
    model = tiny("gpt2", dropout=0.3, seed=dist.get_rank())
    spread(model, batches(model), layout).fit(1)
    shared = model.lm_head.weight if "pp" in layout else model.transformer.h[1].ln_2.weight
    first, second = everyones(shared.detach().cpu())
    assert torch.equal(first, second)


@pytest.mark.thinned(1)
@layouts(DP, PP)
def test_two_passes_drop_out_alike(layout):
    """A loss that the library does not know needs the whole batch's logits, and so a second forward pass."""
    results = []
    for loss_func in (CrossEntropyLossFlat(), lambda logits, targets: F.cross_entropy(logits, targets)):
        model = tiny("gpt2", labels=3, dropout=0.3)
        learn = spread(model, batches(model), layout, loss_func=loss_func)
        torch.manual_seed(5)
        learn.fit(1)
        results.append(whole_weights(learn))
    assert_same(*results)


@pytest.mark.thinned(2)
@layouts({"dp": 3}, PP | {"pp": 3}, TP)
def test_shuffled_rows_are_each_seen_once_and_predicted_in_order(layout):
    def note_lengths(cb):
        if cb.training:
            seen.extend(cb.x["attention_mask"].sum(1).tolist())

    model = tiny("gpt2", labels=3, seed=dist.get_rank())  # Nobody seeds the ranks alike.
    lengths, seen = list(range(2, 13)), []
    inputs, targets = batch(model, lengths)
    rows = [({key: value[row] for key, value in inputs.items()}, targets[row]) for row in range(len(lengths))]
    dls = DataLoaders(DataLoader(rows, bs=4, shuffle=True), DataLoader(rows, bs=5))
    dls.train.rng.seed(dist.get_rank())
    cbs = [ModelParallelCallback(timeout=60, **layout), CheckPlan(layout), Callback(before_batch=note_lengths)]
    learn = Learner(dls, model, CrossEntropyLossFlat(), cbs=cbs, metrics=accuracy)
    learn.fit(1)
    assert seen != lengths
    assert sorted(seen) == lengths
    assert everyones(seen) == [seen] * dist.get_world_size()

    plain = hf.AutoModelForSequenceClassification.from_pretrained(learn.save_pretrained("folder"))
    predictions, found = learn.get_preds()
    assert_same(predictions, plain(**inputs).logits.softmax(-1))
    assert found.tolist() == targets.tolist()


@layouts(DP, PP)
def test_only_the_first_ranks_batches_count(layout):
    model, rank = tiny("gpt2"), dist.get_rank()
    data = batches(model)
    _, trained = plain_run(model, data)
    own = [data[0], data[0], data[2]] if rank else data  # Without the longest rows
    change = Callback(before_batch=lambda cb: cb.x["input_ids"].clamp_(max=96 - 50 * rank))
    learn = spread(model, own, layout, cbs=[change])
    learn.fit(1)
    assert_weights(learn, trained)


@layouts(DP)
def test_a_batch_is_sent_again_only_if_a_callback_made_it_differ(layout):
    def corrupt(cb):
        if cb.iter == 1 and dist.get_rank() == 1:
            cb.x["input_ids"].fill_(5)

    def count(cb):
        sent.append(from_first.call_count)
        from_first.reset_mock()

    model, sent = tiny("gpt2"), []
    data = [batch(model, seed=seed) for seed in range(3)]
    _, trained = plain_run(model, data)
    learn = spread(model, data, layout, valid=[], cbs=[Callback(before_batch=corrupt, after_batch=count)])
    with mock.patch.object(World, "_from_first", autospec=True, side_effect=World._from_first) as from_first:
        learn.fit(1)
    assert sent[1:] == [2, 1]
    assert_weights(learn, trained)
