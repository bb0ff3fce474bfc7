"""Every family trains on several devices as it does on one."""

import pytest
from hardware import use_devices
from oracle import VERIFIED, assert_same, assert_trains_like_plain, devices_of, plain_loss
from zoo import FAMILIES, batches, tiny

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
