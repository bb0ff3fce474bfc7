"""Writes the files of the current formats. Run it here when a format gets a new number, and keep the old files."""

import json
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
from texts import TEXTS, text_learner
from zoo import tiny

from blurr_mp.learner.callback import EXPORT_FORMAT
from blurr_mp.learner.checkpoints import FORMAT


def small_learner(seed):
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 2}
    model = tiny("llama", 3, seed, num_key_value_heads=1, initializer_range=0.5, **sizes)
    learn = text_learner("classification", model, lr=0.05, model_dir=".")
    learn.freeze()
    return learn


def probabilities(learn):
    return [learn.predict(text)[2].tolist() for text in TEXTS[:2]]


if __name__ == "__main__":
    torch.manual_seed(0)
    learn = small_learner(0)
    learn.fit(1)
    learn.save(f"checkpoint_{FORMAT}")
    learn.logger = print
    learn.export(f"learner_{EXPORT_FORMAT}.pkl")
    recorded = {"saved": probabilities(learn)}
    learn.load(f"checkpoint_{FORMAT}").fit(1)
    Path(f"recorded_{FORMAT}.json").write_text(json.dumps(recorded | {"resumed": probabilities(learn)}) + "\n")
