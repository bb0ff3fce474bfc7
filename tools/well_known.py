"""The configs of well-known models, and batches for them."""

import torch
import transformers as hf


def _llama(blocks: int, width: int, inner: int, heads: int) -> hf.LlamaConfig:
    return hf.LlamaConfig(
        num_hidden_layers=blocks,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=8,
        vocab_size=128_256,
        max_position_embeddings=131_072,
    )


CONFIGS = {
    "bert_large": lambda: hf.BertConfig(
        num_hidden_layers=24, hidden_size=1024, num_attention_heads=16, intermediate_size=4096
    ),
    "gpt2_medium": lambda: hf.GPT2Config(n_layer=24, n_embd=1024, n_head=16),
    "gpt2_xl": lambda: hf.GPT2Config(n_layer=48, n_embd=1600, n_head=25),
    "t5_3b": lambda: hf.T5Config(
        num_layers=24, d_model=1024, d_kv=128, d_ff=16_384, num_heads=32, decoder_start_token_id=0
    ),
    "llama_8b": lambda: _llama(32, 4096, 14_336, 32),
    "neox_13b": lambda: hf.GPTNeoXConfig(
        num_hidden_layers=40, hidden_size=5120, num_attention_heads=40, intermediate_size=20_480, vocab_size=51_200
    ),
    "neox_20b": hf.GPTNeoXConfig,
    "llama_70b": lambda: _llama(80, 8192, 28_672, 64),
    "qwen3_30b_a3b": lambda: hf.Qwen3MoeConfig(
        num_hidden_layers=48,
        hidden_size=2048,
        head_dim=128,
        num_attention_heads=32,
        num_key_value_heads=4,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        max_position_embeddings=40_960,
    ),
    "mixtral_8x7b": hf.MixtralConfig,
    # Its first block is dense, and the others have two shared experts beside the routed ones.
    "deepseek_v2_lite": lambda: hf.DeepseekV2Config(
        num_hidden_layers=27,
        hidden_size=2048,
        intermediate_size=10_944,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=None,
        first_k_dense_replace=1,
        n_routed_experts=64,
        n_shared_experts=2,
        num_experts_per_tok=6,
        moe_intermediate_size=1408,
        vocab_size=102_400,
        max_position_embeddings=163_840,
    ),
}
TITLES = {
    "bert_large": "BERT large",
    "gpt2_medium": "GPT-2 medium",
    "gpt2_xl": "GPT-2 XL",
    "t5_3b": "T5 3B",
    "llama_8b": "Llama 8B",
    "neox_13b": "GPT-NeoX 13B",
    "neox_20b": "GPT-NeoX 20B",
    "llama_70b": "Llama 70B",
    "qwen3_30b_a3b": "Qwen3-30B-A3B",
    "mixtral_8x7b": "Mixtral 8x7B",
    "deepseek_v2_lite": "DeepSeek-V2-Lite",
}


def auto_class(config: hf.PretrainedConfig) -> type:
    return hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM


def batch(model: hf.PreTrainedModel, lengths: list[int]) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """A row of random tokens for each length, padded on the right. Labels are unshifted, as transformers expects."""
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(2, model.config.vocab_size, mask.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids * mask, "attention_mask": mask.long()}, ids.masked_fill(~mask, -100)
