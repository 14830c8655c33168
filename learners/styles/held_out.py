"""Scores on episodes that were never trained on.

A style that was inferred from the very actions that are scored would flatter the mixture. So each
half of an episode is scored under the style that its other half shows.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from playfield.learners.styles import loss


def figures(batches: Iterable[tuple[dict[str, Tensor], list[Tensor]]]) -> dict[str, float]:
    """Each batch comes with the log-probabilities (G, S, K, A) of the stages so far."""
    rows = []
    for batch, stages in batches:
        action, mask = batch["action"], batch["mask"]
        columns = (
            2 * batch["episode"][:, None] + batch["late"],
            loss.taken(stages[0], action),
            torch.stack([each.argmax(3) == action[..., None] for each in stages], 3),
            torch.stack([loss.pairwise_kl(each) for each in stages], 2),
        )
        rows.append([column[mask].cpu() for column in columns])
    if not rows:
        return {}
    half, log_p, hits, kl = map(torch.cat, zip(*rows, strict=True))
    evidence = log_p.new_zeros(int(half.max()) + 2, log_p.shape[1]).index_add_(0, half, log_p)
    log_z = evidence[half ^ 1].log_softmax(1)
    accuracy = (hits * log_z.exp()[..., None]).sum(1).mean(0)
    result = {"loss": loss.mixture_loss(log_p[:, None], log_z).mean().item()}
    for prefix, right, apart in zip(("", "second_"), accuracy, kl.mean(0), strict=False):
        result |= {f"{prefix}accuracy": right.item(), f"{prefix}kl": apart.item()}
    return result
