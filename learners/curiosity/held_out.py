"""These figures say how well the state model predicts episodes that it never trained on."""

from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from playfield.learners.curiosity.network import CHANGES, surprise

_STAYS = CHANGES.index("stays")


def counts(happened: Tensor, chosen: Tensor) -> Tensor:
    """Return how often each change happened (V, 3), in the chosen steps (...) or cells (..., V)."""
    kinds = happened[..., None] == torch.arange(len(CHANGES), device=happened.device)
    if chosen.ndim < happened.ndim:
        chosen = chosen[..., None]
    return (kinds & chosen[..., None]).flatten(0, -3).sum(0).float()


def figures(
    log_probs: Tensor, happened: Tensor, trained_on: Tensor, names: Sequence[str]
) -> dict[str, float]:
    """Score `log_probs` (steps, V, 3) against what `happened` (steps, V). `trained_on` is the
    `counts` of training.

    Accuracy scores the likeliest change. Balanced accuracy is the mean recall of the changes that
    occur, and scores the answer that is best for it: the likeliest relative to how often training
    saw it. Its means, for the model and for always "stays", are over the variables that change.
    """
    lifted = (log_probs - trained_on.log()).masked_fill(trained_on == 0, -torch.inf)
    occur = counts(happened, torch.ones_like(happened, dtype=torch.bool))
    balanced = (counts(happened, lifted.argmax(2) == happened) / occur).nanmean(1).tolist()
    accuracy = (log_probs.argmax(2) == happened).float().mean(0).tolist()
    # To answer "stays" always recalls all of that change, and none of any other.
    stays = ((occur[:, _STAYS] > 0).float() / (occur > 0).sum(1)).tolist()
    result = {"loss": surprise(log_probs, happened).mean().item()}
    changing = [n for n in range(len(names)) if stays[n] < 1]
    if changing:
        result["balanced_accuracy"] = fmean(balanced[n] for n in changing)
        result["stays_balanced_accuracy"] = fmean(stays[n] for n in changing)
    for n, name in enumerate(names):
        result |= {f"accuracy_{name}": accuracy[n], f"balanced_accuracy_{name}": balanced[n]}
    return result
