"""Planned against measured peaks of full-size jobs on one real GPU, which no other program may be using."""

import gc
import sys
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import torch
import transformers as hf
from accelerate import init_empty_weights
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from peft import LoraConfig, get_peft_model
from shrinking import blank_tokenizer
from tables import choose, print_table

from blurr_mp.all import CompactAdamW, DPOLoss, FusedAdamW, HFDataLoaders, LMLoss, ModelParallelCallback, hf_splitter
from blurr_mp.cli.checks.speeds import device_rates
from blurr_mp.model.quantized import quantization_config, quantize_later

sys.path.insert(0, str(Path(__file__).parents[1] / "tools"))
import well_known

GPU = torch.device("cuda:0")
GIB = 2**30


def quantized_base(config: hf.PretrainedConfig) -> hf.PreTrainedModel:
    """As `get_hf_objects` leaves one on the host. All its matrices are made from one pool of random numbers."""
    with init_empty_weights(include_buffers=False):
        model = well_known.auto_class(config).from_config(config, dtype=torch.bfloat16)
    largest = max(param.numel() for param in model.parameters())
    pool = (0.02 * torch.randn(2**20)).bfloat16().repeat(largest // 2**20 + 1)
    for module in model.modules():
        for name, blank in module.named_parameters(recurse=False):
            values = pool[: blank.numel()].view(blank.shape) if blank.dim() == 2 else pool.new_ones(blank.shape)
            setattr(module, name, torch.nn.Parameter(values))
    quantize_later(model, quantization_config("nf4", torch.bfloat16), torch.bfloat16)
    return model


@dataclass(frozen=True, kw_only=True)
class Job:
    """A model with random weights."""

    model: str  # A key of `well_known.CONFIGS`
    gib: float  # What is left free on the GPU
    rows: int
    length: int
    precision: str = "bf16"
    lora: bool = False  # Of rank 16 on every linear layer, over a bf16 base
    quantized: bool = False  # Whether that base is in NF4
    compact: bool = False  # Whether the weights are in bf16, under `CompactAdamW`; otherwise `FusedAdamW` steps
    classifies: bool = False
    packed: bool = False  # Each row holds four
    dpo: bool = False  # Each two rows are a pair
    options: Mapping[str, object] = field(default_factory=dict)  # The callback's

    @property
    def title(self) -> str:
        words = [well_known.TITLES[self.model] + " classifier" * self.classifies]
        words += ["QLoRA" if self.quantized else "LoRA"] * self.lora + ["`CompactAdamW`"] * self.compact
        words += [self.precision] + ["packed"] * self.packed + ["DPO"] * self.dpo
        return ", ".join([*words, *(f"`{name}={value}`" for name, value in self.options.items())])

    def packed_loaders(self, ids: torch.Tensor) -> DataLoaders:
        rows = pd.DataFrame({"input_ids": ids.reshape(4 * self.rows, -1).tolist() * 4})
        options = {"valid_pct": 0, "bs": self.rows, "max_length": self.length, "pack": True}
        return HFDataLoaders.from_df(rows, blank_tokenizer(), "causal_lm", **options)

    def build(self) -> torch.nn.Module:
        config, lora = well_known.CONFIGS[self.model](), LoraConfig(r=16, target_modules="all-linear")
        if self.quantized:
            return get_peft_model(quantized_base(config), lora)
        auto_class = hf.AutoModelForSequenceClassification if self.classifies else well_known.auto_class(config)
        with GPU:
            model = auto_class.from_config(config, dtype=torch.bfloat16 if self.lora or self.compact else torch.float32)
            return get_peft_model(model, lora) if self.lora else model

    def learner(self, speeds: Mapping[str, float]) -> Learner:
        model = self.build()
        inputs, targets = well_known.batch(model, [self.length] * self.rows)
        if self.classifies:
            targets = targets[:, 0] % 2
        learn = Learner(
            self.packed_loaders(inputs["input_ids"]) if self.packed else DataLoaders([(inputs, targets)] * 4, []),
            model,
            CrossEntropyLossFlat() if self.classifies else DPOLoss() if self.dpo else LMLoss(),
            opt_func=CompactAdamW if self.compact else FusedAdamW,
            splitter=hf_splitter,
            train_bn=False,
            cbs=[ModelParallelCallback([GPU], speeds=speeds, **self.options)],
        )
        return learn.to_fp16(init_scale=64.0) if self.precision == "fp16" else getattr(learn, f"to_{self.precision}")()


KEPT = {"checkpointing": False}
RECOMPUTED = {"checkpointing": True}
JOBS = {
    "bert_large_fp32": Job(model="bert_large", classifies=True, gib=24, rows=32, length=512, precision="fp32"),
    "bert_large_fp16": Job(model="bert_large", classifies=True, gib=24, rows=32, length=512, precision="fp16"),
    "gpt2_medium_offloaded": Job(model="gpt2_medium", gib=5, rows=8, length=1024),
    "gpt2_xl_kept": Job(model="gpt2_xl", gib=72, rows=8, length=1024, options=KEPT),
    "gpt2_xl_recomputed": Job(model="gpt2_xl", gib=72, rows=8, length=1024, options=RECOMPUTED),
    "gpt2_xl_tight": Job(model="gpt2_xl", gib=32, rows=8, length=1024),
    "t5_3b_kept": Job(model="t5_3b", gib=72, rows=8, length=512, options=KEPT),
    "t5_3b_recomputed": Job(model="t5_3b", gib=72, rows=8, length=512, options=RECOMPUTED),
    "llama_8b_lora_kept": Job(model="llama_8b", lora=True, gib=72, rows=4, length=2048, options=KEPT),
    "llama_8b_lora_recomputed": Job(model="llama_8b", lora=True, gib=72, rows=4, length=2048, options=RECOMPUTED),
    "llama_8b_lora_tight": Job(model="llama_8b", lora=True, gib=24, rows=4, length=2048),
    "llama_8b_lora_packed": Job(model="llama_8b", lora=True, packed=True, gib=24, rows=4, length=2048),
    "llama_8b_lora_dpo": Job(model="llama_8b", lora=True, dpo=True, gib=24, rows=4, length=2048),
    "llama_8b_lora_waiting": Job(model="llama_8b", lora=True, gib=12, rows=4, length=2048),
    "llama_8b_qlora": Job(model="llama_8b", lora=True, quantized=True, gib=12, rows=4, length=2048),
    "llama_8b_qlora_long": Job(model="llama_8b", lora=True, quantized=True, gib=16, rows=1, length=32_768),
    "llama_8b_compact": Job(model="llama_8b", compact=True, gib=72, rows=4, length=2048),
    "llama_70b_qlora": Job(model="llama_70b", lora=True, quantized=True, gib=24, rows=4, length=2048),
}


class LaterSteps(Callback):
    """Measures the steps after the first, in which the optimizer's state exists."""

    order = 100  # After every callback that takes part in a step
    needs_logits = False  # Or the weights would be copied before each step, in case it read them.

    def before_fit(self) -> None:
        self.ends: list[float] = []

    def after_batch(self) -> None:
        torch.cuda.synchronize()
        self.ends.append(time.perf_counter())
        if self.iter == 0:
            torch.cuda.reset_peak_memory_stats()


def free_bytes() -> int:
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def compare(job: Job, speeds: Mapping[str, float]) -> dict[str, str]:
    """One tensor takes up the rest of the GPU, so the planner and the allocator both meet a real limit."""
    ballast = torch.empty(free_bytes() - int(job.gib * GIB), dtype=torch.uint8, device=GPU)
    held = torch.cuda.memory_allocated()
    learn, steps = job.learner(speeds), LaterSteps()
    with learn.no_bar(), learn.no_logging(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* offloaded to CPU memory")  # The plan says so too.
        learn.fit(1, 1e-5, cbs=[steps])
    del ballast
    plan, peak = learn.model_parallel.plan, torch.cuda.max_memory_allocated() - held
    return {
        "Job": job.title + ", optimizer offloaded" * plan.offload_optimizer,
        "Free": f"{job.gib:g} GiB",
        "Rows x tokens": f"{job.rows} x {job.length:,}",
        "Micro-batches": str(plan.micro_batches),
        "Blocks recomputed": str(len(plan.checkpointed_blocks)),
        "Blocks on the host": str(len(plan.offloaded_blocks)),
        "Peak": f"{peak / GIB:.1f} GiB",
        "Error": f"{(plan.peak_bytes[0] - peak) / peak:+z.1%}",
        "Step": f"{steps.ends[-1] - steps.ends[-2]:.2f} s",
        "Estimated": f"{plan.step_seconds:.2f} s",
    }


def main() -> None:
    if not torch.cuda.is_available():
        print("\nThe peaks on a real GPU are left out: this machine has none.")
        return
    speeds = device_rates(GPU)
    chosen = [job for job in choose(JOBS, sys.argv[1:]).values() if job.gib * GIB < free_bytes()]
    title = f"Planned against measured peaks on one {torch.cuda.get_device_name()}, with torch {torch.__version__}."
    print_table(f"{title} Jobs that it is too small for are left out.", (compare(job, speeds) for job in chosen))


if __name__ == "__main__":
    main()
