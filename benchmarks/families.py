"""Every causal and encoder-decoder language model that transformers lists, shrunk, against plain PyTorch.

Each family is pipelined over two virtual devices, on a batch padded on the right and on one padded on the left. The
first batch also runs on two ranks, with `pp=2` and, where transformers has a plan for it, with `tp=2`. Every run is a
forked process. `BLURR_MP_LAYOUTS` selects layouts by shell patterns, and `BLURR_MP_TRACEBACKS=1` prints each error.
"""

import copy
import gc
import multiprocessing
import os
import re
import socket
import sys
import traceback
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
import transformers as hf
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.optimizer import SGD
from shrinking import Batch, batch, families, plain_loss, shrunk
from tables import choose, print_table
from virtual import vgpu

from blurr_mp.all import LMLoss, ModelParallelCallback, parallelize

SECONDS = 180
RATE = 1e4  # Of the one step, so that even a small gradient shows in the update of a large weight
TOLERANCE = 2e-3
# On devices this slow, behind an instant host, even a tiny model is pipelined with every shortcut.
SLOW = {"fp32_flops": 5e8, "memory_bytes": 1.3e9, "link_bytes": 2e7, "network_bytes": 1e7, "launch_seconds": 0}
FAILURES = ("WRONG", "CRASH")
CAUSES = {
    "not called once each": "blocks not called once each",
    "share weights": "blocks share weights",
    "reversible": "reversible blocks",
    "without data": "needs data to run",
    "read more than": "side inputs",
    "auxiliary loss": "own auxiliary loss",
    "uses the styles": "unknown style",
    "no tensor-parallel plan": "no plan for its blocks",
    "do not divide": "sizes do not divide",
    "a trial on a few rows": "by `verify`",
}


class Verdict(NamedTuple):
    word: str  # "exact", "refused", "no plan", "not shrunk", or one of FAILURES
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.word}: {self.detail}" if self.detail else self.word


class Losses(Callback):
    needs_logits = False

    def before_fit(self) -> None:
        self.seen: list[float] = []

    def before_step(self) -> None:
        self.seen.append(self.loss.item())


def first_sentence(error: BaseException) -> str:
    if os.environ.get("BLURR_MP_TRACEBACKS"):
        traceback.print_exception(error)
    return re.split(r"(?<=[a-z)`])\. [A-Z]|\n", str(error).strip())[0].rstrip(".")[:200]


def plain_step(model: Any, inputs: dict[str, torch.Tensor], labels: torch.Tensor) -> tuple[float, dict[str, Any]]:
    plain = copy.deepcopy(model)
    loss = plain_loss(plain, inputs, labels)
    loss.backward()
    return loss.item(), {name: param.grad for name, param in plain.named_parameters() if param.grad is not None}


def worst_error(found: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> tuple[float, str]:
    """Each gradient's error, relative to its own size or to a hundredth of the largest."""
    floor = 0.01 * max(gradient.square().mean().sqrt() for gradient in expected.values())
    errors = []
    for name, gradient in expected.items():
        error = (found[name] - gradient).square().mean().sqrt() / (gradient.square().mean().sqrt() + floor)
        errors.append((float(error.nan_to_num(torch.inf)), name))
    return max(errors)


def trained_once(model: Any, data: Batch, options: dict[str, Any]) -> tuple[float, dict[str, torch.Tensor], list[str]]:
    """The loss, the gradients as the update shows them, and the shortcuts that `verify` turned off."""
    before = {name: param.detach().clone() for name, param in model.named_parameters()}
    cbs = [ModelParallelCallback(speeds=SLOW, **options), losses := Losses()]
    learn = Learner(DataLoaders([data], []), copy.deepcopy(model), LMLoss(), opt_func=SGD, cbs=cbs, wd=0)
    with learn.no_logging(), learn.no_bar(), warnings.catch_warnings(record=True, action="always") as caught:
        learn.fit(1, RATE)
    after: dict[str, torch.Tensor] = {}
    weights = learn.model_parallel._driver.engine.weights
    weights.write_whole(
        weights.held(), None, lambda whole: after.update({k: v.detach().cpu() for k, v in whole.items()})
    )
    messages = (str(warning.message) for warning in caught)
    turned_off = [message.partition(" is off")[0].lower() for message in messages if " is off, because" in message]
    return losses.seen[0], {name: (before[name] - after.get(name, before[name])) / RATE for name in before}, turned_off


def verdict_on_error(error: Exception, name: str) -> Verdict:
    """A refusal is a `ValueError` that names the model, on this rank or on the other. Its cause is given in brief."""
    sentence = first_sentence(error)
    is_value_error = isinstance(error, ValueError) or sentence.startswith("Rank 1 failed with ValueError")
    if not (is_value_error and name in sentence):
        return Verdict("CRASH", f"{type(error).__name__}: {sentence}")
    return Verdict("refused", next((brief for words, brief in CAUSES.items() if words in sentence), sentence))


def compare(kind: str, model_type: str, options: dict[str, Any]) -> Verdict:
    try:
        model = shrunk(kind, model_type)
    except Exception as error:
        return Verdict("not shrunk", first_sentence(error))

    turned_off: list[str] = []
    verdicts = []
    batches = [batch(model, (20, 7, 14, 4, 9, 17)), batch(model, (5, 16, 11), left=True)]
    for data in batches[:1] if options else batches:
        expected_loss, expected = plain_step(model, *data)
        try:
            loss, gradients, off = trained_once(model, data, options)
        except Exception as error:
            return verdict_on_error(error, type(model).__name__)
        turned_off += off
        error_size, name = worst_error(gradients, expected)
        if abs(loss - expected_loss) > 1e-4 * abs(expected_loss):
            verdicts.append(Verdict("WRONG", f"the loss is {loss:.5f} for {expected_loss:.5f}"))
        elif error_size > TOLERANCE:
            verdicts.append(Verdict("WRONG", f"{name} is {error_size:.1%} off"))
    return (
        verdicts[0] if verdicts else Verdict("exact", " and ".join(f"without {s}" for s in dict.fromkeys(turned_off)))
    )


def forked(work: Callable[[], Verdict], ranks: int) -> Verdict:
    """The first rank's verdict."""
    context, (receiver, sender) = multiprocessing.get_context("fork"), multiprocessing.Pipe(duplex=False)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def main(rank: int) -> None:
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        vgpu.set_device_count(2)
        if ranks > 1:
            world = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            os.environ.update({name: str(value) for name, value in world.items()})
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        verdict = work()
        if rank == 0:
            sender.send(verdict)

    processes = [context.Process(target=main, args=(rank,)) for rank in range(ranks)]
    for process in processes:
        process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(SECONDS) else Verdict("CRASH", "it did not end")
    except EOFError:
        return Verdict("CRASH", "its process died")
    finally:
        for process in processes:
            process.kill()
            process.join()


LAYOUTS: dict[str, tuple[int, dict[str, Any]]] = {
    "Pipelined": (1, {}),
    "`pp=2`": (2, {"pp": 2, "timeout": 60}),
    "`tp=2`": (2, {"tp": 2, "timeout": 60}),
}


def has_tensor_plan(model_type: str) -> bool:
    return bool(hf.AutoConfig.for_model(model_type).get_text_config().base_model_tp_plan)


def verdicts_on(kind: str, model_type: str, layouts: list[str]) -> dict[str, Verdict]:
    verdicts: dict[str, Verdict] = {}
    for layout in layouts:
        ranks, options = LAYOUTS[layout]
        unshrunk = next((verdict for verdict in verdicts.values() if verdict.word == "not shrunk"), None)
        if unshrunk is None and "tp" in options and not has_tensor_plan(model_type):
            verdicts[layout] = Verdict("no plan")
        else:
            verdicts[layout] = unshrunk or forked(partial(compare, kind, model_type, options), ranks)
    return verdicts


def grouped(results: dict[str, dict[str, Verdict]]) -> list[dict[str, str]]:
    """The manual's table: a row for each combination of verdicts, the commonest first."""
    names = defaultdict(list)
    for name, verdicts in results.items():
        shown = (verdict.word if verdict.word == "not shrunk" else str(verdict) for verdict in verdicts.values())
        names[tuple(shown)].append(
            re.sub(r"ForCausalLM$|(?<=XLM)WithLMHeadModel$|LMHeadModel$", "", name).replace(
                "ForConditionalGeneration", r"\*"
            )
        )
    layouts = list(next(iter(results.values())))
    rows = sorted(names.items(), key=lambda item: (item[0][0] == "not shrunk", -len(item[1])))
    return [dict(zip(layouts, shown, strict=True)) | {"Models": ", ".join(models)} for shown, models in rows]


def warm_up() -> None:
    """Import what a plan needs, once for all forks. No backward pass runs, because its threads cannot be forked."""
    torch.set_num_threads(1)
    config = hf.LlamaConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
    parallelize(hf.LlamaForCausalLM(config), ["cpu"])
    import_module("blurr_mp.engines.ranks.engine")
    import_module("vgpu.distributed")
    gc.freeze()


def main(patterns: list[str]) -> None:
    layouts = list(choose(LAYOUTS, os.environ.get("BLURR_MP_LAYOUTS", "").split()))
    results: dict[str, dict[str, Verdict]] = {}
    warm_up()

    def row(name: str, family: tuple[str, str]) -> dict[str, str]:
        results[name] = verdicts_on(*family, layouts)
        return {"Model": name} | {layout: str(found) for layout, found in results[name].items()}

    print_table("Each family against plain PyTorch.", (row(*item) for item in choose(families(), patterns).items()))
    print_table("The families, by their verdict.", grouped(results))
    counts = {layout: Counter(verdicts[layout].word for verdicts in results.values()) for layout in layouts}
    words = ["exact", "refused", *FAILURES, "no plan", "not shrunk"]
    print_table("In all.", ({"Layout": name} | {w: str(count[w]) for w in words} for name, count in counts.items()))
    if any(count[word] for count in counts.values() for word in FAILURES):
        sys.exit("Some family is neither exact nor refused by name.")


if __name__ == "__main__":
    main(sys.argv[1:])
