"""One device, by wall clock: the callback beside a plain PyTorch loop."""

import copy

import torch
import transformers
import wall_clock
from tables import print_table


def compare() -> dict[str, str]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    batches = wall_clock.full_rows(model.config.vocab_size, rows=4, length=64, count=3)
    plain = copy.deepcopy(model).to(device).train()
    optimizer = wall_clock.fused_adamw(plain.parameters())
    learn = wall_clock.learner(model, batches, [device])
    theirs, ours = wall_clock.in_alternation(
        lambda: wall_clock.loop_stamps(lambda batch: wall_clock.plain_step(plain, optimizer, batch), batches),
        lambda: wall_clock.fit_stamps(learn),
        rounds=3,
    )
    return wall_clock.row("distilgpt2, 1 device", "plain PyTorch", theirs, ours)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    print_table("One device, by wall clock.", [compare()])
