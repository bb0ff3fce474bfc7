"""A loss brings its own objective, and needs no change in the library."""

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from hardware import use_devices
from oracle import Record, assert_same, assert_trains_like_plain, learner, plain_loss
from pairs import PairLoss, margins, pair_batches, plain_ordered_share, plain_pair_loss
from zoo import batch, batches, tiny

from blurr_mp.all import LMLoss
from blurr_mp.objectives.objective import Objective, ObjectiveLoss
from blurr_mp.objectives.token_objective import TokenObjective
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


def test_a_batch_that_is_not_whole_groups_is_refused_and_never_tried():
    model = tiny("gpt2")
    with pytest.raises(ValueError, match="groups of 2, and the batch has 3"):
        learner(model, [batch(model, (5, 9, 4))], use_devices(2), PairLoss()).fit(1)
    assert learner(model, pair_batches(model), use_devices(2), PairLoss()).bs_find(7) == 6


def test_each_row_gets_its_groups_loss():
    model = tiny("gpt2")
    (inputs, labels), _ = pair_batches(model)
    expected = -F.logsigmoid(0.1 * margins(model(**inputs).logits, labels)).detach().repeat_interleave(2)
    learn = learner(model, [(inputs, labels)], use_devices(2), PairLoss())
    assert_same(learn.get_preds(dl=[(inputs, labels)], with_loss=True)[2], expected)


def loss_of(objective):
    return type("Custom", (ObjectiveLoss,), {"objective": lambda self: objective})()


def test_a_second_target_is_trimmed_with_the_first():
    class Weighted(Objective):
        ignores_padding = True

        def sums(self, logits, labels, weights):
            return {"loss": (F.cross_entropy(logits.transpose(1, 2), labels, reduction="none") * weights).sum()}

    model = tiny("gpt2")
    inputs, labels = batch(model)
    weights = torch.rand(labels.shape)
    expected = Weighted().sums(model(**inputs).logits, labels, weights)["loss"].item() / len(labels)
    learn = learner(model, [(inputs, labels, weights)], use_devices(2), loss_of(Weighted()), cbs=[Record], valid=[])
    learn.dls.n_inp = 1
    learn.fit(1)
    assert_same(learn.record.steps[0][0], expected)


class DoubledSums(TokenObjective):
    def sums(self, logits, labels):
        return {name: 2 * total for name, total in super().sums(logits, labels).items()}


def test_an_objective_that_only_one_path_would_use_is_refused():
    class Smoothed(LMLoss):
        def objective(self):
            return TokenObjective(shift=True, smoothing=0.2)

    model = tiny("gpt2")
    with pytest.raises(ValueError, match="inherits a forward from LMLoss"):
        learner(model, batches(model), loss_func=Smoothed()).fit(1)


class Renamed(LMLoss):
    pass


class Doubled(LMLoss):
    def forward(self, logits, labels):
        return 2 * super().forward(logits, labels)


def hooked():
    loss = LMLoss()
    loss.register_forward_hook(lambda _, __, value: 2 * value)
    return loss


def doubled_sums():
    return loss_of(DoubledSums(shift=True))


@pytest.mark.parametrize(("make", "factor"), [(Renamed, 1), (Doubled, 2), (hooked, 2), (doubled_sums, 2)])
def test_a_changed_loss_is_called_and_an_unchanged_subclass_is_fused(make, factor):
    model = tiny("gpt2")

    def loss(*args):
        return factor * plain_loss(*args)

    learn = assert_trains_like_plain(model, batches(model), loss=loss, loss_func=make(), device_map=use_devices(2))
    built = logits_built(learn)
    learn.fit(1)
    assert built == [factor != 1] * 3
