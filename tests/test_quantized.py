"""Quantized bases in one process: loaded like transformers' own, and trained like plain peft."""

import copy
import pickle
import warnings
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from chats import PAIRS, VOCAB, batches_in_order, chat_loaders, plain_dpo_loss, quiet_learner
from fastai.optimizer import SGD
from fastai.torch_core import params
from hardware import never_rearranged, use_devices, vgpu
from oracle import VERIFIED, Record, assert_same, learner, plain_logits
from quantizing import assert_same_steps, on_host, ours, plain_steps, saved, settings, theirs, with_lora
from room import allocated
from zoo import batch, batches, tiny, tiny_config

from blurr_mp.all import FusedAdamW, deparallelize, parallelize, plan_training
from blurr_mp.model.bnb_internals import bnb_layers
from blurr_mp.model.quantized import quantize_later
from blurr_mp.model.weights import allocated as rounded
from blurr_mp.model.weights import frozen_parts, weight_bytes

pytestmark = pytest.mark.filterwarnings("error:.*(is off, because|verify could not)")
ROUNDING = {"int8": 3e-3}  # Where the cut changes an input's last bit, it may round to another integer.


def trained(model, data, **callback):
    learn = learner(model, data, cbs=[Record], callback=VERIFIED | callback)
    learn.fit(1)
    return learn


def bits(model):
    """Packed values that are stored as floats may read as NaN."""
    return {name: tensor.reshape(-1).view(torch.uint8) for name, tensor in on_host(model).items()}


def homes(model):
    return {str(part.device) for part in frozen_parts(model)}


# Loading


@pytest.mark.parametrize(
    ("family", "kind", "stored", "options"),
    [
        ("llama", "nf4", torch.bfloat16, {"device_map": "auto"}),
        ("llama", "nf4_in_bf16", torch.bfloat16, {"device_map": "auto", "dtype": torch.float32}),
        ("gpt2", "fp4", torch.float32, {"dtype": torch.bfloat16}),
        ("gpt2", "int8", torch.float32, {"device_map": "auto"}),
        ("t5", "int8", torch.float32, {"device_map": "auto", "dtype": torch.float16}),  # It keeps `wo` in fp32.
    ],
)
def test_loading_gives_the_bits_of_from_pretrained(family, kind, stored, options):
    folder = saved(family, dtype=stored)
    model, plain = ours(folder, kind, **options), theirs(folder, kind, dtype=options.get("dtype"))
    assert_same(bits(model), bits(plain), 0, 0)
    assert [type(module) for module in model.modules()] == [type(module) for module in plain.modules()]
    assert model.config.to_diff_dict() == plain.config.to_diff_dict()
    assert model.is_quantized and type(model.hf_quantizer) is type(plain.hf_quantizer)
    assert homes(model) == (set(use_devices(2)) if "device_map" in options else {"cpu"})


@pytest.mark.virtual
def test_no_device_holds_more_than_one_weight_unquantized():
    folder, before = saved("llama", hidden_size=128, intermediate_size=128, num_hidden_layers=8), allocated()
    with vgpu.measure() as run:
        model = ours(folder, "nf4", device_map="auto")
    after = allocated()
    counted = sum(rounded(weight_bytes(tensor)) for tensor in (*model.parameters(), *model.buffers()))
    assert sum(after) - sum(before) == counted
    assert all(peak - held < 1.2 * 128 * 128 * 4 for peak, held in zip(run.peak_bytes, after, strict=True))


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_quantized_checkpoint_loads_as_it_is(kind):
    folder = saved("llama", dtype=torch.bfloat16)
    first = ours(folder, kind)
    first.save_pretrained(saved("llama", folder="packed"))
    assert_same(on_host(ours("packed", None, device_map="auto")), on_host(first), 0, 0)


def test_layers_that_the_file_lacks_are_not_quantized():
    model = ours(saved("roberta"), "nf4", hf.AutoModelForSequenceClassification, device_map="auto")
    assert bnb_layers(model.roberta) and not bnb_layers(model.classifier)
    model.save_pretrained(saved("roberta", folder="packed"))
    assert_same(on_host(theirs("packed", None)), on_host(model), 0, 0)
    trained(with_lora(model), batches(model)[:1])


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_pending_weight_is_quantized_when_it_is_needed(kind):
    plain, model = theirs(saved("llama"), kind, {"": "cpu"}), tiny("llama").eval()
    quantize_later(model, settings(kind), torch.float32)
    assert_same(on_host(copy.deepcopy(model)), on_host(plain), 0, 0)
    assert_same(plain_logits(model, *batch(model)), plain_logits(plain, *batch(model)), 0, 0)


# Training


@pytest.mark.thinned(3)
@pytest.mark.parametrize(
    ("family", "labels", "kind", "options"),
    [
        ("llama", None, "nf4", {"micro_batches": 3}),
        ("gpt2", 3, "fp4", {"micro_batches": 3, "checkpointing": True}),
        ("t5", None, "nf4", {"micro_batches": 2}),
        ("bert", None, "int8", {"micro_batches": 2, "checkpointing": True}),
        ("llama", None, "int8_outliers", {}),
        ("llama", None, "nf4", {"offload_weights": True}),
    ],
)
def test_lora_trains_like_plain_peft(family, labels, kind, options):
    folder = saved(family, labels)
    model = with_lora(ours(folder, kind, device_map="auto"))
    data = batches(model)
    expected = plain_steps(with_lora(theirs(folder, kind)), data)
    learn = trained(model, data, **options)
    assert_same_steps(learn.record.steps, expected, ROUNDING.get(kind, 1e-4))
    assert learn.model_parallel.plan.micro_batches == options.get("micro_batches", mock.ANY)


@pytest.mark.parametrize(("kind", "half"), [("nf4_in_bf16", torch.bfloat16), ("int8", torch.float16)])
def test_mixed_precision_leaves_the_base_as_it_is(kind, half):
    folder = saved("llama", dtype=half)
    model = with_lora(ours(folder, kind, device_map="auto"))
    data, base = batches(model)[:1], {k: v.clone() for k, v in bits(model).items() if "lora" not in k}
    expected = plain_steps(with_lora(theirs(folder, kind)), data, autocast=half)
    learn = learner(model, data, cbs=[Record], callback=VERIFIED)
    learn = learn.to_bf16() if half == torch.bfloat16 else learn.to_fp16(init_scale=1)
    learn.freeze_to(-2)
    learn.unfreeze()
    learn.fit(1)
    assert_same_steps(learn.record.steps, expected, 0.04)
    assert_same({name: bits(model)[name] for name in base}, base, 0, 0)


@pytest.mark.parametrize(("kind", "way"), [("int8", "dispatched"), ("nf4", "prepared"), ("fp4", "cpu")])
def test_a_model_that_the_user_loaded_trains(kind, way):
    def loaded(device_map):
        base = never_rearranged(theirs(folder, kind, device_map))
        return with_lora(peft.prepare_model_for_kbit_training(base) if way == "prepared" else base)

    folder = saved("llama")
    stages = {f"model.layers.{block}": block // 2 for block in range(4)}
    ends = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1}
    model, plain = loaded({"dispatched": stages | ends, "cpu": {"": "cpu"}}.get(way)), loaded(None)
    data = batches(model)[:1]
    with torch.no_grad():  # An int8 layer then holds its weight's scales.
        model(data[0][0]["input_ids"].to(model.device))
    assert_same_steps(trained(model, data).record.steps, plain_steps(plain, data), ROUNDING.get(kind, 1e-4))
    assert homes(model) == set(use_devices(2))


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_it_generates_the_same_wherever_it_is_moved(kind):
    folder, (first, second) = saved("llama"), use_devices(2)
    model, prompt = ours(folder, kind, device_map="auto"), torch.tensor([[5, 6, 7]], device=first)
    expected = theirs(folder, kind).generate(prompt, max_new_tokens=3).cpu()
    parts = frozen_parts(model)
    assert_same(model.generate(prompt, max_new_tokens=3).cpu(), expected)
    parallelize(model, {first: [0], second: [1, 2, 3]})
    assert_same(model.generate(prompt, max_new_tokens=3).cpu(), expected)
    assert homes(deparallelize(model)) == {"cpu"}
    assert [id(part) for part in frozen_parts(model)] == [id(part) for part in parts]
    revived = parallelize(pickle.loads(pickle.dumps(model)))
    assert_same(revived.generate(prompt, max_new_tokens=3).cpu(), expected)


def test_dpo_takes_the_quantized_base_for_its_reference():
    folder = saved("llama", vocab_size=VOCAB, max_position_embeddings=512, initializer_range=0.1)
    dls = chat_loaders(PAIRS, task="preference")
    dls.train = dls.train.new(dls.train.dataset)
    data, reference = batches_in_order(dls), theirs(folder, "nf4")
    expected = plain_steps(with_lora(theirs(folder, "nf4")), data, plain_dpo_loss(reference))
    learn = quiet_learner(dls, with_lora(ours(folder, "nf4")), cbs=[Record], opt_func=SGD)
    learn.fit(1, 0.1)
    assert_same_steps(learn.record.steps, expected, 1e-3)


# Refusals


def test_outliers_rule_out_cutting_and_packing():
    model = with_lora(ours(saved("llama", vocab_size=VOCAB, max_position_embeddings=512), "int8_outliers"))
    with pytest.raises(ValueError, match=r"micro_batches=2.*llm_int8_threshold=0"):
        trained(model, batches(model), micro_batches=2)
    with pytest.raises(ValueError, match=r"packed rows.*llm_int8_threshold=0"):
        quiet_learner(chat_loaders(pack=True, max_length=256), model).fit(1)


def test_training_needs_adapters_and_inference_does_not():
    model = ours(saved("llama"), "nf4_in_bf16")
    learn = learner(model, batches(model))
    learn.unfreeze()
    learn.validate()
    with pytest.raises(ValueError, match="has no adapters"):
        learn.fit(1)
    learn = learner(with_lora(model), batches(model), splitter=params)
    learn.unfreeze()
    with pytest.raises(ValueError, match="quantized and cannot train"):
        learn.fit(1)


def test_what_cannot_be_moved_is_refused_by_name():
    folder = saved("roberta")
    quantization = {"quantization_config": settings("nf4"), "device_map": {"": "cpu"}}
    with pytest.raises(ValueError, match=r"classifier\.dense .* not been quantized"):
        parallelize(hf.AutoModelForSequenceClassification.from_pretrained(folder, **quantization))
    in_16_bits = hf.BitsAndBytesConfig(load_in_8bit=True, llm_int8_has_fp16_weight=True)
    with pytest.raises(ValueError, match="llm_int8_has_fp16_weight"):
        ours(folder, None, quantization_config=in_16_bits)
    not_installed = mock.patch("blurr_mp.model.quantized.find_spec", return_value=None)
    with not_installed, pytest.raises(ValueError, match="pip install bitsandbytes"):
        ours(folder, "nf4")

    gptq = saved("llama", folder="gptq", quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(ValueError, match="quantized with gptq"):
        ours(gptq, None, device_map="auto")
    with pytest.raises(ValueError, match="quantized with gptq"):
        plan_training(gptq, "1GiB", batch_size=2, seq_len=8, lora_rank=2)


@pytest.mark.parametrize("stored", ["plain", "quantized", "adapter"])
def test_trying_a_model_on_the_cpu_leaves_its_weights_as_they_were(stored):
    folder = saved("llama")
    if stored != "plain":
        base = theirs(folder, "nf4")
        (with_lora(base) if stored == "adapter" else base).save_pretrained(stored)
        hf.AutoTokenizer.from_pretrained(folder).save_pretrained(stored)
    # An adapter's folder has no config of the model.
    config = {"config": hf.AutoConfig.from_pretrained(folder)} if stored == "adapter" else {}
    source, kind = (folder if stored == "plain" else stored), (None if stored == "quantized" else "nf4")
    tried, untried = (ours(source, kind, hf.AutoModelForCausalLM, **config) for _ in range(2))
    tried.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=1)
    assert_same(bits(parallelize(tried)), bits(untried), 0, 0)


@pytest.mark.parametrize(("kind", "put_back"), [("fp4", False), ("fp4", True), ("nf4", True)])
def test_a_weight_that_was_rearranged_for_the_cpu_is_refused(kind, put_back):
    """bitsandbytes puts the codes back for a state dict. The scales stay rounded, and single ones out of order."""
    model = theirs(saved("llama", hidden_size=128, intermediate_size=64), kind, {"": "cpu"})
    layer = model.model.layers[1].mlp.up_proj
    with mock.patch("bitsandbytes.matmul_4bit"):  # Most CPUs cannot run the product that follows.
        layer(torch.ones(1, 128))
    if put_back:
        layer.state_dict()
    with pytest.raises(ValueError, match=r"rearranged the weight of model\.layers\.1\.mlp\.up_proj"):
        parallelize(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int4"}, "'nf4', 'fp4', 'int8'"),
        ({"lora_rank": None}, "Give lora_rank"),
        ({"dp": 2, "shard": True}, "shard=True: it is quantized"),
        ({"tp": 2}, "tp=2: it is quantized"),
        ({"quantize": "int8", "micro_batches": 2}, "llm_int8_threshold=0"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(options, message):
    options = {"quantize": "nf4", "lora_rank": 2} | options
    with pytest.raises(ValueError, match=message):
        plan_training(tiny_config("llama"), "2x1GiB", batch_size=4, seq_len=8, **options)


# Plans


def test_a_configs_quantization_is_honoured_and_experts_are_not_quantized():
    config = tiny_config("mixtral", quantization_config=settings("nf4").to_dict())
    job = {"devices": "2x1GiB", "batch_size": 2, "seq_len": 8, "lora_rank": 2, "nodes": 1}
    plan, asked = plan_training(config, **job), plan_training(tiny_config("mixtral"), quantize="nf4", **job)
    assert plan.peak_bytes == asked.peak_bytes
    assert "does not quantize this model's experts" in str(plan)
    assert plan.layout["tp"] == 1 and not plan.layout["shard"]


@pytest.mark.virtual
@pytest.mark.parametrize(("kind", "checkpointing"), [("nf4", True), ("int8", False)])
def test_peaks_are_predicted_at_full_width(kind, checkpointing, tmp_path):
    import full_size

    from blurr_mp.model.quantized import quantization_config

    config = full_size.CONFIGS["llama_8b"]()
    config.num_hidden_layers = 4
    full_size.write_folder(config, tmp_path)
    hf.AutoTokenizer.from_pretrained(saved("llama")).save_pretrained(tmp_path)
    job = {"batch_size": 2, "seq_len": 512, "precision": "bf16", "checkpointing": checkpointing}
    plan = plan_training(tmp_path, "2x16GiB", lora_rank=16, quantize=kind, **job)
    before = allocated()
    with vgpu.hollow(), warnings.catch_warnings(action="ignore"):
        settings(kind)
        base = ours(tmp_path, None, quantization_config=quantization_config(kind, torch.bfloat16), device_map="auto")
        model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
        learn = learner(model, [batch(model, (512, 512))], valid=[], opt_func=FusedAdamW).to_bf16()
        learn.remove_cb(learn.model_parallel).add_cb(plan.callback())
        learn.fit(1)
        with vgpu.measure() as run:
            learn.fit(1)
    peaks = [peak - held for peak, held in zip(run.peak_bytes, before, strict=True)]
    assert plan.peak_bytes == pytest.approx(peaks, rel=0.05)
