"""The peer: a plain PyTorch loop over accelerate's balanced device map, with transformers' loss and fused AdamW."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from accelerate import dispatch_model, infer_auto_device_map
from accelerate.utils import get_balanced_memory
from jobs import Job
from virtual import Batch, Machine, Step, vgpu


@dataclass(frozen=True)
class Setting:
    rows: int  # In each part of the batch. The parts' gradients are accumulated
    checkpointing: bool = False


def fastest(job: Job) -> tuple[Setting, Step] | None:
    """The fastest accumulation that fits, with checkpointing only if none fits without. None if nothing fits."""
    for checkpointing in (False, True):
        fitting = {}
        for rows in range(1, job.rows + 1):
            setting = Setting(rows, checkpointing)
            try:
                with vgpu.hollow():
                    fitting[setting] = train(*job.build(), job.capacities, setting, bf16=True)
            except torch.OutOfMemoryError:
                break  # Larger parts need more still.
        if fitting:
            return min(fitting.items(), key=lambda item: item[1].seconds)
    return None


def train(model: torch.nn.Module, batch: Batch, capacities: Sequence[int], setting: Setting, *, bf16: bool) -> Step:
    """Take two steps on `batch`, and measure the second."""
    with Machine(capacities) as machine:
        if setting.checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": False})
        _dispatch(model, capacities)
        optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], fused=True)
        for _ in range(2):
            with machine.measure():
                _accumulate(model, batch, setting.rows, bf16)
                optimizer.step()
                optimizer.zero_grad()
    return machine.steps[-1]


def _dispatch(model: torch.nn.Module, capacities: Sequence[int]) -> None:
    """Balance the weights over the devices, keeping each block whole."""
    blocks = list(model._no_split_modules)
    room = get_balanced_memory(model, dict(enumerate(capacities)), no_split_module_classes=blocks)
    homes = infer_auto_device_map(model, room, no_split_module_classes=blocks)
    dispatch_model(model, {name: f"vgpu:{index}" for name, index in homes.items()}, force_hooks=True)


def _accumulate(model: torch.nn.Module, batch: Batch, rows: int, bf16: bool) -> None:
    inputs, labels = batch
    # accelerate returns the logits to the inputs' device, and its map may leave the first device empty.
    device = model.get_input_embeddings().weight.device
    cuts = torch.arange(len(labels)).split(rows)
    parts = []  # All are sent first, because a copy from the host waits for the device.
    for chosen in cuts:
        longest = int(inputs["attention_mask"][chosen].sum(1).max())
        arguments = inputs | {"labels": labels}
        parts.append({name: tensor[chosen, :longest].to(device) for name, tensor in arguments.items()})
    predicted = labels if model.config.is_encoder_decoder else labels[:, 1:]
    targets = [int((predicted[chosen] != -100).sum()) for chosen in cuts]
    for part, count in zip(parts, targets, strict=True):
        with torch.autocast("vgpu", torch.bfloat16, enabled=bf16):
            loss = model(**part, use_cache=False).loss
        (loss * (count / sum(targets))).backward()
