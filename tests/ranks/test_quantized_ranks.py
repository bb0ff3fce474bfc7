"""Quantized bases under `dp` and `pp`."""

from unittest import mock

import pytest
from oracle import VERIFIED, Record
from spreading import DP, PP, SHARD, TP, everyones, layout_name, spread
from zoo import batches

pytestmark = pytest.mark.virtual  # On the CPU an int8 layer trains without rounding its inputs.


@pytest.mark.thinned(2)
@pytest.mark.on_ranks
@pytest.mark.parametrize(
    ("kind", "layout"),
    [("nf4", PP), ("fp4", DP), ("int8_outliers", {"dp": 2, "checkpointing": True}), ("int8_outliers", {"pp": 2})],
    ids=lambda value: value if isinstance(value, str) else layout_name(value),
)
def test_each_rank_quantizes_its_own_part_and_trains_like_plain_peft(kind, layout):
    from quantizing import assert_same_steps, ours, plain_steps, saved, theirs, with_lora

    from blurr_mp.model import bnb_internals

    folder = saved("llama")  # transformers writes on the first rank only.
    everyones(None)
    with mock.patch.object(bnb_internals, "_fill", wraps=bnb_internals._fill) as quantized:
        model = with_lora(ours(folder, kind))
        data = batches(model)
        for refused in (SHARD, TP):
            with pytest.raises(ValueError, match="it is quantized"):
                spread(model, data, refused).fit(1)
        learn = spread(model, data, layout | VERIFIED, cbs=[Record])
        learn.fit(1)
    assert sum(everyones(quantized.call_count)) == 4 * 7 * layout.get("dp", 1)

    own = learn.record.steps[0][1].keys()
    expected = plain_steps(with_lora(theirs(folder, kind)), data)
    assert_same_steps(learn.record.steps, [(loss, {name: grads[name] for name in own}) for loss, grads in expected])
    assert len({name for names in everyones(list(own)) for name in names}) == len(expected[0][1])
