format: 1
model: distilbert/distilgpt2
data: /data/pairs.csv
task: classification
text_col:
- premise
- hypothesis
label_col: 'no'
max_length: 512
lora_rank: 16
epochs: 1
bs: 8
lr: 0.0003
device_map:
  0:
  - 0
  - 1
  cpu:
  - 2
out: /models/pairs
merge: true
seed: 0
precision: bf16
checkpointing: true
