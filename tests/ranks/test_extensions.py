"""An objective, a block transform and a reader of logits work under ranks as in one process."""

import warnings

import pytest
import torch.distributed as dist
from fastai.callback.core import Callback
from oracle import assert_same, learner, plain_run
from pairs import PairLoss, pair_batches, plain_ordered_share, plain_pair_loss
from readers import plain_training_logits, reader
from spreading import BASIC, DP, INTERLEAVED, OVERLAP, PP, StepLosses, assert_weights, layouts, spread
from transforms import bent, with_transform
from zoo import batches, tiny

from blurr_mp.all import plan_training
from blurr_mp.planning.plan import execution_of
from blurr_mp.tasks.statistics import MeanStatistic

pytestmark = pytest.mark.on_ranks


@pytest.mark.thinned(3)
@layouts(*BASIC, OVERLAP, INTERLEAVED)
def test_an_objective_on_pairs(layout):
    model = tiny("gpt2")
    data = pair_batches(model)
    steps, trained = plain_run(model, data, loss=plain_pair_loss)
    learn = spread(model, data, layout, cbs=[StepLosses], loss_func=PairLoss(), metrics=MeanStatistic("ordered"))
    learn.fit(1)
    assert_same(learn.step_losses.seen, [loss for loss, _ in steps])
    assert_weights(learn, trained)
    assert_same(learn.final_record[-1], plain_ordered_share(trained, data))


@pytest.mark.thinned(2)
@layouts(*BASIC)
def test_a_block_transform(layout):
    model = tiny("gpt2")
    data = batches(model)
    _, trained = plain_run(bent(tiny("gpt2")), data)
    learn = spread(model, data, layout | {"checkpointing": True})
    with with_transform():
        learn.fit(1)
    assert_weights(learn, trained)


@pytest.mark.thinned(2)
@pytest.mark.parametrize("readers", [{0, 1}, {0}, {1}], ids=str)
@layouts(*BASIC)
def test_an_unannounced_reader_on_some_ranks(layout, readers):
    model, seen = tiny("gpt2"), []
    data = batches(model)
    expected, (_, trained) = plain_training_logits(model, data), plain_run(model, data)
    reads = dist.get_rank() in readers
    learn = spread(model, data, layout, cbs=[reader("after_batch", seen)] if reads else [])
    learn.fit(1)
    assert_same(seen, expected if reads else [], atol=1e-5)
    assert_weights(learn, trained)


@layouts(DP, PP)
def test_a_callback_that_steps_in_on_one_rank_only(layout):
    model = tiny("gpt2")
    data = batches(model)
    _, trained = plain_run(model, data)
    learn = spread(model, data, layout, cbs=[Callback(after_loss=lambda cb: None)] if dist.get_rank() == 0 else [])
    learn.fit(1)
    assert_weights(learn, trained)


@layouts(PP)
@pytest.mark.parametrize("share", [0.01, 0.8])
def test_a_plans_callback_recomputes_what_the_plan_does(layout, share):
    model = tiny("gpt2")
    data = batches(model)
    _, trained = plain_run(model, data)
    question = {"batch_size": 6, "seq_len": 64, "optimizer": "sgd", "headroom": 0, "interleave": 1, **layout}
    roomy = plan_training(model, "2x1GiB", **question)
    high, low = max(roomy.peak_bytes), max(plan_training(model, "2x1GiB", checkpointing=True, **question).peak_bytes)
    plan = plan_training(model, [int(high - share * (high - low))] * 2, **question)
    savings = execution_of(plan).savings
    assert plan.fits and savings.recomputes and bool(plan.checkpointed_blocks) == (share > 0.5)

    learn = learner(model, data)
    learn.remove_cb(learn.model_parallel)
    learn.add_cb(plan.callback())
    learn.fit(1)
    in_force = learn.model_parallel.plan
    assert (execution_of(in_force).savings, in_force.device_map) == (savings, plan.device_map)
    assert_weights(learn, trained)


@layouts(DP)
def test_a_job_that_fits_only_without_headroom_runs_with_a_warning(layout):
    model = tiny("gpt2")
    data = batches(model)
    _, trained = plain_run(model, data)
    learn = spread(model, data, layout | {"headroom": 1 - 1e-9})
    with warnings.catch_warnings(record=True, action="always") as caught:
        learn.fit(1)
    assert any("only without headroom" in str(warning.message) for warning in caught) == (dist.get_rank() == 0)
    assert_weights(learn, trained)
