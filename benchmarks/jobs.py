"""The full-size jobs. To add one, add a line to `JOBS`."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from virtual import Batch, Step, full_size, train, vgpu, well_known

from blurr_mp.all import ModelParallelCallback, Plan

LORA_RANK = 16


@dataclass(frozen=True, kw_only=True)
class Job:
    """A model at its real size, trained in bf16 with fused AdamW."""

    model: str  # A key of `well_known.CONFIGS`
    devices: int
    gib: float = 24  # Of each device
    rows: int = 16
    length: int  # The most tokens in a row
    median: int | None = None  # If given, the rows' lengths are log-normal, with a sigma of 0.8
    lora: bool = False  # On every linear layer, over a bf16 base; otherwise all weights train
    options: Mapping[str, object] = field(default_factory=dict)  # The callback's

    @property
    def capacities(self) -> list[int]:
        return [int(self.gib * 2**30)] * self.devices

    @property
    def lengths(self) -> list[int]:
        if self.median is None:
            return [self.length] * self.rows
        normal = torch.randn(self.rows, generator=torch.Generator().manual_seed(0))
        return (self.median * (0.8 * normal).exp()).round().long().clamp(2, self.length).tolist()

    @property
    def tokens(self) -> int:
        """In a batch, without padding. An encoder-decoder's sources and targets both count."""
        sides = 2 if well_known.CONFIGS[self.model]().is_encoder_decoder else 1
        return sides * sum(self.lengths)

    def build(self) -> tuple[torch.nn.Module, Batch]:
        """The model, on the CPU and without values, and a batch for it."""
        model = full_size.build(self.model, torch.bfloat16 if self.lora else torch.float32)
        batch = well_known.batch(model, self.lengths)
        if self.lora:
            from peft import LoraConfig, get_peft_model

            model = get_peft_model(model, LoraConfig(r=LORA_RANK, target_modules="all-linear"))
        return model, batch

    def run(self) -> tuple[Plan, Step]:
        """Train with the callback: the plan that it made, and the second step."""
        callback = ModelParallelCallback(**self.options)
        with vgpu.hollow(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The optimizer's state is offloaded")  # The plan says so too.
            step = train(*self.build(), self.capacities, callback, precision="bf16")
        return callback.plan, step

    def cells(self, plan: Plan) -> dict[str, str]:
        """The first cells of this job's row in a table."""
        words = [well_known.TITLES.get(self.model, self.model)]
        if self.lora:
            words.append("LoRA")
        words += [f"`{name}={value}`" for name, value in self.options.items()]
        if plan.offload_optimizer:
            words.append("optimizer offloaded")
        return {
            "Job": ", ".join(words),
            "Devices": f"{self.devices} x {self.gib:g} GiB",
            "Rows x tokens": f"{self.rows} x " + (f"{self.length:,}" if self.median is None else "log-normal"),
        }


JOBS = {
    "gpt2_medium_2": Job(model="gpt2_medium", devices=2, length=1024),
    "gpt2_medium_4": Job(model="gpt2_medium", devices=4, length=1024),
    "gpt2_medium_8": Job(model="gpt2_medium", devices=8, length=1024),
    "gpt2_xl_2": Job(model="gpt2_xl", devices=2, length=1024),
    "gpt2_xl_4": Job(model="gpt2_xl", devices=4, length=1024),
    "gpt2_xl_8": Job(model="gpt2_xl", devices=8, length=1024),
    "t5_3b_4": Job(model="t5_3b", devices=4, length=512),
    "llama_8b_lora_2": Job(model="llama_8b", lora=True, devices=2, length=2048),
    "llama_8b_lora_4": Job(model="llama_8b", lora=True, devices=4, length=2048),
    "llama_8b_lora_8": Job(model="llama_8b", lora=True, devices=8, length=2048),
    "llama_8b_lora_log_normal": Job(model="llama_8b", lora=True, devices=4, rows=32, length=2048, median=300),
    "neox_13b_8": Job(model="neox_13b", devices=8, gib=40, length=2048),
}
