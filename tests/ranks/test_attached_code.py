"""Hooks, patches and computed weights act as on one device, or the layout is refused by name."""

import copy
import types

import pytest
import torch
import torch.distributed as dist
from fastai.callback import hook
from fastai.callback.training import GradientAccumulation
from oracle import VERIFIED, assert_same, plain_loss, plain_run, weights
from spreading import BASIC, DP, OVERLAP, PP, SHARD, TP, assert_weights, everyones, layouts, spread
from torch import nn
from torch.nn.utils import parametrize, prune
from transformers import GPT2LMHeadModel
from zoo import batches, tiny

from blurr_mp.all import plan_training
from blurr_mp.model.hook_internals import is_patched
from blurr_mp.model.structure import read_structure
from blurr_mp.step.tensor_survey import survey_split

on_ranks = pytest.mark.on_ranks


def small(family="gpt2", **changes):
    return tiny(family, num_hidden_layers=2, **changes)


def train_plainly(model, data, batches_per_step=1):
    """In place, because a copy of a weight has no hooks."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for number, (inputs, targets) in enumerate(data, 1):
        (plain_loss(model.train(), inputs, targets) / batches_per_step).backward()
        if number % batches_per_step == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model


def assert_exact(attach, layout, *, ranks=(0, 1, 2, 3), family="gpt2"):
    """`attach` changes a model in place, on the given ranks."""
    model, plain = small(family), small(family)
    data = batches(model)[:2]
    attach(plain)
    if dist.get_rank() in ranks:
        attach(model)
    learn = spread(model, data, layout | VERIFIED, valid=[])
    learn.fit(1)
    assert_weights(learn, train_plainly(plain, data), atol=1e-5)
    return learn


def normalize_gradients(model):
    """The tied embedding, a packed column layer, a row layer and a norm"""
    for name in ("wte.weight", "h.0.attn.c_attn.weight", "h.1.mlp.c_proj.weight", "ln_f.bias"):
        model.transformer.get_parameter(name).register_hook(lambda grad: grad.flip(0) / grad.norm())


@pytest.mark.thinned(3)
@on_ranks
@pytest.mark.virtual_too
@layouts(*BASIC, SHARD | TP)
def test_a_gradient_hook_gets_the_whole_gradient(layout):
    assert_exact(normalize_gradients, layout)


@on_ranks
@layouts(PP)
def test_a_gradient_hook_on_one_rank_counts_for_all(layout):
    assert_exact(normalize_gradients, layout, ranks=[0])


@pytest.mark.thinned(1)
@on_ranks
@layouts(DP, SHARD)
def test_gradient_hooks_see_each_accumulated_batch_and_come_and_go(layout):
    def attach(model):
        return model.transformer.wte.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))

    model, plain = small(), small()
    inputs, targets = batches(model)[1]
    data = [(inputs, targets), ({name: rows.flip(0) for name, rows in inputs.items()}, targets.flip(0))]
    learn = spread(model, data, layout, cbs=[GradientAccumulation(12)], valid=[])
    learn.validate(dl=data[:1])  # The model is spread before it gets the hook.
    handles = attach(model), attach(plain)
    for _ in range(2):
        learn.fit(1)
        assert_weights(learn, train_plainly(plain, data, batches_per_step=2), atol=1e-5)
        for handle in handles:
            handle.remove()


def clamp_after_accumulating(model):
    def clamp(param):
        param.grad.clamp_(-0.001, 0.001)

    model.transformer.h[1].mlp.c_fc.weight.register_post_accumulate_grad_hook(clamp)


@on_ranks
@layouts(DP, PP)
def test_a_hook_after_accumulation(layout):
    assert_exact(clamp_after_accumulating, layout)


def ban_first_tokens(logits):
    return logits.index_fill(-1, torch.arange(3, device=logits.device), -30) * (1 + logits.std(-1, keepdim=True))


def hook_the_head(model):
    model.lm_head.register_forward_hook(lambda _, __, logits: ban_first_tokens(logits))


def subclass(model):
    class Banning(GPT2LMHeadModel):
        def forward(self, input_ids=None, **kwargs):
            output = GPT2LMHeadModel.forward(self, input_ids, **kwargs)
            output.logits = ban_first_tokens(output.logits)
            return output

    model.__class__ = Banning


def hook_whole_tensors(model):
    for module in (model.transformer.wte, model.transformer.h[0].mlp):
        module.register_forward_hook(lambda _, __, output: output - output.mean(-1, keepdim=True).square())


@pytest.mark.thinned(2)
@on_ranks
@layouts(TP)
@pytest.mark.parametrize("attach", [hook_the_head, subclass, hook_whole_tensors])
def test_code_that_can_be_shown_whole_tensors(attach, layout):
    assert_exact(attach, layout)


@on_ranks
@layouts(TP)
def test_a_summary_may_hook_every_layer(layout):
    model = small()
    learn = spread(model, batches(model), layout)
    assert len(hook.layer_info(learn, batches(model)[0][0])) > 10


def hooking(name):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda _, __, output: output.flip(-1))


def patching(name):
    def patch(model):
        module = model.get_submodule(name)
        module.forward = types.MethodType(lambda self, inputs: type(self).forward(self, inputs).flip(-1), module)

    return patch


def pruning(name):
    def attach(model):
        with torch.no_grad():
            prune.l1_unstructured(model.get_submodule(name), "weight", 0.5)

    return attach


def parametrizing(name):
    return lambda model: parametrize.register_parametrization(model.get_submodule(name), "weight", nn.Softmax(0))


def retyping(name):
    class Rounding(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs).round(decimals=2)

    return lambda model: setattr(model.get_submodule(name), "__class__", Rounding)


@on_ranks
@layouts(TP)
def test_code_that_would_see_a_slice_is_refused(layout):
    mlp = "model.layers.1.mlp"
    refusals = [
        (hooking, f"{mlp}.up_proj", "has a hook"),
        (hooking, f"{mlp}.down_proj", "has a hook"),
        (hooking, f"{mlp}.act_fn", "has a hook"),
        (patching, f"{mlp}.up_proj", "is patched"),
        (patching, mlp, "is patched"),
        (patching, "lm_head", "is patched"),
        (pruning, f"{mlp}.down_proj", "is computed"),
        (parametrizing, "model.embed_tokens", "is computed"),
        (parametrizing, f"{mlp}.up_proj", "is computed"),
        (retyping, f"{mlp}.up_proj", "is a Rounding"),
    ]
    for change, name, reason in refusals:
        model = small("llama")
        change(name)(model)
        with pytest.raises(ValueError, match=f"with tp=2: .*{name} {reason}.*tp=1"):
            spread(model, [], layout)


@on_ranks
@layouts(TP, SHARD)
def test_a_hook_that_comes_after_the_spreading_is_refused(layout):
    model = small()
    learn = spread(model, batches(model)[:1], layout)
    learn.fit(1)
    clamp_after_accumulating(model)
    with pytest.raises(ValueError, match=r"h\.1\.mlp\.c_fc\.weight has a hook from register_post"):
        learn.validate()
    if "tp" in layout:
        hooking("transformer.h.0.mlp.act")(model)
        model.transformer.h[1].mlp.c_fc.weight.requires_grad_(False)._post_accumulate_grad_hooks.clear()
        with pytest.raises(ValueError, match=r"h\.0\.mlp\.act has a hook"):
            learn.validate()


def test_the_planner_leaves_out_what_would_be_refused():
    def layout_for(model):
        return plan_training(model, "2x1GiB", nodes=1, batch_size=1, seq_len=64, speeds=speeds).layout

    speeds = {"fp32_flops": 1e6, "launch_seconds": 0}  # One row, and slow devices: only tp gains anything.
    assert layout_for(small("llama"))["tp"] == 2
    hooked = small("llama")
    hooking("model.layers.1.mlp.up_proj")(hooked)
    assert layout_for(hooked)["tp"] == 1


def test_a_kernel_from_the_hub_is_no_patch():
    module = nn.SiLU()
    module.forward = torch.relu
    assert is_patched(module)
    module._kernel_repo = "kernels-community/activation"
    assert not is_patched(module)


@pytest.mark.thinned(4)
@on_ranks
@pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "plain"])
@layouts(TP, DP, SHARD, PP)
def test_transformers_own_checkpointing(layout, reentrant):
    def attach(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    assert_exact(attach, layout, family="llama")
    if "tp" in layout:
        model = small("llama")
        attach(model)
        with pytest.raises(ValueError, match="overlap=True: transformers' gradient checkpointing is on"):
            spread(model, [], OVERLAP)


def with_learned_activation():
    model = small()
    for block in model.transformer.h:
        block.mlp.act = nn.PReLU()
    return model


@on_ranks
@pytest.mark.parametrize("case", ["phi", "activation"])
@layouts(TP)
def test_whole_weights_within_a_ranks_own_heads_or_columns(layout, case):
    model = tiny("phi", qk_layernorm=True) if case == "phi" else with_learned_activation()
    data = batches(model)
    _, trained = plain_run(copy.deepcopy(model), data, lr=0.5)
    learn = spread(model, data, layout, lr=0.5)
    learn.fit(1)
    assert_weights(learn, trained, atol=1e-5)
    small_weights = {name: value for name, value in weights(model).items() if "layernorm" in name or "act" in name}
    assert_same(*everyones(small_weights), rtol=0, atol=0)


class Gated(nn.Module):
    """An MLP with a gate that no plan mentions, and that reads the whole input."""

    def __init__(self, mlp):
        super().__init__()
        self.c_fc, self.c_proj, self.gate = mlp.c_fc, mlp.c_proj, nn.Linear(32, 1)

    def forward(self, hidden):
        return self.c_proj(self.c_fc(hidden) * self.gate(hidden))


def test_a_model_whose_slices_would_not_add_up_is_refused():
    gated, normed = small(), small("cohere", use_qk_norm=True)
    gated.transformer.h[1].mlp = Gated(gated.transformer.h[1].mlp)
    for model, cause in ((gated, "mix whole tensors with slices"), (normed, "fails on slices")):
        with pytest.raises(ValueError, match=f"{type(model).__name__} cannot be run with tp=2.*{cause}.*pp or shard"):
            survey_split(model, read_structure(model), 2)
