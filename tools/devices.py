"""Choose the devices that tests, benchmarks, tutorials and the demo run on."""

import os
import shutil
import sys
from pathlib import Path
from types import ModuleType

import torch


def real_gpus() -> int:
    return torch.cuda.device_count()


def virtual_devices() -> ModuleType | None:
    """Load the virtual devices, which then are the process's accelerator. None without a C++ compiler."""
    if not shutil.which(os.environ.get("CXX", "c++")):
        return None
    os.environ["USE_HUB_KERNELS"] = "NO"  # The `kernels` package rejects device types it does not know.
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # Where pip puts `ninja`.
    sys.path.insert(0, str(Path(__file__).with_name("vgpu")))
    import vgpu

    return vgpu


def load_bitsandbytes() -> None:
    """Import it, which defines its ops, and let the virtual devices run each as a kernel, if they have been loaded."""
    import bitsandbytes  # noqa: F401

    if vgpu := sys.modules.get("vgpu"):
        vgpu.adopt("bitsandbytes")
