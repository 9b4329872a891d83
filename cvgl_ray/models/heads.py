"""Spatial attention heads: (B, N, C) feature maps in, (B, heads * C) descriptors out."""

from __future__ import annotations

import torch
from torch import nn

from cvgl_ray.models.backbone import grid_rows

_AVERAGE_WEIGHT = 0.2  # the mean feature is far longer than its variation with bearing


class ParallelLinear(nn.Module):
    """One independent `nn.Linear` per attention head, as a single batched product: (H, B, in) to (H, B, out)."""

    def __init__(self, heads: int, inputs: int, outputs: int, *, bias: bool) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(heads, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(heads, 1, outputs).uniform_(-bound, bound)) if bias else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x @ self.weight
        return y if self.bias is None else y + self.bias


class Safa(nn.Module):
    """Spatial-aware feature aggregation as UCVGL and PPLR use it: pooled over channels, with no activation."""

    def __init__(self, cells: int, heads: int) -> None:
        super().__init__()
        hidden = max(cells // 2, 1)
        self.squeeze = ParallelLinear(heads, cells, hidden, bias=True)
        self.expand = ParallelLinear(heads, hidden, cells, bias=True)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return _aggregate(features, self.expand(self.squeeze(features.amax(2))))

    @torch.no_grad()
    def attend_by_bearing(self, size: tuple[int, int], panorama: bool) -> None:
        """Make the maps 1, cos b, sin b, cos 2b, ... of each cell's bearing b from the camera.

        A panorama and its overhead image then pool the same directions, which a random start is slow to find.
        """
        assert self.expand.bias is not None
        heads, _, cells = self.expand.bias.shape
        rows = grid_rows(cells, size)
        down, right = torch.meshgrid(
            *((torch.arange(n) + 0.5) * 2 / n - 1 for n in (rows, cells // rows)), indexing="ij"
        )
        # Most of what both views show is near the camera: low in a panorama, and central from above.
        bearing = right * torch.pi if panorama else torch.atan2(right, -down)
        nearness = (1 + down) if panorama else torch.exp(-(right**2 + down**2))
        head = torch.arange(heads).view(-1, 1, 1)
        phases = (head + 1) // 2 * bearing
        maps = (torch.where(head % 2 == 1, phases.cos(), phases.sin()) * nearness / nearness.mean()).flatten(1)
        maps = maps - maps.mean(1, keepdim=True)
        maps[0] = _AVERAGE_WEIGHT * (nearness / nearness.mean()).flatten()
        self.expand.bias.copy_(maps[:, None])
        self.expand.weight.zero_()


class Ssa(nn.Module):
    """STEAM's stable spatial-aware module (section 3.2): pooled over space, then tanh(W2 ReLU(W1 x))."""

    def __init__(self, cells: int, channels: int, heads: int) -> None:
        super().__init__()
        self.squeeze = ParallelLinear(heads, channels, channels // 2, bias=False)
        self.expand = ParallelLinear(heads, channels // 2, cells, bias=False)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return _aggregate(features, self.expand(self.squeeze(features.amax(1)).relu()).tanh())


def _aggregate(features: torch.Tensor, attention: torch.Tensor) -> torch.Tensor:
    """Sum (B, N, C) features under each of the (H, B, N) attention maps, and join the sums head by head."""
    return (attention.transpose(0, 1) @ features).flatten(1)
