"""A loss brings its own objective, and needs no change in the library."""

import pytest
from fastai.callback.core import Callback
from hardware import use_devices
from oracle import assert_same, assert_trains_like_plain, learner, plain_loss
from pairs import PairLoss, pair_batches, plain_ordered_share, plain_pair_loss
from zoo import batch, batches, tiny

from blurr_mp.all import LMLoss
from blurr_mp.tasks.statistics import MeanStatistic


def rows_per_call(model):
    seen = []
    model.transformer.h[0].register_forward_hook(lambda _, args, __: seen.append(len(args[0])))
    return seen


def logits_built(learn):
    """For each training batch, whether the head ran."""
    built = []
    learn.add_cb(Callback(before_step=lambda cb: built.append("pred" in vars(cb.learn))))
    return built


@pytest.mark.parametrize("micro_batches", ["auto", 3, 16])
def test_pairs_stay_together_and_train_as_on_one_device(micro_batches):
    model = tiny("gpt2")
    data = pair_batches(model)
    options = {"loss_func": PairLoss(), "callback": {"micro_batches": micro_batches}, "device_map": use_devices(2)}
    learn = assert_trains_like_plain(model, data, loss=plain_pair_loss, **options)
    assert 1 < learn.model_parallel.plan.micro_batches <= 5

    seen, built = rows_per_call(model), logits_built(learn)
    learn.fit(1)
    assert max(seen) < 10 and all(rows % 2 == 0 for rows in seen)
    assert built == [False, False]


@pytest.mark.parametrize("cbs", [[], [Callback(after_pred=lambda cb: None)]], ids=["in_pieces", "whole_batch"])
def test_a_statistic_is_a_metric_on_either_path(cbs):
    model = tiny("gpt2")
    data = pair_batches(model)
    expected = [(5 * plain_pair_loss(model, *data[0]).item() + plain_pair_loss(model, *data[1]).item()) / 6]
    expected.append(plain_ordered_share(model, data))
    learn = learner(model, data, use_devices(2), PairLoss(), cbs=cbs, metrics=MeanStatistic("ordered"))
    assert 0 < expected[1] < 1
    assert_same(list(learn.validate()), expected)


def test_a_statistic_that_the_loss_lacks_is_refused():
    model = tiny("gpt2")
    with pytest.raises(ValueError, match=r"needs the statistics \['ordered'\], which LMLoss"):
        learner(model, batches(model), metrics=MeanStatistic("ordered")).validate()


def test_a_batch_that_is_not_whole_groups_is_left_to_the_loss_itself():
    class Lenient(PairLoss):
        def objective(self):
            return super().objective()

        def forward(self, logits, labels):
            return super().forward(logits[:2], labels[:2])

    def first_pair(model, inputs, labels):
        return plain_pair_loss(model, {name: rows[:2] for name, rows in inputs.items()}, labels[:2])

    model = tiny("gpt2")
    data = [batch(model, (5, 9, 4))]
    assert_trains_like_plain(model, data, loss=first_pair, loss_func=Lenient(), device_map=use_devices(2))


class Renamed(LMLoss):
    pass


class Doubled(LMLoss):
    def forward(self, logits, labels):
        return 2 * super().forward(logits, labels)


def hooked():
    loss = LMLoss()
    loss.register_forward_hook(lambda _, __, value: 2 * value)
    return loss


@pytest.mark.parametrize(("make", "factor"), [(Renamed, 1), (Doubled, 2), (hooked, 2)])
def test_a_changed_loss_is_called_and_an_unchanged_subclass_is_fused(make, factor):
    model = tiny("gpt2")

    def loss(*args):
        return factor * plain_loss(*args)

    learn = assert_trains_like_plain(model, batches(model), loss=loss, loss_func=make(), device_map=use_devices(2))
    built = logits_built(learn)
    learn.fit(1)
    assert built == [factor != 1] * 3
