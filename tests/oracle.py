"""Plain PyTorch on the CPU, and the means to compare a `Learner` with it."""

import copy

import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD

from blurr_mp.all import LMLoss, ModelParallelCallback, hf_splitter

# At real speeds a tiny model is not worth pipelining. On devices this slow, behind an instant host, it is.
SLOW = {
    "fp32_flops": 5e8,
    "half_flops": 5e9,
    "memory_bytes": 1.3e9,
    "link_bytes": 2e7,
    "network_bytes": 1e7,
    "launch_seconds": 0,
}
VERIFIED = {"verify": True}


def _core(model):
    return getattr(model, "get_base_model", lambda: model)()


def is_classifier(model):
    return "Classification" in type(_core(model)).__name__


def plain_logits(model, inputs, targets):
    extra = {"labels": targets} if model.config.is_encoder_decoder and not is_classifier(model) else {}
    return model(**inputs, **extra, use_cache=False).logits


def plain_loss(model, inputs, targets, **options):
    logits = plain_logits(model, inputs, targets).float()
    if _core(model).can_generate() and not model.config.is_encoder_decoder:
        logits, targets = logits[:, :-1], targets[:, 1:]
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), **options)


def own_loss(model, inputs, targets):
    """transformers' loss, which includes a model's auxiliary loss."""
    return model(**inputs, labels=targets, use_cache=False).loss


def joined(batches):
    """Language-model batches as one."""

    def stacked(tensors, value):
        width = max(tensor.shape[1] for tensor in tensors)
        return torch.cat([F.pad(tensor, (0, width - tensor.shape[1]), value=value) for tensor in tensors])

    inputs = {name: stacked([inputs[name] for inputs, _ in batches], 0) for name in batches[0][0]}
    return inputs, stacked([targets for _, targets in batches], -100)


def gradients(model):
    return {name: p.grad.detach().cpu().clone() for name, p in _core(model).named_parameters() if p.grad is not None}


def weights(model):
    return {name: param.detach().cpu().clone() for name, param in _core(model).named_parameters()}


def plain_run(model, batches, lr=0.1, loss=plain_loss):
    """Train a copy with SGD: each step's loss and gradients, and the trained copy."""
    model, steps = copy.deepcopy(model).train(), []
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for inputs, targets in batches:
        value = loss(model, inputs, targets)
        value.backward()
        steps.append((value.item(), gradients(model)))
        optimizer.step()
        optimizer.zero_grad()
    return steps, model


class Record(Callback):
    """Each step's loss and gradients, as the optimizer gets them."""

    order = 55

    def before_fit(self):
        self.steps = []

    def before_step(self):
        self.steps.append((self.loss.item(), gradients(self.learn.model.hf_model)))


def learner(model, batches, device_map=None, loss_func=None, cbs=(), callback=None, valid=None, **kwargs):
    """A quiet `Learner` with SGD over ready batches, planned for `SLOW` devices. `callback` holds its options.

    `verify` is off unless they ask for it, because it would mend the faults that a test is looking for.
    """
    loss_func = loss_func or (CrossEntropyLossFlat() if is_classifier(model) else LMLoss())
    cbs = [ModelParallelCallback(device_map, **{"speeds": SLOW, "verify": False} | (callback or {})), *cbs]
    dls = DataLoaders(batches, batches if valid is None else valid)
    learn = Learner(dls, model, loss_func, cbs=cbs, **{"opt_func": SGD, "splitter": hf_splitter, "lr": 0.1} | kwargs)
    learn.logger = lambda _: None
    if hasattr(learn, "progress"):
        learn.remove_cb(learn.progress)
    return learn


def assert_same(actual, expected, rtol=1e-4, atol=2e-6):
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol)


def assert_trains_like_plain(model, batches, loss=plain_loss, cbs=(), **kwargs):
    """Fit one epoch, compare every loss, gradient and weight with plain PyTorch, and return the `Learner`."""
    expected, trained = plain_run(model, batches, loss=loss)
    learn = learner(model, batches, cbs=[Record, *cbs], **kwargs)
    learn.fit(1)
    assert_same(learn.record.steps, expected)
    assert_same(weights(model), weights(trained))
    return learn


def devices_of(model):
    return {str(param.device) for param in model.parameters()}
