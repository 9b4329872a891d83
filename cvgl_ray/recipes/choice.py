"""The built-in recipe of a method that suits a data set."""

from __future__ import annotations

from cvgl_ray.data.dataset import Dataset
from cvgl_ray.data.decode import read_size
from cvgl_ray.errors import InputError
from cvgl_ray.recipes.loading import recipe_names

METHODS = ("pplr", "steam", "uav")
"""Accepted in place of a recipe's name."""


def recipe_for(method: str, dataset: Dataset) -> str:
    """The paper's recipe on a benchmark that has one, and otherwise a laptop-sized one."""
    paper = f"{method}-{dataset.family}"
    for name in (f"{paper}-cross", paper) if "cross" in dataset.name else (paper,):
        if name in recipe_names():
            return name
    if dataset.family not in ("folders", "map", "example"):
        raise InputError(
            f"There is no {method} recipe for {dataset.name}. Name one with --recipe; `cvgl recipes` lists them."
        )
    return f"{method}-street-small" if method != "uav" and _has_panoramas(dataset) else f"{method}-small"


def _has_panoramas(dataset: Dataset) -> bool:
    """A whole sphere is twice as wide as it is high, and a band of one wider still; photos reach 16:9."""
    if dataset.panorama or not dataset.train:
        return dataset.panorama is not None
    sizes = [size for path in dataset.train.queries.paths[:5] if (size := read_size(path))]
    return bool(sizes) and all(width >= 2 * height for height, width in sizes)
