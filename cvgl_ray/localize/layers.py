"""The small pieces that the three networks are made of."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional as F

from cvgl_ray.localize.settings import Transformer

EPSILON = 1e-6
_ATTENTION_HEADS = 4


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.LayerNorm(hidden), nn.GELU(), nn.Linear(hidden, outputs))


def silent_mlp(inputs: int, outputs: int) -> nn.Sequential:
    """One that starts by returning zeros, for a correction to something that already works."""
    layers = mlp(inputs, inputs, outputs)
    for parameter in layers[-1].parameters():
        nn.init.zeros_(parameter)
    return layers


def transformer(shape: Transformer) -> nn.Sequential:
    """Over (B, N, width) sets. It has no dropout, so a step draws no random numbers."""
    layers = (
        nn.TransformerEncoderLayer(
            shape.width, _ATTENTION_HEADS, 4 * shape.width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        for _ in range(shape.layers)
    )
    return nn.Sequential(*layers, nn.LayerNorm(shape.width))


def min_max(values: torch.Tensor) -> torch.Tensor:
    """Onto [0, 1] along the last axis."""
    low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    return (values - low) / (high - low + EPSILON)


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Binary, for each element."""
    return F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")


def pick(values: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """From (Q, K, ...) values, each query's candidates at (Q, ...) places."""
    rows = torch.arange(len(values), device=values.device).view(-1, *[1] * (places.ndim - 1))
    return values[rows, places]
