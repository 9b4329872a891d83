"""Retrieval tasks from aerial crops of the same places in two years, laid out as `<city>/<year>/<place>.tif`.

The references are the earlier crops. A query is part of the later one, at any heading.
"""

from __future__ import annotations

import csv
import math
from collections.abc import Collection
from pathlib import Path

import numpy as np
from PIL import Image


def cities_in(source: Path) -> list[str]:
    return sorted(path.name for path in source.iterdir() if path.is_dir())


def build(source: Path, out: Path, views: int, cities: Collection[str], seed: int = 0) -> Path:
    """Write `queries/`, `references/` and `pairs.csv`, under random names, unless they are there already."""
    if (out / "pairs.csv").exists():
        return out
    rng, pairs = np.random.default_rng(seed), [("query", "reference")]

    def save(image: Image.Image, folder: str) -> str:
        name = f"{rng.bytes(6).hex()}.jpg"
        (out / folder).mkdir(parents=True, exist_ok=True)
        image.save(out / folder / name, quality=92)
        return name

    for city in cities:
        earlier, later = sorted((source / city).iterdir())
        for path in sorted(earlier.glob("*.tif")):
            reference, scene = save(Image.open(path).convert("RGB"), "references"), Image.open(later / path.name)
            pairs += [(save(_photograph(scene.convert("RGB"), rng), "queries"), reference) for _ in range(views)]
    with (out / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows(pairs)
    return out


def _photograph(scene: Image.Image, rng: np.random.Generator) -> Image.Image:
    """A turned square of 58-66% of the side, up to 6% of the side off centre, and wholly inside the scene."""
    side, heading = scene.width * rng.uniform(0.58, 0.66), rng.uniform(0, 360)
    spread = side * (abs(math.cos(math.radians(heading))) + abs(math.sin(math.radians(heading))))
    x, y = scene.width / 2 + rng.uniform(-1, 1, 2) * min(0.06 * scene.width, (scene.width - spread) / 2)
    upright = scene.rotate(heading, Image.Resampling.BICUBIC, center=(x, y))
    box = (x - side / 2, y - side / 2, x + side / 2, y + side / 2)
    return upright.resize(scene.size, Image.Resampling.BICUBIC, box)
