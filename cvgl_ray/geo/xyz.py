"""A folder of web map tiles, `{zoom}/{x}/{y}.png`, as one raster in Web Mercator."""

from __future__ import annotations

import io
import math
import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from PIL import Image, UnidentifiedImageError
from rasterio import Affine

from cvgl_ray import storage
from cvgl_ray.errors import InputError

_NAME = re.compile(r"(?:(.*)/)?([12]?\d)/(0|[1-9]\d*)/(0|[1-9]\d*)(?:@2x)?\.(?:png|jpe?g|webp)", re.IGNORECASE)
_EQUATOR_M = 2 * math.pi * 6_378_137

Address = tuple[int, int, int]


def find_pyramids(names: Iterable[str]) -> dict[str, dict[Address, str]]:
    """The folders among `names` that hold web map tiles, each with its files by zoom, x and y.

    Numbered folders of other images are told apart by numbers that lie outside the world at their zoom.
    """
    found: dict[str, dict[Address, str]] = defaultdict(dict)
    for match in filter(None, map(_NAME.fullmatch, names)):
        found[match[1] or ""][int(match[2]), int(match[3]), int(match[4])] = match[0]
    return {
        folder: tiles
        for folder, tiles in found.items()
        if all(max(x, y) < 2**zoom for zoom, x, y in tiles) and _is_in_one_place(tiles)
    }


def _is_in_one_place(tiles: Iterable[Address]) -> bool:
    """Whether the deepest zoom is one of aerial imagery, and not a run of numbers from 0 (the Arctic's far west)."""
    zoom, x, y = max(tiles)
    return zoom >= 8 and max(x, y) > 2**zoom / 50


class XyzFolder:
    """The deepest zoom. Rows count from the north, or from the south beside gdal2tiles' `tilemapresource.xml`."""

    crs: str | None = "EPSG:3857"
    is_picture = reduces = False

    def __init__(self, path: str) -> None:
        names = storage.list_visible(path)
        listed = find_pyramids(names).get("", {})
        files = storage.describe([storage.join(path, name) for name in listed.values()])
        tiles = {address: file.name for address, file in zip(listed, files, strict=True) if file.size}
        if not tiles:
            raise InputError(f"{path} is not a folder of map tiles named {{zoom}}/{{x}}/{{y}}.png")
        zoom, from_south = max(tiles)[0], "tilemapresource.xml" in names
        self._tiles = {
            (2**zoom - 1 - y if from_south else y, x): file for (z, x, y), file in tiles.items() if z == zoom
        }
        self.notes = _unused_ground(path, tiles)
        if empty := [file.name for file in files if not file.size]:
            self.notes.append(f"{path}: empty files count as no data. It has {len(empty):,}, such as {empty[0]}")
        self.files = list(self._tiles.values())
        self.block_px = len(_decode(self.files[0]))
        rows, columns = zip(*self._tiles, strict=True)
        self._top, self._left = min(rows), min(columns)
        self.height = (max(rows) + 1 - self._top) * self.block_px
        self.width = (max(columns) + 1 - self._left) * self.block_px
        side = _EQUATOR_M / 2**zoom
        west, north = self._left * side - _EQUATOR_M / 2, _EQUATOR_M / 2 - self._top * side
        self.transform = Affine(side / self.block_px, 0, west, 0, -side / self.block_px, north)

    def block(self, level: int, row: int, column: int) -> np.ndarray | None:
        """One tile as RGBA, or None where the folder has none. `level` is 0."""
        path = self._tiles.get((self._top + row, self._left + column))
        if path is None:
            return None
        pixels = _decode(path)
        if pixels.shape[:2] != (self.block_px, self.block_px) or self.block_px % 16:
            raise InputError(f"{path} is {pixels.shape[1]} x {pixels.shape[0]}; web map tiles are squares of one size")
        pixels[pixels[..., 3] == 0] = 0
        return pixels


def _unused_ground(path: str, tiles: Iterable[Address]) -> list[str]:
    """A note, if the deepest zoom covers only a part of the next, as after a download that was cut short."""
    deepest, above, *_ = [*sorted({zoom for zoom, _, _ in tiles}, reverse=True), -1]
    wider = {(x, y) for zoom, x, y in tiles if zoom == above}
    covered = wider & {(x >> deepest - above, y >> deepest - above) for zoom, x, y in tiles if zoom == deepest}
    if 10 * len(covered) >= 9 * len(wider):
        return []
    return [
        f"{path}: only the deepest zoom is used, and {deepest} reaches {len(covered):,} of the {len(wider):,} tiles of "
        f"zoom {above}. To use all of those, move the folder {deepest} away."
    ]


def _decode(path: str) -> np.ndarray:
    try:
        return np.array(Image.open(io.BytesIO(storage.read_bytes(path))).convert("RGBA"))
    except UnidentifiedImageError:
        raise InputError(f"{path} is not an image. Replace or remove it.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is cut short or damaged ({error})") from None
