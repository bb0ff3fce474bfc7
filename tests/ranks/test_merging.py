"""Adapters are merged under every layout, and training goes on."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from folders import save_tiny
from oracle import assert_same, plain_logits, plain_run
from safetensors.torch import load_file
from spreading import DP, PP, SHARD, TP, assert_weights, layouts, spread
from zoo import batches, tiny

from blurr_mp.cli.main import main

peft = pytest.importorskip("peft")


@pytest.mark.thinned(2)
@pytest.mark.on_ranks
@layouts(DP, SHARD, PP, TP)
def test_the_merged_model_has_the_logits_of_plain_training(layout):
    targets = ["c_attn", "c_proj", "c_fc", "wte"]
    config = peft.LoraConfig(r=2, target_modules=targets, modules_to_save=["ln_f"], init_lora_weights=False)
    model = peft.get_peft_model(tiny("gpt2"), config)
    data = batches(model)[:1]
    _, once = plain_run(model, data)
    _, twice = plain_run(once, data)
    learn = spread(model, data, layout)
    learn.fit(1)
    merged = type(model.get_base_model()).from_pretrained(learn.save_pretrained("merged", merge=True))
    assert_same(plain_logits(merged, *data[0]), plain_logits(once.eval(), *data[0]), atol=2e-5)
    learn.fit(1)
    assert_weights(learn, twice)


@pytest.mark.on_ranks
@layouts(PP)
def test_the_command_line_reads_one_file_on_all_ranks_and_merges(layout):
    rows = [{"text": " ".join("abcdefg"[(row + at) % 7] for at in range(3 + row % 5))} for row in range(10)]
    if dist.get_rank() == 0:
        save_tiny("llama", "base", [row["text"] for row in rows])
        Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dist.barrier()
    line = "train --model base --data rows.jsonl --lora-rank 2 --precision bf16 --lr 0.1 --pp 2 --merge --out out"
    with mock.patch("datasets.config.HF_DATASETS_CACHE", "cache"):
        assert main([*line.split(), "--debug"]) == 0
    base, merged = (load_file(f"{folder}/model.safetensors") for folder in ("base", "out"))
    assert base.keys() == merged.keys() and "pp: 2" in Path("out/train_settings.yaml").read_text()
    assert all(merged[name].equal(base[name].bfloat16()) == ("_proj" not in name) for name in base)
