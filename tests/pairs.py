"""A loss that the library does not know: of each two rows, the first should be the likelier text."""

import torch
import torch.nn.functional as F
from zoo import batch

from blurr_mp.objectives.objective import Objective, ObjectiveLoss


def margins(logits, labels):
    losses = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none").sum(1)
    return losses[1::2] - losses[0::2]


class Pairs(Objective):
    statistics = ("loss", "ordered")
    group_size = 2
    ignores_padding = True

    def sums(self, logits, labels):
        found = margins(logits, labels)
        return {"loss": -F.logsigmoid(0.1 * found).sum(), "ordered": (found > 0).sum()}


class PairLoss(ObjectiveLoss):
    def objective(self):
        return Pairs()


def plain_pair_loss(model, inputs, labels):
    return -F.logsigmoid(0.1 * margins(model(**inputs).logits, labels)).mean()


@torch.no_grad()
def plain_ordered_share(model, data):
    return torch.cat([margins(model(**inputs).logits, labels) > 0 for inputs, labels in data]).float().mean().item()


def pair_batches(model):
    """Sorting the rows by length would part every pair. The last batch is short."""
    return [batch(model, (12, 3, 4, 11, 10, 2, 5, 9, 7, 7), seed=1), batch(model, (3, 8), seed=2)]
