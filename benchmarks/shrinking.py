"""A tiny model of any family, made by lowering the sizes in its default configuration."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, models
from transformers.models.auto import modeling_auto

VOCAB, PAD = 131, 1
DEPTH = 4
MOST_PARAMETERS = 8_000_000
Batch = tuple[dict[str, torch.Tensor], torch.Tensor]

KINDS = {
    "causal": (hf.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "seq2seq": (hf.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
}


def _each(names: str, value: object) -> dict[str, object]:
    return dict.fromkeys(names.split(), value)


DEPTHS = (
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_encoder_layers num_decoder_layers "
    "num_blocks depth"
)
SIZES = {
    **_each(DEPTHS, DEPTH),
    **_each("vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size", VOCAB),
    **_each("hidden_size n_embd d_model emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim", 32),
    **_each("attention_hidden_size input_embedding_size output_embedding_size lru_width out_hidden_size", 32),
    **_each("num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads", 4),
    **_each("num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads index_n_heads", 4),
    **_each("num_key_value_heads num_kv_heads swa_num_key_value_heads num_global_key_value_heads", 2),
    **_each("head_dim d_kv d_head dim_head kv_channels attention_head_size v_head_dim swa_head_dim", 8),
    **_each("global_head_dim qk_nope_head_dim qk_rope_head_dim hidden_size_per_layer_input laurel_rank", 8),
    **_each("intermediate_size n_inner d_ff dff dim_ff d_inner ffn_dim ffn_hidden_size feed_forward_size", 48),
    **_each("encoder_ffn_dim decoder_ffn_dim dense_intermediate_size intermediate_size_mlp", 48),
    **_each("moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size", 16),
    **_each("expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank", 16),
    **_each("num_experts num_local_experts n_routed_experts moe_num_experts", 4),
    **_each("num_experts_per_tok moe_k moe_topk moe_top_k top_k_experts zero_expert_num num_kv_shared_layers", 2),
    **_each("n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers o_groups", 1),
    **_each("max_position_embeddings n_positions max_seq_len context_length max_target_positions", 64),
    **_each("sliding_window sliding_window_size attention_window_size attention_chunk_size window_size", 8),
    **_each("state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size index_topk", 8),
    **_each("linear_key_head_dim linear_value_head_dim linear_head_dim", 8),
    **_each("linear_num_key_heads linear_num_value_heads linear_num_heads", 4),
    **_each("mamba_n_heads mamba_num_heads n_mamba_heads", 8),
    **_each("mamba_d_head mamba_head_dim", 8),
    "mamba_d_ssm": 64,
    "index_head_dim": 16,
    "rotary_dim": 4,
    "pad_token_id": PAD,
    "pad_index": PAD,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
# Tried in turn, for a family that has such a setting and does not run with the sizes above.
VARIANTS: list[dict[str, Any]] = [
    {},
    {"num_key_value_heads": 4},
    {"num_heads": 8},
    {"head_dim": 16, "swa_head_dim": 16, "v_head_dim": 16},
    {"hidden_size": 64, "embedding_dim": 64, "head_dim": 16},
    {"num_kv_shared_layers": 0},
]
# What a family's defaults leave out, or derive from one another.
BY_FAMILY: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "doge": {"is_moe": True, "num_experts": 16},
    "blt": {"encoder_hash_byte_group_vocab": 50},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "led": {"attention_window": 4, "max_encoder_position_embeddings": 64, "max_decoder_position_embeddings": 64},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2, "moe_token_dropout": 0.0},
    "reformer": {"attn_layers": ["local"] * DEPTH, "axial_pos_embds": False},
    "switch_transformers": {"num_sparse_encoder_layers": 2, "num_sparse_decoder_layers": 2},
    "zaya": {"num_experts_per_tok": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "n_mamba_heads": 2, "attention_hidden_size": 64},
}


def families() -> dict[str, tuple[str, str]]:
    """Each model class that transformers lists, by name, with its kind and its model type."""
    listed = ((kind, *item) for kind, (_, names) in KINDS.items() for item in names.items())
    return dict(sorted({name: (kind, model_type) for kind, model_type, name in listed}.items()))


def _per_layer(values: list[Any]) -> list[Any]:
    """A pattern for four layers that has the first two kinds of layer in it."""
    kinds = [value for index, value in enumerate(values) if value not in values[:index]]
    return (kinds[:2] * DEPTH)[:DEPTH]


def _lowered(config: Any, sizes: dict[str, Any]) -> dict[str, Any]:
    defaults, changes = config.to_dict(), {}
    depths = {defaults.get(name) for name in DEPTHS.split()}
    for name, value in defaults.items():
        if isinstance(inner := vars(config).get(name), hf.PreTrainedConfig):
            roles = {role: True for role in ("is_decoder", "add_cross_attention") if value.get(role)}
            changes[name] = {"model_type": inner.model_type} | roles | _lowered(inner, sizes)
        elif (name in sizes and isinstance(value, int) and not isinstance(value, bool) and value > 0) or (
            name in ("pad_token_id", "head_dim", "num_key_value_heads") and name in sizes and value is None
        ):
            changes[name] = sizes[name]
        elif isinstance(value, list) and len(value) in depths:
            changes[name] = [sizes[name]] * DEPTH if name in sizes else _per_layer(value)
        elif isinstance(value, float) and ("drop" in name or "jitter" in name):
            changes[name] = 0.0
    if defaults.get("per_layer_config"):
        changes["per_layer_config"] = None
    if "num_kv_shared_layers" in defaults:
        changes["num_kv_shared_layers"] = sizes["num_kv_shared_layers"]
    return changes


def _configs(kind: str, model_type: str) -> Iterator[dict[str, Any]]:
    default = hf.AutoConfig.for_model(model_type)
    fixed = dict(BY_FAMILY.get(model_type, {}))
    if kind == "seq2seq":
        fixed["decoder_start_token_id"] = 2
    elif hasattr(default, "is_decoder"):
        fixed["is_decoder"] = True
    for variant in VARIANTS:
        changes = _lowered(default, SIZES | variant) | fixed
        yield changes
        yield {name: value for name, value in changes.items() if name != "head_dim"}


def blank_tokenizer() -> Any:
    """For loaders of rows that are already tokenized."""
    vocabulary = {str(number): number for number in range(VOCAB)}
    return hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "1")), pad_token=str(PAD))


def batch(model: Any, lengths: tuple[int, ...], left: bool = False) -> Batch:
    """Rows of unequal length, padded on one side, and their labels."""
    generator = torch.Generator().manual_seed(len(lengths))

    def rows(of_lengths: list[int], pads_left: bool) -> tuple[torch.Tensor, torch.Tensor]:
        mask = torch.arange(max(of_lengths)) < torch.tensor(of_lengths)[:, None]
        mask = mask.flip(1) if pads_left else mask
        return torch.randint(3, VOCAB - 1, mask.shape, generator=generator).masked_fill(~mask, PAD), mask

    ids, mask = rows(list(lengths), left)
    labels, labelled = ids, mask
    if model.config.is_encoder_decoder:
        labels, labelled = rows([3 + length * 5 % 11 for length in lengths], pads_left=False)
    elif left:  # The first token would be predicted from padding.
        labelled = mask & (mask.cumsum(1) > 1)
    return {"input_ids": ids, "attention_mask": mask.long()}, labels.masked_fill(~labelled, -100)


def plain_loss(model: Any, inputs: dict[str, torch.Tensor], labels: torch.Tensor) -> torch.Tensor:
    """transformers' own loss where that has an auxiliary term, and otherwise cross entropy on the logits."""
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        return model(**inputs, labels=labels, use_cache=False).loss
    if model.config.is_encoder_decoder:
        logits = model(**inputs, labels=labels, use_cache=False).logits
    else:
        logits, labels = model(**inputs, use_cache=False).logits[:, :-1], labels[:, 1:]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def _built(kind: str, model_type: str, changes: dict[str, Any]) -> Any:
    auto, config = KINDS[kind][0], hf.AutoConfig.for_model(model_type, **changes)
    with torch.device("meta"):
        count = sum(param.numel() for param in auto.from_config(config).parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"{count:,} parameters are left")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).train()
    with torch.no_grad():  # A gate that starts at zero would hide a fault behind it.
        for param in model.parameters():
            param.add_(0.02 * torch.randn_like(param))
    loss = plain_loss(copy.deepcopy(model), *batch(model, (9, 4)))
    loss.backward()
    if not loss.isfinite():
        raise ValueError("the loss is not finite")
    return model


def _with_router_loss(changes: dict[str, Any], default: Any) -> dict[str, Any] | None:
    text = default.get_text_config()
    if not any(hasattr(text, name) for name in ("router_aux_loss_coef", "aux_loss_coef")):
        return None
    settings = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "aux_loss_coef": 0.5}
    return changes | settings if text is default else changes | {"text_config": changes["text_config"] | settings}


def shrunk(kind: str, model_type: str) -> Any:
    """A model that plain PyTorch can train, with its routers' loss on if it has one. Raises the first error if none."""
    errors, default = [], hf.AutoConfig.for_model(model_type)
    for changes in _configs(kind, model_type):
        for attempt in filter(None, [_with_router_loss(changes, default), changes]):
            try:
                return _built(kind, model_type, attempt)
            except Exception as error:
                errors.append(error)
    raise errors[0]
