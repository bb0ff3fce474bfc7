"""A save touches only its own files, opens as what was trained, and is refused early if it cannot work."""

import copy
import errno
import io
import os
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from fastai.callback.core import Callback
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from fastai.learner import load_learner
from fastai.losses import BCEWithLogitsLossFlat
from fastai.optimizer import Adam, OptimWrapper, ranger
from hardware import vgpu
from oracle import assert_same, learner, plain_logits, plain_loss, weights
from texts import text_learner, word_tokenizer
from torch import nn
from zoo import batches, tiny

from blurr_mp.all import FusedAdamW, deparallelize

pytestmark = pytest.mark.filterwarnings("ignore:load_learner", "ignore:fan_in_fan_out")


@pytest.fixture(autouse=True)
def peft_loads_on_the_cpu(monkeypatch):
    monkeypatch.setattr("peft.peft_model.infer_device", lambda: "cpu")  # safetensors knows no virtual devices.


def small(labels=None, **changes):
    return tiny("llama", labels, num_hidden_layers=2, **changes)


def small_learner(model=None, **kwargs):
    model = model or small()
    return learner(model, batches(model)[:1], **kwargs)


def with_lora(base, **options):
    return peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False, **options))


def saved_base(folder="base"):
    small().save_pretrained(folder)
    return hf.AutoModelForCausalLM.from_pretrained(Path(folder).resolve())


def logits(model):
    with torch.no_grad():
        return plain_logits(deparallelize(model).eval(), *batches(model)[0])


def contents(folder="."):
    return {
        file.relative_to(folder).as_posix(): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()
    }


def leave_on_disk(monkeypatch, n_bytes):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**40, free=n_bytes))


# Whose files are whose


@pytest.mark.parametrize("adapted", [False, True])
def test_the_users_files_stay(adapted):
    names = ["model_best.safetensors", "model.safetensors.bak", "model.fp16.safetensors", "README.md", "logs/a.txt"]
    Path("out/logs").mkdir(parents=True)
    for name in names:
        Path("out", name).write_text(name)
    small_learner(with_lora(small()) if adapted else small()).save_pretrained("out")
    assert {name: name.encode() for name in names}.items() <= contents("out").items()


def test_earlier_shards_go():
    small(seed=1).save_pretrained("out", max_shard_size="20KB")
    small_learner(model := small()).save_pretrained("out")
    assert contents("out").keys() == {"config.json", "generation_config.json", "model.safetensors"}
    assert_same(weights(type(model).from_pretrained("out")), weights(model), 0, 0)


@pytest.mark.parametrize("order", ["adapter, then model", "model, then adapter"])
def test_a_save_of_the_other_kind_is_set_aside(order):
    models = [with_lora(saved_base()), small(seed=1)]
    earlier, later = models if order.startswith("adapter") else models[::-1]
    small_learner(earlier).save_pretrained("out")
    before = contents("out")
    with pytest.warns(UserWarning, match="replaced-1"):
        small_learner(later).save_pretrained("out")
    assert_same(logits(hf.AutoModelForCausalLM.from_pretrained("out")), logits(later))
    assert contents("out/replaced-1") == {name: data for name, data in before.items() if name != "README.md"}


def test_an_adapter_joins_its_own_base():
    model, before = with_lora(saved_base()), contents("base")
    small_learner(model).save_pretrained("base")
    assert before.items() <= contents("base").items()
    assert_same(logits(hf.AutoModelForCausalLM.from_pretrained("base")), logits(model))


def test_another_tokenizers_files_and_a_config_that_is_no_models_are_set_aside():
    theirs = {"chat_template.jinja": "{{ 1 }}", "added_tokens.json": '{"odd": 200}', "config.json": '{"lr": 1}'}
    Path("out").mkdir()
    for name, text in theirs.items():
        Path("out", name).write_text(text)
    with pytest.warns(UserWarning, match="chat_template.jinja"):
        text_learner("causal_lm").save_pretrained("out")
    tokenizer = hf.AutoTokenizer.from_pretrained("out")
    assert (tokenizer.chat_template, len(tokenizer)) == (None, len(word_tokenizer()))
    assert contents("out/replaced-1") == {name: text.encode() for name, text in theirs.items()}


@pytest.mark.parametrize(("method", "target"), [("save_pretrained", "disk"), ("export", "disk/export.pkl")])
def test_saving_into_a_mount_point(method, target, monkeypatch):
    def on_disk(path):
        return Path(path).resolve().is_relative_to(Path("disk").resolve())

    def within_disk(call, n_paths):
        def guarded(*args, **kwargs):
            if not all(map(on_disk, args[:n_paths])):
                raise OSError(errno.EROFS, "Read-only file system")
            return call(*args, **kwargs)

        return guarded

    Path("disk").mkdir()
    learn = small_learner()
    learn.logger = print
    for name, n_paths in (("mkdir", 1), ("rename", 2), ("replace", 2)):
        monkeypatch.setattr(os, name, within_disk(getattr(os, name), n_paths))
    getattr(learn, method)(target)
    assert contents("disk").keys() & {"model.safetensors", "export.pkl"}


def test_a_file_that_is_mounted_is_written_in_place(monkeypatch):
    def busy(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    small_learner(small(seed=1)).save("mounted")
    monkeypatch.setattr(os, "replace", busy)
    file = small_learner(model := small()).save("mounted")
    assert_same(torch.load(file, map_location="cpu")["model"], weights(model), 0, 0)


def test_a_save_keeps_a_files_permissions_and_replaces_no_pipe():
    learn = small_learner()
    learn.save("private").chmod(0o600)
    assert learn.save("private").stat().st_mode & 0o777 == 0o600
    os.mkfifo("models/pipe.pth")
    with pytest.raises(ValueError, match="not a plain file"):
        learn.save("pipe")


# Adapters


@pytest.mark.parametrize("put_back", [None, "in the wrapper", "in the Learner"])
def test_after_merge_and_unload_the_plain_model_is_saved(put_back):
    learn = small_learner(model := with_lora(small(3), task_type="SEQ_CLS"))
    learn.fit(1)
    expected, merged = logits(copy.deepcopy(model)), model.merge_and_unload()
    if put_back == "in the wrapper":
        learn.model.hf_model = merged
    elif put_back:
        learn.model = merged
    assert contents(learn.save_pretrained("out")).keys() == {"config.json", "model.safetensors"}
    assert_same(logits(type(merged).from_pretrained("out")), expected)
    learn.save("merged")
    assert_same(logits(small_learner(small(3, seed=1)).load("merged", with_opt=False).model.hf_model), expected)


def test_another_model_in_the_learner_is_not_mistaken_for_the_first():
    learn = small_learner()
    learn.model = small(seed=1)
    for save in (learn.save, learn.save_pretrained):
        with pytest.raises(ValueError, match="Make a new Learner"):
            save("out")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"task_type": "SEQ_CLS"}),
        ("bert", {"task_type": "SEQ_CLS", "bias": "all"}),
        ("llama", {"task_type": "SEQ_CLS", "init_lora_weights": "pissa"}),
        ("llama", {}),
    ],
)
def test_a_lora_classifier_opens_with_its_labels(family, options):
    tiny(family, num_hidden_layers=2).save_pretrained("base")
    labels = {"id2label": {0: "pos", 1: "neg", 2: "mid"}, "problem_type": "multi_label_classification"}
    base = hf.AutoModelForSequenceClassification.from_pretrained("base", **labels)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, **options))
    inputs, classes = batches(model)[0]
    learn = learner(model, [(inputs, torch.eye(3)[classes % 3])], loss_func=BCEWithLogitsLossFlat())
    learn.fit(1)
    learn.save_pretrained("out")
    learn.save_pretrained("out")
    by_peft = peft.AutoPeftModelForSequenceClassification.from_pretrained("out")
    by_transformers = hf.AutoModelForSequenceClassification.from_pretrained(Path("out").rename("moved"))
    for opened in (by_peft, by_transformers):
        assert {name: getattr(opened.config, name) for name in labels} == labels
        assert_same(logits(opened), logits(model))
    assert not Path("moved/replaced-1").exists()


def test_a_lora_classifier_is_saved_twice_into_its_bases_folder():
    small().save_pretrained("base")
    before = contents("base")
    model = with_lora(hf.AutoModelForSequenceClassification.from_pretrained("base", num_labels=3), task_type="SEQ_CLS")
    learn = small_learner(model)
    with pytest.warns(UserWarning, match="replaced-1"):
        learn.save_pretrained("base")
    learn.save_pretrained("base")
    assert_same(logits(peft.AutoPeftModelForSequenceClassification.from_pretrained("base")), logits(model))
    assert contents("base/replaced-1") == before


def test_a_base_that_has_the_labels_is_not_copied():
    small(3).save_pretrained("base")
    model = with_lora(hf.AutoModelForSequenceClassification.from_pretrained("base"), task_type="SEQ_CLS")
    assert not (small_learner(model).save_pretrained("out") / "adapter_base").exists()
    assert_same(logits(peft.AutoPeftModelForSequenceClassification.from_pretrained("out")), logits(model))


def test_a_merged_adapter_is_not_applied_twice():
    learn = small_learner(model := with_lora(small(3), task_type="SEQ_CLS"))
    model.merge_adapter()
    with pytest.raises(ValueError, match="unmerge_adapter"):
        learn.save_pretrained("out")
    assert not contents()


def test_base_weights_that_trained_beside_an_adapter_are_saved():
    model = with_lora(saved_base())
    for name, param in model.named_parameters():
        if "norm" in name or "0.self_attn.q_proj.base_layer" in name:
            param.requires_grad_()
    learn = small_learner(model, splitter=lambda model: [p for p in model.parameters() if p.requires_grad])
    learn.fit(1)
    learn.save_pretrained("out")
    for opener in (peft.AutoPeftModelForCausalLM, hf.AutoModelForCausalLM):
        assert_same(logits(opener.from_pretrained("out")), logits(model))


# Configs that transformers trains with, and will not save


def test_settings_without_effect_are_saved_as_they_are():
    learn = small_learner(model := small())
    model.generation_config.temperature, model.generation_config.length_penalty = 0.6, 2.0
    model.config.max_length, model.config.source = 33, Path("rows.csv")
    model.config.id2label, model.config.label2id = {np.int64(0): "a"}, {"a": np.int64(0)}
    opened = type(model).from_pretrained(learn.save_pretrained("out"))
    generation = opened.generation_config
    assert (generation.temperature, generation.length_penalty, generation.max_length) == (0.6, 2.0, 33)
    assert not generation.do_sample and generation.eos_token_id == model.generation_config.eos_token_id
    assert (opened.config.label2id, opened.config.source) == ({"a": 0}, "rows.csv")
    assert (model.config.max_length, model.generation_config.temperature) == (33, 0.6)


def test_settings_that_would_not_load_are_left_out():
    model = small()
    vars(model.generation_config).update(num_return_sequences=3, streamer=object(), max_new_tokens=7)
    with pytest.warns(UserWarning, match="leaves out num_return_sequences, streamer"):
        small_learner(model).save_pretrained("out")
    assert type(model).from_pretrained("out").generation_config.max_new_tokens == 7


# Checksums


def test_no_damaged_block_loads_as_other_weights():
    learn = small_learner(model := small(), opt_func=FusedAdamW)
    learn.fit(1)
    file, expected = learn.save("whole"), weights(model)
    whole = file.read_bytes()
    for start in [*range(0, len(whole) - 4096, len(whole) // 24), len(whole) - 4096]:
        damaged = whole[:start] + bytes(4096) + whole[start + 4096 :]
        file.write_bytes(damaged)
        for source in ("whole", io.BytesIO(damaged)) if damaged != whole else ():
            with pytest.raises(ValueError, match=r"damaged.*Nothing was loaded"):
                learn.load(source)
    assert_same(weights(model), expected, 0, 0)


def with_one_bit_flipped(file, tensor):
    data = bytearray(Path(file).read_bytes())
    data[data.index(tensor.detach().cpu().numpy().tobytes())] ^= 1
    Path(file).write_bytes(data)


@pytest.fixture
def checksums_off():
    torch.serialization.set_crc32_options(False)
    yield
    torch.serialization.set_crc32_options(True)


def test_checksums_are_written_even_where_pytorchs_are_off(checksums_off):
    learn = small_learner(model := small())
    with_one_bit_flipped(learn.save("file"), model.lm_head.weight)
    assert not torch.serialization.get_crc32_options()
    with pytest.raises(ValueError, match="checksums"):
        learn.load("file")


@pytest.mark.parametrize("is_archive", [True, False])
def test_a_checkpoint_without_checksums_opens(is_archive, checksums_off):
    file = small_learner(source := small(seed=1)).save("file")
    torch.save(torch.load(file, map_location="cpu"), file, _use_new_zipfile_serialization=is_archive)
    assert zipfile.is_zipfile(file) == is_archive
    small_learner(model := small()).load("file", with_opt=False)
    assert_same(weights(model), weights(source), 0, 0)


@pytest.mark.parametrize("name", ["lm_head.weight", "model.rotary_emb.inv_freq"])
def test_a_damaged_export_is_refused(name):
    learn = small_learner(model := small())
    learn.logger = print
    learn.export()
    with_one_bit_flipped("export.pkl", dict([*model.named_parameters(), *model.named_buffers()])[name])
    with pytest.raises(ValueError, match="damaged"):
        load_learner("export.pkl")


# SaveModelCallback


def test_skipped_epochs_and_validation_overwrite_nothing():
    learn = small_learner(cbs=[SaveModelCallback(every_epoch=True), EarlyStoppingCallback(patience=9)])
    learn.fit(2)
    before = contents("models")
    learn.fit(3, start_epoch=2)
    assert before.items() <= contents("models").items()
    after = contents("models")
    learn.fit(1, cbs=[], start_epoch=1)
    learn.validate()
    assert contents("models") == after and after.keys() == {"model_0.pth", "model_1.pth", "model_2.pth"}


@pytest.mark.parametrize(("lr", "improves"), [(-0.1, False), (0.1, True)])
def test_a_resumed_fit_keeps_the_earlier_best(lr, improves):
    first = small_learner(model := small())
    first.fit(1, cbs=SaveModelCallback())
    resumed = small_learner(small(seed=1)).load("model", with_opt=False)
    resumed.fit(2, lr, cbs=SaveModelCallback(), start_epoch=1)
    assert torch.equal(resumed.model.hf_model.lm_head.weight.cpu(), model.lm_head.weight.cpu()) != improves


def test_a_best_model_without_a_score_is_replaced_with_a_warning():
    learn = small_learner()
    learn.save("model")
    with pytest.warns(UserWarning, match="does not record its valid_loss"):
        learn.fit(2, cbs=SaveModelCallback(), start_epoch=1)


def test_a_fit_without_a_best_epoch_loads_no_earlier_runs_model():
    small_learner(small(seed=1)).save("model")
    learn = small_learner(model := small())
    with pytest.warns(UserWarning, match="no best model"):
        learn.fit(1, float("nan"), cbs=SaveModelCallback())
    assert model.lm_head.weight.isnan().all()


class NoBatch(Callback):
    def before_batch(self):
        raise AssertionError("The fit began.")


@pytest.mark.parametrize(
    ("options", "copies", "message"),
    [
        ({"fname": "taken/model"}, 9, "Cannot write .* Not a directory"),
        ({"fname": "long" * 99}, 9, "too long"),
        ({"fname": "folder"}, 9, "not a plain file"),
        ({"every_epoch": True}, 0.9, "Make room"),
        ({"every_epoch": True, "with_opt": True}, 2.9, "Make room"),
        ({}, 1.9, "Make room"),
    ],
)
def test_a_save_that_cannot_work_stops_the_fit_at_its_start(options, copies, message, monkeypatch):
    Path("models/folder.pth").mkdir(parents=True)
    Path("models/taken").touch()
    learn = small_learner(model := small(), opt_func=FusedAdamW)
    leave_on_disk(monkeypatch, copies * 4 * model.num_parameters())
    with pytest.raises(ValueError, match=message):
        learn.fit(2, cbs=[SaveModelCallback(**options), NoBatch])
    assert contents().keys() == {"models/taken"}


def test_a_disk_that_may_fill_up_gets_a_warning(monkeypatch):
    learn = small_learner(model := small())
    leave_on_disk(monkeypatch, 1.1 * 4 * model.num_parameters())
    with pytest.warns(UserWarning, match="raise every_epoch"):
        learn.fit(2, cbs=SaveModelCallback(every_epoch=True))


def test_the_best_model_needs_validation_data():
    with pytest.raises(ValueError, match="no validation data"):
        small_learner(valid=[]).fit(1, cbs=[SaveModelCallback, NoBatch])


# Weights that change between fits


def resized(size):
    def change(model):
        torch.manual_seed(0)
        model.resize_token_embeddings(size, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data.copy_(torch.linspace(-1, 1, layer.weight.numel()).view_as(layer.weight).sin())

    return change


def new_head(model):
    torch.manual_seed(0)
    model.lm_head = nn.Linear(*model.lm_head.weight.shape[::-1], bias=False).to(model.lm_head.weight.device)


def new_head_on_the_cpu(model):
    new_head(model)
    model.lm_head.cpu()


def torch_adamw(params, lr):
    return OptimWrapper(params, torch.optim.AdamW, lr=lr, betas=(0.9, 0.99), eps=1e-5)


def plain_steps(model, data, change):
    """Two steps of PyTorch's AdamW with `change` between them. A weight that it changes starts with no state."""
    optimizers = {}
    for step in range(2):
        if step:
            change(model)
        plain_loss(model, *data).backward()
        for param in model.parameters():
            fresh = torch.optim.AdamW([param], 0.01, (0.9, 0.99), eps=1e-5, weight_decay=0)
            optimizers.setdefault((param, param.shape), fresh).step()
        model.zero_grad()
    return weights(model)


@pytest.mark.parametrize(
    ("family", "change", "opt_func", "offload"),
    [
        ("gpt2", resized(500), FusedAdamW, False),
        ("llama", resized(500), FusedAdamW, True),
        ("llama", resized(500), Adam, False),
        ("llama", resized(500), torch_adamw, False),
        ("gpt2", new_head, FusedAdamW, False),
        ("llama", new_head_on_the_cpu, torch_adamw, False),
    ],
)
def test_training_goes_on_after_a_weight_changes(family, change, opt_func, offload):
    model = tiny(family, num_hidden_layers=2)
    expected = plain_steps(copy.deepcopy(model), batches(model)[0], change)
    options = {"device_map": {0: [0], 1: [1]}, "callback": {"offload_optimizer": offload}}
    learn = small_learner(model, opt_func=opt_func, lr=0.01, wd=0, **options)
    learn.fit(1)
    change(model)
    learn.fit(1)
    assert_same(weights(model), expected, atol=3e-4)
    assert {param for group in learn.opt.param_lists for param in group} == set(model.parameters())


@pytest.mark.parametrize("opt_func", [FusedAdamW, ranger])
def test_a_checkpoint_taken_after_a_resize_resumes(opt_func):
    learn = small_learner(model := small(), opt_func=opt_func, lr=0.01)
    learn.fit(1)
    resized(500)(model)
    learn.save("resized")
    resumed = learner(other := small(seed=1, vocab_size=500), learn.dls.train, opt_func=opt_func, lr=0.01)
    resumed.load("resized").fit(1)
    learn.fit(1)
    assert_same(weights(other), weights(model), atol=3e-4)


@pytest.mark.parametrize("values", [torch.ones(9000), torch.ones(3, dtype=torch.float64)])
def test_fused_adamw_alone_follows_a_parameter(values):
    opt = FusedAdamW([param := nn.Parameter(torch.ones(3))], lr=0.1, wd=0)
    param.grad = torch.ones(3)
    opt.step()
    param.grad, param.data = None, values.clone()
    param.grad = values.clone()
    opt.step()
    assert_same(param.detach(), values - 0.1)


# Offloaded state


def host_state(learn):
    return [state[key] for state in learn.opt.state.values() for key in ("exp_avg", "exp_avg_sq")]


@pytest.mark.virtual
@pytest.mark.parametrize("has_room", [True, False])
def test_offloaded_state_is_pinned_where_there_is_room(has_room, monkeypatch):
    if not has_room:
        monkeypatch.setattr("blurr_mp.learner.optimizer.host_room", lambda processes: 1000)
    offloaded, resident = (
        small_learner(opt_func=FusedAdamW, callback={"offload_optimizer": on}) for on in (True, False)
    )
    offloaded.fit(1)
    homes, waits = [tensor.data_ptr() for tensor in host_state(offloaded)], []
    resident.fit(1)
    for learn in (offloaded, resident):
        with vgpu.measure() as run:
            learn.fit(1)
        waits.append(sum(run.host_syncs))
    assert_same(weights(offloaded.model.hf_model), weights(resident.model.hf_model), 0, 0)
    assert {tensor.is_pinned() for tensor in host_state(offloaded)} == {has_room}
    if has_room:
        assert [tensor.data_ptr() for tensor in host_state(offloaded)] == homes
        assert waits[0] <= waits[1] + 2  # One for each device
