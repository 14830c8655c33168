"""The mixture is scored on episodes that were never trained on.

A style that was inferred from the very actions that are scored would flatter the mixture. So each
half of an episode is scored under the style that its other half shows.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from playfield.learners.styles import loss


def figures(batches: Iterable[tuple[dict[str, Tensor], list[Tensor]]]) -> dict[str, float]:
    """Return the mixture's loss, and each stage's accuracy and KL divergence between its heads.

    Each batch comes with the log-probabilities (G, S, K, A) of the stages so far.
    """
    rows = []
    for batch, stages in batches:
        action = batch["action"]
        half = 2 * batch["episode"][:, None] + batch["late"].long()
        log_p = loss.taken(stages[0], action)
        hits = torch.stack([each.argmax(3) == action[..., None] for each in stages], 3)
        kl = torch.stack([loss.pairwise_kl(each) for each in stages], 2)
        rows.append([column[batch["mask"]].cpu() for column in (half, log_p, hits, kl)])
    if not rows:
        return {}
    half, log_p, hits, kl = (torch.cat(column) for column in zip(*rows, strict=True))
    evidence = log_p.new_zeros(int(half.max()) + 2, log_p.shape[1]).index_add_(0, half, log_p)
    other_half = half ^ 1
    log_z = evidence[other_half].log_softmax(1)
    accuracy = (hits * log_z.exp()[..., None]).sum(1).mean(0)
    result = {"loss": loss.mixture_loss(log_p[:, None], log_z).mean().item()}
    for prefix, stage_accuracy, stage_kl in zip(
        ("", "second_"), accuracy, kl.mean(0), strict=False
    ):
        result[f"{prefix}accuracy"] = stage_accuracy.item()
        result[f"{prefix}kl"] = stage_kl.item()
    return result
