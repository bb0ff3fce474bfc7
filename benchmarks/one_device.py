"""One device, by wall clock: the callback beside a plain PyTorch loop, with and without `compile`."""

import copy
import sys
import time
from collections.abc import Iterator
from functools import partial

import peft
import torch
import transformers
import wall_clock
from tables import choose, print_table

MODELS = {"distilgpt2": ("distilbert/distilgpt2", False), "smollm2_lora": ("HuggingFaceTB/SmolLM2-135M", True)}


def load(name: str, lora: bool) -> torch.nn.Module:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")) if lora else model


def compare(name: str, lora: bool) -> Iterator[dict[str, str]]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = load(name, lora)
    batches = wall_clock.full_rows(model.config.vocab_size, rows=4, length=128, count=3)
    plain = copy.deepcopy(model).to(device).train()
    optimizer = wall_clock.fused_adamw([param for param in plain.parameters() if param.requires_grad])
    default, compiled = (
        wall_clock.learner(copy.deepcopy(model), batches, [device], compile=on) for on in (False, True)
    )

    start = time.perf_counter()
    first_step = wall_clock.fit_stamps(compiled)[0] - start
    theirs, ours, ours_compiled = wall_clock.in_alternation(
        partial(wall_clock.loop_stamps, partial(wall_clock.plain_step, plain, optimizer), batches),
        partial(wall_clock.fit_stamps, default),
        partial(wall_clock.fit_stamps, compiled),
    )
    job = name.rpartition("/")[-1] + (", LoRA" if lora else "")
    peer = "plain PyTorch with peft" if lora else "plain PyTorch"
    yield wall_clock.row(job, peer, theirs, ours)
    yield wall_clock.row(f"{job}, `compile=True`", peer, theirs, ours_compiled, note=f"First step: {first_step:.0f} s")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    jobs = choose(MODELS, sys.argv[1:]).values()
    print_table("One device, by wall clock.", (row for job in jobs for row in compare(*job)))
