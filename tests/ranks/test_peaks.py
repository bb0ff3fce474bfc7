"""Each rank's planned peak against the one that its virtual device measures."""

import gc
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from fastai.callback.core import Callback
from spreading import DP, PP, SHARD, TP, layouts, spread
from torch.nn import attention
from zoo import batch, tiny

from blurr_mp.all import FusedAdamW

pytestmark = [pytest.mark.virtual, pytest.mark.on_ranks]


def planned_and_measured(layout, length=128, **options):
    """This rank's peak in the second step, in bf16. Weights and activations are of like size."""
    import vgpu

    class SecondStep(Callback):
        needs_logits = False

        def before_batch(self):
            torch.accelerator.reset_peak_memory_stats()

    gc.collect()
    held = torch.accelerator.memory_allocated(dist.get_rank())
    model = tiny("llama", hidden_size=256, intermediate_size=512, vocab_size=4000, max_position_embeddings=length)
    data = [batch(model, [length] * 4)] * 2
    options = layout | {"micro_batches": 1, "verify": False} | options  # Hollow tensors have no values to compare.
    with vgpu.hollow():
        learn = spread(model, data, options, cbs=[SecondStep], opt_func=FusedAdamW, valid=[]).to_bf16()
        learn.fit(1)
    return learn.model_parallel.plan.peak_bytes[dist.get_rank()], torch.accelerator.max_memory_allocated() - held


@pytest.mark.thinned(4)
@layouts(DP, SHARD, PP, TP)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_peak_is_predicted(layout, checkpointing):
    planned, measured = planned_and_measured(layout, checkpointing=checkpointing)
    assert planned == pytest.approx(measured, rel=0.05)


@layouts(DP)
def test_all_ranks_plan_for_the_math_kernel_if_one_takes_it(layout):
    with attention.sdpa_kernel(attention.SDPBackend.MATH) if dist.get_rank() == 1 else nullcontext():
        planned, measured = planned_and_measured(layout, length=512)
    if dist.get_rank() == 1:
        assert planned == pytest.approx(measured, rel=0.05)
    else:
        assert planned > 1.05 * measured


@layouts(DP)
def test_the_ranks_of_a_machine_share_its_host_memory(layout):
    model = tiny("llama")
    state = 2 * 4 * model.num_parameters()
    learn = spread(model, [batch(model)], layout | {"offload_optimizer": True}, opt_func=FusedAdamW)
    with (
        mock.patch.object(psutil, "virtual_memory", lambda: SimpleNamespace(available=state, total=state)),
        pytest.raises(torch.OutOfMemoryError, match="of CPU memory for each rank"),
    ):
        learn.fit(1)
