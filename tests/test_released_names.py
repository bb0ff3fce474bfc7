"""An export refers to classes and functions by their module and name, so each such name must keep resolving."""

import pickle
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import pytest
import torch
from fastai.learner import load_learner
from formats import jobs
from formats.names import pickled_names
from releases import opens_released_exports

FOLDER = Path(__file__).with_name("formats")
FIRST_WRITTEN_BY = {"learner_1.pkl": "0.1.0"} | {file.name: "0.2.0" for file in FOLDER.glob("learner_3*.pkl")}
# In 0.1.0 each of these methods of a `Learner` is pickled as `partial(dispatch, callback, learn, name)`, and `name`,
# a method of the driver, is looked up when it is called.
DISPATCHED = {
    "_call_one": "announce",
    "_do_fit": "fit",
    "_set_device": "place_batch",
    "_do_one_batch": "compute_batch",
    "_backward": "backward",
    "_step": "step",
    "one_batch": "one_batch",
    "get_preds": "get_preds",
    "predict": "predict",
    "to_detach": "to_detach",
    "save": "save",
    "load": "load",
    "export": "export",
}

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")


def listed(release):
    lines = (FOLDER / release / "names.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


@pytest.mark.parametrize("name", sorted({name for file in FOLDER.glob("*/names.txt") for name in listed(file.parent)}))
def test_a_listed_name_resolves(name):
    assert callable(resolve_name(name))


@pytest.mark.parametrize("file", sorted(FOLDER.rglob("*.pkl")), ids=lambda file: str(file.relative_to(FOLDER)))
def test_every_name_in_a_kept_export_is_listed(file):
    release = FIRST_WRITTEN_BY.get(file.name, file.parent.name)
    names = pickled_names(file)
    assert names
    assert names <= set(listed(release))


@opens_released_exports
def test_the_opcodes_give_the_names_that_unpickling_asks_for():
    asked = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            asked.add(f"{module}:{name}")
            return super().find_class(module, name)

    file = FOLDER / "0.1.0" / "compat_seq2seq.pkl"
    load_learner(file, pickle_module=mock.Mock(__name__="pickle", Unpickler=Unpickler))
    assert pickled_names(file) == {name for name in asked if name.startswith("blurr_mp")}


@opens_released_exports
def test_every_dispatched_name_reaches_its_method():
    """Only a loaded `Learner`'s first call goes by the release's name, as it installs today's. So put them back."""
    export = FOLDER / "0.1.0" / "t5.pkl"
    expected = jobs.train_on("t5", export)
    learn = load_learner(export)
    learn.dls = jobs.build("t5", seed=1).dls
    learn.validate()
    dispatch = resolve_name("blurr_mp.learner.callback:dispatch")
    methods = {method: partial(dispatch, learn.model_parallel, learn, name) for method, name in DISPATCHED.items()}
    watched = {method: mock.Mock(wraps=call) for method, call in methods.items()}

    vars(learn).update(watched)
    jobs.fit(learn)
    learn.load(learn.save("trained").stem)
    learn.get_preds()
    assert learn.predict("a b")[0] == expected.predict("a b")[0]
    assert [method for method, call in watched.items() if not call.called] == ["export"]

    vars(learn).update(methods)  # A mock cannot be pickled.
    learn.export("again.pkl")
    assert torch.equal(jobs.flat_weights(load_learner("again.pkl")), jobs.flat_weights(expected))
