"""An atlas opened for alignment. A file is read when a search first needs it."""

from __future__ import annotations

import functools

import cv2
import numpy as np
import pyarrow as pa

from cvgl_ray import storage
from cvgl_ray.align.grid import REACH, Cells, Field, cell_side, photo_side
from cvgl_ray.geo.mercator import to_world, unit_m
from cvgl_ray.geo.warping import render
from cvgl_ray.index.atlas.layout import FEATURES, PIXEL_LEVELS, PIXELS, SHEETS, TILE_PX, TILES, Layout, Part
from cvgl_ray.index.blobs import Blob, damage
from cvgl_ray.index.shards import LayerFile


class Atlas:
    """The `Ground` of an index."""

    def __init__(self, folder: str, layout: Layout) -> None:
        self.folder, self.layout = folder, layout
        self._parts = {(i, part.x, part.y): part for i, mosaic in enumerate(layout.mosaics) for part in mosaic.parts}
        self._tile = functools.lru_cache(1024)(self._read_tile)  # 256 MB
        self._pixels = functools.lru_cache(128)(self._open_pixels)
        self.fields = [field for place, part in self._parts.items() for field in self._fields(place[0], part)]

    def describer_weights(self) -> bytes:
        return storage.read_bytes(storage.join(self.folder, self.layout.describer.path))

    def pixel(self, mosaic: int) -> float:
        return self.layout.mosaics[mosaic].pixel

    def render(self, mosaic: int, corners: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        # Coordinates pass 0 and 1 at the antimeridian, and no pixel is negative: so the raster starts a world early.
        tiles = 2 ** self.layout.mosaics[mosaic].zoom

        def block(level: int, row: int, column: int) -> np.ndarray | None:
            return self._tile(int(mosaic), level, column - (tiles >> level), row)

        world_px = tiles * TILE_PX
        return render(
            block, TILE_PX, np.array([3, 1]) * world_px, np.add(corners, (1, 0)) * world_px, size, PIXEL_LEVELS
        )

    def map_at(self, mosaic: int, position: np.ndarray) -> str:
        """The name of the mosaic's map that a position lies in, or nearest to."""
        maps = self.layout.mosaics[mosaic].maps
        bounds = np.array([entry.bounds for entry in maps])
        apart = np.abs((to_world(position) - bounds.mean(1) + 0.5) % 1 - 0.5) - np.ptp(bounds, axis=1) / 2
        return maps[int(np.maximum(apart, 0).sum(1).argmin())].name

    def _fields(self, mosaic: int, part: Part) -> list[Field]:
        bounds = np.array([[part.x, part.y], [part.x + 1, part.y + 1]]) * self.layout.mosaics[mosaic].part_side
        metres, fields = float(unit_m(bounds.mean(0))), []
        for level, count in zip(map(int, part.cells), part.cells.values(), strict=True):
            cells = functools.cache(functools.partial(self._cells, part, level))
            fields.append(Field(mosaic, level, photo_side(level) * metres, bounds, count, cells))
        return fields

    def _cells(self, part: Part, level: int) -> Cells:
        sheets = self._table(part.files[SHEETS])
        starts = np.cumsum([0, *(sheets["width"].to_numpy() * sheets["height"].to_numpy())])
        ids = np.flatnonzero(sheets["level"].to_numpy() == level)
        first, found = starts[ids[0]], []
        features = np.array(LayerFile(self.folder, part.files[FEATURES]).rows(first, starts[ids[-1] + 1] - first))
        for start, sheet in zip(starts[ids] - first, sheets.take(ids).to_pylist(), strict=True):
            width, height = sheet["width"], sheet["height"]
            ground = features[start : start + width * height].any(1).reshape(height, width)
            down, across = (np.argwhere(ground[REACH:-REACH, REACH:-REACH]) + REACH).T
            centres = (np.column_stack([across + sheet["x"], down + sheet["y"]]) + 0.5) * cell_side(level)
            found.append((start + down * width + across, np.full(len(down), width), centres))
        return Cells(features, *map(np.concatenate, zip(*found, strict=True)))

    def _open_pixels(self, mosaic: int, x: int, y: int) -> tuple[pa.NativeFile, dict[tuple[int, ...], list[int]]]:
        files = self._parts[mosaic, x, y].files
        rows = np.column_stack(self._table(files[TILES]).columns).tolist()
        return storage.open_file(storage.join(self.folder, files[PIXELS].path)), {tuple(r[:3]): r[3:] for r in rows}

    def _read_tile(self, mosaic: int, level: int, x: int, y: int) -> np.ndarray | None:
        place = mosaic, x >> PIXEL_LEVELS - 1 - level, y >> PIXEL_LEVELS - 1 - level
        if place not in self._parts:
            return None
        file, tiles = self._pixels(*place)
        if (level, x, y) not in tiles:
            return None
        start, jpeg, png = tiles[level, x, y]
        data = np.frombuffer(storage.read_range(self.folder, file, start, jpeg + png), np.uint8)
        colour = cv2.imdecode(data[:jpeg], cv2.IMREAD_COLOR)
        opacity = cv2.imdecode(data[jpeg:], cv2.IMREAD_GRAYSCALE) if png else None
        if colour is None or (png and opacity is None):
            raise damage(self.folder, self._parts[place].files[PIXELS].path)
        tile = cv2.cvtColor(colour, cv2.COLOR_BGR2RGBA)
        if opacity is None:
            return tile
        return cv2.min(tile, cv2.merge([opacity] * 4))  # JPEG smears colour into the gaps

    def _table(self, blob: Blob) -> pa.Table:
        try:
            return storage.read_table(storage.join(self.folder, blob.path))
        except (OSError, pa.ArrowInvalid) as error:
            raise damage(self.folder, blob.path) from error
