"""`verify` finds planted faults, turns off only the shortcut at fault, and leaves no trace."""

import copy
import gc
import random
import warnings

import oracle
import pytest
import torch
import transformers as hf
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation
from hardware import use_devices, vgpu
from hypothesis import given
from hypothesis import strategies as st
from oracle import VERIFIED, Record, assert_same, own_loss, plain_loss, plain_run, weights
from zoo import VOCAB, batch, batches, tiny, with_router_loss

from blurr_mp.engines.readings import Fingerprinter, Part
from blurr_mp.engines.untouched import activations_on_host
from blurr_mp.objectives import fused_loss
from blurr_mp.objectives.scoring import Scoring
from blurr_mp.planning.choices import Choices
from blurr_mp.planning.schedules.policy import SchedulePolicy
from blurr_mp.step import deferred_gradients, router_loss
from blurr_mp.step.batches import Batch
from blurr_mp.step.short_rows import shortened


def learner(*args, callback=None, **kwargs):
    return oracle.learner(*args, callback=VERIFIED | (callback or {}), **kwargs)


def turned_off(caught):
    return [str(warning.message).partition(" is off")[0] for warning in caught if " is off," in str(warning.message)]


def mends(model, data=None, policy=None, loss=plain_loss, **options):
    """The shortcuts that were turned off, in a fit that must equal plain PyTorch's."""
    data = data or batches(model)
    expected, _ = plain_run(model, data, loss=loss)
    learn = learner(model, data, use_devices(2), cbs=[Record], callback=options, valid=[])
    if policy:
        learn.model_parallel._driver.engine.choices = Choices(micro_batches=6, policy=policy)
    with warnings.catch_warnings(record=True, action="always") as caught:
        learn.fit(1)
    assert_same(learn.record.steps, expected)
    return turned_off(caught)


def hooked(hook, family="llama", **changes):
    model = tiny(family, **changes)
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: hook(output))
    return model


def mix_rows(output):
    return output * len(output) ** 0.5


def count_columns(output):
    return output * output.shape[1] ** 0.5


def test_a_hook_that_mixes_rows():
    assert mends(hooked(mix_rows)) == ["Splitting the batch into micro-batches"]


def test_a_hook_that_counts_columns():
    assert mends(hooked(count_columns)) == ["Trimming padding"]


def test_two_faults_at_once():
    found = mends(hooked(lambda output: mix_rows(count_columns(output))))
    assert found == ["Splitting the batch into micro-batches", "Trimming padding"]


def test_a_fault_in_the_fused_head(monkeypatch):
    backward = fused_loss._CastHead.backward
    monkeypatch.setattr(fused_loss._CastHead, "backward", lambda *args, **kwargs: 1.02 * backward(*args, **kwargs))
    assert mends(tiny("gpt2")) == ["Fusing the head with the loss"]


def test_a_fault_in_one_deferred_gradient(monkeypatch):
    model, compute = tiny("llama"), deferred_gradients.DeferredGradients.compute_oldest

    def lose_one(self):
        if self.queue and self.queue[0].block is model.model.layers[2]:
            self.queue[0].gradients.pop()
        compute(self)

    monkeypatch.setattr(deferred_gradients.DeferredGradients, "compute_oldest", lose_one)
    assert mends(model, policy=SchedulePolicy(backlog=4)) == ["Deferring weight gradients"]


def test_a_fault_in_the_weighting_of_micro_batches(monkeypatch):
    scale_of = Scoring._scale_of
    monkeypatch.setattr(Scoring, "_scale_of", lambda *args: scale_of(*args) and 1.05 * scale_of(*args))
    assert mends(tiny("gpt2")) == ["Running the backward pass before the whole batch's loss exists"]


def test_a_fault_in_the_routers_sums(monkeypatch):
    value = router_loss.RouterLoss.value
    monkeypatch.setattr(router_loss.RouterLoss, "value", lambda *args: 0.9 * value(*args))
    assert mends(with_router_loss(), loss=own_loss) == ["Adding up the routers' loss over micro-batches"]


def test_a_shortcut_that_raises_an_error():
    def insist(output):
        assert output.shape[1] > 6, "too narrow"
        return output

    model = hooked(insist)
    assert mends(model, batches(model)[:2]) == ["Trimming padding"]


def test_a_buffer_that_a_recomputed_block_would_update_twice():
    model = tiny("llama")
    attention = model.model.layers[1].self_attn
    attention.register_buffer("calls", torch.zeros(()))
    attention.register_forward_hook(lambda module, args, output: (module.calls.add_(1), None)[1])
    options = {"checkpointing": True, "micro_batches": 1}
    with pytest.raises(ValueError, match=r"checkpointing=True.*changed the buffer model.layers.1.self_attn.calls"):
        learner(model, batches(model), use_devices(2), callback=options).fit(1)
    assert attention.calls == 0


def test_an_explicit_cut_is_refused_before_any_step():
    model = hooked(mix_rows)
    before = weights(model)
    with pytest.raises(ValueError, match=r"micro_batches=3.*in a trial on a few rows it changed the gradient of"):
        learner(model, batches(model), use_devices(2), callback={"micro_batches": 3}).fit(1)
    assert_same(weights(model), before, rtol=0, atol=0)
    assert all(param.grad is None for param in model.parameters())


def test_it_refuses_when_nothing_exact_is_left(monkeypatch):
    monkeypatch.setattr("blurr_mp.engines.one_process.engine.join_rows", lambda pieces: pieces[0][1].flip(0))
    model = tiny("gpt2")
    learn = learner(model, batches(model), use_devices(2), cbs=[Callback(after_loss=lambda cb: None)])
    with pytest.raises(ValueError, match=r"GPT2LMHeadModel cannot be trained exactly.*verify=False"):
        learn.fit(1)


def test_without_verify_the_fault_goes_through():
    with pytest.raises(AssertionError):
        mends(hooked(mix_rows), verify=False)


def test_validation_alone_is_verified_too():
    model = hooked(mix_rows, initializer_range=0.3).eval()
    data = batches(model)[:1]
    expected = plain_loss(model, *data[0]).item()
    with pytest.warns(UserWarning, match="Splitting the batch into micro-batches is off"):
        assert_same(learner(model, data, use_devices(2)).validate()[0], expected)


def test_a_change_between_two_fits_is_verified_and_nothing_else():
    model, calls = tiny("llama"), []
    model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    learn = learner(model, batches(model)[:1], use_devices(2), valid=[])
    learn.fit(1)
    micro_batches = learn.model_parallel.plan.micro_batches
    assert len(calls) == micro_batches + 3  # The plain pass, and the fast one's two micro-batches
    learn.fit(1)
    assert len(calls) == 2 * micro_batches + 3

    handle = model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: mix_rows(output))
    with pytest.warns(UserWarning, match="Splitting"):
        learn.fit(1)
    assert learn.model_parallel.plan.micro_batches == 1
    handle.remove()
    learn.fit(1)
    assert learn.model_parallel.plan.micro_batches == micro_batches


@pytest.mark.parametrize("noise", [torch.randn_like, lambda output: random.random()], ids=["torch", "python"])
def test_randomness_in_training_is_no_fault_and_hides_none(noise):
    def model_with(hook):
        model = tiny("llama", dropout=0.1)
        mlp = model.model.layers[1].mlp
        mlp.register_forward_hook(lambda module, args, output: hook(output) + (noise(output) if module.training else 0))
        return model

    for hook, expected in ((lambda output: output, []), (count_columns, ["Trimming padding"])):
        model = model_with(hook)
        with warnings.catch_warnings(record=True, action="always") as caught:
            learner(model, batches(model)[:1], use_devices(2), valid=[]).fit(1)
        assert turned_off(caught) == expected


@pytest.mark.parametrize("family", ["llama", "mixtral", "t5"])
def test_rounding_in_bf16_is_no_fault_and_hides_no_large_one(family):
    model = tiny(family).bfloat16()
    model.get_input_embeddings().requires_grad_(False)
    learn = learner(model, batches(model)[:1], use_devices(2), valid=[]).to_bf16()
    with warnings.catch_warnings(record=True, action="always") as caught:
        learn.fit(1)
        assert not turned_off(caught)
        embeddings = (model.get_encoder() if family == "t5" else model).get_input_embeddings()
        embeddings.register_forward_hook(lambda module, args, output: output + output.mean(0) * 3)
        learn.fit(1)
        assert "Splitting the batch into micro-batches" in turned_off(caught)


class TokenBatchNorm(torch.nn.BatchNorm1d):
    def forward(self, inputs):
        return super().forward(inputs.flatten(0, 1)).view_as(inputs)


def test_it_leaves_weights_buffers_and_random_state_untouched():
    def run(verify):
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
        model = tiny("llama", dropout=0.3, rope_parameters=rope, max_position_embeddings=16)
        model.model.layers[0].mlp.act_fn = TokenBatchNorm(48)
        model(torch.ones(2, 40, dtype=torch.long))  # The rotary table now remembers a long row.
        for device in use_devices(2):
            torch.get_device_module(device).manual_seed_all(0)
        torch.manual_seed(0)
        learner(model, [batch(model, (30, 20, 9))] * 2, use_devices(2), callback={"verify": verify}).fit(1)
        return {name: value.cpu() for name, value in [*model.named_parameters(), *model.named_buffers()]}, torch.rand(3)

    assert_same(run(True), run(False), rtol=0, atol=0)


def test_a_trial_in_the_middle_of_an_accumulation_keeps_its_gradients():
    def run(verify):
        model = tiny("gpt2")
        data = [batch(model, (6,)), batch(model, (9, 4, 12, 7))]  # Only the second batch can be cut.
        options = {"verify": verify, "micro_batches": 2}
        learner(model, data, use_devices(2), cbs=[GradientAccumulation(5)], callback=options, valid=[]).fit(1)
        return weights(model)

    assert_same(run(True), run(False), rtol=0, atol=0)


def test_a_model_that_changes_itself_on_short_rows_is_put_back():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "pad_token_id": 0}
    model = hf.BigBirdForMaskedLM(
        hf.BigBirdConfig(vocab_size=VOCAB, block_size=2, num_random_blocks=1, **sizes, **quiet)
    )
    learner(model, [batch(model, (32, 30))], ["cpu"], valid=[]).fit(1)
    assert model.bert.attention_type == "block_sparse"
    assert "Sparse" in type(model.bert.encoder.layer[0].attention.self).__name__


def test_a_loss_with_a_memory_is_called_only_for_real_batches():
    model, calls = tiny("gpt2"), []

    def loss(logits, labels):
        calls.append(len(labels))
        return logits.square().mean()

    learner(model, batches(model), use_devices(2), loss_func=loss, valid=[]).fit(1)
    assert calls == [6, 6, 1]


@pytest.mark.thinned
@pytest.mark.virtual
@pytest.mark.parametrize("options", [{}, {"checkpointing": True}], ids=str)
@pytest.mark.parametrize("length", [10, 64])
def test_it_costs_at_most_two_steps_and_no_memory(options, length):
    original, runs = tiny("llama", num_hidden_layers=6), {}
    for verify in (False, True):
        model = copy.deepcopy(original)
        learn = learner(
            model, [batch(model, [length] * 8)], use_devices(2), callback=options | {"verify": verify}, valid=[]
        )
        with vgpu.measure() as runs[verify]:
            learn.fit(1)
        planned = learn.model_parallel.plan.peak_bytes
        del model, learn
        gc.collect()
    assert runs[False].makespan < runs[True].makespan <= 3 * runs[False].makespan
    for verified, plain, allowed in zip(runs[True].peak_bytes, runs[False].peak_bytes, planned, strict=True):
        assert verified <= max(plain, allowed)


@given(st.lists(st.integers(2, 6), min_size=1, max_size=3), st.data())
def test_the_fingerprints_of_the_parts_add_up(shape, data):
    whole, fingerprint = torch.randn(shape, generator=torch.Generator().manual_seed(0)), Fingerprinter()
    dim = data.draw(st.integers(0, len(shape) - 1))
    order = torch.tensor(data.draw(st.permutations(range(shape[dim]))))
    total = 0
    for indices in order.chunk(2):
        positions = [indices if axis == dim else torch.arange(size) for axis, size in enumerate(shape)]
        total += fingerprint(whole.index_select(dim, indices), Part(whole.shape, positions))
    assert_same(total, fingerprint(whole), atol=1e-4)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=3), st.booleans())
def test_short_rows_keep_their_ends_their_labels_and_their_side(lengths, left):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if left else mask
    ids = mask.cumsum(1) * mask
    whole = Batch(
        {"input_ids": ids, "attention_mask": mask.long()}, (ids.masked_fill(~mask, -100),), (0,) * len(ids), True
    )
    short = shortened(whole, 0, ignores_padding=True)
    kept = short.inputs["attention_mask"].bool()
    assert short.sizes.length <= 13
    assert torch.equal(short.targets[0], short.inputs["input_ids"].masked_fill(~kept, -100))
    for row, length in enumerate(lengths):
        tokens = short.inputs["input_ids"][row][kept[row]].tolist()
        assert (tokens[0], tokens[-1]) == (1, length) and tokens == sorted(set(tokens))
    assert kept[:, -1 if left and not mask.all() else 0].all()


def test_targets_are_found_wherever_they_are():
    model = hooked(count_columns)
    inputs, targets = batch(model, (30, 28, 40, 33, 29), no_target=[0, 1, 2])
    targets[:, 12:] = -100
    assert mends(model, [(inputs, targets)]) == ["Trimming padding"]


def test_what_a_hook_stores_on_the_model_is_taken_back():
    def calibrate(module, args, output):
        module._calls = getattr(module, "_calls", 0) + 1
        if not hasattr(module, "centre"):
            module.centre = output.detach()[0, :3].mean(0)
        return (output - module.centre) * module._calls

    model = tiny("llama")
    model.model.layers[1].mlp.register_forward_hook(calibrate)
    assert mends(model, micro_batches=1) == []


def test_a_hook_that_needs_the_very_batch():
    model, scales = tiny("llama"), torch.arange(1.0, 7.0)[:, None, None]
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: output * scales.to(output.device))
    assert mends(model, batches(model)[:2]) == ["Splitting the batch into micro-batches"]


def test_a_hook_that_comes_during_a_fit_is_verified():
    model = tiny("llama")
    mlp = model.model.layers[1].mlp
    add = Callback(after_step=lambda cb: cb.iter or mlp.register_forward_hook(lambda _, __, output: mix_rows(output)))
    with pytest.warns(UserWarning, match="Splitting the batch into micro-batches is off"):
        learner(model, batches(model), use_devices(2), cbs=[add], valid=[]).fit(1)


def test_features_that_a_hook_collects_line_up_with_the_predictions():
    model, features = tiny("bert", labels=3).eval(), []
    data = batches(model)
    expected = torch.cat([model.bert(**inputs).pooler_output for inputs, _ in data])
    model.bert.pooler.register_forward_hook(lambda module, args, output: features.append(output.cpu()))
    learner(model, data, use_devices(2)).get_preds(dl=data)
    assert_same(torch.cat(features), expected)


@pytest.mark.parametrize("rows", [1, 3])
def test_what_waits_on_the_host_comes_back_with_its_strides(rows):
    """The mask that CUDA's memory-efficient attention saves has padded rows, and its backward kernel needs them."""
    padded = torch.randn(rows + 1, 1, 5, 8, device=use_devices(1)[0], requires_grad=True)
    mask = padded[1:, ..., :5].expand(rows, 4, 5, 5)
    with activations_on_host([]):
        result = mask.sin()
    saved = result.grad_fn._saved_self
    assert saved.data_ptr() != mask.data_ptr()
    assert saved.stride() == mask.stride() and torch.equal(saved, mask)
