"""Packed rows give the loss and the gradients of the same rows by themselves, or are refused."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from chats import CHATS, VOCAB, batches_in_order, chat_loaders, chat_model, quiet_learner, unpacked
from fastai.interpret import Interpretation
from fastai.optimizer import SGD
from hardware import vgpu
from hypothesis import given
from hypothesis import strategies as st
from oracle import SLOW, Record, assert_same, learner, own_loss, plain_run, weights

from blurr_mp.all import ModelParallelCallback
from blurr_mp.data.packing import fit_rows

TEXTS = pd.DataFrame({"text": [" ".join(message["content"] for message in messages) for messages in CHATS]})


@given(st.lists(st.integers(1, 20), max_size=60))
def test_every_row_is_in_one_pack_that_it_fits(lengths):
    filled = np.bincount(fit_rows(np.array(lengths, dtype=int), 20), weights=lengths)
    assert filled.sum() == sum(lengths)
    assert ((filled > 0) & (filled <= 20)).all()
    assert (filled <= 10).sum() <= 1  # Two of them would have been one.


def rows_with_targets(batches):
    pairs = (pair for inputs, labels in batches for pair in zip(inputs["input_ids"], labels, strict=True))
    return sorted((ids[ids != 0].tolist(), own[1:][own[1:] != -100].tolist()) for ids, own in pairs if ids.any())


@pytest.mark.parametrize(("rows", "task", "pack"), [(CHATS, "chat", True), (TEXTS, "causal_lm", "whole")])
def test_packs_hold_the_same_rows(rows, task, pack):
    plain, packed = (chat_loaders(rows, task=task, max_length=64, pack=own) for own in (False, pack))
    assert len(packed.train_ds) < len(plain.train_ds)
    assert rows_with_targets(map(unpacked, batches_in_order(packed))) == rows_with_targets(batches_in_order(plain))


def test_packing_cuts_no_row_that_would_be_whole():
    rows = pd.DataFrame({"input_ids": [[5] * 1500, [6] * 700, [7] * 700]})
    dls = chat_loaders(rows, None, "causal_lm", valid_pct=0)
    dls.hf_tokenizer.model_max_length = 4096
    packed = type(dls).from_df(rows, dls.hf_tokenizer, "causal_lm", valid_pct=0, pack=True)
    assert [len(sample[0]) for sample in packed.train_ds] == [1500, 1400]


@pytest.mark.parametrize(
    ("family", "lora", "options"),
    [
        ("llama", True, {}),
        ("gpt2", False, {"checkpointing": True}),
        ("gemma2", False, {}),  # A sliding window, which is shorter than the rows
        ("mixtral", False, {}),
    ],
)
def test_training_equals_plain_pytorch_on_unpacked_rows(family, lora, options):
    model, dls = chat_model(family, lora), chat_loaders(max_length=80, pack=True, bs=3)
    expected, _ = plain_run(model, list(map(unpacked, batches_in_order(dls))), loss=own_loss)
    cbs = [ModelParallelCallback(micro_batches=2, speeds=SLOW, **options), Record]
    learn = quiet_learner(dls, model, cbs=cbs, opt_func=SGD, lr=0.1)
    learn.fit(1)
    assert len(expected) > 1
    assert_same(learn.record.steps, expected, atol=1e-5)
    assert_same(list(learn.validate()), list(learn.validate(dl=chat_loaders().valid)))


def test_a_packed_learner_shows_predicts_and_trains_in_bf16(capsys):
    learn = quiet_learner(chat_loaders(max_length=80, pack=True), chat_model()).to_bf16()
    learn.fit(1)
    learn.dls.show_batch(max_n=99)
    learn.show_results()
    shown = capsys.readouterr().out
    assert "<|im_end|>⟧\\n<|im_start|>user" in shown and "<pad>" not in shown.partition("predicted")[0]
    assert len(learn.get_preds()[0]) == len(learn.dls.valid_ds)
    with pytest.raises(ValueError, match="Interpretation cannot show packed rows"):
        Interpretation.from_learner(learn).plot_top_losses(1)
    one_by_one = learn.dls.test_dl(learn.dls.valid_ds.rows.items, with_labels=True)
    Interpretation.from_learner(learn, dl=one_by_one).plot_top_losses(1)


def with_convolutions():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": VOCAB}
    return hf.MambaForCausalLM(hf.MambaConfig(**sizes))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: chat_model("bloom"), "changed with the row before it"),
        (lambda: chat_model("bloom", initializer_range=0.02).to(torch.bfloat16), "changed with the row before it"),
        (with_convolutions, "changed with the row before it"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*promoted")
def test_a_model_whose_rows_see_each_other_is_refused(make, cause):
    model = make()
    before = {name: weight.float() for name, weight in weights(model).items()}
    learn = quiet_learner(chat_loaders(max_length=80, pack=True), model, cbs=[ModelParallelCallback(verify=False)])
    with pytest.raises(ValueError, match=f"cannot be trained on packed rows: .*{cause}.*without pack"):
        learn.fit(1)
    assert_same({name: weight.float() for name, weight in weights(model).items()}, before, rtol=0, atol=0)


def test_a_model_that_counts_its_own_positions_is_refused():
    model = chat_model("gpt2")
    model.transformer.wpe.register_forward_pre_hook(lambda _, args: torch.arange(args[0].shape[1]).to(args[0])[None])
    with pytest.raises(ValueError, match="not the one that it has by itself"):
        quiet_learner(chat_loaders(max_length=80, pack=True), model).validate()


@pytest.mark.virtual
def test_the_host_waits_for_no_packed_micro_batch():
    def waits(micro_batches):
        batch = batches_in_order(chat_loaders(max_length=80, pack=True))[0]
        learn = learner(chat_model(), [batch], callback={"micro_batches": micro_batches}, valid=[])
        learn.fit(1)
        with vgpu.measure() as run:
            learn.fit(1)
        return sum(run.host_syncs)

    assert waits(4) == waits(1)
