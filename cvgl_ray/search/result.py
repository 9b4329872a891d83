"""What a neighbour search returns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Neighbors:
    """Best first; equal scores go to the lower id. A `k` larger than the collection is cut to its size."""

    ids: np.ndarray
    """(Q, k) int64: each query's best references."""
    scores: np.ndarray
    """(Q, k) float32 inner products."""
    back_ids: np.ndarray
    """(R, k_back) int64: each reference's best queries."""
    back_scores: np.ndarray
    """(R, k_back) float32."""
