"""A model that is spread over ranks is called, generates, and serves a second `Learner`."""

import copy

import pytest
import torch
import torch.distributed as dist
from adapted import with_lora
from answering import NEW_TOKENS, TOKENIZER, answer_batches, plain_answers, plain_scores, references_near, writer
from chats import chat_loaders, chat_model, quiet_learner, says
from oracle import assert_same, plain_logits, plain_run
from spreading import DP, INTERLEAVED, PP, SHARD, TP, assert_weights, everyones, layouts, spread, world_size
from texts import text_learner
from transformers import GenerationConfig, Lfm2Config, Lfm2ForCausalLM
from zoo import batch, batches, tiny

from blurr_mp.all import Bleu, ModelParallelCallback, Rouge

pytestmark = pytest.mark.on_ranks


@pytest.mark.thinned(2)
@layouts(DP, SHARD, TP, PP)
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_generate(family, layout):
    model = tiny(family)
    data, prompts = batches(model), batch(model, left=family != "t5")[0]
    _, trained = plain_run(model, data)
    learn = spread(model, data, layout)
    learn.fit(1)
    for options in ({"max_new_tokens": 5}, {"max_new_tokens": 4, "num_beams": 2}):
        found = learn.model.eval().generate(**prompts, **options)
        assert torch.equal(found.cpu(), trained.eval().generate(**prompts, **options))


def placed(model, layout, **kwargs):
    """A `Learner` whose model has been spread over the ranks, and is in evaluation mode."""
    learn = spread(model, [], layout, valid=[batch(model)], **kwargs)
    learn.validate()
    return learn


def assert_generates_alike(learn, plain, ways):
    prompts = batch(plain, left=not plain.config.is_encoder_decoder)[0]
    for way in ways:
        options = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True} | way
        torch.manual_seed(1)
        found = learn.model.generate(**prompts, **options)
        torch.manual_seed(1)
        expected = plain.generate(**prompts, **options)
        assert torch.equal(found.sequences.cpu(), expected.sequences), way
        assert_same(torch.stack(found.logits).cpu(), torch.stack(expected.logits), rtol=1e-3, atol=2e-3)
    return found


WAYS = [{"use_cache": False}, {"num_beams": 3}, {}]


@pytest.mark.thinned(2)
@layouts(PP, INTERLEAVED, PP | SHARD, PP | TP)
@pytest.mark.parametrize("family", ["gpt2", "t5", "gemma2"])
@pytest.mark.virtual_too
def test_a_pipeline_generates_with_only_its_own_weights_and_cache(family, layout):
    model = writer(family)
    plain, learn = copy.deepcopy(model).eval(), placed(model, layout)
    cache = assert_generates_alike(learn, plain, WAYS).past_key_values
    layers = getattr(cache, "self_attention_cache", cache).layers
    keeps_keys = [layer.keys.shape[-1] > 1 for layer in layers]
    assert [sum(ranks) for ranks in zip(*everyones(keeps_keys), strict=True)] == [world_size(layout) // 2] * len(layers)
    assert any(param.numel() == 0 for param in model.parameters())


@pytest.mark.thinned(1)
@layouts(PP | {"pp": 4}, INTERLEAVED)
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_deep_pipeline_generates_with_adapters(family, layout):
    """Each stage has about three blocks, so that some results are not sent."""
    model = with_lora(tiny("t5", num_layers=5) if family == "t5" else writer("llama", num_hidden_layers=12))
    assert_generates_alike(placed(copy.deepcopy(model), layout), model.eval(), WAYS)


@layouts(PP)
def test_a_pipeline_generates_from_running_states(layout):
    model = tiny("llama")
    config = Lfm2Config(**model.config.to_diff_dict() | {"layer_types": ["conv", "full_attention", "conv", "conv"]})
    model = Lfm2ForCausalLM(config)
    assert_generates_alike(placed(copy.deepcopy(model), layout), model.eval(), WAYS)


@pytest.mark.thinned
@layouts(PP, DP, TP)
def test_sampling_follows_the_first_ranks_seed(layout):
    model = writer("gpt2")
    plain, learn = copy.deepcopy(model).eval(), placed(model, layout)
    prompts = batch(model, left=True)[0] | {"do_sample": True, "max_new_tokens": 5}
    torch.manual_seed(0)
    expected = [plain.generate(**prompts) for _ in range(2)]
    torch.manual_seed(dist.get_rank())
    before = torch.get_rng_state()
    assert_same([learn.model.generate(**prompts) for _ in range(2)], expected)
    assert torch.equal(torch.get_rng_state(), before) == (dist.get_rank() > 0)


@layouts(PP)
def test_stages_agree_despite_dropout_and_other_prompts(layout):
    model = writer("gpt2", dropout=0.3)
    learn, prompts = placed(model, layout), batch(model, left=True, seed=dist.get_rank())[0]
    first, second = everyones(learn.model.train().generate(**prompts, do_sample=True, max_new_tokens=6).tolist())
    assert first == second


@layouts(PP)
def test_what_a_pipeline_cannot_generate_is_refused(layout):
    model = writer("llama")
    plain, learn = copy.deepcopy(model).eval(), placed(model, layout)
    refused = {
        "max_time": {"max_time": 1.0},
        "output_attentions": {"output_attentions": True},
        "output_hidden_states": {"generation_config": GenerationConfig(output_hidden_states=True)},
        "StaticCache": {"cache_implementation": "static"},
    }
    for name, options in refused.items():
        with pytest.raises(ValueError, match=name):
            learn.model.generate(**batch(model)[0], max_new_tokens=2, **options)
    assert_generates_alike(learn, plain, [{}])


@layouts(PP)
def test_rouge_and_bleu_in_a_pipeline(layout):
    model = writer("llama")
    answers = plain_answers(model)
    references = references_near(answers)
    metrics = [Rouge(hf_tokenizer=TOKENIZER), Rouge("rouge2"), Bleu(max_new_tokens=NEW_TOKENS)]
    learn = spread(model, answer_batches(model, references), layout, metrics=metrics, lr=0.0)
    learn.fit(1)
    assert list(learn.final_record[2:]) == pytest.approx(plain_scores(answers, references))


@layouts(PP)
def test_a_pipeline_answers_texts(layout):
    model = writer("t5")
    (expected,) = TOKENIZER.batch_decode(plain_answers(model, [[5, 6, 7]], max_new_tokens=50), skip_special_tokens=True)
    learn = text_learner("seq2seq", model, cbs=[ModelParallelCallback(timeout=60, verify=False, **layout)])
    assert learn.predict("w5 w6 w7")[0] == expected
    assert learn.generate(["w5 w6 w7", "w9"])[0] == expected


@layouts(PP)
def test_a_pipeline_answers_conversations(layout):
    model, dls = chat_model(), chat_loaders()
    tokenizer = dls.hf_tokenizer
    inputs = tokenizer.apply_chat_template(says("the cat"), add_generation_prompt=True, return_tensors="pt")
    expected = tokenizer.decode(model.generate(**inputs, max_new_tokens=3)[0, -3:], skip_special_tokens=True).strip()
    learn = quiet_learner(dls, model, cbs=[ModelParallelCallback(timeout=60, verify=False, **layout)])
    learn.validate()
    assert learn.generate([says("the cat"), says("no dog sat on a mat")], max_new_tokens=3)[0] == expected


@pytest.mark.thinned(2)
@layouts(SHARD, PP, TP)
@pytest.mark.virtual_too
def test_the_spread_model_is_used_again(layout):
    model = tiny("t5")
    data = batches(model)
    inputs, targets = data[0]
    expected = plain_logits(model.eval(), inputs, targets)
    _, trained = plain_run(model, data)
    first = spread(model, [], layout, valid=data)
    first.validate()
    assert_same(first.model(inputs | {"labels": targets}).cpu(), expected, atol=1e-5)
    with pytest.raises(ValueError, match="only a part"):
        model.save_pretrained("broken")
    second = spread(model, data, layout)
    second.fit(1)
    assert_weights(second, trained, atol=1e-5)
