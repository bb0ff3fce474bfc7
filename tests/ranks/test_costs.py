"""What a rank holds and what it sends."""

import re

import pytest
import torch
import torch.distributed as dist
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation
from oracle import plain_run
from spreading import BASIC, DP, PP, SHARD, TP, assert_weights, layouts, local, spread, watching_all_reduce
from torch.overrides import TorchFunctionMode
from zoo import batch, batches, tiny

from blurr_mp.all import FusedAdamW, TokenAccuracy

pytestmark = pytest.mark.on_ranks


def chunks_sent(family, layout, megabytes, cbs=()):
    """The chunks of gradients sent in two batches of eight rows, and by each time that backward reached block 0."""

    def count():
        return sum(len(tensor) > 3 for tensor in calls)  # The shorter tensors hold a step's statistics.

    model, by_then = tiny(family), []
    data = [batch(model, [8] * 8, seed) for seed in range(2)]
    learn = spread(model, data, layout | {"grad_allreduce_chunk_size_mb": megabytes}, cbs=cbs, valid=[])
    layers = (module for name, module in model.named_modules() if re.search(r"\.0\.", name))
    in_first_block = next(module for module in layers if hasattr(module, "weight"))
    in_first_block.register_full_backward_hook(lambda *_: by_then.append(count()))
    with watching_all_reduce() as calls:
        learn.fit(1)
    return count(), by_then


@layouts(DP)
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_chunks_leave_during_the_last_backward_pass_of_a_step(family, layout):
    assert chunks_sent(family, layout, 125)[0] == 2
    total, by_then = chunks_sent(family, layout, 0.02)
    assert total >= 10
    assert by_then[0] == 0
    assert 0 < by_then[1] < total / 2
    assert chunks_sent(family, layout, 0.02, [GradientAccumulation(16)])[0] == total / 2


@layouts(TP)
@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox"])
def test_four_sums_for_each_block(family, layout):
    counts = {}
    for depth in (2, 4):
        model = tiny(family, num_hidden_layers=depth)
        learn = spread(model, [batch(model)], layout | {"micro_batches": 1}, valid=[])
        with watching_all_reduce() as calls:
            learn.fit(1)
        counts[depth] = len(calls)
    assert counts[4] - counts[2] == 2 * 4


def held_bytes(tensors):
    return sum(local(tensor).nbytes for tensor in tensors if torch.is_tensor(tensor))


@layouts(SHARD, PP, TP)
def test_a_rank_holds_half_of_the_weights_gradients_and_state(layout):
    model = tiny("llama")
    total, gradients = held_bytes(model.parameters()), []
    watch = Callback(before_step=lambda cb: gradients.append(held_bytes(param.grad for param in model.parameters())))
    learn = spread(model, batches(model), layout, opt_func=FusedAdamW, cbs=[watch])
    learn.fit(1)
    state = held_bytes(value for state in learn.opt.state.values() for value in state.values())
    assert 0.4 < held_bytes(model.parameters()) / total < 0.6
    assert 0.4 < gradients[0] / total < 0.6
    assert 0.4 < state / (2 * total) < 0.6


@layouts(TP)
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_no_rank_builds_whole_logits(family, layout):
    class Widths(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if torch.is_tensor(result) and result.dim() > 1 and not result.is_meta:
                widths.add(result.shape[-1])
            return result

    model, widths = tiny(family, vocab_size=50257), set()
    learn = spread(model, batches(model)[:1], layout, metrics=[TokenAccuracy()])
    with Widths():
        learn.fit(1)
    assert 25128 <= max(widths) <= 25129


def assert_finds_batch_size(layout, fails_in, expected):
    """Rank 1 runs out of memory with more than seven rows. The search leaves training as it was."""

    def run_out(*_):
        raise torch.OutOfMemoryError("Out of memory on one rank only")

    def limit(module, args, output):
        if dist.get_rank() == 1 and len(output) > 7:
            if fails_in == "forward":
                run_out()
            output.register_hook(run_out)

    model = tiny("gpt2")
    data = batches(model)
    _, trained = plain_run(model, data + data)
    learn = spread(model, data, layout | {"micro_batches": 1})
    learn.fit(1)
    model.transformer.h[3].mlp.register_forward_hook(limit)
    assert [learn.bs_find(max_bs=40) for _ in range(2)] == [expected] * 2
    learn.fit(1)
    assert_weights(learn, trained, atol=1e-5)


@pytest.mark.thinned(2)
@layouts(*BASIC)
@pytest.mark.parametrize("fails_in", ["forward", "backward"])
def test_bs_find(fails_in, layout):
    assert_finds_batch_size(layout, fails_in, 15 if "dp" in layout else 7)  # The first replica takes an odd row.


@pytest.mark.sweep
@layouts(DP | TP)
def test_bs_find_when_the_first_replica_runs_out(layout):
    assert_finds_batch_size(layout, "backward", 14)
