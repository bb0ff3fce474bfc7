"""Mixed precision on ranks, and a model whose file is in half precision."""

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from fastai.callback import fp16  # noqa: F401
from fastai.callback.core import Callback
from folders import save_tiny
from oracle import assert_same, plain_loss, plain_run, weights
from spreading import BASIC, DP, PP, SHARD, TP, StepLosses, assert_weights, layouts, local, spread, whole_weights
from zoo import batches, tiny

from blurr_mp.all import get_hf_objects

pytestmark = pytest.mark.on_ranks


def assert_updates(learn, before, trained, tolerance):
    """Measure each tensor's error against its own update, as most updates would vanish in one absolute tolerance."""
    found = whole_weights(learn)
    errors = {
        name: ((found[name] - after).norm() / (after - before[name]).norm()).item()
        for name, after in weights(trained).items()
    }
    assert {name: error for name, error in errors.items() if not error < tolerance} == {}


@pytest.mark.thinned
@layouts(DP, TP, DP | PP)
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_bf16(family, layout):
    def autocast_loss(*args):
        with torch.autocast("cpu", torch.bfloat16):
            return plain_loss(*args)

    model = tiny(family)
    data, before, dtypes = batches(model), weights(model), set()
    steps, trained = plain_run(model, data, loss=autocast_loss)
    for module in model.modules():
        if type(module).__name__ in ("GPT2MLP", "T5DenseActDense"):
            module.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    learn = spread(model, data, layout, cbs=[StepLosses]).to_bf16()
    learn.fit(1)
    assert dtypes == {torch.bfloat16}
    assert_same(learn.step_losses.seen, [loss for loss, _ in steps], rtol=0.01)
    # Rounding switches some of T5's ReLUs.
    assert_updates(learn, before, trained, tolerance=0.2 if family == "t5" else 0.04)


@pytest.mark.thinned
@layouts(*BASIC)
@pytest.mark.virtual_too
def test_an_overflow_on_one_rank_skips_the_step_on_all(layout):
    def poison(cb):
        if cb.iter == 0 and dist.get_rank() == 1:
            local(next(param.grad for param in model.parameters() if param.grad is not None)).fill_(torch.inf)

    model, scales = tiny("gpt2"), []
    data, before = batches(model)[:2], weights(model)
    _, trained = plain_run(model, data[1:])
    watch = Callback(after_backward=poison, after_train=lambda cb: scales.append(cb.scaler.get_scale()))
    learn = spread(model, data, layout, cbs=[watch]).to_fp16(init_scale=64.0)
    learn.fit(1)
    assert_updates(learn, before, trained, tolerance=0.01)
    assert scales == [32.0]


@layouts(SHARD, PP)
def test_a_half_file_trains_in_fp32(layout):
    if dist.get_rank() == 0:
        save_tiny("llama", "half", [" ".join(f"w{n}" for n in range(94))])
        tiny("llama").bfloat16().save_pretrained("half")
    dist.barrier()
    model = get_hf_objects("half", hf.AutoModelForCausalLM)[3]
    assert model.dtype == torch.bfloat16  # No rank has made a converted copy.
    data = batches(model)
    _, trained = plain_run(hf.AutoModelForCausalLM.from_pretrained("half", dtype=torch.float32), data)
    learn = spread(model, data, layout)
    learn.fit(1)
    assert_weights(learn, trained)
