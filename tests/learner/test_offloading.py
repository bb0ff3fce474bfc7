"""Frozen weights and checkpointed inputs that wait on the host."""

import copy
import pickle
from itertools import pairwise

import pytest
import torch
from hardware import use_devices, vgpu
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import SLOW, Record, assert_same, assert_trains_like_plain, learner, plain_logits, plain_loss, plain_run
from room import allocated, leave_room
from zoo import batch, batches, tiny

from blurr_mp.all import FusedAdamW, deparallelize, parallelize, plan_training
from blurr_mp.model.waiting import evenly

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.virtual

MIB = 2**20
WIDE = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 8}  # A block has 0.94 MiB.
LONG = {"intermediate_size": 256, "max_position_embeddings": 1024}
ALL = {"offload_weights": True}


def adapted(family="llama", **changes):
    config = peft.LoraConfig(r=2, lora_alpha=0.5, init_lora_weights=False, target_modules="all-linear")
    return peft.get_peft_model(tiny(family, **changes), config)


def on_host(model):
    return [name for name, param in model.named_parameters() if param.is_cpu]


def second_step(learn):
    """Each device's peak beyond what was there before the model, and the whole measurement."""
    with vgpu.measure(autograd_threads=True) as run:
        learn.fit(1)
    return run


def assert_within_plan(learn, before):
    peaks = [peak - held for peak, held in zip(second_step(learn).peak_bytes, before, strict=True)]
    assert learn.model_parallel.plan.peak_bytes == pytest.approx(peaks, rel=0.05)


@pytest.mark.thinned(2)
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "bert"])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_result_is_plain_pefts(family, count, checkpointing):
    model = adapted(family)
    options = ALL | {"checkpointing": checkpointing, "micro_batches": 3, "verify": True}
    learn = assert_trains_like_plain(model, batches(model), device_map=use_devices(count), callback=options)
    plan = learn.model_parallel.plan
    assert plan.offloaded_blocks == sorted(block for blocks in plan.device_map.values() for block in blocks)
    assert on_host(model) and not any("lora" in name for name in on_host(model))
    assert all(param.is_pinned() for param in model.parameters() if param.is_cpu)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_transformers_checkpointing(reentrant):
    model = adapted(num_hidden_layers=6)
    data = batches(model)
    expected, _ = plain_run(model, data)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    learn = learner(model, data, use_devices(1), callback=ALL | {"micro_batches": 2}, cbs=[Record])
    learn.fit(1)
    assert_same(learn.record.steps, expected)


def test_a_loss_on_the_whole_batch_with_a_tied_head():
    """Autograd orders this backward pass itself, and the first device has two segments."""

    def loss_func(logits, labels):
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    model = adapted("gpt2", num_hidden_layers=8)
    device_map = dict(zip(use_devices(2), ([0, 1, 6, 7], [2, 3, 4, 5]), strict=True))
    options = ALL | {"micro_batches": 3}
    assert_trains_like_plain(model, batches(model), device_map=device_map, callback=options, loss_func=loss_func)


@pytest.mark.thinned(2)
@pytest.mark.parametrize(("count", "mib"), [(1, 6), (2, 3.6), (1, 1.9)])
def test_a_model_too_large_for_its_devices_offloads_no_more_than_it_must(count, mib):
    model, devices = adapted(**WIDE), use_devices(count)
    data, before = [batch(model, [14] * 6, seed) for seed in range(2)], allocated()
    leave_room(int(mib * MIB), range(count))
    with pytest.warns(UserWarning, match="frozen weights of . blocks are offloaded"):
        learn = assert_trains_like_plain(model, data, device_map=devices, callback={"verify": True}, valid=[])
    plan = learn.model_parallel.plan
    assert ("one at a time" in str(plan)) == (mib < 2)
    assert all(0.92 * mib * MIB - peak < 0.95 * MIB for peak in plan.peak_bytes)  # No further block would fit.
    assert plan.host_bytes >= sum(param.nbytes for param in model.parameters() if param.is_cpu)
    assert_within_plan(learn, before)


def test_a_block_is_fetched_once_in_each_pass_but_for_those_at_the_turns():
    model = adapted(**WIDE)
    options = ALL | {"checkpointing": True, "micro_batches": 2}
    learn = learner(model, [batch(model)], use_devices(1), callback=options, valid=[])
    learn.fit(1)
    block_bytes = sum(param.nbytes for param in model.parameters() if param.is_cpu) / 8
    run = second_step(learn)
    fetched = run.transfers["cpu", "vgpu:0"].bytes
    assert round(fetched / block_bytes) == 8 + 3 * 6
    assert sum(run.host_syncs) <= 7


def test_a_model_that_waits_works_without_a_learner_and_comes_back():
    model = adapted(**WIDE).eval()
    plain, (inputs, labels) = copy.deepcopy(model), batch(model)
    devices, before = use_devices(1), allocated()
    leave_room(4 * MIB, [0])
    parallelize(model, devices)
    at_rest = allocated()

    prompt = inputs["input_ids"][2:3]
    assert torch.equal(
        model.generate(input_ids=prompt.to(devices[0]), max_new_tokens=3).cpu(),
        plain.generate(input_ids=prompt, max_new_tokens=3),
    )
    assert allocated() == at_rest
    vgpu.set_capacity(vgpu.DEFAULT_CAPACITY)
    for each in (model, plain):
        each.get_parameter(on_host(model)[0]).data.mul_(3)  # No stale copy may hide this.
        each(**inputs, labels=labels).loss.backward()
    assert_same(*([param.grad.cpu() for param in each.parameters() if param.requires_grad] for each in (model, plain)))

    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)).cpu()):
        assert_same(plain_logits(other, inputs, labels).cpu(), plain_logits(plain, inputs, labels))
    del other
    assert_same(plain_logits(deparallelize(model), inputs, labels), plain_logits(plain, inputs, labels))
    assert not any("_blurr_mp" in name for module in model.modules() for name in vars(module))
    assert allocated()[0] < before[0] + MIB


def test_weights_that_are_thawed_come_back_to_their_device():
    model = tiny("llama")
    data, plain = batches(model), copy.deepcopy(model)
    learn = learner(model, data, use_devices(2), callback=ALL, cbs=[Record], train_bn=False)
    for frozen in (True, False):
        learn.freeze_to(3 if frozen else 0)
        learn.validate()
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            theirs.requires_grad_(ours.requires_grad)
        expected, plain = plain_run(plain, data)
        learn.fit(1)
        assert_same(learn.record.steps, expected)
        assert bool(on_host(model)) == frozen


def test_a_failure_in_a_block_leaves_its_weights_on_the_host():
    def fail(*_):
        raise KeyError("on purpose")

    model = adapted(**WIDE)
    learn = learner(model, batches(model), use_devices(1), callback=ALL)
    learn.fit(1)
    waiting = on_host(model)
    with model.base_model.model.model.layers[3].mlp.register_forward_hook(fail), pytest.raises(KeyError):
        learn.fit(1)
    assert on_host(model) == waiting
    learn.fit(1)


def test_what_the_host_cannot_hold_is_refused_with_what_would_help():
    model, devices = adapted(**WIDE), use_devices(1)
    leave_room(4 * MIB, [0])
    learn = learner(model, batches(model), devices, callback={"host_memory": "2 MiB"})
    with pytest.raises(
        torch.OutOfMemoryError, match=r"(?s)(host's|CPU) memory.*MiB of CPU memory, where 2.0 MiB is free.*QLoRA"
    ):
        learn.fit(1)
    with pytest.raises(torch.OutOfMemoryError, match="offload_weights"):
        learner(model, batches(model), devices, callback={"offload_weights": False})


def test_plans_count_the_host_and_can_be_followed():
    model, options = adapted(**WIDE), {"batch_size": 6, "seq_len": 12, "speeds": SLOW}
    plan = plan_training(model, "6MiB", **options)
    weights = len(plan.offloaded_blocks) * 0.9375 * MIB
    assert plan.fits and plan.host_bytes >= weights > 0
    assert not plan_training(model, "6MiB", host_memory=2 * MIB, **options).fits
    assert "offload_weights='auto'" in plan_training(model, "6MiB", offload_weights=False, **options).advice
    assert not plan_training(model, "60MiB", **options).host_bytes

    use_devices(1)
    learn = learner(model, [batch(model)], opt_func=FusedAdamW)
    learn.remove_cb(learn.model_parallel).add_cb(plan.callback())
    learn.fit(1)
    assert learn.model_parallel.plan.offloaded_blocks == plan.offloaded_blocks


@pytest.mark.parametrize("value", ["much", "12", "3 parsecs", -1, True, float("nan")])
def test_a_bad_host_memory_is_refused(value):
    with pytest.raises(ValueError, match=r"host_memory.*256GiB"):
        plan_training(tiny("gpt2"), "1GiB", batch_size=2, seq_len=8, host_memory=value)


@pytest.mark.parametrize(("mib", "inputs_wait"), [(5.8, False), (4.7, True)])
def test_a_row_that_is_too_long_for_the_device(mib, inputs_wait):
    model, devices = tiny("llama", num_hidden_layers=8, **LONG), use_devices(1)
    data, before = [batch(model, (1024,))] * 2, allocated()
    leave_room(int(mib * MIB), [0])
    learn = assert_trains_like_plain(model, data, loss=plain_loss, device_map=devices, valid=[])
    plan = learn.model_parallel.plan.to_dict()
    assert plan["mlp_tokens"] and bool(plan["offloaded_inputs"]) == bool(plan["host_bytes"]) == inputs_wait
    assert_within_plan(learn, before)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(1, 100), st.data())
def test_waiting_blocks_are_spread_evenly(total, data):
    chosen = evenly(range(total), count := data.draw(st.integers(1, total)))
    assert len(set(chosen)) == count
    assert all(abs(later - earlier - total / count) < 1 for earlier, later in pairwise(chosen))
