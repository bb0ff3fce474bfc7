"""Frozen weights and checkpointed inputs that wait on the host, under ranks."""

import gc

import pytest
import torch
import torch.distributed as dist
from adapted import with_lora
from oracle import VERIFIED, Record, assert_same, plain_run
from spreading import DP, PP, SHARD, TP, layouts, spread
from zoo import batch, batches, tiny

pytestmark = [pytest.mark.virtual, pytest.mark.on_ranks]
MIB = 2**20


def assert_own_steps(learn, expected):
    own = learn.record.steps[0][1].keys()
    assert own
    assert_same(
        learn.record.steps, [(loss, {name: grads[name] for name in own}) for loss, grads in expected], atol=1e-5
    )


def fit_within(mib, model, data, layout):
    """Train like plain PyTorch on devices with so much room, with the planned peak. Returns the plan."""
    import vgpu

    expected, _ = plain_run(model, data)
    gc.collect()
    device = dist.get_rank()
    held = torch.accelerator.memory_allocated(device)
    vgpu.set_capacity(held + int(mib * MIB), device)
    try:
        learn = spread(model, data, layout, cbs=[Record], valid=[])
        learn.fit(1)
        assert_own_steps(learn, expected)
        torch.accelerator.reset_peak_memory_stats(device)
        learn.fit(1)
    finally:
        vgpu.set_capacity(vgpu.DEFAULT_CAPACITY, device)
    plan = learn.model_parallel.plan
    peak = torch.accelerator.max_memory_allocated(device) - held
    assert plan.peak_bytes[device] == pytest.approx(peak, rel=0.05), str(plan)
    return plan


@pytest.mark.thinned(2)
@layouts(DP, PP | {"checkpointing": True}, PP | {"interleave": 2})
def test_the_result_is_plain_pefts_and_all_of_it_is_saved(layout):
    model = with_lora(tiny("llama"))
    expected, trained = plain_run(model, data := batches(model))
    learn = spread(model, data, layout | VERIFIED | {"offload_weights": True}, cbs=[Record])
    learn.fit(1)
    assert_own_steps(learn, expected)
    assert learn.model_parallel.plan.offloaded_blocks == [0, 1, 2, 3]
    assert any(param.is_cpu and param.is_pinned() for param in model.parameters())

    resumed = spread(with_lora(tiny("llama", seed=1)), data, layout | {"offload_weights": True}, cbs=[Record])
    learn.save("whole")
    resumed.load("whole").fit(1)
    assert_own_steps(resumed, plain_run(trained, data)[0])


@pytest.mark.thinned(1)
@pytest.mark.parametrize(("layout", "mib"), [(DP, 6), (PP, 3.6)], ids=["dp", "pp"])
def test_a_model_too_large_for_its_ranks_offloads_some_blocks(layout, mib):
    model = with_lora(tiny("llama", hidden_size=128, intermediate_size=512, num_hidden_layers=8), r=2, lora_alpha=0.5)
    plan = fit_within(mib, model, [batch(model, [12] * 4)], layout)
    assert 0 < len(plan.offloaded_blocks) <= 8 and plan.host_bytes


@pytest.mark.sweep
@layouts({"dp": 2, "shard": False})
def test_a_row_that_is_too_long_for_a_rank(layout):
    model = tiny("llama", num_hidden_layers=8, hidden_size=64, intermediate_size=256, max_position_embeddings=1024)
    plan = fit_within(8.8, model, [batch(model, (1024, 1024))] * 2, layout).to_dict()
    assert plan["offloaded_inputs"] and plan["mlp_tokens"]


@layouts(SHARD, TP)
def test_divided_weights_cannot_wait(layout):
    model = with_lora(tiny("llama"))
    with pytest.raises(ValueError, match="offload_weights"):
        spread(model, batches(model), layout | {"offload_weights": True}).fit(1)
