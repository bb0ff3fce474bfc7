"""The devices under test."""

import os

import pytest
import torch
from devices import real_gpus, virtual_devices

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
