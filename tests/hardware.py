"""The devices under test."""

import inspect
import os
import sys

import pytest
import torch
from devices import load_bitsandbytes, real_gpus, virtual_devices

KIND = os.environ.get("BLURR_MP_TEST_DEVICES") or ("cuda" if real_gpus() >= 2 else "vgpu")
vgpu = virtual_devices() if KIND == "vgpu" else None
if KIND == "vgpu" and vgpu is None:
    raise pytest.UsageError("The tests need two GPUs, or a C++20 compiler to build the virtual devices.")


def use_devices(count):
    """The first `count` devices, as strings. Virtual ones are made visible; too few real ones skip the test."""
    if vgpu:
        vgpu.set_device_count(count)
    elif torch.accelerator.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
    return [f"{KIND}:{index}" for index in range(count)]


def use_bitsandbytes():
    """Its layers take every CPU for one with AVX-512's bf16 instructions, so that a test fails on all CPUs or on none.

    On such a CPU, evaluating a 4-bit layer rearranges its weight, which raises for most tiny ones.
    """
    load_bitsandbytes()
    sys.modules["bitsandbytes.nn.modules"].has_avx512bf16 = lambda: True
    # It compiles these for each shape, which takes seconds, and logs a warning once there have been many.
    plain_ops = sys.modules["bitsandbytes.backends.default.ops"]
    for name in ("_dequantize_4bit_compute", "_dequantize_blockwise_compute"):
        setattr(plain_ops, name, inspect.unwrap(getattr(plain_ops, name)))


def never_rearranged(model):
    """A model that transformers has loaded, whose 4-bit layers now compute on the CPU as they do in training."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model
