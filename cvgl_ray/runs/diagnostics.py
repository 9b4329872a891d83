"""Truth joined to frozen selections, on the driver: how many pairs each step kept, and how many were right."""

from __future__ import annotations

import functools

import numpy as np

from cvgl_ray import storage
from cvgl_ray.runs.folder import RunFolder
from cvgl_ray.training import selections


class Diagnostics:
    def __init__(self, run: RunFolder) -> None:
        self.run = run

    def of_epoch(self, stage: str, epoch: int) -> dict[str, float]:
        """In per cent: `coverage/STEP` of the queries and, if the training pairs are known, `precision/STEP`.

        The precision of the step `nearest` is R@1 on the training images at the start of the epoch.
        """
        if not storage.exists(selections.path_of(self.run.stage(stage), epoch)):
            return {}
        metrics = {}
        for step, pairs in selections.read(self.run.stage(stage), epoch).items():
            metrics[f"coverage/{step}"] = 100 * len(np.unique(pairs[:, 0])) / self._query_count
            if len(self._truth):
                metrics[f"precision/{step}"] = 100 * float(np.isin(_codes(*pairs.T), self._truth).mean())
        return metrics

    def history(self, stage: str) -> list[dict[str, float]]:
        return [row | self.of_epoch(stage, row["epoch"]) for row in self.run.history(stage)]

    @functools.cached_property
    def _query_count(self) -> int:
        return len(storage.read_table(self.run.file("data", "train", "queries.parquet")))

    @functools.cached_property
    def _truth(self) -> np.ndarray:
        table = storage.read_table(self.run.file("data", "train", "pairs.parquet"))
        return _codes(table["query"].to_numpy(), table["reference"].to_numpy())


def _codes(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    return queries << 32 | references
