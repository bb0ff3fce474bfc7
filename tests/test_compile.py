"""`compile=True` gives plain PyTorch's numbers, and compiles once for all blocks and all lengths."""

import pytest
import torch
from adapted import with_lora
from fastai.callback.core import Callback
from hardware import use_devices
from oracle import Record, assert_same, assert_trains_like_plain, learner, plain_run
from releases import skip_without
from zoo import batch, batches, tiny

from blurr_mp.all import ModelParallelCallback, plan_training
from blurr_mp.model.needs import COMPILING

pytestmark = skip_without(COMPILING)
COMPILED = {"compile": True, "micro_batches": 1}


@pytest.fixture
def graphs():
    """Those that PyTorch hands to its compiler. They run as they are, because generating code takes a minute."""
    found = []

    def backend(graph, inputs, **_):
        found.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        yield found


def changing_lengths(model):
    lengths = [(9, 4, 12), (5, 17, 3, 8), (4, 2, 3, 4), (30, 29)]
    return [batch(model, rows, seed) for seed, rows in enumerate(lengths)]


@pytest.mark.thinned(1)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_all_blocks_and_lengths_share_one_graph(graphs, family, checkpointing):
    model = tiny(family)
    options = COMPILED | {"checkpointing": checkpointing}
    learn = assert_trains_like_plain(model, changing_lengths(model), device_map=["cpu"], callback=options)
    learn.fit(1)
    assert len(graphs) == 1


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_compiled_blocks_train_in_a_pipeline(graphs, family):
    model = tiny(family, attn_implementation="eager")  # The virtual devices' attention needs fixed sizes.
    options = {"compile": True, "micro_batches": 2}
    assert_trains_like_plain(model, changing_lengths(model)[1:3], device_map=use_devices(2), callback=options)
    assert graphs


@pytest.mark.sweep
def test_under_autocast_each_weight_is_cast_outside_the_graph(graphs):
    runs = []
    for compiles in (False, True):
        model = with_lora(tiny("llama"))
        options = {"compile": compiles, "micro_batches": 1}
        learn = learner(model, changing_lengths(model)[:2], ["cpu"], cbs=[Record], callback=options).to_bf16()
        torch.manual_seed(0)
        learn.fit(1)
        runs.append(learn.record.steps)
    assert_same(*runs, rtol=0.02, atol=2e-3)
    for graph in graphs:
        inputs = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        adapters = [
            tensor for tensor in inputs if torch.is_tensor(tensor) and tensor.dim() == 2 and tensor.requires_grad
        ]
        assert len(adapters) == 14 and {tensor.dtype for tensor in adapters} == {torch.bfloat16}
    assert 1 <= len(graphs) <= 2  # The first block's input needs no gradient.


@pytest.mark.sweep
def test_a_loss_on_the_whole_batch_recomputes_compiled_blocks(graphs):
    def loss(logits, targets):
        return logits.float().square().mean()

    model = tiny("gpt2")
    data = changing_lengths(model)[:2]
    expected, _ = plain_run(model, data, loss=lambda model, inputs, _: loss(model(**inputs).logits, None))
    learn = learner(model, data, ["cpu"], loss, [Record], COMPILED | {"checkpointing": True})
    learn.fit(1)
    assert_same(learn.record.steps, expected)
    assert len(graphs) == 1


@pytest.mark.sweep
def test_the_real_compiler_draws_the_same_dropout_and_never_recompiles():
    torch.compiler.reset()
    model = tiny("llama", dropout=0.1)
    data, seeded = changing_lengths(model), Callback(before_batch=lambda cb: torch.manual_seed(cb.iter))
    runs = []
    for compiles in (False, True):
        options = {"compile": compiles, "micro_batches": 1, "verify": True}
        learn = learner(tiny("llama", dropout=0.1), data[:1], ["cpu"], cbs=[Record, seeded], callback=options)
        learn.fit(1)
        learn.dls.loaders[0] = data[1:]
        with torch.compiler.set_stance("fail_on_recompile"):
            learn.fit(1)
        runs.append(learn.record.steps)
    assert_same(*runs)


def test_nothing_is_compiled_unasked(graphs):
    model = tiny("gpt2")
    learner(model, batches(model), ["cpu"]).fit(1)
    assert not graphs


def test_a_compiler_that_fails_is_named_before_the_first_step():
    def broken(*_, **__):
        raise RuntimeError("no compiler on this machine")

    torch.compiler.reset()
    model = tiny("gpt2")
    learn = learner(model, batches(model), ["cpu"], cbs=[Record], callback=COMPILED | {"verify": True})
    refusal = pytest.raises(ValueError, match=r"Got compile=True, but .* it raised .* Leave compile out")
    with torch.compiler.set_stance(force_backend=broken), refusal:
        learn.fit(1)
    assert not learn.record.steps


def hooked():
    model = tiny("gpt2")
    model.transformer.h[1].mlp.register_forward_hook(lambda *_: None)
    return model


def checkpointing_itself():
    model = tiny("gpt2")
    model.gradient_checkpointing_enable()
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (hooked, "the layer mlp of a block has a hook"),
        (lambda: tiny("mixtral"), "experts"),
        (checkpointing_itself, "checkpointing=True can take its place"),
    ],
)
def test_what_cannot_be_compiled_is_refused(make, reason):
    model = make()
    with pytest.raises(ValueError, match=f"Got compile=True, but the blocks cannot be compiled, because .*{reason}"):
        learner(model, batches(model), ["cpu"], callback=COMPILED).fit(1)


def test_sliced_blocks_are_not_compiled():
    with pytest.raises(ValueError, match="Got compile=True and tp=2"):
        ModelParallelCallback(compile=True, tp=2)
    config = tiny("llama").config
    asked = {"batch_size": 1, "seq_len": 64, "nodes": 1, "speeds": {"launch_seconds": 0, "link_bytes": 1e20}}
    assert [plan_training(config, "2x1GiB", compile=on, **asked).layout["tp"] for on in (False, True)] == [2, 1]
