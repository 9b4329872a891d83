"""What the driver hands to the workers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cvgl_ray import formats
from cvgl_ray.data.dataset import Dataset, Panorama, Split
from cvgl_ray.data.images import Images
from cvgl_ray.data.survey import require_readable
from cvgl_ray.geo.tiles import Tiles
from cvgl_ray.recipes.schema import Recipe
from cvgl_ray.runs.folder import RunFolder
from cvgl_ray.training.ground import Ground


@dataclass(frozen=True, eq=False)
class Exam:
    """The test splits of a data set, with truth. Only scoring sees this."""

    dataset: str
    subset: bool
    splits: list[tuple[Split, Images, Images]]
    key: str
    """Changes with any image, name, pair or protocol."""

    @staticmethod
    def of(dataset: Dataset) -> Exam:
        splits, parts = [], []
        for split in dataset.tests:
            queries, references = require_readable(split)
            splits.append((split, Images(split.queries.paths, queries), Images(split.references.paths, references)))
            tables = (split.pairs, split.semi_pairs, split.queries.positions, split.references.positions)
            parts += [split.protocol, queries, references, split.queries.names, split.references.names]
            parts += [formats.digest(table.tobytes()) for table in tables if table is not None]
        return Exam(dataset.name, dataset.subset, splits, formats.digest(parts))


@dataclass(frozen=True, eq=False)
class Material:
    """What training may learn from."""

    queries: Images
    references: Images
    panorama: Panorama | None
    fakes: dict[str, Images]
    """Ready-made ones, by the name of the stage that asked for them."""
    trusted: dict[str, np.ndarray]
    """True pairs, likewise. Empty in a label-free recipe."""
    reference_positions_m: np.ndarray | None
    """Given only along with true pairs."""
    ground: Ground | None = None
    """For the stages that train on photos of known position."""
    tiles: Tiles | None = None


@dataclass(frozen=True, eq=False)
class Job:
    run: RunFolder
    recipe: Recipe
    keys: dict[str, str]
    """Each stage's hash of its inputs and settings."""
    material: Material
    exam: Exam | None
