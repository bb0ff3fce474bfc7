"""One process: the default callback beside accelerate's balanced device map.

With two real GPUs or more, the jobs run on them at full size, by wall clock. Otherwise they run to scale on virtual
devices, and the times are simulated. Each figure is of the second step, when the optimizer's state exists.
"""

import copy
import gc
import time
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import common
import torch
import transformers
from accelerate import dispatch_model, infer_auto_device_map
from accelerate.utils import get_balanced_memory
from common import Row
from devices import real_gpus, virtual_devices

vgpu = None if real_gpus() >= 2 else virtual_devices()
KIND = "simulated" if vgpu else "wall clock"
ROWS = 16


@contextmanager
def measured(job, count):
    if vgpu:
        with vgpu.measure(job.hardware) as run:
            yield run
        return
    for index in range(count):
        torch.accelerator.synchronize(index)
        torch.accelerator.reset_peak_memory_stats(index)
    run, start = SimpleNamespace(), time.perf_counter()
    yield run
    for index in range(count):
        torch.accelerator.synchronize(index)
    run.makespan = time.perf_counter() - start
    run.peak_bytes = [torch.accelerator.max_memory_allocated(index) for index in range(count)]


def peer_step(job, count, parts):
    model = job.build()
    blocks = {"no_split_module_classes": list(model._no_split_modules)}
    room = {index: torch.accelerator.get_memory_info(index)[1] for index in range(count)}
    device_map = infer_auto_device_map(model, get_balanced_memory(model, room, **blocks), **blocks)
    kind = torch.accelerator.current_accelerator().type
    model = dispatch_model(model, {name: f"{kind}:{index}" for name, index in device_map.items()})
    optimizer = common.fused_adamw(model.parameters())
    return lambda: common.plain_step(model, optimizer, job.batch(ROWS), parts)


def our_step(job, count, **options):
    learn = common.learner(job.build(), [job.batch(ROWS)], list(range(count)), **options)
    return lambda: learn.fit(1)


def second_step(job, count, make_step):
    """Seconds, and the fullest device's GiB at full size. None if it runs out of memory."""
    gc.collect()
    try:
        step = make_step()
        step()
        with measured(job, count) as run:
            step()
    except torch.OutOfMemoryError:
        return None
    return run.makespan, job.full_size_gib(max(run.peak_bytes))


def compare(name, job, count, gib):
    if vgpu:
        vgpu.set_device_count(count)
        vgpu.set_capacity(job.scaled_bytes(gib))
    elif count <= real_gpus():
        job = job.at_full_size()
    else:
        return
    whole, accumulating = (
        second_step(job, count, lambda parts=parts: peer_step(job, count, parts)) for parts in (1, ROWS)
    )
    ours = second_step(job, count, lambda: our_step(job, count))
    label, peers = f"{name}, {count} devices", {"accelerate": whole, "accelerate, accumulating": accumulating}
    peer = next((peer for peer, found in peers.items() if found), None)
    if ours is None or peer is None:
        yield Row(
            label, "accelerate", "ran" if peer else "out of memory", "ran" if ours else "out of memory", "", "", KIND
        )
        return
    limit = f"{count * ROWS / (ROWS + count - 1):.2f} for 1F1B"
    yield Row(
        label, peer, f"{peers[peer][0]:.3f} s", f"{ours[0]:.3f} s", f"{peers[peer][0] / ours[0]:.2f}", limit, KIND
    )
    for peer, found in peers.items():
        theirs, ratio = (f"{found[1]:.1f} GiB", f"{found[1] / ours[1]:.2f}") if found else ("out of memory", "")
        yield Row("  its fullest device", peer, theirs, f"{ours[1]:.1f} GiB", ratio, f"{gib} GiB" if vgpu else "", KIND)


def host_time(job):
    """The same 24 blocks, stages and micro-batches, so narrow that only the host's own work is left to time."""
    if not vgpu:
        return
    config = copy.deepcopy(job.config)
    config.n_embd, config.n_head, config.vocab_size = 4, 1, 24
    vgpu.set_device_count(8)
    vgpu.set_capacity(vgpu.DEFAULT_CAPACITY)
    narrow = replace(job, config=config, seq_len=4)
    learn = common.learner(narrow.build(), [narrow.batch(ROWS)] * 3, micro_batches=ROWS)
    with vgpu.measure() as run:
        (seconds,) = common.in_alternation(lambda: common.fit_stamps(learn), rounds=3)
    each = f"{seconds / (sum(run.kernels) / 12) * 1e6:.0f} us a kernel"
    yield Row("Host's time a step, 8 stages, 16 micro-batches", "", "", f"{seconds:.3f} s", "", each, "wall clock")


def one_device():
    device = torch.device("cuda" if real_gpus() else "cpu")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    batches, plain = common.full_rows(50257, 4, 64, 3), copy.deepcopy(model).to(device)
    learn, optimizer = common.learner(model, batches, [device]), common.fused_adamw(plain.parameters())
    theirs, ours = common.in_alternation(
        lambda: common.loop_stamps(lambda batch: common.plain_step(plain, optimizer, batch), batches),
        lambda: common.fit_stamps(learn),
        rounds=3,
    )
    yield Row(
        "distilgpt2, 1 device",
        "plain PyTorch",
        f"{theirs:.3f} s",
        f"{ours:.3f} s",
        f"{theirs / ours:.2f}",
        "1",
        "wall clock",
    )


def rows():
    import scale_models

    yield from one_device()
    yield from host_time(scale_models.gpt2_medium())
    for count in (2, 4, 8):
        yield from compare("GPT-2 medium", scale_models.gpt2_medium(), count, 80)
    yield from compare("T5 large", scale_models.t5_large(), 4, 80)
    yield from compare("GPT-NeoX 13B", scale_models.neox_13b(), 8, 40)
