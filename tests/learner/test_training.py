"""fastai's optimizers, callbacks, freezing and precision, on a split model."""

import copy
import csv
from functools import partial

import pytest
import torch
from fastai import optimizer as optimizers
from fastai.callback.all import (
    Callback,
    CSVLogger,
    EarlyStoppingCallback,
    GradientAccumulation,
    GradientClip,
    SaveModelCallback,
)
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from hardware import KIND
from oracle import (
    Record,
    assert_same,
    assert_trains_like_plain,
    devices_of,
    learner,
    plain_logits,
    plain_loss,
    plain_run,
    weights,
)
from torch.utils._python_dispatch import TorchDispatchMode
from zoo import batch, batches, tiny

from blurr_mp.all import FusedAdamW, LMLoss, ModelParallelCallback, ModelParallelWrapper, hf_splitter
from blurr_mp.learner.optimizer import state_tensors


class Plain(torch.nn.Module):
    def __init__(self, hf_model):
        super().__init__()
        self.hf_model = hf_model

    def forward(self, inputs):
        return self.hf_model(**inputs).logits


def stock_learner(model, data, **kwargs):
    """Stock fastai on the CPU, over a copy of a causal model."""
    plain = Plain(copy.deepcopy(model))
    return Learner(DataLoaders(data, data), plain, LMLoss(shift=True), splitter=hf_splitter, **kwargs)


OPTIMIZERS = {
    "adam": optimizers.Adam,
    "fused": FusedAdamW,
    "momentum": partial(optimizers.SGD, mom=0.9),
    "lamb": optimizers.Lamb,
    "ranger": optimizers.ranger,
    "torch": partial(optimizers.OptimWrapper, opt=torch.optim.AdamW, eps=1e-5),
    "torch_fused": partial(optimizers.OptimWrapper, opt=torch.optim.AdamW, eps=1e-5, fused=True),
}


@pytest.mark.thinned
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_with_a_schedule(name, offload):
    model = tiny("llama")
    data = batches(model)
    stock = stock_learner(model, data, opt_func=optimizers.Adam if name == "fused" else OPTIMIZERS[name])
    learn = learner(model, data, opt_func=OPTIMIZERS[name], callback={"offload_optimizer": offload}, valid=[])
    for each in (stock, learn):
        each.fit_one_cycle(3 if name == "ranger" else 1, slice(1e-3, 1e-2), wd=0.1)
    assert learn.recorder.lrs == stock.recorder.lrs
    assert_same(weights(model), weights(stock.model.hf_model), atol=2e-5)
    homes = {value.device.type for value in state_tensors(learn.opt) if value.dim()}
    assert homes == {"cpu" if offload else KIND}


@pytest.mark.parametrize("precision", [None, "to_fp16", "to_bf16"])
def test_accumulation_clipping_and_logging_together(precision):
    model = tiny("gpt2")
    data = [batch(model, [9] * 4, seed) for seed in range(4)]  # With equal rows, tokens weigh as fastai's rows do.

    def callbacks(name):
        tracking = [SaveModelCallback(fname=name, with_opt=True), EarlyStoppingCallback(min_delta=9)]
        return [GradientAccumulation(8), GradientClip(0.5), CSVLogger(f"{name}.csv"), *tracking]

    stock = stock_learner(model, data, opt_func=optimizers.SGD, lr=0.1, cbs=callbacks("stock"))
    learn, start = learner(model, data, cbs=callbacks("split"), callback={"micro_batches": 3}), weights(model)
    if precision:
        getattr(learn, precision)()
    logs = []
    for each, name in ((stock, "stock"), (learn, "split")):
        each.fit(5)
        with open(f"{name}.csv") as file:
            logs.append([[float(row["train_loss"]), float(row["valid_loss"])] for row in csv.DictReader(file)])
    assert len(logs[0]) == 2
    assert_same(logs[1], logs[0], rtol=2e-3 if precision else 1e-5)
    found, expected = (
        torch.cat([(w - start[n]).flatten() for n, w in weights(m).items()]) for m in (model, stock.model.hf_model)
    )
    assert (found - expected).norm() / expected.norm() < (0.03 if precision else 1e-4)


@pytest.mark.parametrize(("method", "half"), [("to_fp16", torch.float16), ("to_bf16", torch.bfloat16)])
def test_mixed_precision_takes_effect_on_every_stage(method, half):
    model, seen = tiny("gpt2", labels=3), set()
    learn = getattr(learner(model, batches(model), {0: [0, 1], "cpu": [2], 1: [3]}), method)()
    for block in model.transformer.h:
        block.mlp.register_forward_hook(lambda _, __, out: seen.add((str(out.device), out.dtype)))
    learn.fit(1)
    assert {pair for pair in seen if pair[0] != "meta"} == {(device, half) for device in devices_of(model)}
    seen.clear()
    learn.to_fp32().validate()
    assert {dtype for _, dtype in seen} == {torch.float32}


def test_an_overflow_skips_the_step():
    model = tiny("gpt2")
    before, learn = weights(model), learner(model, batches(model)).to_fp16(init_scale=2.0**60)
    learn.fit(1)
    assert_same(weights(model), before, 0, 0)


class LateCopies(TorchDispatchMode):
    """As on CUDA, a copy to the host that nobody waits for has not arrived when it is read."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_late = func is torch.ops.aten._to_copy.default and kwargs.get("non_blocking") and not args[0].is_cpu
        return torch.full_like(result, 3) if is_late and result.is_cpu else result


@pytest.mark.parametrize("order", [1, -1], ids=["cpu_first", "cpu_last"])
def test_fp16_with_a_stage_on_the_cpu_waits_for_its_copies(order):
    model, scales = tiny("llama"), []
    data = batches(model)[:2]
    expected, _ = plain_run(model, data)
    device_map = dict(zip(["cpu", 0][::order], ([0, 1], [2, 3]), strict=True))
    watch = Callback(after_train=lambda cb: scales.append(cb.scaler.get_scale()))
    learn = learner(model, data, device_map, cbs=[Record, watch], valid=[]).to_fp16(init_scale=128)
    with LateCopies():
        learn.fit(1)
    assert_same(learn.record.steps, expected, rtol=0.05, atol=2e-3)
    assert scales == [128]


def test_t5_under_fp16_recommends_bf16():
    model = tiny("t5")
    with pytest.warns(UserWarning, match="to_bf16"):
        learner(model, batches(model)).to_fp16().validate()


@pytest.mark.thinned
@pytest.mark.parametrize("method", [None, "to_fp16", "to_bf16"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_checkpoints_are_promoted(dtype, method):
    model = tiny("gpt_neox").to(dtype)
    data = batches(model)
    expected = plain_loss(copy.deepcopy(model).float(), *data[0]).item()
    learn = learner(model, data, opt_func=FusedAdamW, lr=1e-5)
    learn = getattr(learn, method)() if method else learn
    assert learn.validate(dl=data[:1])[0] == pytest.approx(expected, rel=0.01)
    for prepare in (learn.freeze, learn.unfreeze):
        prepare()
        before = weights(model)
        learn.fit(1)
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad and p.dim() == 2}
        assert all(p.dtype == torch.float32 and (p.cpu() != before[name]).any() for name, p in trained.items())
    assert learn.get_preds(dl=data)[0].isfinite().all()


@pytest.mark.thinned
@pytest.mark.parametrize("family", ["gpt2", "t5", "llama"])
@pytest.mark.parametrize("frozen", [1, -2, -1])
def test_frozen_stages(family, frozen):
    model = tiny(family)
    groups = hf_splitter(model)
    assert len(groups) == (5 if family == "t5" else 6)  # T5's only embedding is in the head's group.
    assert sorted(id(param) for group in groups for param in group) == sorted(map(id, model.parameters()))
    for param in (param for group in groups[:frozen] for param in group):
        param.requires_grad_(False)
    assert model.get_output_embeddings().weight.requires_grad
    assert_trains_like_plain(model, batches(model), train_bn=False, callback={"checkpointing": frozen == 1})


def test_fine_tune_and_weights_frozen_later_stay_put():
    model = tiny("gpt2")
    data = batches(model)
    stock, learn = stock_learner(model, data), learner(model, data, opt_func=optimizers.Adam)
    for each in (stock, learn):
        each.fine_tune(1, 1e-3)
    assert_same(weights(model), weights(stock.model.hf_model), atol=2e-5)
    learn.freeze()
    before = weights(model.transformer.h[0].mlp)
    learn.fit(1, wd=0.5)
    assert_same(weights(model.transformer.h[0].mlp), before, 0, 0)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_checkpointing_replays_dropout(family):
    def steps(checkpointing):
        model, calls = tiny(family, dropout=0.3), []
        layer = next(module for name, module in model.named_modules() if name.endswith(("c_fc", "wi")))
        options = {"checkpointing": checkpointing, "micro_batches": 1}
        learn = learner(model, batches(model), {0: [0, 1], 1: [2, 3]}, cbs=[Record], callback=options, valid=[])
        layer.register_forward_pre_hook(lambda _, args: calls.append(args[0].device.type))
        torch.manual_seed(1)
        learn.fit(1)
        return learn.record.steps, calls.count(KIND)

    (recomputed, more), (kept, calls) = steps(True), steps(False)
    assert_same(recomputed, kept)
    assert more == 2 * calls


@pytest.mark.parametrize("wrap", [lambda model: model, ModelParallelWrapper])
def test_the_callback_given_to_fit(wrap):
    model = tiny("gpt2")
    data = batches(model)
    stock = stock_learner(model, data)
    learn = Learner(DataLoaders(data, data), wrap(model), LMLoss(), splitter=hf_splitter)
    for _ in range(2):
        stock.fit(1)
        learn.fit(1, cbs=ModelParallelCallback())
    assert_same(weights(model), weights(stock.model.hf_model), atol=2e-5)
    assert_same(list(learn.validate()), list(stock.validate()))
    assert len(devices_of(model)) == 2


def test_a_callback_sees_whole_logits_in_order():
    class Keep(Callback):
        def after_batch(self):
            self.learn.kept = self.pred.cpu()

    model = tiny("t5")
    data = [batch(model)]
    expected, learn = plain_logits(model, *data[0]), learner(model, data, cbs=[Keep], valid=[])
    learn.fit(1)
    assert_same(learn.kept, expected)
