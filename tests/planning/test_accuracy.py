"""Planned peaks against those measured on virtual devices, the targets for memory, and the benchmarks' peer."""

import copy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hardware import vgpu
from oracle import assert_same, weights
from releases import needs

from blurr_mp.all import DPOLoss, LMLoss, ModelParallelCallback, plan_training

if vgpu is None:
    pytest.skip("needs the virtual devices", allow_module_level=True)  # Importing the benchmarks would load them.
sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

import fused_loss
import jobs
import peer
import small_accuracy
import well_known
from small_accuracy import MIB, SmallJob
from virtual import train

pytestmark = pytest.mark.virtual
TOLERANCE = 0.05
runs_the_peer = needs(accelerate="1.16", transformers="5.27.1")  # The benchmarks compare with today's releases.


@pytest.mark.parametrize("name", ["gpt2_xl_4", pytest.param("llama_8b_lora_2", marks=pytest.mark.sweep)])
def test_every_peak_is_predicted_at_full_size(name):
    job = jobs.JOBS[name]
    from_config = plan_training(
        well_known.CONFIGS[job.model](),
        job.capacities,
        batch_size=job.rows,
        seq_len=job.length,
        precision="bf16",
        lora_rank=jobs.LORA_RANK if job.lora else None,
    )
    followed, step = job.run()
    assert followed.micro_batches > 1
    assert followed.peak_bytes == pytest.approx(step.peak_bytes, rel=TOLERANCE)
    assert from_config.peak_bytes == pytest.approx(step.peak_bytes, rel=TOLERANCE)


@pytest.mark.parametrize(
    ("name", "follows_plan"),
    [
        ("gpt2, tight", True),
        ("gpt2, offloaded", False),
        ("gpt2, LoRA, bf16, one part", True),
        ("llama, unequal devices", False),
        ("llama, frozen, 4 devices", True),  # A frozen stage's outputs stay until the model's forward pass ends.
        ("llama, large vocabulary", True),
        ("neox, two micro-batches", True),  # Attention's output is copied.
        ("qwen2, uneven micro-batches", True),
        ("gemma2, capped logits", True),  # A tied head that is not fused
        ("t5, long, checkpointed", True),  # The position bias has a gradient.
        ("t5, large vocabulary, 1 device", False),
        ("distilbert classifier, frozen", False),
        ("llama, compact", True),
        ("gpt2, compact, offloaded", False),
        ("llama, compact, long sums", False),
        ("llama, 8-bit AdamW", False),
    ],
)
def test_every_peak_is_predicted(name, follows_plan):
    plan, peaks = small_accuracy.compare(small_accuracy.JOBS[name], follows_plan)
    assert plan.peak_bytes == pytest.approx(peaks, rel=TOLERANCE)


@pytest.mark.parametrize(("family", "parts"), [("gpt2", 8), ("llama", 8), ("llama", 1)])
def test_a_loss_on_the_whole_batchs_logits_is_predicted(family, parts):
    def loss(logits, targets):
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    job, callback = SmallJob(family, vocab=3000), ModelParallelCallback(micro_batches=parts)
    step = train(job.build(), job.batch(), job.capacities, callback, loss_func=loss)
    assert callback.plan.peak_bytes == pytest.approx(step.peak_bytes, rel=TOLERANCE)


@pytest.mark.parametrize("kind", ["packed", "preferences"])
def test_packed_rows_and_preferences_are_predicted(kind):
    job, callback = SmallJob("llama", rows=4, length=256, lora=4), ModelParallelCallback(micro_batches=4)
    inputs, labels = job.batch()
    if kind == "packed":  # One such row needs a mask, as one that is padded does not.
        inputs = {"input_ids": inputs["input_ids"], "position_ids": torch.arange(64).repeat(4, 4)}
    loss = LMLoss() if kind == "packed" else DPOLoss()
    step = train(job.build(), (inputs, labels), job.capacities, callback, loss_func=loss)
    assert callback.plan.peak_bytes == pytest.approx(step.peak_bytes, rel=TOLERANCE)


def test_fused_loss_needs_a_fraction_of_the_peers_memory():
    ours, theirs = fused_loss.highest_peaks()
    assert theirs > 400 * MIB
    assert ours < 0.3 * theirs


def test_a_job_that_fits_only_when_offloaded_has_the_same_result():
    job = small_accuracy.JOBS["llama, tight, offloaded"]
    cramped, roomy = job.build(), job.build()
    assert 16 * cramped.num_parameters() > sum(job.capacities)
    with pytest.warns(UserWarning, match="offloaded"):
        train(cramped, job.batch(), job.capacities, ModelParallelCallback())
    train(roomy, job.batch(), [2**30], ModelParallelCallback(offload_optimizer=False))
    assert_same(weights(cramped), weights(roomy))


@runs_the_peer
def test_the_peer_accumulates_to_the_step_of_the_whole_batch():
    job = SmallJob("llama", rows=4)
    model = job.build()
    batch = well_known.batch(model, [32, 9, 5, 17])
    plain = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(plain.parameters())
    for _ in range(2):
        plain(**batch[0], labels=batch[1]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    peer.train(model, batch, job.capacities, peer.Setting(rows=3), bf16=False)
    assert len({param.device for param in model.parameters()}) == 2
    assert_same(weights(model), weights(plain))


@runs_the_peer
def test_the_peer_checkpoints_only_if_nothing_fits_without():
    job = jobs.Job(model="gpt2_medium", devices=2, rows=1, length=1024)
    setting, step = peer.fastest(job)
    assert not setting.checkpointing
    setting, _ = peer.fastest(replace(job, gib=0.95 * max(step.peak_bytes) / 2**30))
    assert setting.checkpointing
    assert peer.fastest(replace(job, gib=2)) is None
