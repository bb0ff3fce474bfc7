"""Write the files that hold a release, into a folder beside this script that is named for its version.

Run it with a checkout of the release as the working directory:

    git worktree add ../release COMMIT
    cd ../release && python ../blurr_mp/tests/formats/make.py

With names of jobs as arguments it writes only their files, which is enough to hold a new format.

Then read the release's source for whatever else a `Learner` can reach, and add that to the folder's `names.txt`.
"""

import json
import os
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
from safetensors.torch import save

HERE = Path(__file__).resolve().parent


def write_json(file, entries):
    """One line for each entry."""
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_job(job, folder):
    from fastai.learner import load_learner
    from formats import jobs

    export, checkpoint = folder / f"{job}.pkl", folder / f"{job}.pth"
    learn = jobs.fit(jobs.build(job, seed=0))
    learn.export("export.pkl")
    export.write_bytes(Path("export.pkl").read_bytes())
    checkpoint.write_bytes(learn.save("checkpoint").read_bytes())

    loaded = load_learner(export)
    trained_on = jobs.train_on(job, export)
    recorded = {
        "settings": jobs.settings(learn),
        "callbacks": [cb.name for cb in learn.cbs],
        "answers": jobs.answers(loaded),
        "metrics after training on": jobs.as_json(trained_on.final_record),
    }
    write_json(folder / f"{job}.json", recorded)
    weights = {
        "saved": jobs.flat_weights(learn),
        "resumed": jobs.flat_weights(jobs.resume(job, checkpoint)),
        "trained on": jobs.flat_weights(trained_on),
    }
    (folder / f"{job}.safetensors").write_bytes(save(weights))


def main():
    release = Path.cwd()
    sys.path[:0] = [str(release), str(HERE.parent), str(HERE.parents[1] / "tools")]
    from devices import virtual_devices

    virtual_devices().set_device_count(2)
    torch.set_num_threads(1)
    from formats import api, jobs, names

    import blurr_mp

    assert Path(blurr_mp.__file__).parent == release / "blurr_mp", f"Imported {blurr_mp.__file__}, not the release."
    folder = HERE / blurr_mp.__version__
    folder.mkdir()  # A release's files are written once.
    for job in sys.argv[1:] or jobs.JOBS:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            write_job(job, folder)
    if not sys.argv[1:]:
        write_json(folder / "api.json", api.python_api())
        write_json(folder / "flags.json", api.command_line())
    pickled = set().union(*map(names.pickled_names, folder.glob("*.pkl")))
    lines = [
        "# In the kept exports",
        *sorted(pickled),
        "",
        "# Public. A class or function from a notebook is pickled by value, and names those that it uses.",
        *sorted(api.homes() - pickled),
    ]
    (folder / "names.txt").write_text("\n".join(lines) + "\n")

    for file in folder.iterdir():
        for path in (release, HERE, sys.prefix, sys.base_prefix, tempfile.gettempdir()):
            assert os.fsencode(path) + b"/" not in file.read_bytes(), f"{file.name} holds the path {path}."


if __name__ == "__main__":
    main()
