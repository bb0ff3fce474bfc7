"""LoRA on a mixture of experts. peft adapts fused experts by a parametrization that lasts for one call."""

import pytest
from hardware import use_devices
from mixtures import ROUTERS_LOSS, adapted, mixture
from oracle import VERIFIED, assert_trains_like_plain, own_loss
from torch.nn.utils import parametrize
from zoo import batches


@pytest.mark.parametrize(
    ("family", "targets", "changes", "options"),
    [
        ("qwen3_moe", "all-linear", ROUTERS_LOSS, {"checkpointing": True}),
        ("deepseek_v2", "all-linear", {}, {}),
        pytest.param("qwen3_moe", "all-linear", ROUTERS_LOSS, VERIFIED, marks=pytest.mark.sweep),
        pytest.param("mixtral", "attention", ROUTERS_LOSS, {"checkpointing": True}, marks=pytest.mark.sweep),
        pytest.param("mixtral", "experts", {"experts_implementation": "eager"}, {}, marks=pytest.mark.sweep),
        pytest.param("gpt_oss", "experts", ROUTERS_LOSS, {}, marks=pytest.mark.sweep),
    ],
)
def test_a_pipeline_trains_like_plain_peft(family, targets, changes, options):
    model = adapted(mixture(family, **changes), targets)
    callback = {"micro_batches": 3} | options
    learn = assert_trains_like_plain(
        model, batches(model), loss=own_loss, device_map=use_devices(2), callback=callback, valid=[]
    )
    plan = learn.model_parallel.plan
    assert plan.micro_batches == 3 and all(plan.device_map.values()) and " is off," not in str(plan)
    assert not any(map(parametrize.is_parametrized, model.modules()))
