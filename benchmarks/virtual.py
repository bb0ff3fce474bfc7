"""Train on the virtual devices, and measure the second step: the first in which the optimizer's state exists."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import Learner

from blurr_mp.all import FusedAdamW, LMLoss, ModelParallelCallback, hf_splitter

sys.path.insert(0, str(Path(__file__).parents[1] / "tools"))
import well_known  # noqa: F401  For the other benchmarks
from devices import load_bitsandbytes, virtual_devices

if (vgpu := virtual_devices()) is None:
    raise SystemExit("The virtual devices need a C++20 compiler.")

import full_size  # It imports the virtual devices, so they are loaded first.

load_bitsandbytes()

Batch = tuple[dict[str, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Step:
    seconds: float  # Simulated
    busy_share: float  # The mean over the devices
    peak_bytes: list[int]


class Machine:
    """Virtual devices, each with its capacity free, whatever earlier jobs have left on it."""

    def __init__(self, capacities: Sequence[int]) -> None:
        self.capacities = capacities
        self.steps: list[Step] = []

    def __enter__(self) -> "Machine":
        gc.collect()
        vgpu.set_device_count(len(self.capacities))
        self.held = [vgpu.memory_allocated(device) for device in range(len(self.capacities))]
        for device, capacity in enumerate(self.capacities):
            vgpu.set_capacity(capacity + self.held[device], device)
        return self

    def __exit__(self, *_: object) -> None:
        vgpu.set_capacity(vgpu.DEFAULT_CAPACITY)

    @contextmanager
    def measure(self) -> Iterator[None]:
        """Add what happens inside to `steps`. Backward runs on autograd's own threads, as on CUDA."""
        with vgpu.measure(full_size.HARDWARE, autograd_threads=True) as run:
            yield
        peaks = [peak - held for peak, held in zip(run.peak_bytes, self.held, strict=True)]
        self.steps.append(Step(run.makespan, mean(run.busy_share), peaks))


def train(
    model: torch.nn.Module, batch: Batch, capacities: Sequence[int], callback: ModelParallelCallback, **settings: Any
) -> Step:
    """As `train_on`, for a model that is not on the devices yet."""
    with Machine(capacities) as machine:
        return train_on(machine, model, batch, callback, **settings)


def train_on(
    machine: Machine,
    model: torch.nn.Module,
    batch: Batch,
    callback: ModelParallelCallback,
    *,
    precision: str = "fp32",
    **learner_kwargs: Any,
) -> Step:
    """Take two steps on `batch`, and measure the second. `callback.plan` is then the plan that it followed."""
    learner_kwargs = {"loss_func": LMLoss(), "opt_func": FusedAdamW, "train_bn": False} | learner_kwargs
    with ExitStack() as stack:
        learn = Learner(DataLoaders([batch] * 2, []), model, cbs=[callback], splitter=hf_splitter, **learner_kwargs)
        if precision == "bf16":
            learn.to_bf16()
        elif precision == "fp16":
            learn.to_fp16(init_scale=64.0)
        with learn.no_bar(), learn.no_logging():
            learn.fit(1, 1e-4, cbs=[_AfterFirstStep(lambda: stack.enter_context(machine.measure()))])
    return machine.steps[0]


class _AfterFirstStep(Callback):
    order = 100  # After every callback that takes part in a step
    needs_logits = False  # Or the weights would be copied before each step, in case it read them.

    def __init__(self, action: Callable[[], object]) -> None:
        self.action = action

    def after_batch(self) -> None:
        if self.iter == 0:
            self.action()
