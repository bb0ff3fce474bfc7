"""The layouts under test, a `Learner` that is spread over ranks, and the means to compare it with plain PyTorch."""

import copy
import os
from contextlib import contextmanager
from functools import cache
from math import prod
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fastai.callback.core import Callback
from fastai.callback.progress import ProgressCallback
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD
from oracle import assert_same, learner, weights
from torch.distributed.tensor import DTensor
from zoo import batches, tiny

from blurr_mp.all import LMLoss, hf_splitter

# Left to itself, the planner would neither cut a tiny model's batches nor interleave or overlap them.
DP = {"dp": 2, "shard": False, "micro_batches": 2}
SHARD = {"dp": 2, "shard": True}
PP = {"pp": 2, "micro_batches": 4}
TP = {"tp": 2, "overlap": False}
OVERLAP = TP | {"overlap": True}
INTERLEAVED = PP | {"interleave": 2}
BASIC = [DP, SHARD, PP, TP]


def world_size(layout):
    return prod(layout.get(axis, 1) for axis in ("dp", "pp", "tp"))


def layout_name(layout):
    """Such as "dp2_shard_tp2", which `-k` can select."""
    shown = {name: value for name, value in layout.items() if value and name != "micro_batches"}
    return "_".join(name if value is True else f"{name}{value}" for name, value in shown.items())


def layouts(*chosen):
    """Parametrize a test's `layout`."""
    return pytest.mark.parametrize("layout", chosen, ids=layout_name)


class CheckPlan(Callback):
    """Fails unless the plan that an epoch ran under had what the layout asks for."""

    def __init__(self, layout):
        self.asked = layout

    def after_train(self):
        plan, asked = self.learn.model_parallel.plan, self.asked
        for name in asked.keys() & {"dp", "pp", "tp", "shard", "interleave", "overlap"}:
            assert plan.layout[name] == asked[name], f"Asked for {asked}, and got {plan.layout}."
        if "micro_batches" in asked:
            assert min(2, asked["micro_batches"]) <= plan.micro_batches <= asked["micro_batches"], plan
        if asked.get("checkpointing"):
            assert plan.checkpointed_blocks == sorted({b for blocks in plan.device_map.values() for b in blocks}), plan
        if asked.get("offload_optimizer"):
            assert plan.offload_optimizer, plan


class StepLosses(Callback):
    def before_fit(self):
        self.seen = []

    def after_batch(self):
        if self.training:
            self.seen.append(self.loss.item())


def spread(model, data, layout, cbs=(), **kwargs):
    """The oracle's `learner`, on this world's ranks."""
    return learner(model, data, callback={"timeout": 60} | layout, cbs=[CheckPlan(layout), *cbs], **kwargs)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@cache
def _hosts():
    return dist.new_group(backend="gloo")


def everyones(value):
    """Each rank's `value`."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, _hosts())
    return values


def whole_weights(learn):
    return torch.load(learn.save("weights", with_opt=False), map_location="cpu", weights_only=True)["model"]


def assert_weights(learn, expected, **tolerances):
    found, wanted = whole_weights(learn), weights(expected)
    assert_same({name: found[name] for name in wanted}, wanted, **tolerances)


@contextmanager
def watching_all_reduce():
    """The tensor of each call that sums numbers, and not the flags that the ranks agree on."""
    calls, real = [], dist.all_reduce

    def record(tensor, *args, **kwargs):
        if tensor.is_floating_point():
            calls.append(tensor)
        return real(tensor, *args, **kwargs)

    with mock.patch.object(dist, "all_reduce", record):
        yield calls


class Unwrapped(torch.nn.Module):
    def __init__(self, hf_model):
        super().__init__()
        self.hf_model = hf_model

    def forward(self, inputs):
        return self.hf_model(**inputs).logits


def fit_twice(learn):
    learn.fit(2)


def assert_like_stock_fastai(
    layout, *, script=fit_twice, family="gpt2", labels=None, cbs=(), loss_func=None, opt_func=SGD, atol=1e-5
):
    """Run `script` on a spread `Learner` and on a stock one over the whole model, and compare their weights."""
    model = tiny(family, labels)
    data, whole = batches(model), copy.deepcopy(model)
    loss_func = loss_func or (CrossEntropyLossFlat() if labels else LMLoss(shift=True))
    options = {"opt_func": opt_func, "lr": 0.01}
    stock_loss, stock_cbs = copy.deepcopy((loss_func, list(cbs)))
    stock = Learner(
        DataLoaders(data, data), Unwrapped(whole), stock_loss, splitter=hf_splitter, cbs=stock_cbs, **options
    )
    stock.remove_cb(ProgressCallback)
    learn = spread(model, data, layout, cbs=cbs, loss_func=loss_func, **options)
    with learn.no_logging():
        script(learn)
    with (
        stock.no_logging(),
        mock.patch.dict(os.environ, WORLD_SIZE="1"),
    ):  # Or fastai would gather from the other ranks.
        script(stock)
    assert_weights(learn, whole, atol=atol)
