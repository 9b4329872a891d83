"""Whole rows of float32 scores: for small inputs, and for the rows that a shortlist cannot settle."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from cvgl_ray.search.products import product
from cvgl_ray.search.vectors import rows_per_chunk

_STRIPE_SCORES = 2**26
_COLUMNS = 4096


def stripes(
    left: torch.Tensor, right: torch.Tensor, rows: torch.Tensor, block: int | None = None
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Some of `rows` at a time, with their scores against all of `right`. Equal vectors of `right` tie."""
    if len(rows) == 0:
        return
    copies, originals = duplicates(right)
    height = min(len(rows), block or max(1, min(4096, _STRIPE_SCORES // len(right))))
    stripe = left.new_empty(height, len(right))
    for some in rows.split(height):
        vectors, scores = left[some], stripe[: len(some)]
        for start in range(0, len(right), _COLUMNS):
            scores[:, start : start + _COLUMNS] = product(vectors, right[start : start + _COLUMNS])
        scores[:, copies] = scores[:, originals]
        yield some, scores


def top(scores: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The `k` best scores of each row and their columns, best first. Equal scores go to the lower column."""
    if k == 1:
        values, columns = scores.max(1, keepdim=True)
        return values, columns
    values, columns = scores.topk(min(k + 1, scores.shape[1]), dim=1)
    tied = (values[:, 1:] == values[:, :-1]).any(1).nonzero()[:, 0]
    values, columns = values[:, :k], columns[:, :k]
    if len(tied):
        position = torch.arange(scores.shape[1], device=scores.device)
        for rows in tied.split(rows_per_chunk(scores.shape[1], scores.device)):
            # A float's sign and magnitude as one ordered integer, with the column as its lower half.
            bits = scores[rows].view(torch.int32)
            ordered = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
            columns[rows] = (ordered.long() * 2**32 - position).topk(k, dim=1).indices
    return values, columns


def duplicates(vectors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows that repeat an earlier row, and for each the first row that equals it."""
    device, width = vectors.device, vectors.shape[1]
    step = rows_per_chunk(width, device)
    weights = torch.randint(2**62, (width,), generator=torch.Generator().manual_seed(0)).to(device)
    # Integer sums do not depend on their order. Adding zero turns -0.0 into 0.0.
    hashes = torch.cat([(part + 0.0).view(torch.int32).long().mul_(weights).sum(1) for part in vectors.split(step)])
    ids = torch.arange(len(vectors), device=device)
    firsts, open_ids = ids.clone(), ids
    while len(open_ids):
        distinct, groups = hashes[open_ids].unique(return_inverse=True)
        if len(distinct) == len(open_ids):
            break
        leaders = torch.empty_like(distinct).scatter_reduce_(0, groups, open_ids, "amin", include_self=False)[groups]
        followers = leaders != open_ids
        open_ids, leaders = open_ids[followers], leaders[followers]
        parts = zip(open_ids.split(step), leaders.split(step), strict=True)
        equal = torch.cat([(vectors[some] == vectors[theirs]).all(1) for some, theirs in parts])
        firsts[open_ids[equal]] = leaders[equal]
        open_ids = open_ids[~equal]
    copies = (firsts != ids).nonzero()[:, 0]
    return copies, firsts[copies]
