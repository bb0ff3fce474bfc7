"""fastai's callbacks, losses and optimizers do on ranks what they do in a stock `Learner`."""

from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from fastai.callback import schedule  # noqa: F401
from fastai.callback.core import Callback, CancelBatchException
from fastai.callback.progress import CSVLogger, ProgressCallback
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import Adam, Lamb, OptimWrapper
from oracle import assert_same
from spreading import BASIC, DP, PP, SHARD, TP, assert_like_stock_fastai, layouts, spread, whole_weights
from zoo import batches, tiny

from blurr_mp.all import FusedAdamW, LMLoss

pytestmark = pytest.mark.on_ranks


@pytest.mark.thinned(3)
@layouts(*BASIC, DP | PP)
def test_freezing_then_unfreezing(layout):
    def script(learn):
        learn.train_bn = False
        learn.freeze_to(-2)
        learn.fit_one_cycle(1, 0.01)
        learn.unfreeze()
        learn.fit_one_cycle(1, slice(0.001, 0.01))

    assert_like_stock_fastai(layout, script=script)


@pytest.mark.thinned(3)
@layouts(*BASIC, SHARD | TP, DP | PP)
@pytest.mark.virtual_too
def test_accumulating_and_clipping(layout):
    assert_like_stock_fastai(layout, labels=3, cbs=[GradientAccumulation(12), GradientClip(0.1)])


@layouts(PP)
def test_a_subclass_of_gradient_clip(layout):
    class OwnClip(GradientClip):
        pass

    assert_like_stock_fastai(layout, cbs=[OwnClip(0.1)])


@layouts(DP | PP)
def test_a_step_that_is_put_off(layout):
    class SkipFirstStep(Callback):
        def before_step(self):
            if self.iter == 0:
                raise CancelBatchException

    assert_like_stock_fastai(layout, cbs=[SkipFirstStep])


@pytest.mark.thinned(2)
@layouts(*BASIC)
@pytest.mark.virtual_too
def test_a_loss_and_a_callback_that_couple_rows(layout):
    class Penalty(Callback):
        def after_loss(self):
            self.learn.loss_grad = self.loss_grad + 0.1 * self.pred.std()

    def coupled(logits, targets):
        return LMLoss(shift=True)(logits, targets) + logits.mean(0).square().mean()

    assert_like_stock_fastai(layout, loss_func=coupled, cbs=[Penalty])


@layouts(TP)
def test_label_smoothing(layout):
    assert_like_stock_fastai(layout, loss_func=LMLoss(0.2, shift=True))


@layouts(DP)
def test_class_weights(layout):
    assert_like_stock_fastai(layout, labels=3, loss_func=CrossEntropyLossFlat(weight=torch.tensor([1.0, 5, 2])))


@pytest.mark.thinned(2)
@layouts(SHARD, TP)
@pytest.mark.parametrize(
    "opt_func", [Adam, Lamb, partial(OptimWrapper, opt=torch.optim.AdamW, eps=1e-5)], ids=["adam", "lamb", "torch"]
)
def test_an_optimizer(opt_func, layout):
    assert_like_stock_fastai(layout, family="llama", opt_func=opt_func, atol=2e-4)


@pytest.mark.virtual
@layouts(TP)
def test_lamb_under_nccls_rules(layout):
    assert_like_stock_fastai(layout, family="llama", opt_func=Lamb, atol=2e-4)


@pytest.mark.thinned
@layouts(SHARD | {"offload_optimizer": True})
@pytest.mark.virtual_too
def test_an_offloaded_optimizer(layout):
    assert_like_stock_fastai(layout, family="llama", opt_func=FusedAdamW, atol=2e-4)


@pytest.mark.thinned(1)
@layouts(SHARD, PP)
def test_one_log_and_one_decision(layout):
    model = tiny("gpt2")
    learn = spread(model, batches(model), layout)
    learn.logger = print
    with redirect_stdout(StringIO()) as printed:
        learn.fit(5, cbs=[ProgressCallback(), CSVLogger(), EarlyStoppingCallback(min_delta=100), SaveModelCallback()])
    assert len(learn.recorder.values) == 2
    assert bool(printed.getvalue()) == (dist.get_rank() == 0)
    dist.barrier()
    assert len(Path("history.csv").read_text().splitlines()) == 3
    before = whole_weights(learn)
    learn.lr_find(num_it=12, show_plot=False, suggest_funcs=())
    assert_same(whole_weights(learn), before, rtol=0, atol=0)
