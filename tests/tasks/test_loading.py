"""`get_hf_objects` reads all of a model from one place, and its weights as they are stored."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from huggingface_hub.errors import GatedRepoError
from oracle import assert_same, weights
from texts import word_tokenizer
from zoo import tiny

from blurr_mp import compat
from blurr_mp.all import get_hf_objects, plan_training
from blurr_mp.cli.main import main


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    word_tokenizer().save_pretrained(folder)
    return str(folder)


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("load", [get_hf_objects, compat.get_hf_objects])
def test_a_revision_serves_for_the_config_and_the_tokenizer(load):
    commit = "1" * 40
    save(tiny("gpt2", num_hidden_layers=1), f"cache/models--someone--model/snapshots/{commit}")
    options = {"revision": commit, "cache_dir": "cache", "local_files_only": True}
    _, config, tokenizer, _ = load("someone/model", hf.AutoModelForCausalLM, model_kwargs=options)
    assert config.n_layer == 1 and tokenizer("w5").input_ids == [5]


def test_rights_reach_the_config_and_the_tokenizer(monkeypatch):
    folder, seen = save(tiny("gpt2"), "model"), {}

    def watch(auto):
        load = auto.from_pretrained
        monkeypatch.setattr(auto, "from_pretrained", lambda name, **given: load(name, **seen.setdefault(auto, given)))

    watch(hf.AutoConfig)
    watch(hf.AutoTokenizer)
    rights = {"token": "made-up", "trust_remote_code": True}
    get_hf_objects(folder, hf.GPT2LMHeadModel, tokenizer_kwargs={"token": False}, model_kwargs=rights)
    assert seen == {hf.AutoConfig: rights, hf.AutoTokenizer: rights | {"token": False}}


def test_a_subfolder_with_or_without_the_other_files():
    model = tiny("gpt2")
    save(model, "repo/all")
    options = {"model_kwargs": {"subfolder": "all"}}
    assert get_hf_objects("repo", hf.AutoModelForCausalLM, **options)[2]("w5").input_ids == [5]
    for name in ("config", "tokenizer", "tokenizer_config"):
        shutil.move(f"repo/all/{name}.json", "repo")
    *_, tokenizer, loaded = get_hf_objects("repo", hf.AutoModelForCausalLM, **options)
    assert tokenizer("w5").input_ids == [5]
    assert_same(weights(loaded), weights(model), 0, 0)


def test_a_gated_model_is_not_called_missing(monkeypatch, capsys):
    def refuse(name, **options):
        raise OSError("You are trying to access a gated repo.") from GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(hf.AutoConfig, "from_pretrained", refuse)
    with pytest.raises(ValueError, match=r"Cannot load the model 'someone/model': it is gated.*HF_TOKEN"):
        plan_training("someone/model", "2x8GiB", batch_size=2, seq_len=8)
    assert main(["train", "--model", "someone/model"]) == 1
    assert "it is gated" in capsys.readouterr().err


@pytest.mark.parametrize("stored", ["fp32", "fp32 in shards", "fp32 in a pickle", "fp16", "mixed"])
def test_weights_are_not_rounded_to_the_configs_type(stored):
    model = tiny("llama", num_hidden_layers=2)
    if stored == "fp16":
        model.half()
    if stored == "mixed":
        model.lm_head.bfloat16()
        model.model.embed_tokens.bfloat16()
    save(model, "model", max_shard_size="20KB" if "shards" in stored else "1GB")
    if "pickle" in stored:
        Path("model/model.safetensors").unlink()
        torch.save(model.state_dict(), "model/pytorch_model.bin")
    edit_config("model", dtype="bfloat16")
    *_, loaded = get_hf_objects("model", hf.AutoModelForCausalLM, model_kwargs={"device_map": "auto"})
    assert_same(weights(loaded), weights(model.float()), 0, 0)


@pytest.mark.parametrize("family", ["gemma2", "llama", "gptj"])
def test_a_device_map_does_not_change_the_logits(family):
    folder, ids = save(tiny(family, num_hidden_layers=2).bfloat16(), "model"), torch.arange(4, 40)[None]
    whole = get_hf_objects(folder, hf.AutoModelForCausalLM)[3]
    split = get_hf_objects(folder, hf.AutoModelForCausalLM, model_kwargs={"device_map": ["cpu"]})[3]
    assert_same(split(ids).logits.cpu(), whole(ids).logits, 0, 0)


def test_a_tokenizer_without_padding_gets_the_models():
    tokenizer = word_tokenizer()
    tokenizer.pad_token = None
    tiny("gpt2", labels=2, pad_token_id=1).save_pretrained("model")
    tokenizer.save_pretrained("model")
    _, config, tokenizer, _ = get_hf_objects("model", hf.AutoModelForSequenceClassification)
    assert tokenizer.pad_token_id == config.pad_token_id == 1
