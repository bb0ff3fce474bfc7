"""A language model's logits are built for whoever needs them, announced or not, and for nobody else."""

import copy
import gc
import weakref

import pytest
import torch
from fastai.callback.core import Callback
from fastai.learner import Metric
from hardware import use_devices
from oracle import SLOW, assert_same, assert_trains_like_plain, learner, weights
from readers import plain_training_logits, reader
from room import leave_room
from zoo import batch, batches, tiny

from blurr_mp.all import TokenAccuracy

pytestmark = pytest.mark.filterwarnings("error:A callback read learn.pred")


def count_passes(model):
    """The rows that go through the model's first block."""
    rows = []
    model.transformer.h[0].register_forward_hook(lambda _, args, __: rows.append(len(args[0])))
    return rows


class Built(Callback):
    """For each batch, whether its logits exist."""

    order, needs_logits = 99, False

    def before_fit(self):
        self.flags = []

    def after_batch(self):
        self.flags.append("pred" in vars(self.learn))


def test_a_callback_that_asks_gets_them_without_a_second_pass():
    model, seen = tiny("gpt2"), []
    data = batches(model)
    expected, rows = plain_training_logits(model, data), count_passes(model)
    cb = reader("after_batch", seen)
    cb.needs_logits = True
    learner(model, data, use_devices(2), cbs=[cb], valid=[]).fit(1)
    assert_same(seen, expected)
    assert sum(rows) == 6 + 6 + 1


def test_asking_may_be_a_property():
    class EverySecond(Callback):
        @property
        def needs_logits(self):
            return self.iter % 2 == 0

    model = tiny("gpt2")
    learn = assert_trains_like_plain(model, batches(model), cbs=[EverySecond, Built], valid=[])
    assert learn.built.flags == [True, False, True]

    plans = []
    learn.fit(1, cbs=Callback(after_step=lambda cb: plans.append(cb.model_parallel.plan)))
    assert plans[0] is plans[1] is plans[2]


@pytest.mark.thinned
@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize("event", ["after_backward", "before_step", "after_step", "after_batch"])
def test_an_unannounced_reader_gets_the_logits_of_the_step(family, event):
    model, seen = tiny(family), []
    data = batches(model)
    expected = plain_training_logits(model, data)
    assert_trains_like_plain(model, data, cbs=[reader(event, seen)], device_map=use_devices(2))
    assert_same(seen, expected, atol=1e-5)


def test_a_reader_costs_one_second_pass_in_each_fit():
    model = tiny("gpt2")
    learn = learner(model, batches(model), use_devices(2), cbs=[reader("after_batch", [])], valid=[])
    rows = count_passes(model)
    learn.fit(2)
    assert sum(rows) == 2 * 13 + 6


def test_a_reader_that_first_reads_at_a_later_step():
    model, seen = tiny("gpt2"), []
    data = batches(model)
    expected = plain_training_logits(model, data)
    cbs = [reader("after_batch", seen, lambda cb: cb.iter == 1)]
    assert_trains_like_plain(model, data, cbs=cbs, device_map=use_devices(2), callback={"speeds": None})
    assert_same(seen, expected[1:2], atol=1e-5)


def test_where_the_old_weights_were_too_dear_to_keep_it_says_so():
    model, seen = tiny("gpt2"), []
    data = batches(model)[:2]
    cbs = [reader("after_batch", seen, lambda cb: cb.iter == 1)]
    learn = learner(model, data, use_devices(2), cbs=cbs, callback={"speeds": SLOW | {"link_bytes": 1e3}}, valid=[])
    with pytest.warns(UserWarning, match="as it is now.*needs_logits = True"):
        learn.fit(1)
    assert_same(seen, [learn.model(data[1][0]).detach().cpu()], atol=1e-5)


def test_the_second_pass_leaves_the_random_state_alone():
    trained = []
    for cbs in ([], [reader("after_batch", [], lambda cb: cb.iter == 0)]):
        model = tiny("gpt2", dropout=0.3)
        data = [batch(model, [8] * 4, seed) for seed in range(3)]  # Without padding, keeping logits changes no shape.
        learn = learner(model, data, use_devices(2), cbs=cbs, callback={"micro_batches": 2}, valid=[])
        torch.manual_seed(1)
        learn.fit(1)
        trained.append(weights(model))
    assert_same(*trained)


def test_late_logits_under_mixed_precision_are_fp32():
    model, seen = tiny("gpt2"), []
    data = batches(model)[:1]
    expected = plain_training_logits(model, data)
    learner(model, data, use_devices(2), cbs=[reader("after_batch", seen)]).to_bf16().fit(1)
    assert_same(seen, expected, rtol=0.05, atol=0.05)


def test_a_callback_that_only_mentions_pred_turns_nothing_off():
    class Logger(Callback):
        def after_batch(self):
            self.column = "pred"

    model = tiny("gpt2")
    learn = assert_trains_like_plain(model, batches(model), cbs=[Logger, Built], metrics=TokenAccuracy())
    assert learn.built.flags == [False] * 6


class Rows(Metric):
    """Counts rows, from the targets or from the logits."""

    def __init__(self, source):
        self.source = source

    def reset(self):
        self.count = 0

    def accumulate(self, learn):
        self.count += len(getattr(learn, self.source))

    @property
    def value(self):
        return self.count


@pytest.mark.parametrize(
    ("source", "declared", "built"), [("y", None, True), ("y", False, False), ("pred", False, True)]
)
def test_a_metric_gets_logits_unless_it_declines_them(source, declared, built):
    model, metric = tiny("gpt2"), Rows(source)
    if declared is not None:
        metric.needs_logits = declared
    learn = learner(model, batches(model), use_devices(2), cbs=[Built], metrics=metric)
    assert learn.validate()[1] == 13
    assert learn.built.flags == [built] * 3


def test_the_model_neither_copies_pending_logits_nor_keeps_the_learner_alive():
    model, copies = tiny("gpt2"), []
    copier = Callback(after_batch=lambda cb: copies.append(copy.deepcopy(cb.model)))
    learn = learner(model, batches(model)[:1], use_devices(2), cbs=[copier])
    learn.fit(1)
    assert not any(hasattr(twin, "pred") for twin in copies)

    wrapper, was_learner = learn.model, weakref.ref(learn)
    del learn, copier
    gc.collect()
    assert was_learner() is None and wrapper.hf_model is model


def test_a_callback_that_plainly_reads_pred_is_planned_for():
    class Plain(Callback):
        def after_batch(self):
            self.shape = self.pred.shape

    peaks = []
    for cbs in ([], [Plain]):
        model = tiny("gpt2", vocab_size=5000)
        learn = learner(model, [batch(model, [32] * 8)], use_devices(2), cbs=cbs, valid=[])
        rows = count_passes(model)
        learn.fit(1)
        assert sum(rows) == 8
        peaks.append(sum(learn.model_parallel.plan.peak_bytes))
    assert peaks[1] - peaks[0] > 8 * 32 * 5000 * 4


class EveryEvent(Callback):
    def __init__(self, read):
        self.read = read

    def __call__(self, event):
        if event == "after_batch" and self.iter == 2:
            self.read.after_batch()


@pytest.mark.parametrize("event", ["after_train", "__call__"])
def test_a_reader_of_the_last_step_alone(event):
    model, seen = tiny("gpt2"), []
    data = batches(model)
    expected = plain_training_logits(model, data)
    read = reader("after_batch" if event == "__call__" else event, seen)
    cb = EveryEvent(read) if event == "__call__" else read
    learn = learner(model, data, use_devices(2), cbs=[cb], callback={"speeds": None}, valid=[])
    read.learn = learn
    learn.fit(1)
    assert_same(seen, expected[2:], atol=1e-5)


def test_weights_that_a_callback_edits_before_the_step_do_not_show():
    def halve(cb):
        for param in cb.model.parameters():
            param.data /= 2

    model, seen = tiny("gpt2"), []
    data = batches(model)[:1]
    expected = plain_training_logits(model, data)
    learner(model, data, use_devices(2), cbs=[Callback(before_step=halve), reader("after_batch", seen)]).fit(1)
    assert_same(seen, expected, atol=1e-5)


def test_a_reader_that_has_frozen_weights_is_warned():
    model = tiny("gpt2")
    cbs = [Callback(after_step=lambda cb: cb.model.requires_grad_(False)), reader("after_batch", [])]
    with pytest.warns(UserWarning, match="after the model had changed"):
        learner(model, batches(model)[:1], cbs=cbs).fit(1)


@pytest.mark.virtual
def test_late_logits_that_do_not_fit_name_the_remedy():
    model = tiny("gpt2", vocab_size=5000)
    learn = learner(model, [batch(model, [32] * 64)], use_devices(2), cbs=[reader("after_batch", [])])
    leave_room(16 * 2**20)
    with pytest.raises(torch.OutOfMemoryError, match=r"no room for the logits.*needs_logits = True"):
        learn.fit(1)
