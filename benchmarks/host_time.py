"""What the host spends on each kernel, by wall clock, on a model so narrow that nothing else is left to time."""

import transformers as hf
import wall_clock
from tables import print_table
from virtual import vgpu

ROWS = 16
STEPS = 3
ROUNDS = 3


def host_time() -> dict[str, str]:
    vgpu.set_device_count(8)
    config = hf.GPT2Config(n_layer=24, n_embd=4, n_head=1, vocab_size=24, bos_token_id=1, eos_token_id=1)
    batches = wall_clock.full_rows(config.vocab_size, rows=ROWS, length=4, count=STEPS)
    learn = wall_clock.learner(hf.GPT2LMHeadModel(config), batches, micro_batches=ROWS)
    with vgpu.measure() as run:
        (seconds,) = wall_clock.in_alternation(lambda: wall_clock.fit_stamps(learn), rounds=ROUNDS)
    kernels = sum(run.kernels) / (STEPS * (ROUNDS + 1))  # One more round warms up.
    return {
        "Job": f"24 narrow blocks, 8 stages, {learn.model_parallel.plan.micro_batches} micro-batches",
        "A step": f"{seconds:.3f} s",
        "A kernel": f"{seconds / kernels * 1e6:.0f} µs",
    }


if __name__ == "__main__":
    print_table("The host's time, by wall clock.", [host_time()])
