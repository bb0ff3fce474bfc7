"""Two ranks, by wall clock, each beside a plain loop on PyTorch's or transformers' own engine."""

import os
import sys
import tempfile
import time
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
import wall_clock
from tables import choose, print_table
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig

VOCAB = 8192
RANK = int(os.environ["RANK"])
DEVICE = torch.device("cuda", RANK) if torch.cuda.device_count() >= 2 else torch.device("cpu")


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_layer": 4, "n_embd": 256, "n_head": 4, "vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 1}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes))


def llama(vocab=VOCAB, depth=4):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": depth, "num_attention_heads": 4}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=vocab, **sizes))


def timed(job, peer, step, learn, batches, note=""):
    theirs, ours = wall_clock.in_alternation(
        lambda: wall_clock.loop_stamps(step, batches), lambda: wall_clock.fit_stamps(learn)
    )
    return wall_clock.row(job, peer, theirs, ours, note=note)


def against_ddp(job, batches, note=""):
    plain = DistributedDataParallel(gpt2().to(DEVICE), bucket_cap_mb=125)
    optimizer = wall_clock.fused_adamw(plain.parameters())

    def step(batch):
        inputs, labels = batch
        share = {name: value[RANK::2] for name, value in inputs.items()}, labels[RANK::2]
        wall_clock.plain_step(plain, optimizer, share)

    return timed(job, "DDP loop", step, wall_clock.learner(gpt2(), batches, dp=2), batches, note)


def equal_rows():
    yield against_ddp("dp=2, equal rows", wall_clock.full_rows(VOCAB, 16, 64, 4))


def unequal_rows():
    generator, batches = torch.Generator().manual_seed(0), []
    for _ in range(7):
        lengths = (40 * (0.6 * torch.randn(16, generator=generator)).exp()).round().long().clamp(min=2)
        mask = torch.arange(lengths.max()) < lengths[:, None]
        ids = torch.randint(2, VOCAB, mask.shape, generator=generator) * mask
        batches.append(({"input_ids": ids, "attention_mask": mask.long()}, ids.masked_fill(~mask, -100)))
    masks = [inputs["attention_mask"] for inputs, _ in batches[1:]]
    limit = sum(mask.numel() for mask in masks) / sum(mask.sum() for mask in masks)
    yield against_ddp("dp=2, log-normal rows", batches, f"At most {limit:.2f}, with no padding")


class LlamaHalf(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.layers, self.rotary = model.model.layers[2 * RANK : 2 * RANK + 2], model.model.rotary_emb
        self.first = model.model.embed_tokens if RANK == 0 else torch.nn.Identity()
        self.last = torch.nn.Sequential(model.model.norm, model.lm_head) if RANK else torch.nn.Identity()

    def forward(self, inputs):
        hidden = self.first(inputs)
        angles = self.rotary(hidden, torch.arange(hidden.shape[1], device=DEVICE)[None])
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=angles)
        return self.last(hidden)


def pipeline():
    """A small vocabulary, so that halving the blocks is the best cut and both sides make it."""
    micro_batches = 4
    batches = wall_clock.full_rows(512, 16, 128, 4)
    half = LlamaHalf(llama(512)).to(DEVICE)

    def loss(logits, labels):
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    schedule = Schedule1F1B(PipelineStage(half, RANK, 2, DEVICE), micro_batches, loss)
    optimizer = wall_clock.fused_adamw(half.parameters())

    def step(batch):
        ids = batch[1].to(DEVICE)
        schedule.step(target=ids, return_outputs=False) if RANK else schedule.step(ids)
        optimizer.step()
        optimizer.zero_grad()

    learn = wall_clock.learner(llama(512), batches, pp=2, micro_batches=micro_batches)
    yield timed("pp=2, equal rows", "1F1B loop", step, learn, batches)


def peak_mib(run, model):
    """The weights and AdamW's two moments, and the most that a step allocates beside them."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    held = sum(getattr(param, "to_local", param.detach)().nbytes for param in model.parameters())
    return (3 * held + int(torch.tensor([change for _, change in changes]).cumsum(0).max())) / 2**20


def tensor_parallel():
    batches, model = wall_clock.full_rows(VOCAB, 8, 64, 4), llama()
    with tempfile.TemporaryDirectory() as scratch:
        dist.broadcast_object_list(folder := [scratch])
        model.save_pretrained(folder[0])
        dist.barrier()
        plain = hf.AutoModelForCausalLM.from_pretrained(
            folder[0], distributed_config=DistributedConfig(tp_size=2)
        ).train()
        dist.barrier()
    kinds = {type(param) for param in plain.parameters()}  # One fused call cannot mix DTensors with plain tensors.
    optimizer = wall_clock.fused_adamw(
        [{"params": [p for p in plain.parameters() if type(p) is kind]} for kind in kinds]
    )
    learn = wall_clock.learner(model, batches, tp=2)

    def step(batch):
        wall_clock.plain_step(plain, optimizer, batch)

    yield timed("tp=2, Llama", "transformers' tp", step, learn, batches)
    theirs, ours = peak_mib(lambda: step(batches[0]), plain), peak_mib(lambda: learn.fit(1), model)
    yield wall_clock.row("tp=2, a rank's peak", "transformers' tp", theirs, ours, unit="{:.0f} MiB")


class Delayed:
    """An all-reduce that ends no sooner than `seconds` after it began, as over a slow link."""

    seconds, count, real = 0.0, 0, staticmethod(dist.all_reduce)

    def __init__(self, tensor, *args, async_op=False, **kwargs):
        activation = tensor.dim() == 3
        Delayed.count += activation
        self.due = time.perf_counter() + self.seconds * activation
        self.work = self.real(tensor, *args, async_op=True, **kwargs)
        if not async_op:
            self.wait()

    def wait(self):
        self.work.wait()
        time.sleep(max(0, self.due - time.perf_counter()))


def overlap():
    batches = wall_clock.full_rows(512, 16, 128, 3)
    serial, halved = (
        wall_clock.learner(llama(512, depth=8), batches, tp=2, overlap=choice) for choice in (False, True)
    )

    def stamps(learn, delay):
        with mock.patch.object(dist, "all_reduce", Delayed), mock.patch.object(Delayed, "seconds", delay):
            return wall_clock.fit_stamps(learn)

    (base,) = wall_clock.in_alternation(lambda: stamps(serial, 0), rounds=1)
    sums = Delayed.count / 2 / len(batches)
    dist.broadcast_object_list(box := [0.3 * base / sums])
    (delay,) = box
    runs = [partial(stamps, learn, seconds) for seconds in (0, delay) for learn in (serial, halved)]
    base, halved_base, theirs, ours = wall_clock.in_alternation(*runs)
    added = theirs - base
    hidden = f"{1 - (ours - halved_base) / added:.0%} of the delay hidden; {(theirs - ours) / added:.0%} net"
    job = f"tp=2, {delay * 1e3:.0f} ms added to each sum"
    yield wall_clock.row(job, "overlap=False", theirs, ours, note=hidden)


if __name__ == "__main__":
    hf.logging.disable_progress_bar()
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    jobs = {job.__name__: job for job in (equal_rows, pipeline, unequal_rows, tensor_parallel, overlap)}
    chosen = choose(jobs, sys.argv[1:])
    print_table("Two ranks, by wall clock.", (row for job in chosen.values() for row in job()))
    dist.destroy_process_group()
