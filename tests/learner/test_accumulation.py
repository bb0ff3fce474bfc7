"""Under `GradientAccumulation`, a window of batches equals one large batch."""

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback, CancelBackwardException
from fastai.callback.training import GradientAccumulation, GradientClip
from hardware import use_devices
from oracle import Record, assert_same, joined, learner, plain_loss, plain_run
from zoo import batch, tiny

LENGTHS = [(3, 5), (40, 31), (2, 2), (9, 22), (30, 4), (6,), (3, 3)]


def windows(model, **kwargs):
    """Batches, and what they join into with `n_acc=6`. The second window has seven rows."""
    data = [batch(model, lengths, seed, **kwargs) for seed, lengths in enumerate(LENGTHS)]
    return data, [joined(data[:3]), joined(data[3:])]


def gradients_of(steps):
    return [gradients for _, gradients in steps]


@pytest.mark.thinned(2)
@pytest.mark.parametrize("steps_in", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_batches_count_by_their_targets(family, steps_in):
    model = tiny(family, seed=1)  # With 0, an input of T5's ReLU is 3e-9, and rounding decides its gradient.
    data, large = windows(model)
    expected, _ = plain_run(model, large)
    first_loss = plain_loss(model, *data[0]).item()
    cbs = [GradientAccumulation(6), Record, *([Callback(after_loss=lambda cb: None)] if steps_in else [])]
    learn = learner(model, data, use_devices(2), cbs=cbs, valid=[])
    learn.fit(1)
    assert_same(gradients_of(learn.record.steps), gradients_of(expected))
    assert_same(learn.recorder.losses[0].item(), first_loss)


def test_batches_without_a_target_count_for_nothing():
    model = tiny("gpt2")
    data, _ = windows(model)
    data[0][1].fill_(-100)
    data[2][1].fill_(-100)
    expected, _ = plain_run(model, data[1:2])
    learn = learner(model, data[:3], use_devices(2), cbs=[GradientAccumulation(6), Record], valid=[])
    learn.fit(1)
    assert_same(gradients_of(learn.record.steps), gradients_of(expected))


def test_a_window_may_span_two_epochs():
    model = tiny("gpt2")
    data, _ = windows(model)
    expected, _ = plain_run(model, [joined([*data[:2], data[0]])])
    learn = learner(model, data[:2], use_devices(2), cbs=[GradientAccumulation(6), Record], valid=data[:1])
    learn.fit(2)
    assert_same(gradients_of(learn.record.steps), gradients_of(expected))


def test_clipping_and_fp16_see_the_windows_gradient():
    model = tiny("gpt2")
    data, large = windows(model)
    ((_, expected),), _ = plain_run(model, large[:1])
    expected = F.normalize(torch.cat([gradient.flatten() for gradient in expected.values()]), dim=0) * 0.1
    learn = learner(model, data[:3], use_devices(2), cbs=[GradientAccumulation(6), GradientClip(0.1), Record], valid=[])
    learn.to_fp16(init_scale=1024.0).fit(1)
    found = torch.cat([gradient.flatten() for gradient in learn.record.steps[0][1].values()])
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_a_window_whose_first_backward_pass_is_cancelled():
    def cancel(cb):
        if cb.iter == 2:
            raise CancelBackwardException

    model = tiny("gpt2")
    data = [batch(model, lengths, seed) for seed, lengths in enumerate([(40, 31), (30, 30), (5, 5), (3, 4)])]
    expected, _ = plain_run(model, [joined(data[:2]), data[3]])
    learn = learner(model, data, cbs=[GradientAccumulation(4), Record, Callback(before_backward=cancel)], valid=[])
    learn.fit(1)
    assert_same(gradients_of(learn.record.steps), gradients_of(expected))
