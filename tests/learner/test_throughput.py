"""`TokensPerSecond`, on a clock that moves only when the test says so."""

import copy

import pytest
from chats import chat_loaders, chat_model, quiet_learner
from fastai.callback.core import Callback, CancelBatchException
from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders
from fastai.learner import Learner, load_learner
from oracle import learner
from texts import text_learner
from torch import nn, ones
from zoo import batches, tiny

from blurr_mp.learner import driver, preparation
from blurr_mp.learner.precision import DRIVER
from blurr_mp.learner.throughput import TokensPerSecond

TOKENS = [45, 45, 6]  # In the zoo's batches


class Clock(Callback):
    """Each training batch takes two seconds, and each validation batch a hundred."""

    needs_logits, now = False, 0.0

    def before_fit(self):
        getattr(self.learn, DRIVER).meter.clock = lambda: self.now

    def before_batch(self):
        self.now += 2 if self.training else 100

    def delaying(self, function):
        def slow(*args, **kwargs):
            self.now += 1000
            return function(*args, **kwargs)

        return slow


def timed(family="gpt2", cbs=(), **kwargs):
    model = tiny(family)
    return learner(model, batches(model), cbs=[Clock, *cbs], metrics=[TokensPerSecond], **kwargs)


def test_only_training_and_loading_take_time(monkeypatch):
    class SlowLoader(list):
        def __iter__(self):
            for batch in super().__iter__():
                learn.clock.now += 1
                yield batch

    class Interrupts(Callback):
        needs_logits, run_valid = False, False

        def before_batch(self):
            if self.iter == 2:
                self.learn.save("model")
                self.so_far = self.learn.validate()[1]

        def after_step(self):
            assert "pred" not in vars(self.learn) and self.learn.batch_statistics is not None

    learn = timed(cbs=[Interrupts])
    learn.dls.loaders[0] = SlowLoader(learn.dls.train)
    monkeypatch.setattr(driver, "save_checkpoint", learn.clock.delaying(driver.save_checkpoint))
    monkeypatch.setattr(preparation, "prepare_ahead", learn.clock.delaying(preparation.prepare_ahead))
    learn.fit(2)
    assert learn.clock.now > 3000
    assert learn.recorder.metric_names[3] == "tokens_per_second"
    assert [row[2] for row in learn.recorder.values] == [sum(TOKENS) / 8, sum(TOKENS) / 9]  # All loading but the first
    assert learn.interrupts.so_far == sum(TOKENS[:2]) / 6
    meter = getattr(learn, DRIVER).meter
    assert (meter.recent_tokens_per_second, meter.recent_seconds_per_batch) == (2 * sum(TOKENS) / 17, 17 / 6)


def test_accumulated_batches_count_and_skipped_ones_do_not():
    class Skips(Callback):
        def before_batch(self):
            if self.training and self.iter == 1:
                raise CancelBatchException

    learn = timed(cbs=[Skips, GradientAccumulation(7)], valid=[])
    learn.fit(1)
    assert learn.final_record[2] == (TOKENS[0] + TOKENS[2]) / 4


def test_an_encoder_decoders_targets_count():
    learn = timed("t5")
    learn.fit(1)
    assert learn.final_record[2] == (sum(TOKENS) + sum((targets != -100).sum() for _, targets in learn.dls.train)) / 6


def test_packed_rows_count_without_their_padding():
    dls = chat_loaders(max_length=80, pack=True, bs=3)
    dls.train.drop_last = False
    learn = quiet_learner(dls, chat_model(), cbs=[Clock], metrics=[TokensPerSecond()])
    learn.fit(1)
    tokens = sum(len(ids) for ids, _ in chat_loaders(max_length=80).train_ds)
    assert tokens < sum(inputs["input_ids"].numel() for inputs, _ in dls.train)
    assert learn.final_record[2] == tokens / (2 * len(dls.train))


def test_it_survives_a_search_a_copy_and_an_export():
    learn = text_learner("causal_lm", metrics=[TokensPerSecond])
    assert learn.validate()[1] is None
    learn.lr_find(num_it=3, suggest_funcs=(), show_plot=False)
    learn.fit(1)
    assert copy.copy(learn.metrics[0]).value == learn.final_record[2] > 0
    learn.export("export.pkl")
    loaded = load_learner("export.pkl")
    assert loaded.metrics[0].value is None and loaded.predict("w5 w6")[0] == learn.predict("w5 w6")[0]


def test_it_needs_the_callback():
    data = [(ones(2, 1), ones(2, 1))]
    learn = Learner(DataLoaders(data, data, device="cpu"), nn.Linear(1, 1), nn.MSELoss(), metrics=[TokensPerSecond])
    with pytest.raises(ValueError, match="ModelParallelCallback"):
        learn.validate()
