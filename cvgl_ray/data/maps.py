"""References that know where they are: maps cut into tiles, and folders of small georeferenced crops."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from cvgl_ray import storage
from cvgl_ray.data.dataset import Collection
from cvgl_ray.data.views import view_path
from cvgl_ray.data.wording import count, some
from cvgl_ray.errors import InputError
from cvgl_ray.geo.distance import to_local_m
from cvgl_ray.geo.maps import Map, open_map
from cvgl_ray.geo.pyramid import Tiling, cut
from cvgl_ray.geo.tiles import Tiles
from cvgl_ray.geo.warping import edges
from cvgl_ray.geo.xyz import find_pyramids

MAX_CROP_PX = 640
"""A georeferenced image up to this size is a tile already."""

_ALWAYS_MAPS = ("mbtiles", "gpkg", "vrt")
_MAYBE_MAPS = ("tif", "tiff", "jp2")
_NOT_IMAGES = (*_ALWAYS_MAPS, "jp2")
_PICTURES = ("jpg", "jpeg", "png", "bmp", "webp")
_WORLD_FILES = ("jgw", "jpgw", "jpegw", "pgw", "pngw", "bpw", "tfw", "wld")
_PROBES = 32  # TIFFs opened to learn that a large folder holds plain images
_MAX_TURN_DEG = 5  # grid north is up to 3 degrees off true north in UTM


def find_maps(folder: str, names: Sequence[str]) -> tuple[dict[str, Map], dict[str, str]]:
    """The maps among a folder's files, by name; and why each other file that might have been one is not."""
    maps = {name: open_map(storage.join(folder, name).rstrip("/")) for name in find_pyramids(names)}
    parts = {name: name.lower().rpartition(".")[::2] for name in names}
    placed = {stem for stem, suffix in parts.values() if suffix in _WORLD_FILES}
    sidecars = {stem.removesuffix(".aux") for stem, suffix in parts.values() if suffix == "xml"}
    likely, possible = [], []
    for name, (stem, suffix) in parts.items():
        described = stem in placed or name.lower() in placed or name.lower() in sidecars
        if suffix in _ALWAYS_MAPS or (described and suffix in _PICTURES + _MAYBE_MAPS):
            likely.append(name)
        elif suffix in _MAYBE_MAPS:
            possible.append(name)
    faults: dict[str, str] = {}

    def try_each(candidates: Sequence[str]) -> None:
        for name in candidates:
            try:
                maps[name] = placed_map(storage.join(folder, name))
            except InputError as error:
                faults[name] = str(error)

    try_each([*likely, *possible[:: len(possible) // _PROBES + 1]])
    if maps:
        try_each([name for name in possible if name not in maps and name not in faults])
    return dict(sorted(maps.items())), faults


def placed_map(path: str) -> Map:
    """The map at `path`. Raises InputError, saying what is missing, unless it is georeferenced."""
    source = open_map(path)
    if not source.pixel_m > 0:
        raise InputError(f"The pixels of {path} have no size on the ground. Check its georeferencing.")
    return source


def is_crop(source: Map) -> bool:
    """Whether the file can serve as a tile as it is: small, 8-bit, and north up."""
    if not source.raster.is_picture or source.size.max() > MAX_CROP_PX or source.path.lower().endswith(_NOT_IMAGES):
        return False
    top_left, top_right, _, bottom_left = to_local_m(source.corners, source.centre)
    (east, north), (up_east, up_north) = top_right - top_left, top_left - bottom_left
    return bool(np.degrees(np.abs([np.arctan2(north, east), np.arctan2(up_east, up_north)])).max() < _MAX_TURN_DEG)


def place_crops(images: Collection, crops: Mapping[str, Map]) -> Collection:
    """`images`, with the positions of those whose paths are in `crops`. If all are, they are tiles too."""
    positions = np.array([crops[path].centre if path in crops else (np.nan, np.nan) for path in images.paths])
    if np.isnan(positions).any():
        return replace(images, positions=positions)
    corners = np.array([crops[path].corners for path in images.paths])
    side_m = np.array([np.sqrt(edges(quad).prod()) for quad in to_local_m(corners, positions[:, None])])
    levels = np.round(np.log2(side_m / side_m.min())).astype(np.int64)
    return replace(images, positions=positions, tiles=Tiles(corners, levels, side_m, np.arange(len(images))))


def cut_maps(maps: Mapping[str, Map], tiling: Tiling) -> tuple[Collection, list[str]]:
    """The tiles of maps given by name, called `{map}/{level}/{row}_{column}`; and notes for the user."""
    names, sources = list(maps), list(maps.values())
    tiles, places = cut(sources, tiling)
    empty = [names[i] for i in np.setdiff1d(np.arange(len(names)), tiles.map_id)]
    why = f"blank, or too small for tiles of {tiling.tile_m:g} m (--tile-m)"
    if not len(tiles):
        raise InputError(f"No tile could be cut from {some([source.path for source in sources])}: {why}.")
    rows = list(zip(tiles.map_id.tolist(), tiles.level.tolist(), places.tolist(), strict=True))
    squares = np.column_stack([tiles.centres, tiles.side_m]).tolist()
    collection = Collection(
        [view_path(sources[i].path, "tile", square) for (i, _, _), square in zip(rows, squares, strict=True)],
        [posixpath.join(names[i], f"{level}/{row}_{column}") for i, level, (row, column) in rows],
        tiles.centres,
        tiles=tiles,
    )
    sides = ", ".join(f"{side_m:g}" for side_m in np.unique(tiles.side_m))
    notes = [f"{count(len(maps), 'map')} cut into {count(len(tiles), 'tile')} of {sides} m."]
    notes += [note for source in sources for note in source.raster.notes]
    return collection, notes + ([f"No tiles from {some(empty)}: {why}."] if empty else [])
