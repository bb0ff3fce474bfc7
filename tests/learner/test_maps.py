"""Every form of `device_map`, bad maps, and models that accelerate placed."""

import copy

import pytest
import torch
from accelerate import dispatch_model
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from hardware import KIND, use_devices, vgpu
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same, assert_trains_like_plain, devices_of, learner, plain_logits, weights
from room import allocated, leave_room
from zoo import batch, batches, tiny

from blurr_mp.all import FusedAdamW, LMLoss, ModelParallelCallback, ModelParallelWrapper, deparallelize, parallelize

A, B = f"{KIND}:0", f"{KIND}:1"
BY_NAME = {f"transformer.{name}": 0 for name in ("wte", "wpe", "h.0")} | {"lm_head": 0}
BY_NAME |= {f"transformer.{name}": 1 for name in ("h.1", "h.2", "h.3", "ln_f")}


@pytest.mark.parametrize(
    ("device_map", "expected"),
    [
        ({0: [0], 1: [1, 2, 3]}, {A: [0], B: [1, 2, 3]}),
        ({B: range(3), torch.device(A): (3,)}, {B: [0, 1, 2], A: [3]}),
        ({0: [0, 2], 1: [3, 1]}, {A: [0, 2], B: [1, 3]}),
        ({0: [0, 1], "cpu": [2, 3]}, {A: [0, 1], "cpu": [2, 3]}),
        (BY_NAME, {A: [0], B: [1, 2, 3]}),
        ({"": 1}, {B: [0, 1, 2, 3]}),
        (["cpu"], {"cpu": [0, 1, 2, 3]}),
    ],
)
def test_each_form_is_obeyed(device_map, expected):
    model = tiny("gpt2")
    identities = list(map(id, model.parameters()))
    learn = assert_trains_like_plain(model, batches(model), device_map=device_map)
    assert list(learn.model.device_map.items()) == list(expected.items())
    assert all(devices_of(model.transformer.h[i]) == {device} for device, own in expected.items() for i in own)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert list(map(id, model.parameters())) == identities


def test_a_map_of_one_t5_stack_applies_to_both():
    model = tiny("t5")
    learn = assert_trains_like_plain(model, batches(model), device_map={0: [0], 1: [1]})
    assert learn.model.device_map == {A: [0, 2], B: [1, 3]}


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.integers(-1, 4), max_size=4), min_size=1, max_size=2)
    | st.permutations(range(4)).map(lambda order: [order[:1], order[1:]])
)
def test_a_map_is_obeyed_or_moves_nothing(blocks):
    model, device_map = tiny("llama"), dict(enumerate(blocks))
    if sorted(block for own in blocks for block in own) != [0, 1, 2, 3]:
        with pytest.raises(ValueError, match=r"(unknown|repeats|missing) blocks \[.*exactly once"):
            parallelize(model, device_map)
        assert devices_of(model) == {"cpu"}
        return
    inputs, _ = batch(model)
    expected = model(**inputs).logits
    assert_same(parallelize(model, device_map)(**inputs).logits.cpu(), expected)
    assert all(devices_of(model.model.layers[i]) == {f"{KIND}:{at}"} for at, own in device_map.items() for i in own)


@pytest.mark.parametrize(
    ("device_map", "message"),
    [
        ({0: [0, 1], 99: [2, 3]}, "Device 99 is not available. This machine has"),
        ([0, "tpu:0"], "Device 'tpu:0' is not available"),
        ([0, A], "more than once"),
        ([], "empty"),
        ({}, "Use 'auto'"),
        ("balanced", "Use 'auto'"),
        ({0: [0, 1], 1: 2}, "Use 'auto'"),
        ({0: [0, 1.0], 1: [2, [3]]}, "unknown blocks"),
        (BY_NAME | {"transformer.h.9": 0}, "unknown modules"),
        ({"transformer.wte": 0}, "missing 'transformer.wpe'"),
        (BY_NAME | {"lm_head": 1}, "tied modules"),
        (BY_NAME | {"transformer.h.0.mlp": 1}, "parts of 'transformer.h.0'"),
        (BY_NAME | {"transformer.h.3": "disk"}, "'disk'"),
    ],
)
def test_a_bad_map_names_its_fault(device_map, message):
    model = tiny("gpt2")
    with pytest.raises(ValueError, match=message):
        learner(model, batches(model), device_map)
    assert devices_of(model) == {"cpu"}


def test_a_bad_map_leaves_a_trained_learner_in_place():
    model = tiny("gpt2")
    learn = learner(model, batches(model), {0: [0], 1: [1, 2, 3]}, opt_func=FusedAdamW)
    learn.fit(1)
    with pytest.raises(ValueError, match="missing"):
        learn.add_cb(ModelParallelCallback({0: [0]}))
    assert all(learn.opt.state[param]["exp_avg"].device == param.device for param in model.parameters())


@pytest.mark.parametrize("loss_device", [0, 1, "cpu"])
@pytest.mark.parametrize("labels", [None, 3])
def test_loss_device(loss_device, labels):
    model = tiny("llama", labels)
    learn = assert_trains_like_plain(model, batches(model), callback={"loss_device": loss_device})
    assert str(learn.model(batch(model)[0]).device) == {0: A, 1: B}.get(loss_device, "cpu")


@pytest.mark.virtual
def test_devices_outside_the_map_stay_untouched_and_none_holds_the_whole():
    use_devices(4)
    model = tiny("llama", num_hidden_layers=8, hidden_size=64)
    size = sum(param.nbytes for param in model.parameters())
    model.requires_grad_(False).lm_head.requires_grad_()
    data = [batch(model, (3, 2))]
    before = allocated()
    with vgpu.measure() as run:
        learn = learner(model, data, [2, 1], splitter=lambda _: [[model.lm_head.weight]])
        learn.fit(1)
        learn.get_preds(dl=data)
        learn.load(learn.save("all").stem)
        learn.export()
        learn.save_pretrained("folder")
    rises = [peak - held for peak, held in zip(run.peak_bytes, before, strict=False)]
    assert rises[0] == rises[3] == 0
    assert 0 < max(rises) < size


@pytest.mark.virtual
def test_auto_gives_a_small_device_no_more_than_it_holds():
    model = tiny("llama", num_hidden_layers=8)
    size = sum(param.nbytes for param in model.parameters())
    leave_room(size // 3, [0])
    assert devices_of(parallelize(model)) == {A, B}
    assert sum(param.nbytes for param in model.parameters() if str(param.device) == A) <= size // 3
    with pytest.raises(torch.OutOfMemoryError, match=f"gives {A}"):
        parallelize(other := tiny("llama"), {0: [0, 1, 2], 1: [3]})
    assert devices_of(other) == {"cpu"}


def test_deparallelize_gives_a_plain_model_and_the_learner_splits_it_again():
    model = tiny("t5")
    data = batches(model)
    learn = assert_trains_like_plain(model, data, device_map={0: [0, 1, 2], 1: [3]})
    assert devices_of(deparallelize(model)) == {"cpu"}
    assert not any(module._forward_pre_hooks for module in model.modules())
    expected = plain_logits(copy.deepcopy(model).eval(), *data[0])
    assert_same(learn.get_preds(dl=data[:1], act=lambda logits: logits)[0], expected)
    assert learn.model.device_map == {A: [0, 1, 2], B: [3]}


@pytest.mark.parametrize("elsewhere", [B, "cpu", "disk"])
def test_a_model_that_accelerate_dispatched_is_taken_over(elsewhere):
    model, plain = tiny("gpt2"), tiny("gpt2")
    dispatch_model(model, {name: (A, elsewhere)[at] for name, at in BY_NAME.items()}, offload_dir="offload")
    learn, twin = learner(model, batches(model)), learner(plain, batches(model), ["cpu"])
    learn.fit(1)
    twin.fit(1)
    assert_same(weights(model), weights(plain))
    assert devices_of(model) == {A, B}
    assert not any(hasattr(module, "_hf_hook") for module in model.modules())
    if elsewhere == B:
        assert learn.model.device_map == {A: [0], B: [1, 2, 3]}


def test_a_link_that_corrupts_is_named(monkeypatch):
    model, move = tiny("gpt2"), torch.Tensor.to

    def faulty(tensor, *args, **kwargs):
        moved = move(tensor, *args, **kwargs)
        return moved * 0 if (str(tensor.device), str(moved.device)) == (B, A) else moved

    monkeypatch.setattr(torch.Tensor, "to", faulty)
    with pytest.raises(RuntimeError, match=f"from {B} to {A} did not arrive"):
        parallelize(model, [0, 1])
    assert devices_of(model) == {"cpu"}


def test_other_mistakes_are_named():
    model = tiny("gpt2", labels=3)
    inputs, targets = batch(model)
    with pytest.raises(ValueError, match="Linear is not a transformers model"):
        Learner(DataLoaders([], []), torch.nn.Linear(1, 1), LMLoss(), cbs=[ModelParallelCallback])
    with pytest.raises(ValueError, match=r"label 3.*3 outputs.*num_labels"):
        learner(model, [(inputs, targets * 0 + 3)]).fit(1)
    with pytest.raises(ValueError, match="token id 97"):
        learner(model, [(inputs["input_ids"] * 0 + 97, targets)]).fit(1)
    with pytest.raises(ValueError, match="64 positions"):
        learner(model, [batch(model, (65,))]).fit(1)
    with pytest.raises(ValueError, match="Add the callback"):
        Learner(DataLoaders([(inputs, targets)], []), ModelParallelWrapper(model), CrossEntropyLossFlat()).fit(1)
