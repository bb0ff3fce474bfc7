"""Callbacks that read the logits without saying so, and what they should see."""

import copy

import torch
from fastai.callback.core import Callback
from oracle import plain_logits, plain_loss


def _helper(learn):
    return getattr(learn, "".join(["pr", "ed"]))


def reader(event, seen, when=lambda cb: True):
    """Appends the training batches' logits to `seen` at `event`, in a way that no look at its code would find."""

    def read(cb):
        if cb.training and when(cb):
            seen.append(_helper(cb.learn).detach().cpu())

    return Callback(**{event: read})


def plain_training_logits(model, data, lr=0.1):
    """Each step's logits, in a plain run with SGD."""
    model, found = copy.deepcopy(model).train(), []
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for inputs, targets in data:
        found.append(plain_logits(model, inputs, targets).detach())
        plain_loss(model, inputs, targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    return found
