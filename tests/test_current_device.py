"""Custom kernels launch on the current device, so each unit runs with its own current."""

from contextlib import nullcontext

import pytest
import torch
from hardware import use_devices
from oracle import learner
from zoo import batch, tiny

from blurr_mp.all import deparallelize, parallelize
from blurr_mp.model.accelerator import on_device

current = torch.accelerator.current_device_index


def watching(model, error=None):
    """For each run of a norm, the index of its tensor's device and the current one."""
    seen = []

    class Norm(torch.nn.LayerNorm):
        def forward(self, hidden):
            if not hidden.is_meta and hidden.device.type != "cpu":
                seen.append((hidden.device.index, current()))
                if error and hidden.device.index == 1:
                    raise error
            return super().forward(hidden)

    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.__class__ = Norm
    return seen


@pytest.mark.parametrize("threads", [True, False])
def test_in_training_and_recomputation(threads):
    model = tiny("gpt2")
    seen, (*stages, users) = watching(model), use_devices(3)
    options = {"micro_batches": 2, "checkpointing": True, "verify": False}
    learn = learner(model, [batch(model)], {stages[0]: [0, 1], stages[1]: [2, 3]}, callback=options, valid=[])
    with on_device(torch.device(users).index), torch.autograd.set_multithreading_enabled(threads):
        learn.fit(1)
        assert current() == 2
    assert set(seen) == {(0, 0), (1, 1)}
    assert len(seen) == 2 * (9 + 8)


@pytest.mark.parametrize("error", [None, RuntimeError])
def test_in_generation_on_one_device(error):
    model = tiny("gpt2")
    seen = watching(model, error)
    parallelize(model, use_devices(2)[1:])
    with pytest.raises(error) if error else nullcontext():
        model.generate(torch.ones(1, 3, dtype=torch.long, device=model.device), max_new_tokens=2)
    assert set(seen) == {(1, 1)} and current() == 0
    deparallelize(model)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("verify", [True, False])
def test_it_is_put_back_after_ctrl_c(verify):
    model = tiny("gpt2")
    seen = watching(model, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        learner(model, [batch(model)], use_devices(2), callback={"verify": verify}).fit(1)
    assert seen[-1] == (1, 1) and current() == 0
