"""Planned peaks against those measured on virtual devices, and the targets for memory."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.nn.functional as F
from oracle import assert_same, weights

from blurr_mp.all import ModelParallelCallback

pytestmark = pytest.mark.virtual
bench = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "accuracy.py")))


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
    ],
)
def test_every_peak_is_predicted(name, follows_plan):
    plan, peaks = bench.compare(bench.JOBS[name], follows_plan)
    assert plan.peak_bytes == pytest.approx(peaks, rel=bench.TOLERANCE)


@pytest.mark.parametrize(("family", "parts"), [("gpt2", 8), ("llama", 8), ("llama", 1)])
def test_a_loss_on_the_whole_batchs_logits_is_predicted(family, parts):
    def loss(logits, targets):
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    job, callback = bench.Job(family, vocab=3000), ModelParallelCallback(micro_batches=parts)
    _, peaks = bench.train(job.build(), job.batch(), [2**30] * 2, callback, loss_func=loss)
    assert callback.plan.peak_bytes == pytest.approx(peaks, rel=bench.TOLERANCE)


def test_fused_loss_needs_a_fraction_of_the_peers_memory():
    ours, peer = bench.fused_loss_peaks()
    assert peer > 400 * bench.MIB
    assert ours < 0.3 * peer


def test_gpt2_medium_trains_on_two_small_devices_with_the_same_result():
    from scale_models import gpt2_medium

    medium = gpt2_medium()
    medium.config.update({"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0})
    capacities, small, large = [medium.scaled_bytes(2.5)] * 2, medium.build(), medium.build()
    assert 16 * small.num_parameters() > sum(capacities)
    with pytest.warns(UserWarning, match="offloaded"):
        bench.train(small, medium.batch(2), capacities, ModelParallelCallback())
    bench.train(large, medium.batch(2), [2**30], ModelParallelCallback(offload_optimizer=False))
    assert_same(weights(small), weights(large))
