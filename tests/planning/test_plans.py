"""`plan_training`'s answers, and the callback's own plans."""

import gc
import json
import re
from collections import deque
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import well_known
from fastai.callback.core import Callback
from hardware import use_devices, vgpu
from matplotlib.figure import Figure
from oracle import Record, assert_same, learner, plain_run
from room import allocated, leave_room
from transformers import GPT2Config, GPTNeoXConfig
from zoo import batch, tiny, tiny_config

from blurr_mp.all import FusedAdamW, plan_training
from blurr_mp.model.byte_units import format_bytes

KIB = 1024
NEOX_13B = Path(__file__).with_name("neox_13b.yml")


def small_plan(devices="2x1GiB", model=None, **changes):
    return plan_training(model or tiny_config("gpt2"), devices, **{"batch_size": 4, "seq_len": 32} | changes)


def test_the_heads_device_gets_fewer_blocks():
    for family, head in (("gpt2", 0), ("llama", 1)):  # GPT-2's head is tied, and so on the first device.
        light, heavy = (
            small_plan(model=tiny_config(family, num_hidden_layers=8, vocab_size=vocab), batch_size=8).device_map[head]
            for vocab in (10, 1500)
        )
        assert len(heavy) < len(light)


def test_a_small_device_gets_less():
    plan = small_plan([400 * KIB, 8000 * KIB], tiny_config("llama", num_hidden_layers=8))
    assert plan.fits and len(plan.device_map[0]) < len(plan.device_map[1])


def test_weights_gradients_and_state_follow_the_model_and_the_optimizer():
    model = tiny("gpt2", hidden_size=128)
    size = 4 * model.num_parameters()  # Counts the tied head once.
    for optimizer, states in {"fused_adamw": 2, "adam": 2, "sgd_momentum": 1, "sgd": 0}.items():
        (usage,) = small_plan("1GiB", model, optimizer=optimizer, batch_size=1, seq_len=2).usage
        assert [usage.weights, usage.gradients, usage.optimizer] == pytest.approx([size, size, states * size], rel=0.05)
    (usage,) = small_plan("1GiB", model, lora_rank=1, precision="bf16").usage
    assert usage.weights < 0.55 * size and usage.optimizer < 0.05 * size
    assert all(param.requires_grad and param.dtype == torch.float32 for param in model.parameters())


@pytest.mark.virtual
def test_planning_keeps_nothing_on_the_devices_and_leaves_the_random_state():
    model = tiny("t5")
    before, state = allocated(), torch.get_rng_state()
    with vgpu.measure() as run:
        plan = small_plan(None, model)
    assert list(plan.device_map) == use_devices(2)
    assert allocated() == before
    # Asking a device for its attention kernel takes one row of each of four arguments.
    assert all(peak <= held + 4 * 512 for peak, held in zip(run.peak_bytes, before, strict=False))
    assert torch.equal(state, torch.get_rng_state())
    assert {param.device.type for param in model.parameters()} == {"cpu"}


def test_the_plans_callback_follows_it_and_trains_like_plain_pytorch():
    devices, model = use_devices(2), tiny("gpt2")
    batches = [batch(model, [64] * 4)]
    plan = small_plan([700 * KIB] * 2, model, seq_len=64, optimizer="sgd")
    assert plan.checkpointed_blocks  # Which the roomy devices would not call for.
    expected, _ = plain_run(model, batches)
    template = learner(tiny("gpt2"), batches)
    learn = type(template)(template.dls, model, template.loss_func, cbs=[plan.callback(), Record], opt_func=FusedAdamW)
    learn.fit(1)
    assert_same(learn.record.steps, expected)
    followed = learn.model_parallel.plan
    assert followed.device_map == dict(zip(devices, plan.device_map.values(), strict=True))
    assert (followed.micro_batches, followed.checkpointed_blocks) == (plan.micro_batches, plan.checkpointed_blocks)


def test_a_plan_that_does_not_fit_gives_no_callback():
    with pytest.raises(torch.OutOfMemoryError, match="It would fit with"):
        small_plan([100 * KIB]).callback()


@pytest.mark.parametrize(("devices", "verdict"), [("2x4MiB", "This job fits"), ([100 * KIB], "This job cannot fit")])
def test_a_printed_plan_begins_with_its_verdict(devices, verdict):
    plan = small_plan(devices)
    opening, html = str(plan).partition("\n\n")[0], plan._repr_html_()
    assert opening.startswith(verdict) and format_bytes(max(plan.peak_bytes)) in opening
    assert all(advice in opening for advice in plan.advice)
    assert html.index(verdict) < html.index(plan.title) < html.index("<table")


def test_the_verdict_names_the_headroom_if_only_that_is_short():
    plan = small_plan("2x4MiB")
    assert "headroom" in str(replace(plan, capacities=plan.peak_bytes)).splitlines()[0]


def test_a_refusal_on_one_line_keeps_the_verdict_and_the_remedy():
    plan = small_plan([100 * KIB])
    with pytest.raises(torch.OutOfMemoryError) as refusal:
        plan.callback()
    assert refusal.value.summary == " ".join(str(plan).splitlines()[:2])


@pytest.mark.virtual
def test_auto_never_overfills_a_small_device():
    model = tiny("llama", num_hidden_layers=8)
    leave_room(500 * KIB, [0])
    learn = learner(model, [batch(model, [32] * 4)] * 2, opt_func=FusedAdamW)
    learn.fit(1)
    first, second = learn.model.device_map.values()
    assert len(first) < len(second)


def test_the_callback_plans_again_after_unfreezing():
    use_devices(2)
    model = tiny("llama")
    learn, states = learner(model, [batch(model)], opt_func=FusedAdamW), []
    for change in (learn.freeze, learn.unfreeze):
        change()
        learn.fit(1)
        states.append(sum(usage.optimizer for usage in learn.model_parallel.plan.usage))
    assert states[0] < 8 * model.num_parameters() / 4 and states[1] >= 8 * model.num_parameters()


@pytest.mark.virtual
@pytest.mark.parametrize("loader", [list, deque])
def test_the_plan_covers_the_longest_rows_from_when_they_are_known(loader):
    """A list shows its longest rows in advance. Other loaders show them when they come."""

    class Peaks(Callback):
        def before_step(self):
            planned.append(sum(self.learn.model_parallel.plan.peak_bytes))

    def fit(lengths, cbs=()):
        model = tiny("llama")
        data = [batch(model, [length] * 4) for length in lengths]
        learner(model, loader(data), callback={"micro_batches": 1}, cbs=cbs, valid=[]).fit(1)

    def measured(length):
        gc.collect()
        held = sum(allocated())
        with vgpu.measure() as run:
            fit([length])
        return sum(run.peak_bytes) - held

    short, long, planned = measured(8), measured(60), []
    fit([8, 60, 8], [Peaks])
    if loader is deque:
        assert 0.9 * short < planned.pop(0) < long / 2
        long = measured(75)  # Rows that have grown may grow by another quarter.
    assert planned == pytest.approx([long] * (3 if loader is list else 2), rel=0.1)


def change_for(advice):
    if found := re.fullmatch(r"(\d+) devices of (.+)", advice):
        return {"devices": f"{found[1]}x{found[2]}"}
    if found := re.fullmatch(r"rows of at most (\d+) tokens", advice):
        return {"seq_len": int(found[1])}
    if found := re.fullmatch(r"a batch size of (\d+)", advice):
        return {"batch_size": int(found[1])}
    if advice.startswith("LoRA"):
        return {"lora_rank": 8, "precision": "bf16" if "bf16" in advice else "fp32"}
    if advice.startswith("CompactAdamW"):
        return {"optimizer": "compact_adamw", "precision": "bf16"}
    name, value = advice.split("=")
    return {name: {"True": True, "'auto'": "auto"}[value]}


@pytest.mark.parametrize(
    ("devices", "options", "expected"),
    [
        ("1.5GiB", {}, ["offload_optimizer=True", "devices of", "LoRA"]),
        (
            "4GiB",
            {"micro_batches": 1, "checkpointing": False},
            ["micro_batches=", "checkpointing=", "rows of", "batch"],
        ),
    ],
)
def test_every_piece_of_advice_fits(devices, options, expected):
    job = {"devices": devices, "batch_size": 8, "seq_len": 512, "offload_optimizer": False} | options
    plan = plan_training(GPT2Config(), **job)
    assert not plan.fits
    assert all(any(words in advice for advice in plan.advice) for words in expected), plan.advice
    for advice in plan.advice:
        assert plan_training(GPT2Config(), **job | change_for(advice)).fits, advice


def test_the_time_is_marked_as_an_estimate_and_follows_the_tokens():
    one, two = (small_plan(tflops=100, tokens=tokens) for tokens in (1e9, 2e9))
    assert two.training_seconds == pytest.approx(2 * one.training_seconds)
    assert "an estimate" in str(one) and "Training would take" not in str(small_plan())


def test_the_table_and_the_picture_show_the_peaks():
    plan = small_plan("2x4MiB")
    assert plan._repr_html_().count("<tr>") == 3
    ax = plan.plot(Figure().subplots())
    tops = [bar.get_y() + bar.get_height() for bar in ax.containers[-1]]
    assert tops == pytest.approx([peak / 2**20 for peak in plan.peak_bytes])
    assert ax.get_legend().get_texts()[0].get_text() == "capacity"


def test_the_timeline_names_only_what_it_shows():
    devices, model = use_devices(2), tiny("llama")
    learn = learner(model, [batch(model)], callback={"checkpointing": True, "micro_batches": 1})
    ax = learn.model_parallel.plot_schedule(Figure().subplots())
    assert [label.get_text().split(",")[0] for label in ax.get_yticklabels()] == devices
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["forward", "backward"]
    assert {text.get_text() for text in ax.texts} == {"1"}


def test_json_keeps_the_keys_and_types_of_format_1():
    def shape(value):
        if isinstance(value, dict):
            return {key: shape(item) for key, item in value.items()}
        return [shape(item) for item in value[:1]] if isinstance(value, list) else type(value)

    recorded = json.loads((Path(__file__).parents[1] / "formats" / "plan_1.json").read_text())
    now = json.loads(json.dumps(small_plan(checkpointing=True, tokens=1e6).to_dict()))
    assert now["format"] == recorded["format"] == 1
    assert shape(recorded).items() <= shape(now).items()
    assert [sum(usage.values()) for usage in now["memory"]] == now["peak_bytes"]


@pytest.mark.parametrize("options", [{}, {"tp": 8}])
def test_13b_fits_on_eight_devices(options):
    plan = plan_training(NEOX_13B, "8x40GiB", batch_size=16, precision="bf16", **options)
    assert plan.fits and not plan.offload_optimizer
    assert sum(usage.weights for usage in plan.usage) == pytest.approx(4 * 13.1e9, rel=0.01)


def test_20b_fits_on_two_nodes():
    plan = plan_training(GPTNeoXConfig(), "8x40GiB", batch_size=16, seq_len=2048, precision="bf16", nodes=2)
    assert plan.fits and len(plan.peak_bytes) == 16
    assert plan.layout["dp"] * plan.layout["pp"] * plan.layout["tp"] == 16
    assert 8 % plan.layout["tp"] == 0


def test_tp_stays_inside_a_node():
    config = tiny_config("gpt2", num_hidden_layers=1, hidden_size=256)
    job = {"batch_size": 1, "offload_optimizer": False, "shard": False}
    assert small_plan("4x5MiB", config, nodes=1, **job).layout["tp"] == 4
    spread = small_plan("2x5MiB", config, nodes=2, **job)
    assert spread.layout["tp"] == 2 and not spread.fits


@pytest.mark.parametrize("layout", [{"dp": 2, "shard": True}, {"pp": 2}, {"tp": 2}])
def test_a_given_layout_is_kept_and_halves_the_weights(layout):
    config = tiny_config("llama", hidden_size=128)
    plan, (whole,) = small_plan(model=config, **layout), small_plan("1GiB", config).usage
    assert layout.items() <= plan.layout.items()
    assert [usage.weights for usage in plan.usage] == pytest.approx([whole.weights / 2] * 2, rel=0.1)


def test_lora_on_a_mixture_of_experts_is_planned_at_full_size():
    job = {"batch_size": 8, "seq_len": 2048, "precision": "bf16", "lora_rank": 16, "micro_batches": 8}
    plan = plan_training(well_known.CONFIGS["qwen3_30b_a3b"](), "4x24GiB", checkpointing=True, **job)
    assert plan.fits and not plan.offloaded_blocks
    assert 61e9 < sum(usage.weights for usage in plan.usage) < 66e9  # 30.5B in bf16, and the adapters in fp32
