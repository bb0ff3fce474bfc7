"""What real devices do that a plan must follow: autograd's threads, attention's kernel, and the host's memory."""

import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from hardware import vgpu
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from blurr_mp.all import ModelParallelCallback, plan_training

if vgpu is None:
    pytest.skip("needs the virtual devices", allow_module_level=True)  # Importing the benchmarks would load them.
sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

import small_accuracy
from small_accuracy import MIB, SmallJob
from virtual import train

pytestmark = pytest.mark.virtual
HOLLOW = {"verify": False}  # Hollow tensors have no values to compare.
RECOMPUTED = HOLLOW | {"checkpointing": True, "micro_batches": 4}


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_recomputing_on_autograds_threads_takes_the_planned_memory(family):
    job = SmallJob(family, width=256, blocks=8, rows=4, length=16, precision="bf16", options=RECOMPUTED)
    with vgpu.hollow():
        plan, peaks = small_accuracy.compare(job)
    assert plan.peak_bytes == pytest.approx(peaks, rel=0.02)


@pytest.mark.parametrize("checkpointing", ["ours", "transformers'", "none"])
def test_each_weight_is_cast_once_a_step(checkpointing):
    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._to_copy.default and kwargs.get("dtype") == torch.bfloat16:
                cast.extend(name for name, param in watched.items() if args[0].is_set_to(param))
            return func(*args, **(kwargs or {}))

    job, cast = SmallJob("gpt2", width=16, rows=4, length=4), []
    model = job.build()
    if checkpointing == "transformers'":
        model.gradient_checkpointing_enable({"use_reentrant": True})
    watched = {name: param for name, param in model.named_parameters() if ".c_" in name}
    callback = ModelParallelCallback(micro_batches=4, checkpointing=checkpointing == "ours", verify=False)
    with Casts():
        train(model, job.batch(), job.capacities, callback, precision="bf16")
    assert sorted(cast) == sorted(2 * [*watched])


@pytest.mark.thinned(2)
@pytest.mark.parametrize(("family", "precision"), [("gpt2", "bf16"), ("llama", "fp32"), ("t5", "bf16")])
def test_the_math_kernel_is_counted_where_a_device_takes_it(family, precision):
    job = SmallJob(family, rows=4, length=256, precision=precision, options=HOLLOW)
    with vgpu.hollow():
        fused, _ = small_accuracy.compare(job, follows_plan=False)
        with sdpa_kernel(SDPBackend.MATH):
            plan, peaks = small_accuracy.compare(job, follows_plan=False)
    assert plan.peak_bytes == pytest.approx(peaks, rel=0.05)
    assert sum(peaks) > 1.5 * sum(fused.peak_bytes)
    assert "no fused kernel" in str(plan) and "fused kernel" not in str(fused)


def test_the_math_kernel_is_counted_in_a_recomputed_block_under_autocast():
    """As on a T4, where no fused kernel takes grouped queries."""
    job = SmallJob("llama", rows=4, length=256, precision="bf16", options=RECOMPUTED)
    with vgpu.hollow(), sdpa_kernel(SDPBackend.MATH):
        plan, peaks = small_accuracy.compare(job, follows_plan=False)
    assert plan.peak_bytes == pytest.approx(peaks, rel=0.05)


def test_plan_training_asks_this_machine_and_says_what_it_assumes_of_others():
    model, sizes = SmallJob("gpt2").build(), {"batch_size": 4, "seq_len": 256}
    with sdpa_kernel(SDPBackend.MATH):
        here, described = plan_training(model, **sizes), plan_training(model, "2x16GiB", **sizes)
    assert "no fused kernel" in str(here) and "assumes that attention runs in a fused kernel" in str(described)
    assert sum(here.peak_bytes) > 1.5 * sum(described.peak_bytes)


def free_host_memory(monkeypatch, n_bytes):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=n_bytes, total=n_bytes))


@pytest.mark.parametrize(("offload", "remedy"), [("auto", "devices of"), (True, "LoRA")])
def test_offloading_is_refused_where_the_host_has_no_room(monkeypatch, offload, remedy):
    job = replace(small_accuracy.JOBS["llama, tight, offloaded"], rows=1, length=8)
    model = job.build()
    state = 2 * 4 * model.num_parameters()
    free_host_memory(monkeypatch, MIB)
    with pytest.raises(torch.OutOfMemoryError, match=f"{state / MIB:.1f} MiB of CPU memory, where 1.0") as error:
        train(model, job.batch(), job.capacities, ModelParallelCallback(offload_optimizer=offload))
    assert remedy in str(error.value)

    free_host_memory(monkeypatch, state + MIB)
    train(job.build(), job.batch(), job.capacities, ModelParallelCallback(offload_optimizer=True))


def test_offloading_is_not_advised_where_the_host_has_no_room(monkeypatch):
    job = small_accuracy.JOBS["llama, tight, offloaded"]
    for free, is_advised in ((MIB, False), (100 * MIB, True)):
        free_host_memory(monkeypatch, free)
        with pytest.raises(torch.OutOfMemoryError) as error:
            train(job.build(), job.batch(), job.capacities, ModelParallelCallback(offload_optimizer=False))
        assert ("offload_optimizer=True" in str(error.value)) == is_advised
