"""Virtual accelerators for PyTorch. Importing this module adds `vgpu:0` to `vgpu:7` and `torch.vgpu`."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils import cpp_extension

DeviceLike = torch.device | str | int | None

MAX_DEVICES = 8
DEFAULT_CAPACITY = 16 * 2**30


@dataclass(frozen=True)
class Hardware:
    """Speeds for the virtual clock, per second. The defaults suggest a data-centre GPU on PCIe 4."""

    fp32_flops: float = 15e12
    half_flops: float = 150e12
    memory_bandwidth: float = 1.3e12
    link_bandwidth: float = 20e9
    launch_seconds: float = 10e-6
    queue_depth: int = 1024


class Transfers(NamedTuple):
    copies: int
    bytes: int


@dataclass
class Measurement:
    """What happened inside `measure()`. Lists are indexed by device, times are virtual seconds."""

    makespan: float = 0.0
    busy_seconds: list[float] = field(default_factory=list)
    kernels: list[int] = field(default_factory=list)
    host_syncs: list[int] = field(default_factory=list)
    peak_bytes: list[int] = field(default_factory=list)
    transfers: dict[tuple[str, str], Transfers] = field(default_factory=dict)

    @property
    def busy_share(self) -> list[float]:
        return [busy / self.makespan if self.makespan else 0.0 for busy in self.busy_seconds]


@contextmanager
def measure(hardware: Hardware = Hardware(), *, autograd_threads: bool = False) -> Iterator[Measurement]:
    """Restart the clock, counters and memory peaks, and fill in the result on exit. Do not nest.

    Backward runs on the calling thread unless `autograd_threads`, whose races make the makespan vary.
    """
    devices = range(device_count())
    _backend.restart_timeline(*astuple(hardware))
    for index in devices:
        reset_peak_memory_stats(index)
    result = Measurement()
    try:
        with torch.autograd.set_multithreading_enabled(autograd_threads):
            yield result
    finally:
        finishes, result.busy_seconds, result.kernels, result.host_syncs = (
            list(column) for column in zip(*map(_backend.queue_totals, devices), strict=True)
        )
        result.makespan = max(finishes)
        result.peak_bytes = [max_memory_allocated(index) for index in devices]
        for source, target in permutations(["cpu", *(f"vgpu:{index}" for index in devices)], 2):
            transfers = Transfers(*_backend.transfer_totals(torch.device(source), torch.device(target)))
            if transfers.copies:
                result.transfers[source, target] = transfers


def set_device_count(count: int) -> None:
    """Show only the first `count` devices."""
    _backend.set_device_count(count)


def set_capacity(n_bytes: int, device: DeviceLike = None) -> None:
    """Limit the memory of one device, or of every visible device."""
    for index in range(device_count()) if device is None else [_index(device)]:
        _backend.set_capacity(index, n_bytes)


# The rest mirrors `torch.cuda`, as PyTorch expects of a device module.

Event, Stream = torch.Event, torch.Stream
current_device = torch.accelerator.current_device_index
current_stream = torch.accelerator.current_stream
mem_get_info = torch.accelerator.get_memory_info
empty_cache = torch.accelerator.empty_cache
max_memory_allocated = torch.accelerator.max_memory_allocated
max_memory_reserved = torch.accelerator.max_memory_reserved
memory_allocated = torch.accelerator.memory_allocated
memory_reserved = torch.accelerator.memory_reserved
memory_stats = torch.accelerator.memory_stats
reset_peak_memory_stats = torch.accelerator.reset_peak_memory_stats
synchronize = torch.accelerator.synchronize
_initialized = True  # Activation checkpointing saves the RNG state only when this is set.


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return _backend.device_count()


def device(device: DeviceLike) -> torch.accelerator.device_index:
    return torch.accelerator.device_index(_index(device))


def set_device(device: DeviceLike) -> None:
    torch.accelerator.set_device_index(_index(device))


def manual_seed(seed: int) -> None:
    _generator(None).manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for index in range(MAX_DEVICES):
        _backend.default_generator(index).manual_seed(seed)


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    _generator(device).set_state(new_state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def _generator(device: DeviceLike) -> torch.Generator:
    return _backend.default_generator(_index(device))


def _index(device: DeviceLike) -> int:
    parsed = torch.device("vgpu" if device is None else device)
    if parsed.type != "vgpu":
        raise ValueError(f"Expected a vgpu device, but got: {parsed}")
    if parsed.index is None:
        return current_device()
    if parsed.index >= device_count():
        raise RuntimeError(f"vgpu error: invalid device ordinal {parsed.index}")
    return parsed.index


def _load_backend() -> None:
    source = Path(__file__).with_name("backend.cpp").read_text()
    # Keyed by content, so that checkouts share one build and a PyTorch upgrade gets its own.
    digest = hashlib.sha256(f"{torch.__version__}{torch.__file__}{source}".encode()).hexdigest()[:12]
    cpp_extension.load_inline(
        f"vgpu_{digest}", source, extra_cflags=["-O1"], is_python_module=False, no_implicit_headers=True
    )


torch.utils.rename_privateuse1_backend("vgpu")
_load_backend()
_backend = torch.ops.vgpu
_backend.restart_timeline(*astuple(Hardware()))
torch._register_device_module("vgpu", sys.modules[__name__])
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
set_capacity(DEFAULT_CAPACITY)
