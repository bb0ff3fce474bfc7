"""A checkpointed block's MLP over pieces of a row."""

import adapted
import oracle
import pytest
import torch
import zoo
from hardware import vgpu
from torch.nn.utils import prune
from torch.utils.flop_counter import FlopCounterMode

from blurr_mp.model.dry_run import twin
from blurr_mp.model.structure import read_structure
from blurr_mp.step.pieces import can_run_in_pieces
from blurr_mp.step.transforms import StepSetup, transformed

WHOLE = {"checkpointed": range(4)}
IN_PIECES = WHOLE | {"mlp_tokens": 20}


def has_mlps(model):
    return can_run_in_pieces(model, read_structure(model).blocks)


@pytest.mark.parametrize(("family", "lora"), [("llama", True), ("gemma2", False), ("t5", False), ("gpt2", False)])
def test_pieces_give_the_gradients_of_the_whole(family, lora):
    model = zoo.tiny(family)
    assert has_mlps(model) and has_mlps(twin(model))
    model = adapted.with_lora(model) if lora else model
    batch = zoo.batch(model)
    oracle.assert_same(adapted.step(model, batch, IN_PIECES), adapted.step(model, batch))


def test_an_mlp_whose_input_has_no_gradient():
    model = adapted.with_lora(zoo.tiny("llama"), target_modules=["up_proj"])
    batch = zoo.batch(model)
    oracle.assert_same(adapted.step(model, batch, IN_PIECES), adapted.step(model, batch))


def test_each_piece_is_recomputed_with_its_own_dropout():
    model = adapted.with_lora(zoo.tiny("llama"), lora_dropout=0.3)
    batch = zoo.batch(model)
    found = adapted.step(model, batch, IN_PIECES)

    def split_by_hand(mlp, hidden):
        pieces = hidden.flatten(0, 1).split(20)
        return torch.cat([type(mlp).forward(mlp, piece) for piece in pieces]).view_as(hidden)

    for block in model.get_base_model().model.layers:
        block.mlp.forward = split_by_hand.__get__(block.mlp)
    oracle.assert_same(found, adapted.step(model, batch))


def test_pieces_add_no_matrix_product():
    model, flops = zoo.tiny("llama"), []
    read_structure(model)
    for setup in (WHOLE, IN_PIECES):
        with FlopCounterMode(display=False) as counter:
            adapted.step(model, zoo.batch(model), setup)
        flops.append(counter.get_total_flops())
    assert flops[0] == flops[1]


@pytest.mark.virtual
def test_the_wide_activations_never_exist_whole():
    model = zoo.tiny("llama", num_hidden_layers=1, intermediate_size=2048).requires_grad_(False)
    model.model.embed_tokens.requires_grad_()
    blocks, ids = read_structure(model).blocks, torch.ones(8, 64, dtype=torch.long, device="vgpu:0")
    model.to("vgpu:0")
    before = vgpu.memory_allocated(0)
    with vgpu.measure() as run, transformed(model, blocks, StepSetup(**IN_PIECES)):
        model.model(ids, use_cache=False).last_hidden_state.sum().backward()
    assert run.peak_bytes[0] - before < ids.numel() * 2048 * 4


def test_what_may_not_treat_tokens_alone_is_left_whole():
    hooked, pruned, mixing = (zoo.tiny("llama") for _ in range(3))
    hooked.model.layers[1].mlp.act_fn.register_forward_hook(lambda *_: None)
    prune.l1_unstructured(pruned.model.layers[0].mlp.up_proj, "weight", 0.5)
    mixing.model.layers[2].mlp.act_fn = torch.nn.Softmax(dim=1)
    assert not any(map(has_mlps, [hooked, pruned, mixing, zoo.with_router_loss()]))
    batch = zoo.batch(mixing)
    oracle.assert_same(adapted.step(mixing, batch, IN_PIECES), adapted.step(mixing, batch))
