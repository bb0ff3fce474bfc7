"""`CompactAdamW`, long sums of bf16 gradients, and bitsandbytes' own optimizers."""

import copy
from functools import partial

import bitsandbytes as bnb
import pytest
import torch
from devices import load_bitsandbytes
from fastai.callback.all import GradientAccumulation
from fastai.optimizer import OptimWrapper
from hardware import use_devices
from oracle import Record, assert_same, learner, plain_loss, plain_run, weights
from quantizing import error_of
from zoo import batch, batches, tiny

from blurr_mp.all import CompactAdamW, FusedAdamW
from blurr_mp.learner.optimizer import state_tensors

load_bitsandbytes()

ADAMW_8BIT = partial(OptimWrapper, opt=bnb.optim.AdamW8bit)
WIDE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}  # bitsandbytes leaves small ones in fp32.


def in_bf16(seed=0, **changes):
    return tiny("llama", seed=seed, **changes).bfloat16()


def compact(model, data, devices=2, **kwargs):
    return learner(model, data, use_devices(devices), **{"opt_func": CompactAdamW, "valid": []} | kwargs).to_bf16()


def changes(model, start):
    return {name: weight.float() - start[name].float() for name, weight in weights(model).items()}


@pytest.mark.sweep
def test_small_updates_are_not_lost():
    start = in_bf16(num_hidden_layers=2, initializer_range=0.05)
    data = [batch(start)] * 200

    def fall(model):
        before, after = (plain_loss(copy.deepcopy(each).cpu().bfloat16().float(), *data[0]) for each in (start, model))
        return (before - after).item()

    def fall_under(opt_func, model):
        learner(model, data, ["cpu"], opt_func=opt_func, valid=[]).to_bf16().fit(1, 2e-5)
        return fall(model)

    plain = copy.deepcopy(start)
    optimizer = torch.optim.AdamW(plain.parameters(), 2e-5, betas=(0.9, 0.99), eps=1e-5)
    for inputs, targets in data:
        plain_loss(plain, inputs, targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    expected = fall_under(FusedAdamW, copy.deepcopy(start).float())
    assert fall(plain) < expected / 3
    assert fall_under(CompactAdamW, copy.deepcopy(start)) == pytest.approx(expected, rel=0.05)


def test_weights_stay_in_bf16_and_a_parameter_takes_under_8_bytes():
    model = in_bf16(**WIDE)
    learn = compact(model, batches(model), callback={"verify": True})
    learn.fit(1, 1e-3)
    assert {param.dtype for param in model.parameters()} == {torch.bfloat16}
    state = sum(tensor.nbytes for tensor in state_tensors(learn.opt))
    assert 4 + state / model.num_parameters() < 7.1


def test_schedules_groups_and_decay_act_as_under_fused_adamw():
    start, found = weights(tiny("llama")), {}
    for opt_func in (FusedAdamW, CompactAdamW):
        model = tiny("llama")
        learn = learner(model, batches(model), use_devices(2), opt_func=opt_func, valid=[], train_bn=False)
        learn.freeze_to(1)
        learn.fit_one_cycle(2, slice(1e-5, 1e-3), wd=5.0)
        found[opt_func] = changes(model, start)
    assert not found[CompactAdamW]["model.embed_tokens.weight"].any()
    for name, expected in found[FusedAdamW].items():
        assert (found[CompactAdamW][name] - expected).norm() <= 0.05 * expected.norm(), name


@pytest.mark.parametrize("opt_func", [CompactAdamW, ADAMW_8BIT], ids=["compact", "adamw_8bit"])
def test_resuming_on_another_map_and_offloading_change_no_bit(opt_func):
    def make(seed, devices, **options):
        model = in_bf16(seed, **WIDE) if opt_func is CompactAdamW else tiny("llama", seed=seed, **WIDE)
        callback = {"micro_batches": 1} | options  # Maps differ in how they round a sum of bf16 gradients.
        return compact(model, batches(model), devices, opt_func=opt_func, lr=1e-4, callback=callback)

    unbroken = make(0, 2)
    unbroken.fit(1)
    unbroken.save("half")
    unbroken.fit(1)
    expected = weights(unbroken.model.hf_model)
    resumed = make(1, 1, offload_optimizer=True)
    resumed.load("half").fit(1)
    assert all(tensor.is_cpu for tensor in state_tensors(resumed.opt))
    assert_same(weights(resumed.model.hf_model), expected, rtol=0, atol=0)


def test_weights_that_are_loaded_alone_keep_no_remainders():
    model = in_bf16()
    learn = compact(model, batches(model))
    learn.save("start", with_opt=False)
    learn.fit(1, 1e-5)
    assert any(state["remainder"].any() for state in learn.opt.state.values())
    learn.load("start", with_opt=False)
    assert not any("remainder" in state for state in learn.opt.state.values())


@pytest.mark.parametrize(("n_batches", "micro_batches"), [(1, 192), (12, 16)])
def test_the_sum_of_many_micro_batches_is_as_accurate_as_one(n_batches, micro_batches):
    """The rows are all alike, so each further term is at its smallest beside the sum."""
    model = in_bf16(num_hidden_layers=1)
    inputs, targets = row = batch(model, (8,))
    alone = compact(copy.deepcopy(model), [row], 1, cbs=[Record])
    alone.fit(1)
    rows = {name: tensor.repeat(micro_batches, 1) for name, tensor in inputs.items()}, targets.repeat(micro_batches, 1)
    cbs = [Record, *[GradientAccumulation(192)] * (n_batches > 1)]
    learn = compact(model, [rows] * n_batches, 1, cbs=cbs, callback={"micro_batches": micro_batches})
    (((_, exact),), _) = plain_run(copy.deepcopy(model).cpu().float(), [row])
    learn.fit(1)
    ((_, summed),), ((_, single),) = learn.record.steps, alone.record.steps
    # One row's error lies between 0.0036 and 0.0047, as the rounding happens to fall.
    assert error_of(summed, exact) < min(2.5 * error_of(single, exact), 0.01)


def test_adamw_8bit_steps_as_it_does_in_plain_pytorch():
    model = tiny("llama", **WIDE)
    data, plain, start = batches(model), copy.deepcopy(model), weights(model)
    optimizer = bnb.optim.AdamW8bit(plain.parameters(), 1e-3, weight_decay=0)
    for inputs, targets in data:
        plain_loss(plain, inputs, targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    learner(model, data, use_devices(2), opt_func=ADAMW_8BIT, valid=[]).fit(1, 1e-3, wd=0)
    assert error_of(changes(model, start), changes(plain, start)) < 0.01


def test_fp32_weights_get_a_warning_that_names_the_remedy():
    model = tiny("llama")
    with pytest.warns(UserWarning, match=r"CompactAdamW leaves them so.*bfloat16"):
        compact(model, batches(model)[:1]).fit(1, 1e-3)
