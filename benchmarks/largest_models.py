"""The largest model that the planner fits on each set of cards, by each method of training, with nothing offloaded."""

import sys
from bisect import bisect_left

from tables import choose, print_table
from transformers import LlamaConfig

from blurr_mp.all import plan_training


def llama(blocks: int, width: int, inner: int, heads: int, **others: object) -> LlamaConfig:
    sizes = {"num_hidden_layers": blocks, "hidden_size": width, "intermediate_size": inner}
    usual = {"num_key_value_heads": 8, "vocab_size": 128_256, "max_position_embeddings": 4096}
    return LlamaConfig(num_attention_heads=heads, **sizes, **usual | others)


# With the sizes of Llama 3.2 and 3.1, of Qwen2.5 14B and 32B, of Mistral Small 3 and of Mistral Large 2
MODELS = {
    "1B": llama(16, 2048, 8192, 32, tie_word_embeddings=True),
    "3B": llama(28, 3072, 8192, 24, tie_word_embeddings=True),
    "8B": llama(32, 4096, 14_336, 32),
    "14B": llama(48, 5120, 13_824, 40, vocab_size=152_064),
    "24B": llama(40, 5120, 32_768, 32, head_dim=128, vocab_size=131_072),
    "32B": llama(64, 5120, 27_648, 40, vocab_size=152_064),
    "70B": llama(80, 8192, 28_672, 64),
    "123B": llama(88, 12_288, 28_672, 96, vocab_size=32_768),
    "405B": llama(126, 16_384, 53_248, 128),
}
METHODS = {
    "All weights, `FusedAdamW`": {},
    "All weights, `CompactAdamW`": {"optimizer": "compact_adamw"},
    "LoRA": {"lora_rank": 16},
    "QLoRA": {"lora_rank": 16, "quantize": "nf4"},
}
CARDS = {f"{count}x{gib}GiB": (count, gib) for gib in (16, 24, 80) for count in (1, 2, 4, 8)}
JOB = {"batch_size": 8, "seq_len": 2048, "precision": "bf16", "micro_batches": 8, "checkpointing": True}
NO_HOST = {"offload_optimizer": False, "offload_weights": False, "host_memory": 0}


def largest(devices: str, method: dict[str, object]) -> str:
    def is_too_large(name: str) -> bool:
        return not plan_training(MODELS[name], devices, **JOB, **NO_HOST, **method).fits

    names = list(MODELS)
    return ["none", *names][bisect_left(names, True, key=is_too_large)]


def row(count: int, gib: int) -> dict[str, str]:
    by_method = {title: largest(f"{count}x{gib}GiB", method) for title, method in METHODS.items()}
    return {"Cards": f"{count} x {gib} GiB", **by_method}


if __name__ == "__main__":
    rows = (row(*cards) for cards in choose(CARDS, sys.argv[1:]).values())
    print_table("The largest model that fits, by the planner.", rows)
