"""Making and showing loaders leaves the accelerator's runtime unstarted. The machine here only claims to have one."""

import fastai.data.core
import fastai.data.load
import pandas as pd
import pytest
import torch
from fastai.data.all import CategoryBlock, ColReader, DataBlock

from blurr_mp.all import HFDataLoaders, HFTextBlock

DF = pd.DataFrame({"text": ["good", "bad"] * 5, "label": ["pos", "neg"] * 5})


def from_df(tokenizer):
    return HFDataLoaders.from_df(DF, tokenizer, "classification")


def from_block(tokenizer):
    blocks = HFTextBlock(tokenizer), CategoryBlock
    return DataBlock(blocks, get_x=ColReader("text"), get_y=ColReader("label")).dataloaders(DF)


@pytest.fixture
def four_gpus(monkeypatch):
    def start_runtime(*args):
        pytest.fail("The accelerator's runtime was started.")

    def to_device(batch, device):
        return batch if device == torch.device("cpu") else start_runtime()

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    for name in ("is_available", "current_device", "init"):
        monkeypatch.setattr(torch.cuda, name, start_runtime)
    for module in (fastai.data.core, fastai.data.load):
        monkeypatch.setattr(module, "to_device", to_device)


@pytest.mark.parametrize("load", [from_df, from_block])
@pytest.mark.parametrize(("ranks", "expected"), [({}, "cuda"), ({"WORLD_SIZE": "4", "LOCAL_RANK": "2"}, "cuda:2")])
def test_the_device_is_named_and_not_opened(gpt2, four_gpus, monkeypatch, load, ranks, expected):
    for name, value in ranks.items():
        monkeypatch.setenv(name, value)
    dls = load(gpt2)
    dls.show_batch()
    loaders = [*dls.loaders, dls.test_dl(["fine"]), dls.new_empty().valid]
    assert {str(holder.device) for holder in (dls, *loaders)} == {expected}
