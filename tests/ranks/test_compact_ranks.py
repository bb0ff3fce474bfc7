"""`CompactAdamW` under ranks: its 8-bit state through every layout, and its long sums."""

import copy

import pytest
import torch
from devices import load_bitsandbytes
from fastai.callback.core import Callback
from oracle import assert_same, plain_run
from spreading import DP, PP, SHARD, TP, layouts, spread, whole_weights
from torch.distributed.tensor import DTensor
from zoo import batch, batches, tiny

from blurr_mp.all import CompactAdamW

pytestmark = pytest.mark.on_ranks


def compact(layout, data=None, seed=0, **kwargs):
    load_bitsandbytes()
    model = tiny("llama", seed=seed, num_hidden_layers=2).bfloat16()
    return spread(model, data or batches(model), layout, opt_func=CompactAdamW, lr=1e-3, valid=[], **kwargs).to_bf16()


def distance(first, second):
    return torch.cat([(first[name].float() - second[name].float()).flatten() for name in first]).norm()


@pytest.mark.thinned(2)
@layouts(DP, SHARD, PP, TP)
def test_a_run_resumes_to_the_bit_in_its_own_layout(layout):
    unbroken, resumed = compact(layout), compact(layout, seed=1)
    unbroken.fit(1)
    unbroken.save("half")
    unbroken.fit(1)
    resumed.load("half").fit(1)
    assert_same(whole_weights(resumed), whole_weights(unbroken), rtol=0, atol=0)


@pytest.mark.on_ranks(2)
def test_a_run_resumes_in_any_other_layout():
    """Layouts round their bf16 sums differently. Losing the state would cost far more than that."""
    turns = [TP, SHARD, PP, TP]
    unbroken = compact(turns[0])
    start = whole_weights(unbroken)
    unbroken.fit(len(turns))
    expected = whole_weights(unbroken)

    def error(with_opt):
        for epoch, layout in enumerate(turns):
            learn = compact(layout, seed=epoch)
            if epoch:
                learn.load("resumed", with_opt=with_opt)
            learn.fit(1)
            learn.save("resumed")
        return distance(whole_weights(learn), expected) / distance(start, expected)

    assert error(with_opt=True) < 0.05 < error(with_opt=False) / 2


@pytest.mark.thinned(2)
@layouts(DP, PP, SHARD)
def test_the_sum_of_many_micro_batches_is_accurate(layout):
    model = tiny("llama", num_hidden_layers=2).bfloat16()
    inputs, targets = row = batch(model, (8,))
    (((_, exact),), _) = plain_run(copy.deepcopy(model).float(), [row])
    count = 96 * layout.get("dp", 1)
    rows = {name: tensor.repeat(count, 1) for name, tensor in inputs.items()}, targets.repeat(count, 1)

    found = {}

    def keep_gradients(cb):
        for name, param in cb.model.hf_model.named_parameters():
            if param.grad is not None:
                found[name] = param.grad.full_tensor() if isinstance(param.grad, DTensor) else param.grad.clone()

    compact(layout | {"micro_batches": 96}, [rows], cbs=[Callback(before_step=keep_gradients)]).fit(1)
    assert distance(found, exact) < 0.012 * distance({name: 0 * grad for name, grad in found.items()}, exact)
