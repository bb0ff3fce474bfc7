"""A quantized model is saved, exported and merged, and what comes back computes the same."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers as hf
from fastai.callback.tracker import SaveModelCallback
from fastai.learner import load_learner
from hardware import never_rearranged, use_devices
from oracle import assert_same, devices_of, learner, plain_run
from safetensors.torch import load_file
from zoo import batches

from blurr_mp.all import FusedAdamW
from blurr_mp.learner import fingerprints, saved_shards

peft = pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")
from bases import adapted, by_transformers, load_base, logits, save_base  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:load_learner", "ignore:MatMul8bitLt")


@pytest.fixture(autouse=True)
def base(fresh_machine):
    save_base(attention_bias=True)


def on_cpu(model):
    return learner(model, batches(model)[2:], ["cpu"])


@pytest.mark.parametrize(
    ("kind", "waits"),
    [
        ("nf4", True),
        ("int8", False),
        *(pytest.param(*case, marks=pytest.mark.sweep) for case in [("nf4", False), ("fp4", True), ("int8", True)]),
    ],
)
def test_every_kind_of_file_gives_the_trained_model_and_training_goes_on(kind, waits):
    model, options = adapted(load_base(kind)), {"offload_weights": waits, "micro_batches": 1}
    data, error = batches(model)[:1], 2e-2 if kind == "int8" else 2e-5  # int8 rounds its inputs too.
    _, once = plain_run(adapted(by_transformers(kind)), data)
    learn = learner(model, data, use_devices(2), callback=options)
    learn.fit(1)
    expected = logits(learn.model, data)
    assert_same(expected, logits(once, data), atol=error)

    content = torch.load(learn.save("small", with_opt=False))
    assert all("lora_" in name or name.endswith(".bias") for name in content["model"])
    assert_same(logits(on_cpu(adapted(by_transformers(kind), 1)).load("small", with_opt=False).model, data), expected)

    assert torch.load(learn.save("whole", with_opt=False, with_base=True))["blurr_mp"] == 2
    other = adapted(load_base(kind, save_base("other", seed=1, attention_bias=True)), 1)
    other = learner(other, data, use_devices(2), callback=options)
    other.validate()  # An int8 layer moves its scales at its first use.
    assert_same(logits(other.load("whole", with_opt=False).model, data), expected)

    learn.export()
    exported = load_learner("export.pkl")
    assert_same(logits(exported.model, data), expected)
    assert devices_of(exported.model) == {"cpu"}

    reopened = peft.PeftModel.from_pretrained(by_transformers(kind), learn.save_pretrained("tuned"), torch_device="cpu")
    assert_same(logits(reopened, data), expected)

    merged = hf.AutoModelForCausalLM.from_pretrained(learn.save_pretrained("merged", merge=True))
    assert not hasattr(merged.config, "quantization_config")
    assert_same(logits(merged, data), expected, atol=error)

    learn.fit(1)
    assert_same(logits(learn.model, data), logits(plain_run(once, data)[1], data), atol=error)


def test_an_export_is_split_again_and_trains_on(monkeypatch):
    model, devices = adapted(load_base("int8")), use_devices(2)
    data = batches(model)[2:]
    learn = learner(model, data, devices)
    learn.fit(1)
    learn.export()
    monkeypatch.setattr("fastai.learner.default_device", lambda: torch.device(devices[0]))
    loaded = load_learner("export.pkl", cpu=False)
    layer = loaded.model.hf_model.get_base_model().model.layers[1].mlp.up_proj.base_layer
    assert layer.state.SCB.is_cpu and layer.state.CB.data_ptr() == layer.weight.data_ptr()
    loaded.dls = learn.dls
    loaded.fit(1)
    learn.fit(1)
    assert devices_of(loaded.model) == set(devices)
    assert_same(logits(loaded.model, data), logits(learn.model, data))


def test_the_best_model_is_small_and_comes_back():
    model = adapted(load_base("nf4"))
    learn = learner(model, batches(model)[2:], ["cpu"], opt_func=FusedAdamW)
    learn.fit(3, 0.01, cbs=SaveModelCallback(min_delta=100, with_opt=True))  # Only the first epoch counts.
    first, *_, last = (valid_loss for _, valid_loss in learn.recorder.values)
    assert "base" in torch.load("models/model.pth")
    assert learn.validate()[0] == pytest.approx(first) and last < first - 1e-3


@pytest.mark.parametrize(("kind", "named"), [("fp4", "fp4"), ("int8", "int8"), (None, "not quantized")])
def test_another_quantization_is_refused(kind, named):
    learn, other = on_cpu(adapted(load_base("nf4"))), on_cpu(adapted(load_base(kind)))
    learn.save("small")
    with pytest.raises(ValueError, match=f"q_proj.weight is {named}, and was nf4 with double quantization"):
        other.load("small")
    learn.save("whole", with_base=True)
    with pytest.raises(ValueError, match=f"is nf4 with double quantization in the file, and {named} in the model"):
        other.load("whole", strict=False)
    other.save("whole", with_base=True)
    with pytest.raises(ValueError, match=f"is {named} in the file"):
        learn.load("whole", strict=False)


def test_other_codes_pass_only_with_equal_scales_and_from_another_device():
    on_cpu(adapted(load_base("nf4"))).save("small")
    rounded_otherwise, tuned = load_base("nf4"), load_base()
    rounded_otherwise.model.layers[0].mlp.up_proj.weight.data[5] ^= 1
    rounded_otherwise = on_cpu(adapted(rounded_otherwise))
    with pytest.raises(ValueError, match=r"up_proj.weight has other values"):
        rounded_otherwise.load("small")

    up = tuned.model.layers[0].mlp.up_proj.weight.data
    up += 1e-5 * torch.randn_like(up)
    tuned = on_cpu(adapted(load_base("nf4", save_base("tuned", model=tuned))))
    with mock.patch.object(fingerprints, "_quantizer", return_value="another device"):
        with pytest.warns(UserWarning, match="quantized values differ"):
            rounded_otherwise.load("small", with_opt=False)
        with pytest.raises(ValueError, match=r"up_proj.weight has other values"):
            tuned.load("small")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"target_modules": ["c_attn", "wte"]}),
        ("gpt_neox", {"use_dora": True}),
        ("mixtral", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
    ],
)
def test_a_merged_model_is_written_shard_by_shard(family, options, monkeypatch):
    monkeypatch.setattr(saved_shards, "SHARD_BYTES", 1)
    model = adapted(load_base("nf4", save_base("base", family)), **options)
    data = batches(model)
    folder = on_cpu(model).save_pretrained("merged", merge=True)
    assert_same(logits(hf.AutoModelForCausalLM.from_pretrained(folder), data), logits(model, data), atol=2e-5)
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert files.keys() - {"lm_head.weight"} == load_file("base/model.safetensors").keys() - {"lm_head.weight"}
    assert {file.name for file in folder.glob("*.safetensors")} == set(files.values())
    assert len(set(files.values())) > 3


def test_the_merged_model_has_the_type_that_the_base_was_loaded_in():
    model = adapted(peft.prepare_model_for_kbit_training(load_base("nf4", dtype=torch.bfloat16), False))
    folder = on_cpu(model).save_pretrained("merged", merge=True)
    assert {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} == {torch.bfloat16}
    assert hf.AutoConfig.from_pretrained(folder).dtype == torch.bfloat16
    merged, data = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), batches(model)
    assert_same(logits(merged, data), logits(model, data), atol=5e-2)


def test_a_classifiers_adapter_opens_with_a_quantized_copy_of_its_base(monkeypatch):
    monkeypatch.setattr("peft.peft_model.infer_device", lambda: "cpu")  # safetensors knows no virtual devices.
    model = adapted(load_base("nf4", auto=hf.AutoModelForSequenceClassification, num_labels=3), task_type="SEQ_CLS")
    folder, data = on_cpu(model).save_pretrained("tuned"), batches(model)
    reopened = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, device_map="cpu")
    assert reopened.is_loaded_in_4bit and Path(folder, "adapter_base").is_dir()
    assert_same(logits(never_rearranged(reopened), data), logits(model, data))


def test_a_model_without_adapters_is_saved_quantized():
    model = load_base("nf4")
    data = batches(model)
    reopened = by_transformers(None, on_cpu(model).save_pretrained("packed"))
    assert reopened.is_loaded_in_4bit
    assert_same(logits(reopened, data), logits(model, data))
