"""Tiny mixtures of experts under LoRA."""

import peft
import torch
import transformers as hf
from zoo import PAD, VOCAB

_COMMON = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": 2} | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
}
_FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16},
    "deepseek_v2": {  # With shared experts, after a dense first block
        "n_routed_experts": 4,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": None,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8, "sliding_window": 6},  # Its experts are stored transposed.
}
ROUTERS_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "initializer_range": 0.1}
TARGETS = {
    "attention": {"target_modules": ["q_proj", "o_proj"]},
    "all-linear": {"target_modules": "all-linear"},  # For these families, peft adapts the routers and the experts too.
    "experts": {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
}


def mixture(family, **changes):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **_COMMON | _FAMILIES[family] | changes)
    return hf.AutoModelForCausalLM.from_config(config)


def adapted(model, targets, rank=2):
    """Its adapters are random, so that both factors of each have a gradient."""
    config = peft.LoraConfig(r=rank, lora_alpha=1, init_lora_weights=False, **TARGETS[targets])
    return peft.get_peft_model(model, config)
