"""Exact scale models of large training jobs, for the virtual devices in `vgpu/`.

Dividing width, vocabulary and sequence length by k divides every tensor's bytes by k**2 and every
matrix product's FLOPs by k**3. With device memory and speeds divided alike, the small job has the
proportions of the large one: the same share for embeddings, logits, activations and transfers.
"""

from dataclasses import dataclass

import torch
import transformers
import vgpu


@dataclass(frozen=True)
class ScaleModel:
    config: transformers.PretrainedConfig
    seq_len: int
    k: int

    @property
    def hardware(self) -> vgpu.Hardware:
        full, k = vgpu.Hardware(), self.k
        return vgpu.Hardware(
            full.fp32_flops / k**3, full.half_flops / k**3, full.memory_bandwidth / k**2, full.link_bandwidth / k**2
        )

    def scaled_bytes(self, full_size_gib: float) -> int:
        return int(full_size_gib * 2**30 / self.k**2)

    def full_size_gib(self, scaled_bytes: int) -> float:
        return scaled_bytes * self.k**2 / 2**30

    def build(self) -> transformers.PreTrainedModel:
        torch.manual_seed(0)
        seq2seq = self.config.is_encoder_decoder
        auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
        return auto.from_config(self.config).train()

    def batch(self, rows: int, seed: int = 0) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        """Full-length rows of random tokens; labels are unshifted, as transformers expects."""
        generator = torch.Generator().manual_seed(seed)
        ids = torch.randint(2, self.config.vocab_size, (rows, self.seq_len), generator=generator)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, ids.clone()


def gpt2_medium() -> ScaleModel:
    """24 blocks, width 1,024, vocabulary 50,257, 1,024 tokens, tied head; at 1/8."""
    config = transformers.GPT2Config(
        n_layer=24, n_embd=128, n_head=16, vocab_size=6283, n_positions=128, bos_token_id=1, eos_token_id=1
    )
    return ScaleModel(config, seq_len=128, k=8)


def t5_large() -> ScaleModel:
    """24 + 24 blocks, width 1,024, vocabulary 32,128, 512 tokens on each side; at 1/8."""
    config = transformers.T5Config(
        num_layers=24, d_model=128, d_kv=8, d_ff=512, num_heads=16, vocab_size=4016, decoder_start_token_id=0
    )
    return ScaleModel(config, seq_len=64, k=8)


def neox_13b() -> ScaleModel:
    """40 blocks, width 5,120, vocabulary 51,200, 2,048 tokens, untied head; at 1/16."""
    config = transformers.GPTNeoXConfig(
        num_hidden_layers=40,
        hidden_size=320,
        num_attention_heads=40,
        intermediate_size=1280,
        vocab_size=3200,
        max_position_embeddings=128,
        tie_word_embeddings=False,
    )
    return ScaleModel(config, seq_len=128, k=16)
