"""`save_pretrained(folder, merge=True)` writes a plain model with the adapter's logits, and changes nothing."""

import copy
from pathlib import Path

import pytest
import torch
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from hardware import use_devices, vgpu
from oracle import assert_same, learner, plain_logits, weights
from safetensors.torch import load_file
from zoo import batch, batches, tiny

from blurr_mp.all import FusedAdamW, LMLoss, deparallelize

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": "all-linear"} | options)


def as_if_trained(base, *configs):
    model = peft.get_peft_model(base, configs[0])
    for number, config in enumerate(configs[1:]):
        model.add_adapter(f"more{number}", config)
    if configs[1:]:
        model.base_model.set_adapter(list(model.peft_config))
    for param in model.parameters():
        if param.requires_grad:
            param.data += 0.1 * torch.randn_like(param)
    return model


def opened(model, folder):
    """The model in `folder`, which must have exactly the weights that its class expects."""
    assert not list(Path(folder).glob("adapter*"))
    plain, found = type(model.get_base_model()).from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    return plain


def assert_merges(model, learn=None):
    data = batch(model)
    before = weights(model)
    plain = opened(model, (learn or learner(model, [data], use_devices(2))).save_pretrained("out", merge=True))
    assert_same(weights(model), before, rtol=0, atol=0)
    assert_same(plain_logits(plain, *data), plain_logits(deparallelize(model).eval(), *data), atol=2e-5)
    return plain


TIED = {"tie_word_embeddings": True}
CASES = {
    "conv1d": ("gpt2", {}, [lora(use_rslora=True, lora_dropout=0.5, bias="all")], True),
    "dora": ("gpt2", {}, [lora(use_dora=True)], True),
    "dora and embeddings": ("llama", {}, [lora(use_dora=True, target_modules=["embed_tokens", "q_proj"])], False),
    "tied embeddings": ("gpt2", {}, [lora(target_modules=["wte", "c_attn"])], False),
    "tied head": ("llama", TIED, [lora(target_modules=["lm_head"])], False),
    "tied head, copied": ("gpt2", {}, [lora(modules_to_save=["lm_head", "ln_f"])], False),
    "tied head with a bias": ("bert", {}, [lora(target_modules=["word_embeddings", "query"])], False),
    "tokens": ("llama", TIED, [lora(trainable_token_indices=[3, 50])], True),
    "three ties": ("t5", {}, [lora(target_modules=["q", "lm_head"])], True),
    "two adapters": ("llama", {}, [lora(), lora(r=3, use_dora=True, target_modules=["v_proj"])], False),
    "experts": ("mixtral", {}, [lora(target_modules=[], target_parameters=["gate_up_proj", "down_proj"])], False),
    "ia3": ("t5", {}, [peft.IA3Config()], True),
}


@pytest.mark.parametrize("case", CASES)
def test_the_plain_model_has_the_adapters_logits(case):
    family, changes, configs, is_tied = CASES[case]
    plain = assert_merges(as_if_trained(tiny(family, **changes), *copy.deepcopy(configs)))
    assert plain.config.tie_word_embeddings == is_tied


def test_a_classifier_keeps_its_head_and_labels_and_replaces_its_adapter():
    names = {0: "no", 1: "yes", 2: "maybe"}
    model = as_if_trained(tiny("roberta", 3, id2label=names), lora(task_type="SEQ_CLS"))
    learn = learner(model, batches(model))
    learn.save_pretrained("out")
    with pytest.warns(UserWarning, match="adapter_config.json"):
        learn.save_pretrained("out", merge=True)
    assert assert_merges(model, learn).config.id2label == names


@pytest.mark.parametrize("change", ["merged", "disabled", "scaled"])
def test_the_adapter_is_taken_as_it_is_now(change):
    model = as_if_trained(tiny("llama"), lora(modules_to_save=["norm"]))
    learn = learner(model, batches(model))
    layer = model.get_base_model().model.layers[0].mlp.up_proj
    changes = {"merged": model.merge_adapter, "disabled": model.base_model.disable_adapter_layers}
    changes.get(change, lambda: layer.scale_layer(3))()
    assert_merges(model, learn)


def test_a_bf16_base_is_merged_in_fp32_and_rounded_once():
    model = as_if_trained(tiny("llama", 3).bfloat16(), lora(task_type="SEQ_CLS"))
    learn = learner(model, batches(model)[:1]).to_bf16()
    learn.fit(1)
    saved = load_file(learn.save_pretrained("out", merge=True) / "model.safetensors")
    expected = deparallelize(model).float().merge_and_unload().bfloat16()
    assert_same(saved, weights(expected), rtol=0, atol=0)
    assert type(expected).from_pretrained("out").dtype == torch.bfloat16


def test_training_goes_on_bit_for_bit():
    def train(merges):
        model = as_if_trained(tiny("gpt2", dropout=0.1), lora(lora_dropout=0.1, target_modules=["c_attn", "wte"]))
        learn = learner(model, batches(model)[:1], opt_func=FusedAdamW, lr=0.01)
        learn.fit(1)
        if merges:
            learn.save_pretrained("out", merge=True)
        learn.fit(1)
        assert model.config.tie_word_embeddings
        return weights(model), torch.get_rng_state()

    assert_same(train(merges=True), train(merges=False), rtol=0, atol=0)


@pytest.mark.virtual
def test_no_device_takes_part():
    model = as_if_trained(tiny("llama").bfloat16(), lora())
    learn = learner(model, batches(model), use_devices(2))
    for index in range(2):
        vgpu.reset_peak_memory_stats(index)
    learn.save_pretrained("out", merge=True)
    assert all(vgpu.max_memory_allocated(i) == vgpu.memory_allocated(i) for i in range(2))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lora(task_type="CAUSAL_LM", alora_invocation_tokens=[5]), "LoraConfig .* depends on the input"),
        (lora(lora_bias=True), "peft cannot merge model.layers.0.self_attn.q_proj .*no bias"),
        (peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1), "AdaptionPromptConfig adapter cannot be merged"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PromptTuningConfig"),
    ],
)
def test_what_cannot_be_merged_is_refused_and_nothing_is_written(config, message):
    model = peft.get_peft_model(tiny("llama"), config)
    with pytest.raises(ValueError, match=message):
        learner(model, batches(model), ["cpu"]).save_pretrained("out", merge=True)
    assert not list(Path().iterdir())


def test_a_merge_that_is_wrong_is_found(monkeypatch):
    monkeypatch.setattr(peft.tuners.lora.Linear, "get_delta_weight", lambda *_: 0)
    model = as_if_trained(tiny("llama"), lora())
    with pytest.raises(ValueError, match="would give different outputs"):
        learner(model, batches(model)).save_pretrained("out", merge=True)


def test_merge_is_never_ignored():
    model = tiny("llama")
    learn = learner(model, batches(model), ["cpu"])
    assert_same(weights(type(model).from_pretrained(learn.save_pretrained("out", merge=True))), weights(model))
    model.add_adapter(lora())
    with pytest.raises(ValueError, match="needs a PeftModel"):
        learn.save_pretrained("out", merge=True)
    with pytest.raises(ValueError, match="needs the callback"):
        Learner(DataLoaders([], []), as_if_trained(tiny("llama"), lora()), LMLoss()).save_pretrained("out", merge=True)
