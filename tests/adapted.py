"""Tiny models with LoRA, and one step of them under a `StepSetup`."""

import copy

import oracle
import peft
import torch
from torch import nn

from blurr_mp.model.structure import read_structure
from blurr_mp.step.transforms import StepSetup, transformed


def with_lora(model, **options):
    """Adapters on every linear layer, none of them zero."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(model, config)
    for name, param in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(param, std=0.1)
    return model


def step(model, batch, setup=None, autocast=None, seed=0):
    """The loss and every gradient of a copy of `model`: plain PyTorch's, unless `setup` has a step's settings."""
    model = copy.deepcopy(model).train()
    core = getattr(model, "get_base_model", lambda: model)()
    blocks = [] if setup is None else read_structure(core).blocks
    torch.manual_seed(seed)
    with transformed(core, blocks, StepSetup(**setup or {})):
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = oracle.plain_loss(model, *batch)
        loss.backward()
    return loss.item(), oracle.gradients(model)
