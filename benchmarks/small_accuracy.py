"""Planned against measured peaks of small jobs, which are computed: many families, optimizers and options."""

import gc
import sys
import warnings
from dataclasses import dataclass, field
from functools import partial
from statistics import mean

import bitsandbytes as bnb
import torch
import transformers as hf
from accuracy import errors
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD, Adam, OptimWrapper
from tables import choose, print_table
from virtual import Batch, train, vgpu

from blurr_mp.all import CompactAdamW, FusedAdamW, LMLoss, ModelParallelCallback, Plan, hf_splitter, plan_training

MIB = 2**20
OPTIMIZERS = {
    "fused_adamw": FusedAdamW,
    "compact_adamw": CompactAdamW,
    "adamw_8bit": partial(OptimWrapper, opt=bnb.optim.AdamW8bit),
    "adam": Adam,
    "sgd": SGD,
}


@dataclass(frozen=True)
class SmallJob:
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
    options: dict[str, object] = field(default_factory=dict)

    @property
    def capacities(self) -> list[int]:
        return [int(mib * MIB) for mib in self.mib]

    def build(self) -> torch.nn.Module:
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
        if self.optimizer == "compact_adamw":
            model.bfloat16()
        for group in hf_splitter(model)[: self.frozen]:
            for param in group:
                param.requires_grad_(False)
        if self.lora:
            from peft import LoraConfig, get_peft_model

            settings = LoraConfig(r=self.lora, target_modules="all-linear", fan_in_fan_out=self.family == "gpt2")
            return get_peft_model(model, settings)
        return model

    def batch(self) -> Batch:
        ids = torch.randint(3, self.vocab, (self.rows, self.length), generator=torch.Generator().manual_seed(0))
        targets = ids[:, 0] % self.labels if self.labels else ids.clone()
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, targets


def devices(count: int, mib: float = 512) -> tuple[float, ...]:
    return (mib,) * count


ONE_PART = {"micro_batches": 1}
CHECKPOINTED = {"checkpointing": True}
OFFLOADED = {"offload_optimizer": True}
JOBS = {
    "gpt2, 1 device": SmallJob("gpt2", devices(1)),
    "gpt2, 2 devices": SmallJob("gpt2"),
    "gpt2, 4 devices": SmallJob("gpt2", devices(4), blocks=8, rows=16),
    "gpt2, one micro-batch": SmallJob("gpt2", options=ONE_PART),
    "gpt2, checkpointed": SmallJob("gpt2", length=128, rows=4, options=CHECKPOINTED),
    "gpt2, bf16": SmallJob("gpt2", width=128, precision="bf16"),
    "gpt2, Adam": SmallJob("gpt2", width=128, optimizer="adam"),
    "gpt2, offloaded": SmallJob("gpt2", width=128, options=OFFLOADED),
    "gpt2, large vocabulary": SmallJob("gpt2", vocab=16000),
    "gpt2, frozen": SmallJob("gpt2", blocks=6, frozen=4),
    "gpt2, LoRA": SmallJob("gpt2", lora=4),
    "gpt2, tight": SmallJob("gpt2", devices(2, 9), blocks=6, length=128, rows=4),
    "llama, 1 device, SGD": SmallJob("llama", devices(1), optimizer="sgd"),
    "llama, 3 devices": SmallJob("llama", devices(3), blocks=6, rows=12),
    "llama, unequal devices": SmallJob("llama", (6, 64), width=128, blocks=6),
    "llama, fp16": SmallJob("llama", precision="fp16", rows=4),
    "llama, bf16, checkpointed": SmallJob("llama", precision="bf16", length=128, rows=4, options=CHECKPOINTED),
    "llama, large vocabulary": SmallJob("llama", vocab=16000, options=ONE_PART),
    "llama, LoRA, bf16": SmallJob("llama", width=128, lora=8, precision="bf16"),
    "llama, wide": SmallJob("llama", width=256, rows=4, length=16),
    "neox, 4 devices": SmallJob("gpt_neox", devices(4), blocks=8),
    "neox, two micro-batches": SmallJob("gpt_neox", length=64, options={"micro_batches": 2}),
    "neox, offloaded Adam": SmallJob("gpt_neox", width=128, optimizer="adam", options=OFFLOADED),
    "neox, bf16, 1 device": SmallJob("gpt_neox", devices(1), precision="bf16"),
    "t5, 1 device": SmallJob("t5", devices(1)),
    "t5, 2 devices": SmallJob("t5"),
    "t5, 4 devices": SmallJob("t5", devices(4), blocks=8),
    "t5, checkpointed": SmallJob("t5", length=64, options=CHECKPOINTED),
    "t5, bf16": SmallJob("t5", precision="bf16"),
    "bert classifier": SmallJob("bert", labels=3),
    "distilbert classifier, frozen": SmallJob("distilbert", labels=2, frozen=2, optimizer="adam"),
    "gpt2 classifier, SGD": SmallJob("gpt2", devices(3), blocks=6, labels=5, optimizer="sgd"),
    "qwen2, uneven micro-batches": SmallJob("qwen2", rows=7, length=48, options={"micro_batches": 3}),
    "mistral, Adam, checkpointed": SmallJob(
        "mistral", width=96, length=96, rows=6, optimizer="adam", options=CHECKPOINTED
    ),
    "gpt2, fp16, large vocabulary": SmallJob("gpt2", devices(3), blocks=6, vocab=8000, precision="fp16", rows=4),
    "gpt2, 1 device, tight": SmallJob("gpt2", (11,), blocks=6, length=192, rows=2),
    "llama, frozen, 4 devices": SmallJob("llama", devices(4), blocks=8, frozen=6, length=64),
    "llama, tight, offloaded": SmallJob("llama", devices(2, 5), width=128, length=64, rows=4),
    "neox, LoRA, checkpointed": SmallJob("gpt_neox", lora=16, length=128, rows=4, options=CHECKPOINTED),
    "t5, LoRA, 3 devices": SmallJob("t5", devices(3), blocks=6, lora=4, rows=6),
    "t5, long, checkpointed": SmallJob("t5", devices(3), blocks=6, length=128, rows=4, options=CHECKPOINTED | ONE_PART),
    "roberta classifier, bf16": SmallJob("roberta", (16, 8, 32), blocks=6, labels=4, precision="bf16", length=64),
    "phi, 3 devices": SmallJob("phi", devices(3), blocks=5, rows=5, length=40),
    "qwen3, bf16, offloaded": SmallJob("qwen3", precision="bf16", rows=4, options=OFFLOADED),
    "gemma2, capped logits": SmallJob("gemma2", vocab=4000, rows=4, length=16),
    "opt, Adam": SmallJob("opt", width=96, rows=6, optimizer="adam"),
    "bloom, checkpointed": SmallJob("bloom", length=96, rows=3, options=CHECKPOINTED),
    "gpt2, only the last block": SmallJob("gpt2", devices(3), blocks=6, frozen=6, length=64, rows=6),
    "gpt2, LoRA, bf16, one part": SmallJob("gpt2", lora=8, precision="bf16", options=ONE_PART),
    "t5, frozen, SGD": SmallJob("t5", blocks=6, frozen=3, optimizer="sgd", rows=5),
    "llama classifier, one row": SmallJob("llama", labels=2, rows=1, length=128),
    "bert classifier, LoRA": SmallJob("bert", devices(4), blocks=8, labels=2, lora=4, rows=4),
    "gemma2, 1 device, SGD": SmallJob("gemma2", devices(1), vocab=4000, rows=2, length=8, optimizer="sgd"),
    "llama, compact": SmallJob("llama", width=128, precision="bf16", optimizer="compact_adamw"),
    "gpt2, compact, offloaded": SmallJob(
        "gpt2", width=128, precision="bf16", optimizer="compact_adamw", options=OFFLOADED
    ),
    "llama, compact, long sums": SmallJob(
        "llama",
        width=128,
        blocks=2,
        rows=36,
        precision="bf16",
        optimizer="compact_adamw",
        options={"micro_batches": 36},
    ),
    "llama, 8-bit AdamW": SmallJob("llama", width=128, optimizer="adamw_8bit"),
    "t5, large vocabulary": SmallJob("t5", vocab=16000, rows=4, length=16),
    "t5, large vocabulary, 1 device": SmallJob(
        "t5", devices(1), vocab=16000, rows=2, length=8, options={"micro_batches": 2}
    ),
}


def compare(job: SmallJob, follows_plan: bool = True) -> tuple[Plan, list[int]]:
    """The plan and the measured peaks. Unless it `follows_plan` of `plan_training`, the callback plans for itself."""
    model, options = job.build(), dict(job.options)
    if len(job.mib) > 1:
        options.setdefault("micro_batches", 4)  # Left to itself, the planner would not pipeline so small a model.
    vgpu.set_device_count(len(job.mib))
    plan = None
    if follows_plan:
        sizes = {"batch_size": job.rows, "seq_len": job.length}
        plan = plan_training(
            model, job.capacities, precision=job.precision, optimizer=job.optimizer, **sizes, **options
        )
    callback = plan.callback() if plan else ModelParallelCallback(**options)
    step = train(
        model,
        job.batch(),
        job.capacities,
        callback,
        precision=job.precision,
        loss_func=CrossEntropyLossFlat() if job.labels else LMLoss(),
        opt_func=OPTIMIZERS[job.optimizer],
    )
    return plan or callback.plan, step.peak_bytes


def summary(jobs: dict[str, SmallJob]) -> dict[str, str]:
    found = []
    for name, job in jobs.items():
        plan, peaks = compare(job)
        found += [(error, name) for error in errors(plan.peak_bytes, peaks)]
    return {
        "Jobs": str(len(jobs)),
        "Lowest error": "{:+z.1%} ({})".format(*min(found)),
        "Highest error": "{:+z.1%} ({})".format(*max(found)),
        "Mean absolute error": f"{mean(abs(error) for error, _ in found):.1%}",
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The optimizer's state is offloaded")
    gc.freeze()  # The libraries' own objects make every collection slow.
    print_table(
        "Planned against measured peaks of small jobs, on virtual devices.", [summary(choose(JOBS, sys.argv[1:]))]
    )
