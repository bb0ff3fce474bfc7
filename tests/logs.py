"""Read back what TensorBoard and an offline run of Weights & Biases have written."""

import json
import os
import struct
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from chats import chat_loaders, chat_model, quiet_learner
from texts import task_model, text_learner


def logged_model(task):
    """It has dropout, so any random number that logging draws changes the result."""
    return chat_model(dropout=0.1) if task == "chat" else task_model(task, dropout=0.1)


def logged_learner(task, **kwargs):
    if task == "chat":
        return quiet_learner(chat_loaders(), logged_model(task), **kwargs)
    return text_learner(task, logged_model(task), **kwargs)


def tensorboard_log(folder):
    """The curves as `{name: {step: value}}`, the texts in the same form, and the names of the graph's nodes."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0, "tensors": 0}).Reload()
    tags = events.Tags()
    curves = {name: {event.step: event.value for event in events.Scalars(name)} for name in tags["scalars"]}
    texts = {
        name.partition("/")[0]: {
            event.step: event.tensor_proto.string_val[0].decode() for event in events.Tensors(name)
        }
        for name in tags["tensors"]
    }
    return curves, texts, [node.name for node in events.Graph().node] if tags["graph"] else []


@contextmanager
def offline_run(folder="offline"):
    """A W&B run that contacts no host and writes only to `folder`.

    Its monitor of the machine is off, because that would ask the cloud's metadata service.
    """
    folder = Path(folder).resolve()
    folder.mkdir()
    places = {f"WANDB_{name}": str(folder) for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR", "ARTIFACT_DIR")}
    with mock.patch.dict(os.environ, places, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true"):
        import wandb

        quiet = {f"x_disable_{name}": True for name in ("stats", "meta", "machine_info", "viewer")}
        try:
            with wandb.init(settings=wandb.Settings(console="off", disable_git=True, **quiet)) as run:
                yield run
        finally:
            wandb.teardown()


def _records(file):
    """The file is a LevelDB log: after a header, records in fragments that never cross a block's end."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record, block, header = file.read_bytes(), 7, b"", 32768, 7
    while at + header <= len(data):
        if (left := block - at % block) < header:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record += data[at + header : at + header + length]
        at += header + length
        if kind in (1, 4):  # A whole record, or its last fragment
            yield Record.FromString(record)
            record = b""


def wandb_log(folder="offline"):
    """The curves as `{name: {step: value}}`, the tables of predictions, and the names of the artifacts."""
    (file,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    curves, artifacts = defaultdict(dict), []
    for record in _records(file):
        for item in record.history.item:
            curves[item.key or ".".join(item.nested_key)][record.history.step.num] = json.loads(item.value_json)
        if record.HasField("artifact"):
            artifacts.append(record.artifact.name)
    paths = curves.get("Prediction_Samples.path", {})
    tables = {step: json.loads((file.parent / "files" / path).read_text()) for step, path in paths.items()}
    return dict(curves), tables, artifacts
