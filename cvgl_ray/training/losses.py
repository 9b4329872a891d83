"""Symmetric InfoNCE over a batch in which row i of one view matches row i of the other."""

from __future__ import annotations

import torch
from torch.nn import functional as F


def info_nce(
    logits: torch.Tensor,
    smoothing: float = 0.0,
    weights: torch.Tensor | None = None,
    labelled: torch.Tensor | None = None,
) -> torch.Tensor:
    """The weighted mean (PPLR's eq. 9) of each pair's row and column cross-entropy, for (B, B) scaled similarities.

    With `labelled`, UCVGL's rule: one more class with logit 0, which is the target of the unlabelled pairs.
    """
    count = len(logits)
    both = torch.cat([logits, logits.T])
    targets = torch.arange(count, device=logits.device)
    if labelled is not None:
        both, targets = F.pad(both, (0, 1)), torch.where(labelled, targets, count)
    losses = F.cross_entropy(both, targets.repeat(2), label_smoothing=smoothing, reduction="none").view(2, -1).mean(0)
    return losses.mean() if weights is None else (weights * losses).sum() / (weights.sum() + 1e-12)


def overlap_info_nce(logits: torch.Tensor, ious: torch.Tensor, slope: float) -> torch.Tensor:
    """The less a pair overlaps, the more its label is smoothed (the LocFusion paper's eqs. 5-8)."""
    kept = torch.sigmoid(slope * ious)
    targets = kept.diag() + (1 - kept[:, None]) / len(logits)
    return F.cross_entropy(torch.cat([logits, logits.T]), targets.repeat(2, 1))


def margin_weights(margins: torch.Tensor, lowest: float) -> torch.Tensor:
    """A batch's margins mapped linearly onto [lowest, 1], without gradient (PPLR's eq. 2)."""
    low, high = margins.detach().aminmax()
    return lowest + (1 - lowest) * (margins.detach() - low) / (high - low + 1e-12)


def pair_quality(similarities: torch.Tensor) -> torch.Tensor:
    """Each pair's similarity less that of its row's hardest negative (PPLR's eq. 1)."""
    diagonal = torch.eye(len(similarities), dtype=torch.bool, device=similarities.device)
    return similarities.diagonal() - similarities.masked_fill(diagonal, -1).amax(1)
