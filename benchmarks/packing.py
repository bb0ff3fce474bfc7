"""Every causal language model that transformers lists, shrunk, on packed rows.

A family must either be refused by name, or give the loss that plain PyTorch gives on the same rows one at a time.
"""

import sys
from collections import defaultdict
from functools import partial
from typing import Any

import pandas as pd
import torch
from families import FAILURES, Verdict, first_sentence, forked, verdict_on_error, warm_up
from shrinking import VOCAB, blank_tokenizer, families, shrunk
from tables import choose, print_table

from blurr_mp.all import HFDataLoaders, LMLoss, hf_learner

LENGTHS = (23, 17, 14, 11, 9, 6)
TOLERANCE = 5e-6


@torch.no_grad()
def plain_row_losses(model: Any, rows: list[torch.Tensor]) -> torch.Tensor:
    logits = (
        model(input_ids=row[None], attention_mask=torch.ones_like(row)[None], use_cache=False).logits for row in rows
    )
    pairs = zip(logits, rows, strict=True)
    return torch.cat([torch.nn.functional.cross_entropy(own[0, :-1], row[1:], reduction="none") for own, row in pairs])


def compare(kind: str, model_type: str) -> Verdict:
    try:
        model = shrunk(kind, model_type).eval()
    except Exception as error:
        return Verdict("not shrunk", first_sentence(error))
    rows = [torch.randint(3, VOCAB - 1, (length,)) for length in LENGTHS]
    expected = plain_row_losses(model, rows).mean().item()

    table = pd.DataFrame({"input_ids": [row.tolist() for row in rows]})
    splits = {"train": table, "validation": table}
    loss = LMLoss(shift=True)
    loss.adds_auxiliary_loss = False
    try:
        dls = HFDataLoaders.from_dataset(splits, blank_tokenizer(), "causal_lm", max_length=42, pack="whole")
        learn = hf_learner(dls, model, loss_func=loss, metrics=[])
        with learn.no_bar(), learn.no_logging():
            found = learn.validate()[0]
    except Exception as error:
        return verdict_on_error(error, type(model).__name__)
    return (
        Verdict("exact") if abs(found - expected) < TOLERANCE else Verdict("WRONG", f"{found:.6f} for {expected:.6f}")
    )


def main(patterns: list[str]) -> None:
    causal = {name: family for name, family in families().items() if family[0] == "causal"}
    names = defaultdict(list)
    warm_up()

    def row(name: str, family: tuple[str, str]) -> dict[str, str]:
        verdict = forked(partial(compare, *family), ranks=1)
        names[verdict.word].append(name.removesuffix("ForCausalLM"))
        return {"Model": name, "Packed": str(verdict)}

    print_table("Each family on packed rows.", (row(*item) for item in choose(causal, patterns).items()))
    summary = ({"Packed": word, "Count": str(len(own)), "Models": ", ".join(own)} for word, own in names.items())
    print_table("In all.", summary)
    if not names.keys().isdisjoint(FAILURES):
        sys.exit("Some family is neither exact nor refused by name.")


if __name__ == "__main__":
    main(sys.argv[1:])
