"""Every family trains on several devices as it does on one."""

import numpy as np
import pytest
import transformers as hf
from hardware import use_devices
from oracle import VERIFIED, assert_same, assert_trains_like_plain, devices_of, learner, plain_loss
from zoo import FAMILIES, VOCAB, batches, tiny, tiny_config

from blurr_mp.all import LMLoss

pytestmark = pytest.mark.filterwarnings("error:.* is off, because")  # `verify` must raise no false alarm.


@pytest.mark.parametrize("family", FAMILIES)
def test_language_model(family):
    devices, model = use_devices(2), tiny(family)
    data = batches(model)
    learn = assert_trains_like_plain(model, data, device_map=devices, valid=data[:1], callback=VERIFIED)
    assert devices_of(model) == set(devices)
    assert learn.model_parallel.plan.micro_batches > 1
    assert_same(learn.final_record[1], plain_loss(learn.model.hf_model.cpu().eval(), *data[0]).item())


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox", "opt", "bert", "roberta", "distilbert", "t5", "bart"])
def test_classifier(family):
    model = tiny(family, labels=3)
    data = batches(model)
    for inputs, _ in data:  # T5 and BART classify from each row's end token.
        inputs["input_ids"].scatter_(1, inputs["attention_mask"].sum(1, keepdim=True) - 1, 2)
    assert_trains_like_plain(model, data, device_map=use_devices(2), callback=VERIFIED)


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "bloom"])
def test_left_padding(family):
    model = tiny(family)
    assert_trains_like_plain(model, batches(model, left=True), device_map=use_devices(2), callback=VERIFIED)


@pytest.mark.parametrize("depths", [(3, 1), (1, 4)])
def test_t5_with_stacks_of_unequal_depth(depths):
    model = tiny("t5", num_layers=depths[0], num_decoder_layers=depths[1])
    assert_trains_like_plain(model, batches(model), device_map=use_devices(4))


SMALL = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: hf.T5Model(tiny_config("t5")), "T5Model, which has no `logits`. Use a class with a head"),
        (lambda: hf.ViTForImageClassification(hf.ViTConfig(intermediate_size=8, **SMALL)), "it takes `pixel_values`"),
        (lambda: hf.XLMWithLMHeadModel(hf.XLMConfig(vocab_size=9, **SMALL)), "its blocks are not called once each"),
    ],
    ids=["headless", "vit", "xlm"],
)
def test_a_refusal_names_the_model_and_the_cause(make, cause):
    model = make()
    with pytest.raises(ValueError, match=cause) as refusal:
        learner(model, [], use_devices(2), loss_func=LMLoss())
    assert type(model).__name__ in str(refusal.value)
    assert ("input_ids" in str(refusal.value)) == ("pixel_values" in cause)


def test_xlnet_has_no_limit_on_its_positions():
    config = hf.XLNetConfig(vocab_size=VOCAB, d_model=16, n_layer=2, n_head=2, d_inner=16, dropout=0.0)
    model = hf.XLNetLMHeadModel(config)
    assert_trains_like_plain(model, batches(model)[:1], device_map=use_devices(2))


def test_labels_may_have_numpy_keys():
    model = tiny("gpt2", labels=2)
    model.config.id2label = dict(zip(np.arange(2), "ab", strict=True))
    assert_trains_like_plain(model, batches(model)[:1], device_map=use_devices(2))
