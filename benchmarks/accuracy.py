"""The planner's peaks beside those measured on virtual devices, and its targets: `python benchmarks/accuracy.py`."""

import gc
import json
import subprocess
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import transformers as hf
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD, Adam

from blurr_mp.all import FusedAdamW, LMLoss, ModelParallelCallback, hf_splitter, plan_training

sys.path.insert(0, str(Path(__file__).parents[1] / "tools"))
from devices import virtual_devices

MIB = 2**20
TOLERANCE = 0.05
OPTIMIZERS = {"fused_adamw": FusedAdamW, "adam": Adam, "sgd": SGD}


@dataclass(frozen=True)
class Job:
    family: str
    mib: tuple[float, ...] = (512, 512)  # Each device's capacity
    width: int = 64
    blocks: int = 4
    vocab: int = 500
    rows: int = 8
    length: int = 32
    precision: str = "fp32"
    optimizer: str = "fused_adamw"
    labels: int = 0  # Above 0 for a classifier
    frozen: int = 0  # Parameter groups, from the embeddings on
    lora: int = 0  # Rank
    options: dict[str, Any] = field(default_factory=dict)

    def build(self) -> Any:
        sizes = {"hidden_size": self.width, "num_hidden_layers": self.blocks, "num_attention_heads": 4}
        if self.family == "t5":
            sizes = {"d_model": self.width, "d_kv": self.width // 4, "d_ff": 4 * self.width, "num_heads": 4}
            sizes |= {"num_layers": self.blocks // 2, "decoder_start_token_id": 0}
        elif self.family == "distilbert":
            sizes |= {"hidden_dim": 4 * self.width}
        elif self.family != "gpt2":
            sizes |= {"intermediate_size": 3 * self.width, "num_key_value_heads": 2, "max_position_embeddings": 256}
        tokens = {"vocab_size": self.vocab, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        config = hf.AutoConfig.for_model(self.family, **sizes, **tokens, num_labels=self.labels or 2)
        auto = hf.AutoModelForSeq2SeqLM if self.family == "t5" else hf.AutoModelForCausalLM
        torch.manual_seed(0)
        model = (hf.AutoModelForSequenceClassification if self.labels else auto).from_config(config)
        for group in hf_splitter(model)[: self.frozen]:
            for param in group:
                param.requires_grad_(False)
        if self.lora:
            from peft import LoraConfig, get_peft_model

            settings = LoraConfig(r=self.lora, target_modules="all-linear", fan_in_fan_out=self.family == "gpt2")
            return get_peft_model(model, settings)
        return model

    def batch(self) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        ids = torch.randint(3, self.vocab, (self.rows, self.length), generator=torch.Generator().manual_seed(0))
        targets = ids[:, 0] % self.labels if self.labels else ids.clone()
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, targets


def devices(count: int, mib: float = 512) -> tuple[float, ...]:
    return (mib,) * count


ONE_PART, CHECKPOINTED, OFFLOADED = {"micro_batches": 1}, {"checkpointing": True}, {"offload_optimizer": True}
JOBS = {
    "gpt2, 1 device": Job("gpt2", devices(1)),
    "gpt2, 2 devices": Job("gpt2"),
    "gpt2, 4 devices": Job("gpt2", devices(4), blocks=8, rows=16),
    "gpt2, one micro-batch": Job("gpt2", options=ONE_PART),
    "gpt2, checkpointed": Job("gpt2", length=128, rows=4, options=CHECKPOINTED),
    "gpt2, bf16": Job("gpt2", width=128, precision="bf16"),
    "gpt2, Adam": Job("gpt2", width=128, optimizer="adam"),
    "gpt2, offloaded": Job("gpt2", width=128, options=OFFLOADED),
    "gpt2, large vocabulary": Job("gpt2", vocab=16000),
    "gpt2, frozen": Job("gpt2", blocks=6, frozen=4),
    "gpt2, LoRA": Job("gpt2", lora=4),
    "gpt2, tight": Job("gpt2", devices(2, 9), blocks=6, length=128, rows=4),
    "llama, 1 device, SGD": Job("llama", devices(1), optimizer="sgd"),
    "llama, 3 devices": Job("llama", devices(3), blocks=6, rows=12),
    "llama, unequal devices": Job("llama", (6, 64), width=128, blocks=6),
    "llama, fp16": Job("llama", precision="fp16", rows=4),
    "llama, bf16, checkpointed": Job("llama", precision="bf16", length=128, rows=4, options=CHECKPOINTED),
    "llama, large vocabulary": Job("llama", vocab=16000, options=ONE_PART),
    "llama, LoRA, bf16": Job("llama", width=128, lora=8, precision="bf16"),
    "llama, wide": Job("llama", width=256, rows=4, length=16),
    "neox, 4 devices": Job("gpt_neox", devices(4), blocks=8),
    "neox, two micro-batches": Job("gpt_neox", length=64, options={"micro_batches": 2}),
    "neox, offloaded Adam": Job("gpt_neox", width=128, optimizer="adam", options=OFFLOADED),
    "neox, bf16, 1 device": Job("gpt_neox", devices(1), precision="bf16"),
    "t5, 1 device": Job("t5", devices(1)),
    "t5, 2 devices": Job("t5"),
    "t5, 4 devices": Job("t5", devices(4), blocks=8),
    "t5, checkpointed": Job("t5", length=64, options=CHECKPOINTED),
    "t5, bf16": Job("t5", precision="bf16"),
    "bert classifier": Job("bert", labels=3),
    "distilbert classifier, frozen": Job("distilbert", labels=2, frozen=2, optimizer="adam"),
    "gpt2 classifier, SGD": Job("gpt2", devices(3), blocks=6, labels=5, optimizer="sgd"),
    "qwen2, uneven micro-batches": Job("qwen2", rows=7, length=48, options={"micro_batches": 3}),
    "mistral, Adam, checkpointed": Job("mistral", width=96, length=96, rows=6, optimizer="adam", options=CHECKPOINTED),
    "gpt2, fp16, large vocabulary": Job("gpt2", devices(3), blocks=6, vocab=8000, precision="fp16", rows=4),
    "gpt2, 1 device, tight": Job("gpt2", (11,), blocks=6, length=192, rows=2),
    "llama, frozen, 4 devices": Job("llama", devices(4), blocks=8, frozen=6, length=64),
    "llama, tight, offloaded": Job("llama", devices(2, 5), width=128, length=64, rows=4),
    "neox, LoRA, checkpointed": Job("gpt_neox", lora=16, length=128, rows=4, options=CHECKPOINTED),
    "t5, LoRA, 3 devices": Job("t5", devices(3), blocks=6, lora=4, rows=6),
    "t5, long, checkpointed": Job("t5", devices(3), blocks=6, length=128, rows=4, options=CHECKPOINTED | ONE_PART),
    "roberta classifier, bf16": Job("roberta", (16, 8, 32), blocks=6, labels=4, precision="bf16", length=64),
    "phi, 3 devices": Job("phi", devices(3), blocks=5, rows=5, length=40),
    "qwen3, bf16, offloaded": Job("qwen3", precision="bf16", rows=4, options=OFFLOADED),
    "gemma2, capped logits": Job("gemma2", vocab=4000, rows=4, length=16),
    "opt, Adam": Job("opt", width=96, rows=6, optimizer="adam"),
    "bloom, checkpointed": Job("bloom", length=96, rows=3, options=CHECKPOINTED),
    "gpt2, only the last block": Job("gpt2", devices(3), blocks=6, frozen=6, length=64, rows=6),
    "gpt2, LoRA, bf16, one part": Job("gpt2", lora=8, precision="bf16", options=ONE_PART),
    "t5, frozen, SGD": Job("t5", blocks=6, frozen=3, optimizer="sgd", rows=5),
    "llama classifier, one row": Job("llama", labels=2, rows=1, length=128),
    "bert classifier, LoRA": Job("bert", devices(4), blocks=8, labels=2, lora=4, rows=4),
    "gemma2, 1 device, SGD": Job("gemma2", devices(1), vocab=4000, rows=2, length=8, optimizer="sgd"),
    "t5, large vocabulary": Job("t5", vocab=16000, rows=4, length=16),
    "t5, large vocabulary, 1 device": Job(
        "t5", devices(1), vocab=16000, rows=2, length=8, options={"micro_batches": 2}
    ),
}


class SecondStep(Callback):
    """Each device's peak in the second step, above what it held before the model came."""

    def __init__(self, count: int) -> None:
        gc.collect()
        self.before = [torch.accelerator.memory_allocated(device) for device in range(count)]

    def before_batch(self) -> None:
        for device in range(len(self.before)):
            torch.accelerator.reset_peak_memory_stats(device)

    def after_batch(self) -> None:
        self.peaks = [torch.accelerator.max_memory_allocated(at) - held for at, held in enumerate(self.before)]


def train(model: Any, batch: Any, capacities: list[int], callback: Any, **settings: Any) -> tuple[Learner, list[int]]:
    """Two steps on virtual devices with room for `capacities`: the `Learner`, and the second step's peaks."""
    vgpu = virtual_devices()
    vgpu.set_device_count(len(capacities))
    watch = SecondStep(len(capacities))
    for device, (capacity, held) in enumerate(zip(capacities, watch.before, strict=True)):
        vgpu.set_capacity(capacity + held, device)
    settings = {"loss_func": LMLoss(), "opt_func": FusedAdamW} | settings
    cbs = [callback, watch, *settings.pop("cbs", ())]
    try:
        learn = Learner(DataLoaders([batch] * 2, []), model, cbs=cbs, splitter=hf_splitter, train_bn=False, **settings)
        with learn.no_bar(), learn.no_logging():
            learn.fit(1, 1e-4)
    finally:
        vgpu.set_capacity(vgpu.DEFAULT_CAPACITY)
    return learn, watch.peaks


def compare(job: Job, follows_plan: bool = True) -> tuple[Any, list[int]]:
    """The plan and the measured peaks. Unless it `follows_plan`, the callback plans for itself."""
    model, capacities = job.build(), [int(mib * MIB) for mib in job.mib]
    virtual_devices().set_device_count(len(capacities))
    plan, callback = None, ModelParallelCallback(**job.options)
    if follows_plan:
        sizes = {"batch_size": job.rows, "seq_len": job.length}
        plan = plan_training(
            model, capacities, precision=job.precision, optimizer=job.optimizer, **sizes, **job.options
        )
        callback = plan.callback()
    cbs = [] if job.precision == "fp32" else [MixedPrecision(job.precision, init_scale=64.0)]
    loss = CrossEntropyLossFlat() if job.labels else LMLoss()
    opt_func = OPTIMIZERS[job.optimizer]
    learn, peaks = train(model, job.batch(), capacities, callback, loss_func=loss, opt_func=opt_func, cbs=cbs)
    return plan or learn.model_parallel.plan, peaks


def errors(plan: Any, peaks: list[int]) -> list[float]:
    return [(planned - peak) / max(peak, 1) for planned, peak in zip(plan.peak_bytes, peaks, strict=True)]


def accuracy() -> float:
    """Print each job's errors, and return the worst."""
    found = []
    print(f"{'Error of the planned peak on each device':42}{'under plan.callback()':32}under the default callback")
    for index, (name, job) in enumerate(JOBS.items()):
        # Left to itself the callback runs the same search, so every fourth job is enough to show that it agrees.
        both = [errors(*compare(job, follows_plan)) for follows_plan in (True, False)[: 1 + (index % 4 == 1)]]
        print(f"{name:42}" + "".join(f"{' '.join(f'{error:+.1%}' for error in own):32}" for own in both).rstrip())
        found += [abs(error) for own in both for error in own]
    print(f"{len(JOBS)} jobs: worst {max(found):.1%}, mean {mean(found):.2%} (target: worst under {TOLERANCE:.0%})")
    return max(found)


def fused_loss_peaks() -> tuple[int, int]:
    """The fullest of two devices, for us and under accelerate's balanced map, on a Llama that is mostly vocabulary."""
    from accelerate import dispatch_model, infer_auto_device_map
    from accelerate.utils import get_balanced_memory

    job = Job("llama", vocab=32000, length=128)
    inputs, labels = job.batch()
    ours = max(train(job.build(), (inputs, labels), [2048 * MIB] * 2, ModelParallelCallback(micro_batches=1))[1])
    model, watch = job.build(), SecondStep(2)
    whole = {"no_split_module_classes": list(model._no_split_modules)}
    room = get_balanced_memory(model, dict.fromkeys(range(2), 2048 * MIB), **whole)
    homes = infer_auto_device_map(model, room, **whole)
    kind = torch.accelerator.current_accelerator().type
    model = dispatch_model(model, {name: f"{kind}:{index}" for name, index in homes.items()}, force_hooks=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(2):
        watch.before_batch()
        sent = {name: tensor.to(model.device) for name, tensor in (inputs | {"labels": labels}).items()}
        model(**sent, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        watch.after_batch()
    return ours, max(watch.peaks)


def offloaded_medium(rows: int = 4, **options: Any) -> tuple[Learner, list[float]]:
    """Train GPT-2 medium to scale on two devices of 2.5 GiB: the `Learner`, and the peaks in GiB at full size."""
    virtual_devices()
    from scale_models import gpt2_medium

    medium = gpt2_medium()
    capacities = [medium.scaled_bytes(2.5)] * 2
    learn, peaks = train(medium.build(), medium.batch(rows), capacities, ModelParallelCallback(**options))
    return learn, [medium.full_size_gib(peak) for peak in peaks]


_PLANNING = """
import json, resource, sys, time
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM
from blurr_mp.all import plan_training

config = GPTNeoXConfig()  # 20B
start, busy = time.perf_counter(), time.process_time()
plan_training(config, batch_size=16, seq_len=2048, precision="bf16", **json.loads(sys.argv[1])).to_dict()
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
if sys.platform == "linux":  # There, the figure above is at least the parent's.
    peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) / 2**10
seconds, busy = time.perf_counter() - start, time.process_time() - busy
print(f"{seconds:.1f} s after imports ({busy:.1f} s of CPU time), {peak:.0f} MiB for the whole process")
"""


def planning_cost(**where: Any) -> str:
    command = [sys.executable, "-c", _PLANNING, json.dumps(where)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def main() -> None:
    if virtual_devices() is None:
        raise SystemExit("The virtual devices need a C++20 compiler.")
    torch.set_num_threads(1)
    hf.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "The optimizer's state is offloaded")
    gc.freeze()  # The libraries' own objects make every collection slow.
    accuracy()
    ours, peer = fused_loss_peaks()
    print(
        f"Fused loss, fullest device: {ours / MIB:.0f} MiB, {ours / peer:.0%} of the {peer / MIB:.0f} MiB under "
        "accelerate's balanced map (target: under 30%)"
    )
    peaks = " and ".join(f"{gib:.2f}" for gib in offloaded_medium(16, offload_optimizer=True)[1])
    print(f"GPT-2 medium to scale, offloaded: peaks of {peaks} GiB (target: trains on 2 x 2.5 GiB)")
    print("Planning 20B on 16 devices (target: under 5 s and 1 GiB)")
    print(f"  in one process: {planning_cost(devices='16x40GiB')}")
    print(f"  on two nodes: {planning_cost(devices='8x40GiB', nodes=2)}")


if __name__ == "__main__":
    main()
