"""Tiny models of many families, and batches with rows of unequal length."""

import torch
import transformers as hf

VOCAB, PAD = 97, 0
_TOKENS = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": 2}
_PLAIN = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "max_position_embeddings": 64}
_LLAMA = _PLAIN | {"intermediate_size": 48, "num_key_value_heads": 2}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": PAD}
_BART = {"d_model": 32, "max_position_embeddings": 64, "decoder_start_token_id": 1} | {
    f"{stack}_{key}": value
    for stack in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
FAMILIES = {
    "gpt2": _PLAIN,
    "llama": _LLAMA,
    "gpt_neox": _PLAIN | {"intermediate_size": 48},
    "t5": _T5,
    "mistral": _LLAMA | {"sliding_window": 6},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 8},
    "gemma2": _LLAMA | {"head_dim": 8, "sliding_window": 6, "final_logit_softcapping": 0.5},
    "cohere": _LLAMA,
    "phi": _PLAIN | {"intermediate_size": 48},
    "phi3": _LLAMA,
    "mixtral": _LLAMA | {"num_local_experts": 4, "experts_implementation": "eager"},
    "opt": _PLAIN | {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "bloom": _PLAIN,
    "falcon": _PLAIN,
    "gptj": _PLAIN | {"rotary_dim": 4},
    "bart": _BART,
    "mt5": _T5,
    "bert": _PLAIN | {"intermediate_size": 48},
    "roberta": _PLAIN | {"intermediate_size": 48},
    "distilbert": _PLAIN | {"hidden_dim": 48},
}
ENCODERS = ("bert", "roberta", "distilbert")


def tiny_config(family, dropout=0.0, **changes):
    config = hf.AutoConfig.for_model(family, **(_TOKENS | FAMILIES[family] | changes))
    for key, value in config.to_dict().items():
        if ("dropout" in key or key.endswith("pdrop")) and isinstance(value, float):
            setattr(config, key, dropout)
    return config


def tiny(family, labels=None, seed=0, **changes):
    """A language model, or a classifier with `labels` outputs. Dropout is off unless given."""
    config = tiny_config(family, **changes, **({"num_labels": labels} if labels else {}))
    if labels:
        auto = hf.AutoModelForSequenceClassification
    elif config.is_encoder_decoder:
        auto = hf.AutoModelForSeq2SeqLM
    else:
        auto = hf.AutoModelForMaskedLM if family in ENCODERS else hf.AutoModelForCausalLM
    torch.manual_seed(seed)
    return auto.from_config(config)


def with_router_loss():
    """A mixture of experts whose routers' loss is on, and large enough to show in every gradient."""
    return tiny("mixtral", output_router_logits=True, router_aux_loss_coef=0.5, initializer_range=0.1)


def _rows(lengths, generator, vocab, left=False):
    ids = torch.randint(3, vocab, (len(lengths), max(lengths)), generator=generator)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if left else mask
    return ids.masked_fill(~mask, PAD), mask.long()


def batch(model, lengths=(9, 4, 12, 7, 3, 10), seed=0, left=False, no_target=()):
    """One batch for `model`'s task. The rows listed in `no_target` have every label ignored."""
    generator = torch.Generator().manual_seed(seed)
    config = model.config
    ids, mask = _rows(lengths, generator, config.vocab_size, left)
    if "Classification" in type(getattr(model, "get_base_model", lambda: model)()).__name__:
        targets = torch.randint(config.num_labels, (len(lengths),), generator=generator)
    elif config.is_encoder_decoder:
        targets, kept = _rows([2 + length * 5 % 7 for length in lengths], generator, config.vocab_size)
        targets = targets.masked_fill(kept == 0, -100)
    else:
        targets = ids.masked_fill(mask == 0, -100)
    targets[list(no_target)] = -100
    return {"input_ids": ids, "attention_mask": mask}, targets


def batches(model, **kwargs):
    """Three batches: one with a row that has no target, a longer one, and a short last one."""
    return [
        batch(model, seed=1, no_target=[1], **kwargs),
        batch(model, (14, 5, 5, 8, 2, 11), seed=2, **kwargs),
        batch(model, (6,), seed=3, **kwargs),
    ]
