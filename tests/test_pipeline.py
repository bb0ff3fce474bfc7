"""Schedules and cuts change how the work is done, and never its result."""

import gc
import tracemalloc

import pytest
import torch
import transformers as hf
from adapted import with_lora
from fastai.callback.core import Callback
from hardware import use_devices, vgpu
from hypothesis import given
from hypothesis import strategies as st
from oracle import (
    SLOW,
    Record,
    assert_same,
    assert_trains_like_plain,
    gradients,
    learner,
    plain_logits,
    plain_loss,
    plain_run,
    weights,
)
from room import allocated
from zoo import batch, batches, tiny

from blurr_mp.all import FusedAdamW, plan_training
from blurr_mp.planning.choices import Choices
from blurr_mp.planning.plan import execution_of
from blurr_mp.planning.schedules.policy import SchedulePolicy
from blurr_mp.planning.schedules.timeline import Kind
from blurr_mp.step.batches import Batch, join_rows
from blurr_mp.step.casts import WeightCasts
from blurr_mp.step.cutting import RowLength, cut_rows, share_rows
from blurr_mp.step.transforms import StepSetup, transformed

IN_PIECES = {"checkpointed": frozenset({0, 2}), "mlp_tokens": 4}
POLICIES = [
    SchedulePolicy(),
    SchedulePolicy(in_flight=1),
    SchedulePolicy(backlog=1),
    SchedulePolicy(backlog=8, in_flight=4),
    SchedulePolicy(backlog=2, forward_first=True),
    SchedulePolicy(backlog=4, budgets=(0, 10**4, 10**5, 10**9)),
]


def pinned(model, data, device_map, policy, **kwargs):
    learn = learner(model, data, device_map, cbs=[Record], **kwargs)
    learn.model_parallel._driver.engine.choices = Choices(micro_batches=6, policy=policy)
    return learn


@pytest.mark.thinned
@pytest.mark.parametrize("policy", POLICIES, ids=str)
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_every_schedule_is_exact(family, policy):
    model = tiny(family)
    data = batches(model)
    expected, trained = plain_run(model, data)
    learn = pinned(model, data, use_devices(4), policy)
    learn.fit(1)
    assert_same(learn.record.steps, expected)
    assert_same(weights(model), weights(trained))
    kinds = {action.kind for action in execution_of(learn.model_parallel.plan).actions}
    assert (Kind.WEIGHTS in kinds) == policy.defers


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_deferred_gradients_under_autocast(family):
    runs = []
    for policy in (SchedulePolicy(), SchedulePolicy(backlog=4)):
        model = tiny(family)
        learn = pinned(model, batches(model)[:1], use_devices(2), policy).to_bf16()
        learn.fit(1)
        runs.append(learn.record.steps)
    assert_same(*runs, rtol=0.02, atol=2e-3)


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_an_interleaved_map_is_followed_as_given(family):
    model, (first, second) = tiny(family), use_devices(2)
    device_map = {first: [0, 2], second: [1, 3]}
    learn = assert_trains_like_plain(model, batches(model), device_map=device_map)
    assert learn.model.device_map == device_map


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_few_micro_batches_on_fast_links_get_a_folded_map(family):
    model, (first, second) = tiny(family, num_hidden_layers=8), use_devices(2)
    options = {"micro_batches": 2, "speeds": SLOW | {"link_bytes": 1e12}}
    data = [batch(model, [12] * 4), batch(model, [12, 3, 7], seed=1)]
    learn = assert_trains_like_plain(model, data, device_map=[first, second], callback=options)
    blocks = learn.model.device_map
    assert {0, 7} <= set(blocks[first]) and len(blocks[second]) >= 3


@pytest.mark.virtual
def test_a_16_bit_gradient_is_added_by_one_kernel_and_gives_the_same_sum():
    def run(adds_gradients):
        model = tiny("gpt_neox").train().to("vgpu:0")
        inputs, labels = batch(model)
        inputs, labels = {name: value.to("vgpu:0") for name, value in inputs.items()}, labels.to("vgpu:0")
        setup = StepSetup(casts=WeightCasts(adds_gradients))
        with torch.autocast("vgpu", torch.bfloat16), transformed(model, [], setup), vgpu.measure() as measured:
            for _ in range(2):
                plain_loss(model, inputs, labels).backward()
        return gradients(model), sum(measured.kernels)

    (expected, kernels), (found, fewer) = run(False), run(True)
    assert_same(found, expected, rtol=0, atol=0)
    assert kernels - fewer == 4 * 8 + 1  # The weights and biases of the blocks' linear layers, and the head


@pytest.mark.parametrize("count", [1, 2])
def test_padding_is_not_computed(count):
    model, seen = tiny("gpt2"), []
    data = [batch(model, [60, 3, 4, 58, 3, 5, 4, 3])]
    model.transformer.h[0].register_forward_hook(lambda _, args, __: seen.append(args[0].shape[:2].numel()))
    assert_trains_like_plain(model, data, device_map=["cpu"] if count == 1 else use_devices(2), valid=[])
    assert seen[0] == 8 * 60 and sum(seen[1:]) < 160  # The first call is the plain copy's.


def test_equal_rows_on_one_device_stay_in_one_piece():
    model, calls = tiny("gpt2"), []
    model.transformer.h[0].register_forward_hook(lambda *_: calls.append(1))
    learner(model, [batch(model, [9] * 8)], use_devices(1), valid=[]).fit(1)
    assert len(calls) == 1


def test_predictions_come_back_in_the_users_order():
    model = tiny("gpt2", labels=3)
    data = [batch(model, [3, 30, 5, 28, 4, 9])]
    expected = plain_logits(model.eval(), *data[0]).softmax(-1)
    assert_same(learner(model, data, use_devices(2)).get_preds(dl=data)[0], expected)


@given(
    st.lists(st.builds(RowLength, st.integers(1, 200), st.integers(0, 50)), min_size=1, max_size=40),
    st.integers(1, 9),
    st.integers(1, 3),
)
def test_cuts_keep_every_row_once_and_never_outweigh_an_equal_share(lengths, count, replicas):
    shares = share_rows(lengths, count, replicas)
    assert sorted(row for share in shares for run in share for row in run) == list(range(len(lengths)))
    assert all(len(share) <= count and all(share) for share in shares)

    def width(rows):
        return sum(max(lengths[row][side] for row in rows) for side in (0, 1))

    equal_share = -(-len(lengths) // count) * width(range(len(lengths)))
    assert all(len(run) * width(run) <= equal_share for run in cut_rows(lengths, count))


@given(
    lengths=st.lists(st.integers(1, 12), min_size=3, max_size=24),
    group_size=st.integers(1, 3),
    count=st.integers(1, 5),
    replicas=st.integers(1, 3),
    overhead=st.none() | st.integers(0, 40),
)
def test_a_batch_keeps_its_groups_together_and_loses_only_padding(lengths, group_size, count, replicas, overhead):
    lengths = lengths[: len(lengths) // group_size * group_size]
    rows = tuple(range(len(lengths)))
    ids = torch.tensor([[row + 1] * length + [0] * (12 - length) for row, length in enumerate(lengths)])
    whole = Batch({"input_ids": ids}, (ids,), rows, True, group_size, tuple(map(RowLength, lengths)))

    shares = whole.cut(count, replicas, overhead)
    assert len(shares) == replicas and len({len(share) for share in shares}) == 1
    pieces = [half for share in shares for micro_batch in share for half in micro_batch.halves()]
    for piece in pieces:
        groups = torch.tensor(piece.rows).view(-1, group_size)
        assert (groups == groups[:, :1] // group_size * group_size + torch.arange(group_size)).all()
        assert torch.equal(piece.inputs["input_ids"], piece.targets[0])
    real = [(piece.rows, piece.targets[0].sum(1)) for piece in pieces if not piece.is_filler]
    assert torch.equal(join_rows(real), ids.sum(1))


@pytest.mark.sweep
@pytest.mark.virtual
def test_memory_stays_flat_over_300_steps_of_changing_lengths():
    model, devices, marks = tiny("gpt2", num_hidden_layers=2), use_devices(2), []
    lengths = torch.randint(2, 40, (150, 2), generator=torch.Generator().manual_seed(0)).tolist()
    lengths += lengths[::-2] * 2  # The planner remembers each new cut, in caches of a fixed size.

    def mark(cb):
        # Tracing starts a round early: until then, a cache that replaces an untraced entry seems to grow.
        if cb.iter == 150:
            tracemalloc.start()
        if cb.iter in (230, 299):
            gc.collect()
            tensors = sum(isinstance(found, torch.Tensor) for found in gc.get_objects())
            marks.append(([vgpu.memory_allocated(d) for d in devices], tensors, tracemalloc.get_traced_memory()[0]))

    data = [batch(model, pair, seed) for seed, pair in enumerate(lengths)]
    try:
        learner(model, data, devices, valid=[], opt_func=FusedAdamW, lr=1e-4, cbs=[Callback(after_batch=mark)]).fit(1)
    finally:
        tracemalloc.stop()
    (early_bytes, early_tensors, early_host), (late_bytes, late_tensors, late_host) = marks
    assert all(late <= early + 1024 for early, late in zip(early_bytes, late_bytes, strict=True))
    assert late_tensors - early_tensors <= 69  # fastai's Recorder keeps each step's loss.
    assert late_host - early_host < 69 * 1024


def test_fewer_micro_batches_where_the_host_cannot_keep_up():
    medium = hf.GPT2Config(n_layer=24, n_embd=1024, n_head=16)
    job = {"batch_size": 16, "seq_len": 1024}
    chosen = [plan_training(medium, "8x80GiB", precision=name, **job).micro_batches for name in ("fp32", "bf16")]
    short = plan_training(medium, "2x80GiB", batch_size=16, seq_len=32, precision="bf16").micro_batches
    assert chosen[0] == 16 and short == 1 < chosen[1] < 16


def test_a_plan_that_the_host_limits_names_a_faster_layout():
    medium = hf.GPT2Config(n_layer=24, n_embd=1024, n_head=16)
    job = {"batch_size": 16, "seq_len": 1024, "precision": "bf16"}
    limited = plan_training(medium, "8x24GiB", **job)
    assert limited.micro_batches > 2
    assert "The CPU limits this job" in str(limited) and "torchrun --nproc-per-node 8" in limited.to_dict()["notes"][-1]

    ranks = plan_training(medium, "8x24GiB", nodes=1, **job)
    assert ranks.step_seconds < limited.step_seconds / 1.15
    assert ", ".join(f"{name}={value}" for name, value in ranks.layout.items()) in str(limited)
    assert "CPU limits" not in str(plan_training(medium, "8x24GiB", speeds={"launch_seconds": 1e-6}, **job))


@pytest.mark.virtual
@pytest.mark.parametrize("job", ["deferred", "lora", "pieces", "whole logits"])
def test_a_step_leaves_nothing_for_the_garbage_collector(job):
    model, devices = tiny("llama"), use_devices(2)
    model = model if job == "deferred" else with_lora(model)
    loss = {"loss_func": lambda logits, targets: logits.float().square().mean()} if job == "whole logits" else {}
    learn = learner(model, [batch(model)], devices, valid=[], opt_func=FusedAdamW, lr=1e-4, **loss).to_bf16()
    choices = {"deferred": {"policy": SchedulePolicy(backlog=2)}, "lora": {}}.get(job, IN_PIECES)
    learn.model_parallel._driver.engine.choices = Choices(micro_batches=3, **choices)
    learn.fit(1)
    gc.collect()
    held = allocated()
    gc.disable()
    try:
        learn.fit(2)
        assert allocated() == held
    finally:
        gc.enable()
