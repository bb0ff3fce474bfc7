"""What the host spends on each kernel, by wall clock, on models so narrow that nothing else is left to time."""

import copy
from functools import partial

import peft
import torch
import transformers as hf
import wall_clock
from tables import print_table
from virtual import full_size, vgpu

ROWS = 16
STEPS = 3
TOKENS = {"vocab_size": 24, "bos_token_id": 1, "eos_token_id": 1}


def gpt2() -> torch.nn.Module:
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=24, n_embd=4, n_head=1, **TOKENS))


def llama_with_lora() -> torch.nn.Module:
    sizes = {"num_hidden_layers": 24, "hidden_size": 4, "intermediate_size": 8, "num_attention_heads": 1}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **TOKENS)).bfloat16()
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))


def plain_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: tuple) -> None:
    """On one device, accumulating over as many micro-batches as the pipeline has."""
    for ids in batch[1].to("vgpu:0").split(1):
        with torch.autocast("vgpu", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def kernels_in_a_step(run) -> float:
    run()
    with vgpu.measure() as measured:
        run()
    return sum(measured.kernels) / STEPS


def host_time(job: str, model: torch.nn.Module) -> list[dict[str, str]]:
    vgpu.set_device_count(8)
    batches = wall_clock.full_rows(TOKENS["vocab_size"], rows=ROWS, length=4, count=STEPS)
    plain = copy.deepcopy(model).to("vgpu:0").train()
    optimizer = wall_clock.fused_adamw([param for param in plain.parameters() if param.requires_grad])
    runs = {
        "plain PyTorch, 1 device": partial(wall_clock.loop_stamps, partial(plain_step, plain, optimizer), batches),
        "blurr_mp, 8 devices": partial(
            wall_clock.fit_stamps, wall_clock.learner(model, batches, micro_batches=ROWS).to_bf16()
        ),
    }
    kernels = [kernels_in_a_step(run) for run in runs.values()]
    with torch.autograd.set_multithreading_enabled(False):
        seconds = wall_clock.in_alternation(*runs.values(), rounds=5)
    return [
        {
            "Model": job,
            "Run by": name,
            "Kernels in a step": f"{count:,.0f}",
            "A step": f"{step:.2f} s",
            "A kernel": f"{step / count * 1e6:.0f} µs",
            "The clock charges": f"{full_size.HARDWARE.launch_seconds * 1e6:.0f} µs",
        }
        for name, count, step in zip(runs, kernels, seconds, strict=True)
    ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # Setting up its bf16 products is work that an accelerator would do itself.
    print_table(
        "The host's time, by wall clock.", [*host_time("GPT-2", gpt2()), *host_time("Llama, LoRA", llama_with_lora())]
    )
