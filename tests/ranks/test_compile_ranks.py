"""`compile=True` under ranks."""

import pytest
import torch
from oracle import plain_run
from spreading import DP, PP, SHARD, assert_weights, layouts, spread
from zoo import batch, tiny

pytestmark = [pytest.mark.on_ranks, pytest.mark.sweep]


@layouts(DP, PP, SHARD | {"checkpointing": True})
def test_compiled_blocks_train_like_plain_pytorch(layout):
    def backend(graph, inputs, **_):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model, graphs = tiny("gpt2"), []
    data = [batch(model, seed=0), batch(model, (5, 17, 3, 8), seed=1)]
    _, trained = plain_run(model, data)
    torch.compiler.reset()
    learn = spread(model, data, layout | {"compile": True})
    with torch.compiler.set_stance(force_backend=backend):
        learn.fit(1)
    assert_weights(learn, trained)
    assert 1 <= len(graphs) <= 4  # With one row or several, and with a mask or without
