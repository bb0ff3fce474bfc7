"""The full-size jobs. To add one, add a line to `JOBS`."""

import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from virtual import Batch, Machine, Step, full_size, train_on, vgpu, well_known

from blurr_mp.all import CompactAdamW, FusedAdamW, ModelParallelCallback, Plan, get_hf_objects
from blurr_mp.model.quantized import quantization_config

LORA_RANK = 16


@dataclass(frozen=True, kw_only=True)
class Job:
    """A model at its real size, trained in bf16."""

    model: str  # A key of `well_known.CONFIGS`
    devices: int
    gib: float = 24  # Of each device
    rows: int = 16
    length: int  # The most tokens in a row
    median: int | None = None  # If given, the rows' lengths are log-normal, with a sigma of 0.8
    lora: bool = False  # On every linear layer, over a bf16 base; otherwise all weights train
    quantize: str | None = None  # The base, which is then loaded from a sparse checkpoint
    compact: bool = False  # Whether the weights are in bf16, under `CompactAdamW`; otherwise `FusedAdamW` steps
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
        """The model, without values, and a batch for it."""
        if self.quantize:
            model = self._load_quantized()
        else:
            model = full_size.build(self.model, torch.bfloat16 if self.lora or self.compact else torch.float32)
        batch = well_known.batch(model, self.lengths)
        if self.lora:
            from peft import LoraConfig, get_peft_model

            model = get_peft_model(model, LoraConfig(r=LORA_RANK, target_modules="all-linear"))
        return model, batch

    def _load_quantized(self) -> torch.nn.Module:
        options = {"quantization_config": quantization_config(self.quantize, torch.bfloat16), "device_map": "auto"}
        with tempfile.TemporaryDirectory() as folder:
            full_size.write_folder(self.model, Path(folder))
            words = Tokenizer(models.WordLevel({"<pad>": 0}, unk_token="<pad>"))
            PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>").save_pretrained(folder)
            model_cls = well_known.auto_class(well_known.CONFIGS[self.model]())
            return get_hf_objects(folder, model_cls, model_kwargs=options)[-1]

    def run(self) -> tuple[Plan, Step]:
        """Train with the callback: the plan that it made, and the second step."""
        callback = ModelParallelCallback(**{"verify": False, **self.options})  # The tensors have no values to compare.
        with vgpu.hollow(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* offloaded to CPU memory")  # The plan says so too.
            with Machine(self.capacities) as machine:
                optimizer = CompactAdamW if self.compact else FusedAdamW
                step = train_on(machine, *self.build(), callback, precision="bf16", opt_func=optimizer)
        return callback.plan, step

    def cells(self, plan: Plan) -> dict[str, str]:
        """The first cells of this job's row in a table."""
        words = [well_known.TITLES.get(self.model, self.model)]
        if self.lora:
            words.append("QLoRA" if self.quantize else "LoRA")
        if self.compact:
            words.append("`CompactAdamW`")
        words += [f"`{name}={value}`" for name, value in self.options.items() if name != "host_memory"]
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
