# A 13B model, written as GPT-NeoX's users write it.
{
  "pipe-parallel-size": 1,
  "model-parallel-size": 8,

  # model settings
  "num-layers": 40,
  "hidden-size": 5120,
  "num-attention-heads": 40,
  "seq-length": 2048,
  "max-position-embeddings": 2048,
  "pos-emb": "rotary",
  "no-weight-tying": true,

  "optimizer": {
    "type": "Adam",
    "params": {"lr": 0.0001, "betas": [0.9, 0.999], "eps": 1.0e-8,},
  },
  "train_micro_batch_size_per_gpu": 1,  # Even this ran out of memory.
}
