"""Each loss, whether fused, cut into parts or whole, gives the gradients of one device."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai import losses
from fastai.callback.core import Callback
from fastai.metrics import accuracy
from fastai.optimizer import Adam
from hardware import vgpu
from oracle import Record, assert_same, assert_trains_like_plain, learner, plain_logits, plain_loss, plain_run
from torch import nn
from zoo import batch, batches, tiny

from blurr_mp.all import LMLoss, TokenAccuracy, TokenPerplexity, deparallelize

WEIGHTS = torch.tensor([0.2, 1.0, 3.0])
CLASSES, TAGS, VALUES = (lambda y: y), (lambda y: F.one_hot(y, 3).float()), (lambda y: y[:, None] * WEIGHTS)


@pytest.mark.parametrize(
    ("make", "targets"),
    [
        (lambda: losses.CrossEntropyLossFlat(weight=WEIGHTS.clone()), CLASSES),
        (lambda: nn.CrossEntropyLoss(WEIGHTS.clone(), label_smoothing=0.2), CLASSES),
        (lambda: nn.CrossEntropyLoss(reduction="sum", ignore_index=1), CLASSES),
        (lambda: nn.CrossEntropyLoss(WEIGHTS.clone()), TAGS),
        (lambda: partial(F.cross_entropy, weight=WEIGHTS), CLASSES),
        (losses.LabelSmoothingCrossEntropyFlat, CLASSES),
        (lambda: losses.LabelSmoothingCrossEntropy(weight=WEIGHTS.clone()), CLASSES),
        (lambda: losses.FocalLossFlat(weight=WEIGHTS.clone()), CLASSES),
        (lambda: losses.BCEWithLogitsLossFlat(pos_weight=WEIGHTS.clone()), TAGS),
        (losses.MSELossFlat, VALUES),
        (lambda: lambda logits, y: (logits.mean(0) - y.mean(0)).square().sum(), VALUES),
    ],
)
def test_row_losses(make, targets):
    model = tiny("gpt2", labels=3)
    data = [(x, targets(y)) for x, y in (batch(model, seed=1), batch(model, (4, 7, 2), seed=2))]
    assert_trains_like_plain(model, data, lambda m, x, y: make()(plain_logits(m, x, y), y), loss_func=make())


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_callback_that_adds_to_the_loss(family):
    class Penalty(Callback):
        def after_loss(self):
            self.learn.loss_grad += self.pred.square().mean()
            self.learn.loss = self.loss_grad.clone()

    model = tiny(family)
    assert_trains_like_plain(
        model,
        batches(model),
        lambda m, x, y: plain_loss(m, x, y) + plain_logits(m, x, y).square().mean(),
        cbs=[Penalty],
        callback={"micro_batches": 3},
    )


def test_an_explicit_cut_is_refused_where_it_would_change_the_result():
    class Watch(Callback):
        def after_pred(self):
            pass

    model = tiny("gpt2")
    model.transformer.h[1].register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"micro_batches=2.*hooks"):
        learner(model, batches(model), cbs=[Watch], callback={"micro_batches": 2}).fit(1)
    deparallelize(model)
    assert assert_trains_like_plain(model, batches(model), cbs=[Watch]).model_parallel.plan.micro_batches == 1


@pytest.mark.parametrize("family", ["gpt2", "phi", "t5", "gemma2", "cohere"])  # Tied, biased, scaled, capped, scaled
def test_smoothing_and_token_metrics(family):
    model = tiny(family)
    data, metrics = batches(model), [TokenAccuracy(), TokenPerplexity()]
    learn = assert_trains_like_plain(
        model, data, partial(plain_loss, label_smoothing=0.1), loss_func=LMLoss(0.1), metrics=metrics
    )
    model.cpu().eval()
    pairs = [(plain_logits(model, x, y), y) for x, y in data]
    pairs = pairs if family == "t5" else [(logits[:, :-1], y[:, 1:]) for logits, y in pairs]
    logits, labels = torch.cat([p[y != -100] for p, y in pairs]), torch.cat([y[y != -100] for _, y in pairs])
    expected = [accuracy(logits, labels).item(), F.cross_entropy(logits, labels).exp().item()]
    assert_same(list(learn.final_record[2:]), expected)
    learn.metrics = [*metrics, lambda logits, _: logits.mean()]  # This one needs whole logits.
    assert_same(list(learn.validate()[1:3]), expected)


@pytest.mark.thinned
@pytest.mark.parametrize("family", ["gpt2", "phi", "t5"])
@pytest.mark.parametrize(
    ("method", "half", "error"), [("to_fp16", torch.float16, 3e-3), ("to_bf16", torch.bfloat16, 2e-2)]
)
@pytest.mark.filterwarnings("ignore:T5 overflows")
def test_the_fused_loss_under_autocast_and_loss_scaling(family, method, half, error):
    model = tiny(family)
    data = batches(model)[:1]
    [(loss, grads)], _ = plain_run(model, data, loss=partial(plain_loss, label_smoothing=0.1))
    learn = getattr(learner(model, data, loss_func=LMLoss(0.1), cbs=[Record]), method)()
    learn.fit(1)
    [(found_loss, found)] = learn.record.steps
    assert found_loss == pytest.approx(loss, rel=error)
    flat, found = (torch.cat([named[name].flatten() for name in grads]) for named in (grads, found))
    assert torch.finfo(half).eps / 50 < (found - flat).norm() / flat.norm() < 4 * error


def test_a_batch_without_any_target_changes_nothing():
    model = tiny("gpt2")
    learn = learner(model, [batch(model, no_target=range(6))], cbs=[Record])
    learn.fit(1)
    [(loss, grads)] = learn.record.steps
    assert loss == 0
    assert not any(grad.any() for grad in grads.values())


@pytest.mark.virtual
def test_logits_are_never_built():
    model = tiny("llama", vocab_size=32_000, hidden_size=64, max_position_embeddings=128)
    data = [batch(model, (128,) * 8)]
    inputs, targets = data[0]
    with vgpu.measure() as plain:
        on_device = {name: tensor.to("vgpu:0") for name, tensor in inputs.items()}
        expected = plain_loss(copy.deepcopy(model).to("vgpu:0"), on_device, targets.to("vgpu:0"))
        expected.backward()
    expected = expected.item()  # Lets go of the graph, and of the copy's weights and gradients.
    with vgpu.measure() as run:
        learn = learner(model, data, callback={"micro_batches": 1}, metrics=[TokenAccuracy()], opt_func=Adam)
        learn.fit(1)
    assert learn.recorder.losses[0].item() == pytest.approx(expected, rel=1e-5)
    logits_bytes = targets.numel() * model.config.vocab_size * 4
    assert max(run.peak_bytes) < logits_bytes < max(plain.peak_bytes) / 2


def test_a_regression_needs_one_output_for_each_target():
    model = tiny("gpt2", labels=2)
    inputs, targets = batch(model)
    with pytest.raises(ValueError, match=r"2 labels where a row has 1.*num_labels=1"):
        learner(model, [(inputs, targets.float())], loss_func=losses.MSELossFlat()).fit(1)
