"""Under ranks, the logs are written once, and every rank reports the same speed for the whole batch."""

from contextlib import nullcontext
from pathlib import Path

import pytest
from fastai.callback.core import Callback
from fastai.callback.tracker import SaveModelCallback
from logs import logged_learner, logged_model, offline_run, tensorboard_log, wandb_log
from oracle import assert_same
from spreading import DP, PP, SHARD, TP, layouts, spread, whole_weights
from torch.distributed import get_rank
from zoo import batches, tiny

from blurr_mp.all import ModelParallelCallback
from blurr_mp.learner.precision import DRIVER
from blurr_mp.learner.throughput import TokensPerSecond

pytestmark = pytest.mark.on_ranks


def fitted(task, layout, cbs):
    parallel = ModelParallelCallback(timeout=60, verify=False, **layout)
    learn = logged_learner(task, cbs=[parallel, SaveModelCallback, *cbs])
    learn.fit(2, 1e-2)
    return learn


@pytest.mark.thinned(2)
@layouts(PP, SHARD, TP)
@pytest.mark.parametrize("task", ["classification", "chat", "seq2seq"])
def test_the_first_rank_logs(task, layout):
    from fastai.callback.tensorboard import TensorBoardCallback
    from fastai.callback.wandb import WandbCallback

    expected, is_first = whole_weights(fitted(task, layout, [])), get_rank() == 0
    with offline_run() if is_first else nullcontext() as run:
        learn = fitted(task, layout, [TensorBoardCallback("board", n_preds=2), WandbCallback(n_preds=3)])
        assert not is_first or run.config["model parameters"] == logged_model(task).num_parameters()
    assert_same(whole_weights(learn), expected, rtol=0, atol=0)
    if is_first:
        assert len(list(Path("board").iterdir())) == 1
        (board, texts, _), (curves, tables, _) = tensorboard_log("board"), wandb_log()
        for found in (board, curves):
            assert list(found["train_loss"].values()) == pytest.approx(list(map(float, learn.recorder.losses)))
            assert list(found["valid_loss"].values()) == pytest.approx([row[1] for row in learn.recorder.values])
        assert len(texts["Sample results"]) == 2 and [len(table["data"]) for table in tables.values()] == [3]


@layouts(DP)
def test_a_logger_on_the_first_rank_alone_cannot_predict(layout):
    from fastai.callback.tensorboard import TensorBoardCallback

    is_first = get_rank() == 0
    with pytest.raises(ValueError, match="unless it has log_preds=False"):
        fitted("classification", layout, [TensorBoardCallback("refused")] * is_first)
    fitted("classification", layout, [TensorBoardCallback("board", log_preds=False)] * is_first)
    assert not is_first or len(tensorboard_log("board")[0]["valid_loss"]) == 2


class UnequalClocks(Callback):
    needs_logits, now = False, 0.0

    def before_fit(self):
        getattr(self.learn, DRIVER).meter.clock = lambda: self.now

    def before_batch(self):
        self.now += 1 + get_rank()


@layouts(DP)
def test_every_rank_reports_the_whole_batchs_tokens_by_the_first_ranks_clock(layout):
    model = tiny("gpt2")
    learn = spread(model, batches(model), layout, cbs=[UnequalClocks], metrics=[TokensPerSecond])
    learn.fit(1)
    assert learn.final_record[2] == (45 + 45 + 6) / 3
