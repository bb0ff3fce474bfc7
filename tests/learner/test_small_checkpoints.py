"""A checkpoint without its base resumes exactly, loses no weight, and is refused over another base."""

from functools import partial
from unittest import mock

import pytest
import torch
import transformers as hf
from fastai.callback.core import Callback
from fastai.callback.tracker import SaveModelCallback
from fastai.learner import load_learner
from hardware import use_devices
from oracle import assert_same, learner, weights
from zoo import batches, tiny

from blurr_mp.all import FusedAdamW
from blurr_mp.learner import fingerprints

peft = pytest.importorskip("peft")
from bases import adapted, load_base, save_base  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")


@pytest.fixture(autouse=True)
def base(fresh_machine):
    save_base()


def on_cpu(model, **options):
    return learner(model, batches(model)[2:], ["cpu"], **options)


def save_small(learn):
    return torch.load(learn.save("small", with_opt=False, with_base=False))


def assert_restores(learn, fresh):
    save_small(learn)
    on_cpu(fresh).load("small", with_opt=False)
    assert_same(weights(fresh), weights(learn.model.hf_model), rtol=0, atol=0)


def test_it_holds_the_adapters_alone_and_resumes_on_another_map():
    model, options = adapted(load_base()), {"opt_func": FusedAdamW, "lr": 0.01}
    learn = learner(model, batches(model), use_devices(2), **options)
    learn.fit(1)
    content = torch.load(learn.save("small", with_base=False))
    assert content["blurr_mp"] == 2 and all("lora_" in name for name in content["model"])
    whole = torch.load(learn.save("whole"))
    assert whole["blurr_mp"] == 1 and "base" not in whole and "lm_head.weight" in whole["model"]

    resumed = learner(adapted(load_base(), seed=1), batches(model), ["cpu"], **options).load("small")
    learn.fit(1)
    resumed.fit(1)
    assert_same(weights(resumed.model.hf_model), weights(model))


def test_another_base_is_refused_and_nothing_changes():
    learn = on_cpu(adapted(load_base()))
    saved = save_small(learn)["model"]
    other = load_base()
    other.model.layers[1].mlp.up_proj.weight.data[7, 3] *= 1 + 2**-22
    other = adapted(other, seed=1)
    before, learn = weights(other), on_cpu(other)
    with pytest.raises(ValueError, match=r"1 of the 21 weights differ: model.layers.1.mlp.up_proj.weight has other"):
        learn.load("small")
    assert_same(weights(other), before, rtol=0, atol=0)
    with pytest.warns(UserWarning, match="has a different base"):
        learn.load("small", with_opt=False, strict=False)
    assert_same(weights(other), before | saved, rtol=0, atol=0)


def test_a_wider_type_is_the_same_base_and_a_rounded_one_is_not():
    save_small(on_cpu(adapted(load_base(dtype=torch.bfloat16))))
    on_cpu(adapted(load_base(dtype=torch.bfloat16).float())).load("small", with_opt=False)
    with pytest.raises(ValueError, match="it is float32, and was bfloat16"):
        on_cpu(adapted(load_base())).load("small")


def test_other_adapters_are_refused():
    save_small(on_cpu(adapted(load_base(), target_modules=["q_proj"])))
    with pytest.raises(ValueError, match=r"it lacks .*v_proj.lora_A"):
        on_cpu(adapted(load_base(), target_modules=["q_proj", "v_proj"])).load("small")


def test_a_weight_that_trained_earlier_is_kept_by_a_later_learner_an_export_and_a_load():
    model = load_base().requires_grad_(False)
    model.model.layers[0].mlp.up_proj.requires_grad_(True)
    on_cpu(model).fit(1)
    learn = on_cpu(adapted(model))
    assert_restores(learn, fresh := adapted(load_base(), seed=1))
    assert_restores(on_cpu(fresh), adapted(load_base(), seed=2))
    learn.export()
    assert_restores(load_learner("export.pkl"), adapted(load_base(), seed=3))


def test_a_whole_checkpoint_changes_only_what_differs():
    model = adapted(load_base())
    model.get_base_model().model.norm.weight.data += 1
    on_cpu(model).save("whole")
    learn = on_cpu(adapted(load_base())).load("whole", with_opt=False)
    assert [name for name in save_small(learn)["model"] if "lora_" not in name] == ["model.norm.weight"]


def test_an_adapter_that_is_not_active_is_kept():
    def with_two(seed):
        model = adapted(load_base(), seed, modules_to_save=["lm_head"])
        model.add_adapter("second", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        return model

    learn = on_cpu(model := with_two(0))
    learn.fit(1)
    model.set_adapter("second")
    assert_restores(learn, with_two(1))


def test_resized_embeddings_are_kept():
    def resized(seed):
        torch.manual_seed(seed)
        model = load_base()
        model.resize_token_embeddings(100, mean_resizing=False)
        return adapted(model)

    assert_restores(on_cpu(resized(0)), resized(1))


def test_embeddings_of_a_model_without_files_that_are_resized_later_are_kept():
    learn, fresh = on_cpu(adapted(tiny("llama"))), adapted(tiny("llama"))
    for model in (learn.model.hf_model, fresh):
        model.resize_token_embeddings(100, mean_resizing=False)
    assert_restores(learn, fresh)


@pytest.mark.parametrize("auto", [hf.AutoModelForSequenceClassification, hf.AutoModelForCausalLM])
def test_a_frozen_head_that_was_drawn_at_random_is_kept(auto):
    save_base("headless", model=tiny("llama").model)

    def with_head(seed):
        torch.manual_seed(seed)
        return adapted(load_base(folder="headless", auto=auto), target_modules=["q_proj"])

    assert_restores(on_cpu(with_head(0)), with_head(1))


def test_layers_that_pissa_has_changed_are_kept():
    options = {"target_modules": ["q_proj"], "init_lora_weights": "pissa_niter_1"}
    assert_restores(on_cpu(adapted(load_base(), 0, **options)), adapted(load_base(), 1, **options))


def test_a_fit_reads_its_base_once_unless_that_changes():
    class Rescale(Callback):
        def before_epoch(self):
            if self.epoch == 2:
                self.learn.model.hf_model.get_base_model().lm_head.weight.data *= 2

    learn = on_cpu(adapted(load_base()))
    learn.save = partial(learn.save, with_base=False)
    with mock.patch.object(fingerprints, "_take", wraps=fingerprints._take) as reading:
        learn.fit(4, cbs=[Rescale(), SaveModelCallback(every_epoch=True)])
    assert reading.call_count == 2
    fresh = on_cpu(adapted(load_base())).load("model_1", with_opt=False)
    with pytest.raises(ValueError, match=r"lm_head.weight has other values"):
        fresh.load("model_2")


def test_a_bad_value_or_a_damaged_description_is_refused():
    learn = on_cpu(adapted(load_base()))
    with pytest.raises(ValueError, match="Got with_base='no'"):
        learn.save("small", with_base="no")
    content = save_small(learn)
    del content["base"]["weights"]["lm_head.weight"]["checksum"]
    torch.save(content, "models/small.pth")
    with pytest.raises(ValueError, match="is not a checkpoint"):
        learn.load("small")
