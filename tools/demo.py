"""Run `blurr-mp train` on the best devices at hand. Arguments are passed on to it."""

import sys

from devices import real_gpus, virtual_devices

# Training distilgpt2 takes 1.2 GiB for its weights, gradients and optimizer state alone.
CAPACITY = 2**30


def choose_devices() -> list[str]:
    """Say which devices the demo runs on, and return the arguments that select them."""
    if (count := real_gpus()) >= 2:
        print(f"Running on {count} real GPUs.", flush=True)
        return []
    print("This machine has fewer than two GPUs. Loading virtual devices; the first time, this compiles them.")
    try:
        vgpu = virtual_devices()
    except (RuntimeError, OSError, ImportError) as error:
        print(f"They could not be built: {str(error).splitlines()[0][:200]}")
        vgpu = None
    if vgpu is None:
        print("Running on the CPU, unsplit: virtual devices need a C++20 compiler.", flush=True)
        return ["--device-map", "cpu"]
    vgpu.set_device_count(2)
    vgpu.set_capacity(CAPACITY)
    print("Running on two virtual devices of 1 GiB, each too small for the job alone.", flush=True)
    return []


if __name__ == "__main__":
    arguments = choose_devices()
    from blurr_mp.cli.main import main

    sys.exit(main(["train", *arguments, *sys.argv[1:]]))
