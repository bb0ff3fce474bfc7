"""Fused layers compute what the modules do, and whatever is not known to is left alone."""

import copy
import gc
import weakref
from contextlib import nullcontext

import adapted
import bitsandbytes as bnb
import oracle
import peft
import pytest
import torch
import torch.nn.functional as F
import zoo
from hardware import use_devices, vgpu
from releases import needs
from torch import nn
from torch.nn.utils import prune
from torch.utils.flop_counter import FlopCounterMode
from transformers.activations import ACT2FN
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from blurr_mp.model.dry_run import twin
from blurr_mp.model.structure import read_structure
from blurr_mp.step import fused_layers
from blurr_mp.step.casts import WeightCasts
from blurr_mp.step.fused_layers import fused_forwards
from blurr_mp.step.shortcuts import Shortcut
from blurr_mp.step.transforms import StepSetup, transformed

FUSED = {"fuses_layers": True}
CHECKPOINTED = {"checkpointed": range(4)}
FLOATS = torch.float32, torch.bfloat16, torch.float16


def fused_forward(module):
    return fused_forwards(nn.Sequential(module), WeightCasts(), nullcontext).get(module)


def fused_names(model):
    forwards = fused_forwards(model, WeightCasts(), nullcontext)
    return {name for name, module in model.named_modules() if module in forwards}


def with_uneven_norms(model):
    """A new norm's weight is all ones or all zeros, which would hide a wrong formula."""
    for name, param in model.named_parameters():
        if "norm" in name:
            nn.init.normal_(param, 0.5, 0.3)
    return model


def lora_layer(base=None, **options):
    model = nn.Sequential(base or nn.Linear(64, 16))
    model.is_loaded_in_4bit = isinstance(base, bnb.nn.Linear4bit)
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=["0"], **options)
    layer = peft.inject_adapter_in_model(config, model)[0]
    nn.init.normal_(layer.lora_B.default.weight)
    return layer


def result_and_gradients(forward, layer, inputs, autocast=None):
    torch.manual_seed(0)
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        result = forward(inputs)
    leaves = [leaf for leaf in (inputs, *layer.parameters()) if leaf.requires_grad]
    return result, *torch.autograd.grad(result.float().sin().sum(), leaves)


def assert_close_for_16_bits(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert one.dtype == other.dtype
        assert (one.float() - other.float()).norm() < 0.03 * other.float().norm()


@pytest.mark.parametrize(
    ("family", "lora", "setup"),
    [
        ("llama", None, {}),
        ("llama", {"lora_dropout": 0.3}, {}),
        ("gemma2", {"lora_dropout": 0.3, "use_rslora": True}, CHECKPOINTED),
        ("qwen3", {"target_modules": ["q_proj", "down_proj"]}, {}),
        ("gpt2", {"fan_in_fan_out": True, "bias": "all"}, {}),
        ("mt5", None, CHECKPOINTED),
    ],
)
def test_a_fused_step_is_the_plain_one(family, lora, setup):
    model = with_uneven_norms(zoo.tiny(family, dropout=0.1))
    model = model if lora is None else adapted.with_lora(model, **lora)
    core = getattr(model, "get_base_model", lambda: model)()
    assert fused_names(core) and fused_names(core) == fused_names(twin(core))
    batch = zoo.batch(model)
    oracle.assert_same(adapted.step(model, batch, FUSED | setup), adapted.step(model, batch), atol=1e-5)


@pytest.mark.parametrize("kind", [LlamaRMSNorm, Gemma2RMSNorm, T5LayerNorm])
def test_a_norm_returns_what_its_own_code_would_for_any_types(kind):
    for given in FLOATS:
        for held in FLOATS:
            norm = kind(32, eps=0.3).to(held)
            nn.init.normal_(norm.weight)
            inputs = torch.randn(2, 3, 5, 32).transpose(1, 2).to(given).requires_grad_()
            found = result_and_gradients(fused_forward(norm), norm, inputs)
            assert_close_for_16_bits(found, result_and_gradients(norm, norm, inputs))


def test_a_module_is_known_by_what_it_does():
    renamed = type("Smoother", (LlamaRMSNorm,), {})
    misnamed = type("LlamaRMSNorm", (CohereLayerNorm,), {})
    assert fused_forward(renamed(8)) and not fused_forward(misnamed(8))
    fused = {name for name in ACT2FN if fused_forward(ACT2FN[name])}
    assert {"gelu_new", "gelu_fast", "gelu_pytorch_tanh"} <= fused
    assert not fused & {"gelu", "gelu_python", "gelu_10", "quick_gelu", "silu"}


def test_a_change_is_noticed_at_the_next_step():
    norm, inputs = LlamaRMSNorm(8), torch.randn(3, 8)
    fused_forward(norm)
    norm.variance_epsilon = 2.0
    oracle.assert_same(fused_forward(norm)(inputs), norm(inputs))
    with norm.register_forward_hook(lambda *_: None):
        assert not fused_forward(norm)
    norm.forward = lambda hidden: hidden
    assert not fused_forward(norm)


def test_probing_draws_no_random_number_and_keeps_no_module():
    activation = ACT2FN["gelu_python_tanh"]  # It holds a method of its own.
    activation.never_seen_before = True
    state, reference = torch.get_rng_state(), weakref.ref(activation)
    assert fused_forward(activation)
    del activation
    gc.collect()
    assert torch.equal(state, torch.get_rng_state()) and reference() is None


@pytest.mark.parametrize(
    ("base", "given", "autocast"),
    [
        ("bf16", torch.bfloat16, torch.bfloat16),
        ("bf16", torch.bfloat16, None),
        ("fp32", torch.float32, torch.float16),
        ("nf4", torch.bfloat16, torch.bfloat16),
        ("nf4", torch.float32, torch.bfloat16),
        ("nf4", torch.float32, None),
    ],
)
def test_lora_in_mixed_types(base, given, autocast):
    layers = {
        "fp32": lambda: nn.Linear(64, 16),
        "bf16": lambda: nn.Linear(64, 16, dtype=torch.bfloat16),
        "nf4": lambda: bnb.nn.Linear4bit(64, 16, compute_dtype=autocast or given, quant_type="nf4").to("cpu"),
    }
    layer = lora_layer(layers[base](), lora_dropout=0.2)
    layer.lora_A.float(), layer.lora_B.float()
    inputs = torch.randn(3, 7, 64, dtype=given, requires_grad=True)
    found = result_and_gradients(fused_forward(layer), layer, inputs, autocast)
    assert_close_for_16_bits(found, result_and_gradients(layer, layer, inputs, autocast))


def test_lora_with_a_frozen_factor_and_an_output_that_is_changed_in_place():
    layer, inputs = lora_layer(), torch.randn(3, 7, 64)
    layer.lora_A.requires_grad_(False)
    fused = fused_forward(layer)
    found = result_and_gradients(lambda rows: fused(rows).relu_(), layer, inputs)
    oracle.assert_same(found, result_and_gradients(lambda rows: layer(rows).relu_(), layer, inputs))


def test_other_kinds_of_lora_are_left_alone():
    hooked, pruned, patched, doubled = (lora_layer() for _ in range(4))
    hooked.lora_dropout.default.register_forward_hook(lambda *_: None)
    prune.l1_unstructured(pruned.lora_A.default, "weight", 0.5)
    patched.base_layer.forward = lambda rows: rows[..., :16]
    doubled.update_layer("second", 2, 2, config=peft.LoraConfig())
    doubled.set_adapter(["default", "second"])
    variants = [lora_layer(use_dora=True), lora_layer(lora_bias=True)]
    assert not any(map(fused_forward, [hooked, pruned, patched, doubled, *variants]))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.enable_adapters(False),
        lambda layer: layer.merge(),
        lambda layer: layer.scale_layer(3),
        lambda layer: layer.eval(),
    ],
)
def test_lora_follows_peft_within_a_step(change):
    layer, inputs = lora_layer(lora_dropout=0.5), torch.randn(7, 64, requires_grad=True)
    fused = fused_forward(layer)
    change(layer)
    oracle.assert_same(*(result_and_gradients(run, nn.Identity(), inputs) for run in (fused, layer)), atol=1e-5)


def test_a_second_derivative_is_refused():
    layer, inputs = lora_layer(), torch.randn(7, 64, requires_grad=True)
    with pytest.raises(RuntimeError, match="fuse=False"):
        torch.autograd.grad(fused_forward(layer)(inputs).sum(), inputs, create_graph=True)


def test_a_recomputation_does_no_more_products_than_with_stock_layers():
    model, flops = adapted.with_lora(zoo.tiny("llama")), []
    read_structure(model)
    counted = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    for setup in (CHECKPOINTED, CHECKPOINTED | FUSED):
        with FlopCounterMode(display=False, custom_mapping=counted) as counter:
            adapted.step(model, zoo.batch(model), setup)
        flops.append(counter.get_total_flops())
    assert flops[1] <= flops[0]


@pytest.mark.parametrize("checkpointing", [False, True, "by transformers"])
def test_a_backward_pass_after_the_step_recomputes_with_fused_layers(checkpointing):
    model = adapted.with_lora(with_uneven_norms(zoo.tiny("llama")))
    if checkpointing == "by transformers":
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def of_whole_batch(logits, targets):
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), targets[:, 1:].flatten())

    options = {"checkpointing": checkpointing is True}
    oracle.assert_trains_like_plain(
        model, zoo.batches(model), device_map=use_devices(2), loss_func=of_whole_batch, callback=options
    )


@pytest.mark.virtual
@needs(torch="2.9")  # Its RMS norm is one kernel.
def test_it_launches_fewer_kernels_and_keeps_less():
    model = adapted.with_lora(zoo.tiny("llama", num_hidden_layers=2).bfloat16()).get_base_model()
    blocks, ids = read_structure(model).blocks, torch.ones(4, 64, dtype=torch.long, device="vgpu:0")
    kernels, added = {}, {}
    for fuses in (False, True):
        placed = copy.deepcopy(model).to("vgpu:0")
        held = vgpu.memory_allocated(0)
        with vgpu.measure() as run, transformed(placed, blocks, StepSetup(fuses_layers=fuses)):
            with torch.autocast("vgpu", torch.bfloat16):
                output = placed.model(ids, use_cache=False).last_hidden_state
            output.sum().backward()
        kernels[fuses], added[fuses] = run.kernels[0], run.peak_bytes[0] - held
    assert kernels[True] < 0.7 * kernels[False] and added[True] < 0.75 * added[False]


def test_verify_turns_off_a_fusion_that_is_wrong(monkeypatch):
    model = zoo.tiny("gpt2")
    assert fused_names(model)
    monkeypatch.setattr(fused_layers, "_is_tanh_gelu", lambda module, _: module is model.transformer.h[1].mlp.act)
    monkeypatch.setattr(fused_layers, "_tanh_gelu", F.relu)
    with pytest.warns(UserWarning, match="fewer kernels is off, because in a trial"):
        oracle.assert_trains_like_plain(model, zoo.batches(model), device_map=use_devices(2), callback=oracle.VERIFIED)


def test_a_hook_on_a_layer_is_called_and_the_plan_does_not_count_on_fusing():
    model = adapted.with_lora(zoo.tiny("llama"))
    model.get_base_model().model.layers[1].mlp.up_proj.lora_A.default.register_forward_hook(lambda _, __, out: 2 * out)
    learn = oracle.assert_trains_like_plain(model, zoo.batches(model), device_map=use_devices(2))
    engine = learn.model_parallel._driver.engine
    assert not engine.shortcuts.allows(Shortcut.FUSED_LAYERS) and not engine.job.fuses_layers
