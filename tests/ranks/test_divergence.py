"""Ranks that part ways are told so at once, and a model that skips blocks is run exactly or refused."""

import random
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fastai.callback import fp16
from fastai.callback.core import Callback, CancelBatchException, CancelFitException, CancelStepException
from fastai.callback.training import GradientAccumulation, GradientClip
from oracle import assert_same, plain_run, weights
from spreading import DP, PP, SHARD, TP, assert_weights, everyones, layouts, spread
from zoo import batches, tiny

from blurr_mp.engines.ranks import weights as saving
from blurr_mp.engines.ranks.world import World

pytestmark = pytest.mark.on_ranks


def small(family="gpt2", **changes):
    return tiny(family, num_hidden_layers=2, **changes)


@layouts(DP, PP)
def test_other_numbers_of_batches_are_refused_before_the_first_step(layout):
    model, rank = small(), dist.get_rank()
    data = batches(model)
    learn = spread(model, data[:1] * (5 + 2 * rank), layout, valid=data[: 2 * rank])
    with pytest.raises(ValueError, match=r"Rank 0 is at the start of 5 training .* Rank 1 is at the start of 7"):
        learn.fit(1)
    with pytest.raises(ValueError, match=r"start of 0 validation batches .* start of 2 validation"):
        learn.validate()
    assert_weights(learn, small(), rtol=0, atol=0)


class Stream:
    """A loader that only estimates its length."""

    def __init__(self, data):
        self.data = data

    def __len__(self):
        return 2

    def __iter__(self):
        return iter(self.data)


def raising(event, kind):
    def cancel(cb):
        raise kind

    return Callback(**{event: cancel})


@layouts(DP)
def test_each_way_of_parting_is_named(layout):
    def fit_with(cb):
        learn.fit(1, cbs=[cb] if rank == 0 else [])

    model, rank = small(), dist.get_rank()
    data = batches(model)[:1]
    learn = spread(model, data, layout, valid=[])
    learn.fit(1)
    partings = {
        "epoch 1 of 1": lambda: learn.fit(1 + rank),
        "learning rate 0.2": lambda: learn.fit(1, lr=0.1 + 0.1 * rank),
        "the end of a validation": lambda: learn.validate(dl=Stream(data * (1 + rank))),
        r"test_divergence\.py, line": lambda: learn.save("alone") if rank == 0 else learn.fit(1),
        "_checkpoint_path": lambda: fit_with(Callback(before_batch=lambda cb: learn.save("alone"))),
        "a cancelled fit": lambda: fit_with(raising("before_epoch", CancelFitException)),
        "an epoch's training": lambda: fit_with(raising("before_batch", CancelBatchException)),
        "the optimizer's step": lambda: fit_with(raising("before_step", CancelStepException)),
        "to be accumulated": lambda: fit_with(GradientAccumulation(100)),
        "clipping": lambda: fit_with(GradientClip()),
        "bfloat16": lambda: fit_with(fp16.MixedPrecision("bf16")),
    }
    for named, part in partings.items():
        with pytest.raises(ValueError, match=f"(?s)out of step.*{named}"):
            part()
    assert_same(*everyones(weights(model)), rtol=0, atol=0)


@pytest.mark.on_ranks(2)
def test_other_models_or_layouts_are_refused():
    rank, data = dist.get_rank(), batches(small())
    for model, layout in ((small(), [DP, SHARD][rank]), (small(n_inner=16 + rank), DP)):
        with pytest.raises(ValueError, match=r"out of step\. Rank 0 is at a plan for GPT2LMHeadModel"):
            spread(model, data, layout).fit(1)


@layouts(SHARD, PP, {"shard": True})
@pytest.mark.on_ranks(2)
def test_layerdrop_is_refused_where_every_block_must_run(layout):
    for model in (small("opt", layerdrop=0.1), tiny("bart")):
        model.get_decoder().layerdrop = 0.1
        with pytest.raises(ValueError, match=r"(shard=True|pp=2): it skips blocks at random \(layerdrop=0\.1\)"):
            spread(model, batches(model), layout).fit(1)


@layouts(DP, {"dp": 2})
def test_replicas_that_drop_other_layers_stay_equal(layout):
    model = tiny("opt")
    model.get_decoder().layerdrop = 0.5
    learn = spread(model, batches(model), layout | {"grad_allreduce_chunk_size_mb": 0.01})
    learn.fit(1)
    assert not learn.model_parallel.plan.layout["shard"]
    assert_same(*everyones(weights(model)), rtol=0, atol=0)


class SomeBlocks(torch.nn.ModuleList):
    """Blocks of which a training pass leaves out those that `skips` picks."""

    def __iter__(self):
        is_models_loop = sys._getframe(1).f_code.co_name == "forward"
        is_real = self.training and is_models_loop and not self[0].ln_1.weight.is_meta
        return (block for number, block in enumerate(super().__iter__()) if not (is_real and self.skips(number)))


def skipping(model, skips):
    blocks = model.transformer.h = SomeBlocks(model.transformer.h)
    blocks.skips = skips
    return model


@pytest.mark.thinned(2)
@pytest.mark.parametrize("skipped", [0, 2, 3])
@layouts(SHARD, PP)
def test_a_block_that_one_rank_skips_is_named(layout, skipped):
    model = skipping(tiny("gpt2"), lambda number: number == skipped and dist.get_rank() == (skipped > 0))
    with pytest.raises((ValueError, RuntimeError), match=rf"did not call transformer\.h\.{skipped} in its turn"):
        spread(model, batches(model), layout).fit(1)


@layouts(DP, TP)
def test_a_skipped_block_is_exact_in_other_layouts(layout):
    model, plain = (skipping(tiny("gpt2"), lambda number: number == 1) for _ in range(2))
    data = batches(model)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for inputs, targets in data:
        plain(**inputs, labels=targets, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    learn = spread(model, data, layout)
    learn.fit(1)
    assert_weights(learn, plain, atol=1e-5)


@layouts(TP)
def test_ranks_that_share_layers_draw_alike_from_pythons_generator(layout):
    random.seed(dist.get_rank())
    model = skipping(tiny("gpt2"), lambda number: random.random() < 0.5)
    spread(model, batches(model), layout).fit(1)
    assert_same(*everyones([block.ln_1.weight.detach().cpu() for block in model.transformer.h.children()]), atol=0)


@layouts(SHARD)
def test_a_block_that_returns_early_on_one_replica(layout):
    """Its hooks still run, so the replicas gather alike."""
    model = small()
    data = [batches(model)[2]]  # One row, so that the second replica has only a filler.
    _, trained = plain_run(model, data)
    learn = spread(model, data, layout, valid=[])
    learn.validate(dl=data)
    if dist.get_rank() == 1:
        model.transformer.h[1].forward = lambda hidden, *args, **kwargs: hidden
    learn.fit(1)
    assert_weights(learn, trained)


@pytest.mark.virtual_too
@layouts(SHARD)
def test_no_rank_runs_ahead_of_the_one_that_writes(layout):
    def write_slowly(tensor, folder):
        time.sleep(0.01)
        with open("written", "a") as file:
            file.write(".")
        return mapped(tensor, folder)

    def note_gather(tensor):
        written.append(len(Path("written").read_text()))
        return gather(tensor)

    model, written = small(), []
    learn = spread(model, batches(model)[:1], layout)
    Path("written").touch()
    learn.fit(1)
    mapped, gather = saving.mapped_copy, saving.DTensor.full_tensor
    with (
        mock.patch.object(saving, "mapped_copy", write_slowly),
        mock.patch.object(saving.DTensor, "full_tensor", note_gather),
    ):
        learn.save("slow", with_opt=False)
    assert written == list(range(len(list(model.parameters()))))


@pytest.mark.on_ranks(2)
def test_a_file_may_take_longer_than_the_timeout():
    World(timeout=4).on_first(lambda: time.sleep(5))
