"""Made-up ground with a known position, saved as a map in any CRS or format.

The ground is defined by PROJ alone, in metres east and north of `ORIGIN`, so it shares no code with the package.
"""

import functools

import numpy as np
import rasterio
from PIL import Image
from pyproj import Transformer
from rasterio import Affine

ORIGIN = (47.25, 11.6)
"""Near the edge of UTM zone 32, where grid north is 2 degrees off and a Web Mercator unit is 0.68 m."""
HALF_M = 150
MARKER_M = (32.0, -21.0)
"""The centre of the only pure red, a disc of 6 m radius."""

_MERCATOR_M = 2 * np.pi * 6_378_137


@functools.cache
def _local(crs="EPSG:4326"):
    frame = "+proj=aeqd +lat_0={} +lon_0={} +ellps=WGS84".format(*ORIGIN)
    return Transformer.from_crs(crs, frame, always_xy=True)


def metres(positions):
    """(..., 2) east and north of the origin."""
    positions = np.asarray(positions)
    return np.stack(_local().transform(positions[..., 1], positions[..., 0]), axis=-1)


def position(east_m, north_m):
    return _local().transform(east_m, north_m, direction="INVERSE")[::-1]


def colours(east_m, north_m):
    """Smooth waves that do not repeat over the map, and the marker."""
    waves = np.random.default_rng(0).normal(0, 0.07, (3, 4, 2))
    rgb = np.stack([sum(np.sin(a * east_m + b * north_m + 9 * a) for a, b in band) for band in waves], axis=-1)
    rgb = (125 + 22 * rgb).astype(np.uint8)
    rgb[np.hypot(east_m - MARKER_M[0], north_m - MARKER_M[1]) < 6] = (255, 0, 0)
    return rgb


def paint(crs, transform, height, width):
    columns, rows = np.meshgrid(np.arange(width) + 0.5, np.arange(height) + 0.5)
    return colours(*_local(crs).transform(*(transform @ (columns, rows))))


@functools.cache
def raster(crs="EPSG:32632", size=(300, 300), turn_deg=0, south_up=False, east_m=0):
    """The pixels and transform of a map about 300 m a side."""
    (left, right), (bottom, top) = _local(crs).transform(
        [east_m - HALF_M, east_m + HALF_M], [-HALF_M, HALF_M], direction="INVERSE"
    )
    height, width = size
    scale = Affine.scale((right - left) / width, (top - bottom) / height * (1 if south_up else -1))
    centre = Affine.translation((left + right) / 2, (top + bottom) / 2)
    transform = centre @ Affine.rotation(turn_deg) @ scale @ Affine.translation(-width / 2, -height / 2)
    return paint(crs, transform, height, width), transform


def save(path, pixels, transform, crs="EPSG:32632", colormap=None, **profile):
    bands = np.moveaxis(np.atleast_3d(pixels), -1, 0)
    shape = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", **shape, dtype=bands.dtype, crs=crs, transform=transform, **profile) as file:
        file.write(bands)
        if colormap:
            file.write_colormap(1, colormap)
    return path


def write_map(path, crs="EPSG:32632", **shape):
    return save(path, *raster(crs, **shape), crs)


@functools.cache
def web_tiles(zoom=17):
    """The 256-pixel web map tiles that cover the ground, by x and y."""
    side = _MERCATOR_M / 2**zoom
    x, y = np.array(_local("EPSG:3857").transform([-HALF_M, HALF_M], [HALF_M, -HALF_M], direction="INVERSE"))
    (west, east), (north, south) = ((_MERCATOR_M / 2 + np.array([x, -y])) // side).astype(int).tolist()
    tiles = {}
    for column in range(west, east + 1):
        for row in range(north, south + 1):
            corner = Affine.translation(column * side - _MERCATOR_M / 2, _MERCATOR_M / 2 - row * side)
            tiles[column, row] = paint("EPSG:3857", corner @ Affine.scale(side / 256, -side / 256), 256, 256)
    return tiles


def write_xyz(folder, from_south=False, zoom=17):
    for (x, y), pixels in web_tiles(zoom).items():
        (folder / f"{zoom}/{x}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{zoom}/{x}/{2**zoom - 1 - y if from_south else y}.png")
    if from_south:
        (folder / "tilemapresource.xml").write_text("<TileMap/>")
    return folder


def marker_in(image):
    """Where the marker's centre is, as x and y in fractions of the image, or None unless it is wholly inside."""
    red = (image[..., 0].astype(int) - image[..., 1:].max(-1) > 150) & (image[..., 1:].max(-1) < 50)
    if not red.any() or red[[0, -1]].any() or red[:, [0, -1]].any():
        return None
    return (np.argwhere(red).mean(0)[::-1] + 0.5) / image.shape[1::-1]
