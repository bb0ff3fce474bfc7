"""Recomputing a part of a block changes no number, keeps less, and comes before checkpointing."""

import pytest
import torch
from adapted import step, with_lora
from hardware import use_devices
from oracle import Record, assert_same, learner, plain_loss, plain_run, weights
from torch import nn
from zoo import FAMILIES, batch, batches, tiny, tiny_config

from blurr_mp.all import plan_training
from blurr_mp.model.structure import read_structure
from blurr_mp.planning.choices import Choices
from blurr_mp.planning.plan import execution_of
from blurr_mp.planning.schedules.policy import SchedulePolicy
from blurr_mp.step.cheap_layers import cheap_layers, recomputing_cheap_layers
from blurr_mp.step.transforms import Recompute, StepSetup, transformed

IN_PART = [Recompute.CHEAP_LAYERS, Recompute.MLP]


def assert_changes_no_bit(model, level, fuses, autocast=None):
    data, setup = batch(model), {"fuses_layers": fuses}
    expected = step(model, data, setup, autocast)
    found = step(model, data, setup | {"recomputed": dict.fromkeys(range(4), level)}, autocast)
    assert_same(found, expected, rtol=0, atol=0)


@pytest.mark.thinned
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("level", IN_PART, ids=lambda level: level.name)
@pytest.mark.parametrize("fuses", [False, True])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_no_bit_changes_with_dropout_on(family, level, fuses, autocast):
    assert_changes_no_bit(tiny(family, dropout=0.2), level, fuses, autocast)


@pytest.mark.parametrize("family", ["gpt_neox", "llama"])
@pytest.mark.parametrize("level", IN_PART, ids=lambda level: level.name)
def test_no_bit_changes_under_lora_on_a_bf16_base(family, level):
    assert_changes_no_bit(with_lora(tiny(family).bfloat16(), lora_dropout=0.2), level, True, torch.bfloat16)


@pytest.mark.thinned
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("policy", [SchedulePolicy(), SchedulePolicy(backlog=3)], ids=["1F1B", "deferred"])
def test_every_level_at_once_trains_like_plain_pytorch(family, policy):
    model = tiny(family)
    data = batches(model)
    expected, trained = plain_run(model, data)
    learn = learner(model, data, use_devices(2), cbs=[Record])
    levels = {"checkpointed": frozenset({1}), "mlps": frozenset({2}), "cheap_layers": frozenset({0})}
    learn.model_parallel._driver.engine.choices = Choices(micro_batches=3, policy=policy, **levels)
    learn.fit(1)
    assert learn.model_parallel._driver.engine.recomputed_in_part == {0: Recompute.CHEAP_LAYERS, 2: Recompute.MLP}
    assert_same(learn.record.steps, expected)
    assert_same(weights(model), weights(trained))


@pytest.mark.parametrize(
    "setup", [{}, {"recomputed": {1: Recompute.MLP}}, {"checkpointed": {1}, "mlp_tokens": 8}], ids=str
)
def test_a_graph_that_is_retained_gives_its_gradients_twice(setup):
    model = tiny("llama").train()
    with transformed(model, read_structure(model).blocks, StepSetup(fuses_layers=True, **setup)):
        loss = plain_loss(model, *batch(model))
    first, second = (torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for _ in range(2))
    assert_same(first, second, rtol=0, atol=0)


def gradient_of(block, recomputes):
    torch.manual_seed(1)
    inputs = torch.randn(3, 8, requires_grad=True)
    with recomputing_cheap_layers(block) if recomputes else torch.enable_grad():
        loss = block(inputs * 2).square().sum()
    return torch.autograd.grad(loss, [inputs, *block.parameters()])


class Clipped(nn.Linear):
    """Changes its input behind autograd's back."""

    def forward(self, inputs):
        with torch.no_grad():
            inputs.clamp_(max=0.1)
        return super().forward(inputs)


class ClippedCopy(Clipped):
    def forward(self, inputs):
        return super().forward(inputs.clone())


class ClippedInDouble(Clipped):
    def forward(self, inputs):
        return super().forward(inputs.double())


class SavesAView(nn.Linear):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, inputs, weight):
            ctx.save_for_backward(inputs.view(-1, 8), weight)
            return inputs @ weight.T

        @staticmethod
        def backward(ctx, grad):
            rows, weight = ctx.saved_tensors
            return grad @ weight, grad.T @ rows

    def forward(self, inputs):
        return self.Product.apply(inputs, self.weight) + self.bias


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.GELU(), Clipped(8, 8)],
        lambda: [nn.GELU(), ClippedCopy(8, 8)],
        lambda: [nn.GELU(), ClippedInDouble(8, 8).double()],
        lambda: [nn.GELU(), SavesAView(8, 8)],
        lambda: [nn.LayerNorm(8), nn.SiLU(inplace=True), nn.Linear(8, 8)],
        lambda: [nn.RReLU(), nn.Linear(8, 8)],
        lambda: [nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.5), nn.Linear(8, 8)],
    ],
    ids=["written", "copy written", "conversion written", "view", "in place", "random", "one after another"],
)
def test_an_output_that_would_not_come_back_is_kept(layers):
    block = nn.Sequential(*layers())
    assert_same(gradient_of(block, True), gradient_of(block, False), rtol=0, atol=0)


def test_a_saved_tensor_that_is_overwritten_is_still_noticed():
    block, inputs = nn.Sequential(nn.GELU(), nn.Linear(8, 8)), torch.randn(3, 8, requires_grad=True) * 2
    with recomputing_cheap_layers(block):
        loss = block(inputs).sum()
    inputs.add_(1)
    with pytest.raises(RuntimeError, match="changed by an in-place operation"):
        loss.backward()


def test_a_layer_with_a_hook_runs_only_once():
    block = tiny("gpt2").transformer.h[0]
    block.ln_2.register_forward_hook(lambda *_: None)
    assert cheap_layers(block) == [block.ln_1, block.mlp.act]


def test_as_memory_shrinks_the_cheap_layers_go_first():
    def plan(capacity, **options):
        job = {"batch_size": 1, "seq_len": 64, "headroom": 0, "optimizer": "sgd"}
        return plan_training(tiny_config("gpt2"), [int(capacity)], **job, **options)

    roomy, leanest = (plan(2**30, checkpointing=on).peak_bytes[0] for on in (False, True))
    plans = [plan(roomy - share * (roomy - leanest)) for share in (0, 0.01, 0.1, 0.6, 1)]
    levels = [[execution_of(found).savings.level_of(block) for block in range(4)] for found in plans]
    assert all(found.fits for found in plans)
    assert [max(own).name for own in levels] == ["NOTHING", "CHEAP_LAYERS", "CHEAP_LAYERS", "MLP", "BLOCK"]
    assert [found.step_seconds for found in plans] == sorted(found.step_seconds for found in plans)
    assert "recomputes the norms and activation functions of block 0." in str(plans[1])
    assert plans[1].to_dict()["blocks_recomputing_norms"] == [0]
    assert not plan(roomy - 1, checkpointing=False).fits
