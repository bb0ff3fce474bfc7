"""Packed conversations and preferences under each layout of ranks give what one device gives."""

import pytest
from chats import (
    PAIRS,
    batches_in_order,
    chat_loaders,
    chat_model,
    plain_dpo_loss,
    quiet_learner,
    reference_of,
    says,
    unpacked,
)
from fastai.optimizer import SGD
from oracle import assert_same, own_loss, plain_run
from spreading import BASIC, PP, CheckPlan, StepLosses, assert_weights, layouts

from blurr_mp.all import ModelParallelCallback

pytestmark = pytest.mark.on_ranks


def spread_learner(dls, model, layout):
    cbs = [ModelParallelCallback(timeout=60, **layout), CheckPlan(layout), StepLosses]
    return quiet_learner(dls, model, cbs=cbs, opt_func=SGD, lr=0.1)


@pytest.mark.thinned(2)
@layouts(*BASIC)
def test_packed_training_equals_plain_pytorch(layout):
    model, dls = chat_model(), chat_loaders(max_length=80, pack=True, bs=3)
    steps, trained = plain_run(model, list(map(unpacked, batches_in_order(dls))), loss=own_loss)
    learn = spread_learner(dls, model, layout)
    learn.fit(1)
    assert_same(learn.step_losses.seen, [loss for loss, _ in steps])
    assert_weights(learn, trained, atol=1e-5)
    plain = plain_reply(trained, dls.hf_tokenizer)
    assert learn.generate([says("the cat")], max_new_tokens=3) == [plain]


def plain_reply(model, tokenizer):
    inputs = tokenizer.apply_chat_template(says("the cat"), add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=3)[0, -3:], skip_special_tokens=True).strip()


@layouts(PP)
def test_all_ranks_refuse_rows_that_see_each_other(layout):
    with pytest.raises(ValueError, match="cannot be trained on packed rows"):
        spread_learner(chat_loaders(max_length=80, pack=True), chat_model("bloom"), layout).fit(1)


@pytest.mark.thinned(2)
@layouts(*BASIC)
@pytest.mark.parametrize("lora", [False, True])
def test_preferences_equal_two_plain_models(lora, layout):
    model, dls = chat_model(lora=lora), chat_loaders(PAIRS, task="preference", bs=3)
    steps, trained = plain_run(model, batches_in_order(dls), loss=plain_dpo_loss(reference_of(model)))
    learn = spread_learner(dls, model, layout)
    learn.fit(1)
    assert_same(learn.step_losses.seen, [loss for loss, _ in steps], atol=1e-5)
    if not lora:
        assert_weights(learn, trained, atol=1e-5)
