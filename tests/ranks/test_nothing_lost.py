"""Under ranks too, a save opens as what was trained, and one that cannot work is refused early and by all."""

from pathlib import Path

import peft
import pytest
import torch.distributed as dist
import transformers as hf
from fastai.callback.tracker import SaveModelCallback
from oracle import assert_same, plain_logits, plain_run
from spreading import DP, PP, SHARD, layouts, spread, whole_weights
from zoo import batches, tiny


@pytest.mark.on_ranks
@layouts(DP, PP)
def test_a_lora_classifier_is_saved_and_merged(layout):
    model = peft.get_peft_model(tiny("llama", 3), peft.LoraConfig(r=2, init_lora_weights=False, task_type="SEQ_CLS"))
    data = batches(model)[:1]
    expected = plain_logits(plain_run(model, data)[1], *data[0])
    learn = spread(model, data, layout)
    learn.fit(1)
    opened = hf.AutoModelForSequenceClassification.from_pretrained(learn.save_pretrained("adapter"))
    assert_same(plain_logits(opened, *data[0]), expected)
    model.merge_and_unload()
    if layout == PP:
        with pytest.raises(ValueError, match="merge the saved adapter in one process"):
            learn.save_pretrained("merged")
    else:
        opened = hf.AutoModelForSequenceClassification.from_pretrained(learn.save_pretrained("merged"))
        assert_same(plain_logits(opened, *data[0]), expected)


@pytest.mark.on_ranks
@layouts(SHARD)
def test_the_best_model_is_checked_for_and_kept(layout):
    learn = spread(model := tiny("llama"), batches(model)[:1], layout)
    if dist.get_rank() == 0:
        Path("models/folder.pth").mkdir(parents=True)
    with pytest.raises(ValueError, match="not a plain file"):
        learn.fit(1, cbs=SaveModelCallback(fname="folder"))
    learn.fit(1, cbs=SaveModelCallback())
    best = whole_weights(learn)
    learn.fit(2, -0.1, cbs=SaveModelCallback(), start_epoch=1)
    assert_same(whole_weights(learn), best, 0, 0)


@pytest.mark.on_ranks
@layouts(DP)
def test_a_resize_after_spreading_is_refused(layout):
    learn = spread(model := tiny("llama"), batches(model)[:1], layout)
    learn.fit(1)
    model.resize_token_embeddings(500, mean_resizing=False)
    for call in (lambda: learn.fit(1), lambda: learn.save("file"), lambda: learn.save_pretrained("folder")):
        with pytest.raises(ValueError, match="Make such changes first"):
            call()
