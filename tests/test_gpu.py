"""What the virtual devices cannot show: a real GPU's kernels, allocator and asynchronous copies.

One GPU is enough, because the CPU is the other stage.
"""

import copy
import gc
import os
import subprocess
import sys
import warnings
from contextlib import contextmanager

import peft
import pytest
import torch
from chats import (
    PAIRS,
    batches_in_order,
    chat_loaders,
    chat_model,
    plain_dpo_loss,
    quiet_learner,
    reference_of,
    unpacked,
)
from fastai.callback.all import Callback, GradientAccumulation, GradientClip
from fastai.learner import load_learner
from fastai.optimizer import SGD
from hardware import KIND
from oracle import (
    VERIFIED,
    Record,
    assert_same,
    assert_trains_like_plain,
    devices_of,
    joined,
    learner,
    own_loss,
    plain_loss,
    plain_run,
    weights,
)
from quantizing import assert_same_steps, ours, plain_steps, saved, theirs, with_lora
from texts import TEXTS, task_model, text_learner, word_tokenizer
from zoo import batch, batches, tiny

from blurr_mp.all import CompactAdamW, FusedAdamW, ModelParallelCallback, deparallelize
from blurr_mp.cli.main import main
from blurr_mp.engines.one_process import legs
from blurr_mp.learner.optimizer import state_tensors

pytestmark = pytest.mark.gpu

GPU = f"{KIND}:0"
MAPS = {"gpu_first": {GPU: [0, 1], "cpu": [2, 3]}, "cpu_first": {"cpu": [0, 1], GPU: [2, 3]}, "alone": [GPU]}
on_every_map = pytest.mark.parametrize("device_map", MAPS.values(), ids=MAPS)
PIPELINED = {"micro_batches": 3}


def adapted(base):
    return peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear"))


def relative_error(found, expected):
    assert found.keys() == expected.keys()
    found, expected = (torch.cat([tensors[name].flatten() for name in expected]) for tensors in (found, expected))
    return ((found - expected).norm() / expected.norm()).item()


@on_every_map
@pytest.mark.parametrize(("family", "labels"), [("gpt2", None), ("llama", None), ("t5", None), ("bert", 3)])
def test_a_pipeline_trains_like_plain_pytorch(family, labels, device_map):
    model = tiny(family, labels)
    learn = assert_trains_like_plain(model, batches(model), device_map=device_map, callback=PIPELINED)
    assert learn.model_parallel.plan.micro_batches == 3
    assert devices_of(model) == set(device_map)


@pytest.mark.parametrize(("family", "order"), [("llama", "gpu_first"), ("t5", "cpu_first")])
def test_passes_that_are_issued_in_legs(family, order, monkeypatch):
    monkeypatch.setattr(legs, "_MOST_LAUNCHES", 1)
    model = tiny(family)
    assert_trains_like_plain(model, batches(model), device_map=MAPS[order], callback=PIPELINED)


@on_every_map
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(("half", "allowed"), [(torch.bfloat16, 0.03), (torch.float16, 0.004)], ids=["bf16", "fp16"])
def test_mixed_precision_is_off_by_its_rounding_alone(half, allowed, family, device_map):
    model, seen = tiny(family), set()
    data = batches(model)
    expected, _ = plain_run(model, data)
    learn = learner(model, data, device_map, cbs=[Record], callback=PIPELINED)
    learn = learn.to_bf16() if half == torch.bfloat16 else learn.to_fp16(init_scale=128)
    learn.fit(1)
    for (loss, gradients), (plain, plain_gradients) in zip(learn.record.steps, expected, strict=True):
        assert loss == pytest.approx(plain, rel=allowed / 10)
        assert relative_error(gradients, plain_gradients) < allowed

    for module in (module for name, module in model.named_modules() if name.endswith("mlp")):
        module.register_forward_hook(lambda _, __, out: seen.add((str(out.device), out.dtype)))
    learn.validate()
    assert {pair for pair in seen if pair[0] != "meta"} == {(device, half) for device in device_map}


@on_every_map
def test_an_overflow_skips_the_step(device_map):
    model = tiny("gpt2")
    before = weights(model)
    learner(model, batches(model), device_map, opt_func=FusedAdamW).to_fp16(init_scale=2.0**60).fit(1)
    assert_same(weights(model), before, 0, 0)


@on_every_map
def test_accumulation_and_clipping(device_map):
    model = tiny("llama")
    data = batches(model)[:2]
    (((_, expected),), _), before = plain_run(model, [joined(data)]), weights(model)
    norm = torch.nn.utils.get_total_norm(expected.values())
    learner(model, data, device_map, cbs=[GradientAccumulation(12), GradientClip(norm.item() / 2)]).fit(1)
    assert_same(weights(model), {name: weight - 0.1 * expected[name] / 2 for name, weight in before.items()})


@on_every_map
@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora(checkpointing, device_map):
    model = adapted(tiny("llama"))
    expected, _ = plain_run(model, data := batches(model))
    learn = learner(model, data, device_map, cbs=[Record], callback=PIPELINED | {"checkpointing": checkpointing})
    learn.fit(1)
    assert_same(learn.record.steps, expected, atol=1e-5)


@on_every_map
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_checkpointing_replays_the_gpus_dropout(family, device_map):
    def steps(checkpointing):
        model, options = tiny(family, dropout=0.3), {"checkpointing": checkpointing, "micro_batches": 1}
        learn = learner(model, batches(model), device_map, cbs=[Record], callback=options, valid=[])
        torch.manual_seed(1)
        learn.fit(1)
        assert len(learn.model_parallel.plan.checkpointed_blocks) == 4 * checkpointing
        return learn.record.steps

    assert_same(steps(True), steps(False))


@on_every_map
@pytest.mark.parametrize("offload", [False, True])
def test_fused_adamw_with_its_state_on_the_gpu_or_the_host(offload, device_map):
    model = tiny("llama")
    data, plain = batches(model), copy.deepcopy(model)
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-3, betas=(0.9, 0.99), eps=1e-5, weight_decay=0)
    for inputs, targets in data:
        plain_loss(plain, inputs, targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    # The GPU is busy as each step begins, so a copy of the state that nobody waits for arrives too late.
    square = torch.ones(4096, 4096, device=GPU)
    delay = Callback(before_step=lambda _: [square @ square for _ in range(10)])
    learn = learner(model, data, device_map, opt_func=FusedAdamW, cbs=[delay], callback={"offload_optimizer": offload})
    learn.fit(1, 1e-3, wd=0)
    assert_same(weights(model), weights(plain), atol=2e-5)
    assert {str(value.device) for value in state_tensors(learn.opt)} == ({"cpu"} if offload else set(device_map))


@on_every_map
@pytest.mark.parametrize("precision", ["to_fp32", "to_bf16", "to_fp16"])
@pytest.mark.parametrize("job", ["gpt2", "t5", "lora"])
def test_verify_finds_no_fault_in_a_sound_job(job, precision, device_map):
    model = adapted(tiny("llama").bfloat16()) if job == "lora" else tiny(job, dropout=0.1)
    learn = getattr(learner(model, batches(model), device_map, callback=PIPELINED | VERIFIED), precision)()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* is off, because|verify could not")
        learn.fit(1)
    assert learn.model_parallel.plan.micro_batches == 3


def test_a_resumed_run_repeats_the_gpus_dropout():
    def make(seed):
        model = task_model("causal_lm", dropout=0.2, seed=seed)
        return text_learner("causal_lm", model, cbs=ModelParallelCallback(MAPS["cpu_first"]))

    unbroken, resumed = make(0), make(1)
    unbroken.fit(1)
    unbroken.save("half")
    unbroken.fit(1)
    resumed.load("half").fit(1)
    assert_same(weights(resumed.model.hf_model), weights(unbroken.model.hf_model), atol=2e-5)


def test_what_is_saved_opens_with_and_without_the_gpu():
    learn = text_learner("classification", cbs=ModelParallelCallback(MAPS["gpu_first"]))
    learn.fit(1)
    learn.export()
    learn.save_pretrained("folder")
    plain = type(learn.model.hf_model).from_pretrained("folder")
    expected = plain(**word_tokenizer()(TEXTS[1], return_tensors="pt")).logits[0].softmax(-1).tolist()
    assert_same(learn.predict(TEXTS[1])[2].tolist(), expected)

    loaded = load_learner("export.pkl", cpu=False)
    assert_same(loaded.predict(TEXTS[1])[2].tolist(), expected)
    assert GPU in devices_of(loaded.model)

    script = "import torch; from fastai.learner import load_learner; "
    script += f"torch.save(load_learner('export.pkl').predict({TEXTS[1]!r})[2].tolist(), 'found.pt')"
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    assert_same(torch.load("found.pt"), expected)


@on_every_map
@pytest.mark.parametrize("task", ["causal_lm", "seq2seq"])
def test_generation_gives_the_unsplit_texts(task, device_map):
    plain, tokenizer = task_model(task, initializer_range=0.5).eval(), word_tokenizer()
    learn = text_learner(task, copy.deepcopy(plain), cbs=ModelParallelCallback(device_map))
    options = {"max_new_tokens": 4, "num_beams": 2}
    rows = [plain.generate(**tokenizer(text, return_tensors="pt"), **options)[0] for text in TEXTS[:5]]
    assert learn.generate(TEXTS[:5], **options) == tokenizer.batch_decode(rows, skip_special_tokens=True)


@contextmanager
def only_room_for(n_bytes):
    """Within, this process's allocator takes at most `n_bytes` more. The planner does not see the limit."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + n_bytes) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def wide_learner(rows):
    """Each row takes about 10 MiB of the GPU."""
    model = tiny("llama", intermediate_size=4096)
    options = {"micro_batches": 1, "checkpointing": False, "offload_optimizer": False}
    return learner(model, [batch(model, (64,) * rows)] * 2, MAPS["cpu_first"], callback=options, valid=[])


def test_running_out_of_memory_names_the_stage_and_leaves_nothing_behind():
    wide_learner(rows=1).fit(1)  # cuBLAS keeps the workspaces that its first products take.
    learn = wide_learner(rows=32)
    model, data = learn.model.hf_model, learn.dls.train
    _, trained = plain_run(deparallelize(copy.deepcopy(model)), data)
    with only_room_for(192 * 2**20):
        held = torch.cuda.memory_allocated()
        with pytest.raises(torch.OutOfMemoryError, match=rf"{GPU} ran out.*stage 1 .* holds blocks 2.3") as kept:
            learn.fit(1)
        gc.collect()
        assert kept.value and torch.cuda.memory_allocated() == pytest.approx(held, abs=2**16)
    learn.fit(1)
    assert_same(weights(model), weights(trained))


def test_bs_find_gives_a_size_that_fits():
    wide_learner(rows=1).fit(1)
    with only_room_for(128 * 2**20):
        found = wide_learner(rows=1).bs_find(max_bs=64)
    with only_room_for(128 * 2**20):
        wide_learner(found).fit(1)
    with only_room_for(128 * 2**20), pytest.raises(torch.OutOfMemoryError):
        wide_learner(2 * found).fit(1)


def task_learner(dls, model, device_map):
    return quiet_learner(dls, model, cbs=[ModelParallelCallback(device_map, **PIPELINED), Record], opt_func=SGD, lr=0.1)


@on_every_map
@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral"])
def test_packed_rows_train_like_unpacked_ones(family, device_map):
    model, dls = chat_model(family), chat_loaders(max_length=80, pack=True, bs=3)
    expected, _ = plain_run(model, list(map(unpacked, batches_in_order(dls))), loss=own_loss)
    learn = task_learner(dls, model, device_map)
    learn.fit(1)
    assert_same(learn.record.steps, expected, atol=3e-5)
    in_fp32 = learn.validate()[0]
    assert task_learner(dls, model, device_map).to_bf16().validate()[0] == pytest.approx(in_fp32, rel=0.02)


@on_every_map
@pytest.mark.parametrize("lora", [False, True])
def test_preferences_train_like_two_plain_models(lora, device_map):
    model, dls = chat_model(lora=lora), chat_loaders(PAIRS, task="preference", bs=3)
    expected, _ = plain_run(model, batches_in_order(dls), loss=plain_dpo_loss(reference_of(model)))
    learn = task_learner(dls, model, device_map)
    learn.fit(1)
    assert_same(learn.record.steps, expected, atol=3e-5)


@pytest.mark.parametrize("kind", ["nf4", "fp4", "int8", "int8_outliers"])
@pytest.mark.parametrize("offload", [False, True])
def test_a_quantized_base_trains_like_plain_peft(kind, offload):
    folder = saved("llama")
    model = with_lora(ours(folder, kind))
    options = {"offload_weights": offload, "checkpointing": offload} | VERIFIED
    learn = learner(model, data := batches(model), [GPU], cbs=[Record], callback=options)
    learn.fit(1)
    expected = plain_steps(with_lora(theirs(folder, kind)), data)
    assert_same_steps(learn.record.steps, expected, allowed=0.02 if "int8" in kind else 1e-4)

    learn.save("small")
    resumed = learner(with_lora(ours(folder, kind)), data, [GPU]).load("small")
    assert resumed.validate()[0] == pytest.approx(learn.validate()[0], rel=1e-4)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("is_busy", [False, True])
def test_fetched_weights_arrive_in_time_and_stay_long_enough(checkpointing, is_busy):
    """A block has 24 MiB, so an idle GPU outruns the copies. A busy one lets the copies outrun its kernels."""
    model = adapted(tiny("llama", hidden_size=256, intermediate_size=8192, num_hidden_layers=6))
    expected, _ = plain_run(model, data := batches(model), lr=1e-3)
    square = torch.ones(4096, 4096, device=GPU)
    delay = Callback(before_batch=lambda _: [square @ square for _ in range(40 * is_busy)])
    options = PIPELINED | {"offload_weights": True, "checkpointing": checkpointing}
    learn = learner(model, data, [GPU], cbs=[Record, delay], callback=options, lr=1e-3)
    learn.fit(1)
    assert devices_of(model) == {GPU, "cpu"}
    assert_same_steps(learn.record.steps, expected, allowed=1e-3)


@pytest.mark.parametrize("offload", [False, True])
def test_compact_adamw_goes_the_way_of_fused_adamw(offload):
    start, ways = tiny("llama").bfloat16(), []
    for opt_func, model in ((FusedAdamW, copy.deepcopy(start).float()), (CompactAdamW, copy.deepcopy(start))):
        options = {"offload_optimizer": offload}
        learn = learner(model, [batch(start)] * 30, [GPU], opt_func=opt_func, callback=options, valid=[]).to_bf16()
        learn.fit(1, 1e-4)
        ways.append({name: weight.bfloat16().float() - weights(start)[name] for name, weight in weights(model).items()})
    assert relative_error(ways[1], ways[0]) < 0.1


def test_the_check_passes(capsys):
    assert main(["check"]) == 0, capsys.readouterr().out
