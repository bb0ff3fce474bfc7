"""Reading devices and configs, and refusing bad ones."""

import json
from pathlib import Path

import pytest
import transformers as hf
from zoo import tiny, tiny_config

from blurr_mp.all import plan_training
from blurr_mp.planning.capacities import parse_capacities
from blurr_mp.planning.sources import model_source

NEOX = Path(__file__).with_name("neox_13b.yml").read_text()
PLAIN = "num_layers: 2\nhidden_size: 32\nnum_attention_heads: 4\nseq_length: 16\n"


def saved(text, name="model.yml", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


@pytest.mark.parametrize(
    ("devices", "expected"),
    [("2x40GiB", [40 * 2**30] * 2), ("1.5 gib + 2 x 8GB", [3 * 2**29, 8 * 10**9, 8 * 10**9]), ([5, 2e3], [5, 2000])],
)
def test_devices(devices, expected):
    assert parse_capacities(devices) == expected


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (NEOX, "utf-8"),
        (NEOX.replace("\n", "\r\n"), "utf-8-sig"),
        (NEOX.replace("  ", "\t"), "utf-16"),
        (NEOX.replace(": ", ":\u00a0"), "utf-8"),
    ],
    ids=["plain", "windows", "tabs", "pasted"],
)
def test_a_neox_file(text, encoding):
    core, notes, length = model_source(saved(text, encoding=encoding))
    config = core.config
    assert (config.num_hidden_layers, config.hidden_size, config.num_attention_heads, length) == (40, 5120, 40, 2048)
    assert not config.tie_word_embeddings and core.device.type == "meta"
    assert "50,432 was assumed" in notes[-1]


def test_the_plan_states_an_assumed_vocabulary_only():
    assert "was assumed" in str(plan_training(saved(PLAIN), "1GiB", batch_size=1))
    assert "was assumed" not in str(plan_training(saved(PLAIN + "vocab-size: 100"), "1GiB", batch_size=1))


def test_a_model_its_config_and_its_folder_get_one_plan():
    model = tiny("llama")
    model.config.save_pretrained("folder")
    sources = model, model.config, "folder", "folder/config.json"
    assert len({str(plan_training(source, "2x1GiB", batch_size=2, seq_len=8)) for source in sources}) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"devices": "8x40GiG"}, "Unknown unit 'GiG'"),
        ({"devices": "8x40"}, "Unknown unit ''"),
        ({"devices": "0x40GiB"}, "Got 0 devices"),
        ({"devices": "99999999999x1GiB"}, "Got 99999999999 devices"),
        ({"devices": "2x0GiB"}, "2x0GiB"),
        ({"devices": []}, r"devices=\[\]"),
        ({"devices": [float("nan")]}, "nan"),
        ({"devices": 8}, "devices=8"),
        ({"devices": "5x1GiB"}, "5 devices for 4 blocks"),
        ({"devices": "8x1GiB", "pp": 8}, "8 stages for 4 blocks"),
        ({"devices": "3x1GiB", "tp": 3}, r"tp=3.*\[1, 2, 4\]"),
        ({"dp": 4}, "needs 4 devices, and there are 2"),
        ({"nodes": 0}, "nodes=0"),
        ({"seq_len": 65}, "65 tokens.* 64 positions"),
        ({"seq_len": 0}, "seq_len=0"),
        ({"seq_len": None}, "Give seq_len"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"batch_size": 10**12}, "batch_size=1000000000000"),
        ({"precision": "int8"}, "precision='int8'"),
        ({"optimizer": "lion"}, "optimizer='lion'"),
        ({"headroom": 8}, "headroom=8"),
        ({"tokens": -1}, "tokens=-1"),
        ({"micro_batch": 2}, "Unknown option 'micro_batch'"),
        ({"model": 7}, "int as the model"),
        ({"model": "absent.yml"}, "no file absent.yml"),
        ({"model": tiny_config("gpt2", num_hidden_layers=10**9)}, "num_hidden_layers=1000000000"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        plan_training(**{"model": tiny_config("gpt2"), "devices": "2x1GiB", "batch_size": 2, "seq_len": 8} | changes)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yml", "num-layers: 2", "lacks hidden-size, num-attention-heads"),
        ("a.yml", PLAIN.replace(": 2", ": 1000000"), "1000000"),
        ("a.yml", PLAIN.replace(": 2", ": two"), "num-layers: 'two'"),
        ("a.yml", PLAIN.replace(": 4", ": 5"), "32 does not divide into 5 heads"),
        ("a.yml", PLAIN + "no-weight-tying: 'true'", "no-weight-tying: 'true'"),
        ("a.yml", "", "no keys and values"),
        ("a.yml", NEOX[:200], "Cannot read a.yml"),
        ("a.json", json.dumps({"n_layer": 2}), "lacks model_type"),
        ("a.json", json.dumps({"model_type": "llama"}), "lacks num_hidden_layers, hidden_size"),
        ("a.json", json.dumps({"model_type": "gpt2", "n_layer": 2, "n_embd": 12 * 10**9}), "12000000000"),
    ],
    ids=range(10),
)
def test_a_bad_config_is_refused(name, text, message):
    with pytest.raises(ValueError, match=message):
        plan_training(saved(text, name), "1GiB", batch_size=1, seq_len=8)


@pytest.mark.parametrize("trains", [False, True])
def test_a_model_that_was_loaded_with_kernels_from_the_hub_is_planned(tmp_path, monkeypatch, trains):
    """`from_pretrained` turns them on by default. The tests turn them off, as they know no virtual device."""
    pytest.importorskip("kernels")
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    tiny("gpt2", num_hidden_layers=3 + trains, n_inner=24).save_pretrained(tmp_path)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path).train(trains)
    assert plan_training(model, "2x1GiB", batch_size=2, seq_len=8).fits
    assert model.use_kernels
