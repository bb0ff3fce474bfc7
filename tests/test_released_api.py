"""Every public name, parameter and flag of a release is still there. `formats/make.py` records them."""

import inspect
import json
from pathlib import Path
from pkgutil import resolve_name

import pytest
from formats import api, jobs

from blurr_mp import __version__
from blurr_mp.all import ModelParallelCallback, plan_training
from blurr_mp.cli.main import main

FOLDER = Path(__file__).with_name("formats")
OPTIONS = {
    "micro_batches": "auto",
    "checkpointing": "auto",
    "offload_optimizer": "auto",
    "headroom": 0.08,
    "dp": None,
    "pp": None,
    "tp": None,
    "shard": "auto",
    "overlap": "auto",
    "interleave": "auto",
    "grad_allreduce_chunk_size_mb": 125,
    "timeout": 600,
}
_LOADING = {"pack": False, "path": ".", "device": None, "num_workers": 0}
# What a `**` parameter stood for, with the defaults. Named parameters may take its place if they include these.
KEYWORDS = {
    "blurr_mp.all:ModelParallelCallback": OPTIONS,
    "blurr_mp.all:plan_training": OPTIONS,
    "blurr_mp.all:HFDataLoaders.from_df": _LOADING,
}


def released(file_name):
    return [
        pytest.param(key, value, id=f"{file.parent.name}-{key}")
        for file in sorted(FOLDER.glob(f"*/{file_name}"))
        for key, value in json.loads(file.read_text()).items()
    ]


def of_kind(parameters, *kinds):
    return [parameter for parameter in parameters if parameter["kind"] in kinds]


def assert_accepts(today, then, keywords):
    """Every call that the parameters `then` took means the same to those of `today`."""
    positional = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"
    names = [parameter["name"] for parameter in of_kind(then, *positional)]
    assert [parameter["name"] for parameter in of_kind(today, *positional)][: len(names)] == names

    by_name = {parameter["name"]: parameter for parameter in of_kind(today, *positional, "KEYWORD_ONLY")}
    for old in of_kind(then, *positional, "KEYWORD_ONLY"):
        assert old["name"] in by_name
        new = by_name.pop(old["name"])
        assert new["kind"] in (old["kind"], "POSITIONAL_OR_KEYWORD"), old["name"]
        if "default" in old:
            assert new.get("default", inspect.Parameter.empty) == old["default"], old["name"]
    assert all("default" in added for added in by_name.values()), "An added parameter needs a default."

    if of_kind(then, "VAR_POSITIONAL"):
        assert of_kind(today, "VAR_POSITIONAL")
    if of_kind(then, "VAR_KEYWORD") and not of_kind(today, "VAR_KEYWORD"):
        assert keywords, "Nothing says which keywords the ** parameter took."
        assert keywords.keys() <= by_name.keys()
    for name in keywords.keys() & by_name.keys():
        assert by_name[name]["default"] == keywords[name], name


@pytest.fixture(scope="module")
def plan():
    return plan_training(jobs.model("gpt2"), "2x1GiB", batch_size=2, seq_len=4)


@pytest.mark.parametrize(("path", "parameters"), released("api.json"))
def test_a_name_exists_and_takes_what_it_took(plan, path, parameters):
    module, name = path.split(":")
    if module.startswith("blurr_mp"):
        assert name.split(".")[0] in resolve_name(module).__all__
    # A dataclass's fields are on its instances alone.
    value = getattr(plan, name.removeprefix("Plan.")) if name.startswith("Plan.") else resolve_name(path)
    if parameters is not None:
        today = api.parameters(value.__init__ if inspect.isclass(value) else value)
        assert_accepts(today, parameters, KEYWORDS.get(path, {}))


@pytest.mark.parametrize(("name", "default"), OPTIONS.items())
def test_an_option_is_accepted(plan, name, default):
    ModelParallelCallback(**{name: default})
    again = plan_training(jobs.model("gpt2"), "2x1GiB", batch_size=2, seq_len=4, **{name: default})
    assert again.to_dict() == plan.to_dict()


def test_the_learners_methods_take_the_keywords_that_their_signatures_hide():
    learn = jobs.build("t5", seed=0)
    assert learn.save_pretrained(folder="saved") == Path("saved")
    inputs = jobs.tokenizer()("a b", return_tensors="pt")
    tokens = learn.model.eval().generate(inputs.input_ids, max_new_tokens=3)
    expected = jobs.tokenizer().batch_decode(tokens.cpu(), skip_special_tokens=True)
    assert learn.generate(texts=["a b"], hf_tokenizer=jobs.tokenizer(), max_new_tokens=3) == expected


@pytest.mark.parametrize(("line", "readings"), released("flags.json"))
def test_a_flag_reads_its_values_as_it_did(line, readings):
    command, flag = line.split()
    assert readings
    for value, reading in readings.items():
        assert api.parsed(command, flag, *([value] if value else [])) == reading, value


def test_the_version_flag(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"blurr-mp {__version__}\n"


@pytest.mark.parametrize("path", ["blurr_mp.data.block:HFTextBlock", "blurr_mp.data.loaders:HFDataLoaders"])
def test_an_import_that_a_released_guide_shows(path):
    assert resolve_name(path) is resolve_name(f"blurr_mp.all:{path.split(':')[1]}")
