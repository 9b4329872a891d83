"""The LocFusion paper's global retrieval (eqs. 1-9), as in Game4Loc: photos against the tiles that they overlap."""

from __future__ import annotations

import numpy as np
import torch

from cvgl_ray.data.augment.apply import augment_pair
from cvgl_ray.errors import InputError
from cvgl_ray.pairs.exclusive import exclusive_batches
from cvgl_ray.training.losses import overlap_info_nce
from cvgl_ray.training.settings import Retrieval
from cvgl_ray.training.stage import Batch, Epoch, Source
from cvgl_ray.training.stages.contrastive import ContrastiveStage


class RetrievalStage(ContrastiveStage):
    schedule: Retrieval
    ious: list[np.ndarray]

    def plan(self, epoch: int) -> Epoch:
        context, settings, ground = self.context, self.schedule, self.context.ground
        assert ground is not None
        related, ious = ground.overlaps
        usable = np.isin(related[:, 0], ground.for_encoder) & (ious > settings.min_iou)
        pairs, ious, rng = related[usable], ious[usable], context.rng(epoch)
        batches: list[np.ndarray] = []
        while len(batches) < settings.batches.min_steps:
            room = settings.max_steps - len(batches) if settings.max_steps else None
            batches += exclusive_batches(pairs, related, settings.batches.size, rng, room)
            if len(batches[-1]) < 2:
                raise InputError(
                    f"{context.name} has {len(pairs):,} pairs with an IoU above min_iou={settings.min_iou:g}, and "
                    "no two of them show different ground. It needs photos of more places, or smaller tiles."
                )
        self.ious = [ious[rows] for rows in batches]
        return Epoch(
            [
                Source(context.queries, self.architecture.query_size, [pairs[rows, 0] for rows in batches]),
                Source(context.references, self.architecture.reference_size, [pairs[rows, 1] for rows in batches]),
            ],
            {"count/pairs": len(pairs)},
        )

    def images(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        return augment_pair(batch.pixels[0], batch.pixels[1], self.schedule.augment, batch.draws)

    def loss(self, queries: torch.Tensor, references: torch.Tensor, step: int) -> torch.Tensor:
        if self.schedule.overlap_slope is None:
            return super().loss(queries, references, step)
        logits = queries[:, 0] @ references[:, 0].T * self.log_scale.exp()
        return overlap_info_nce(logits, torch.as_tensor(self.ious[step]).to(logits), self.schedule.overlap_slope)
