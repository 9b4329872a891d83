"""The pixels and georeferencing of one map file, through GDAL: GeoTIFF, MBTiles, VRT, an image with a world file."""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.session import AWSSession
from rasterio.windows import Window

from cvgl_ray import s3, storage
from cvgl_ray.errors import InputError

T = TypeVar("T")

_VIRTUAL_S3 = "/vsis3/"
_S3_TRIES = 3
_WIDE_BOUNDS_PX = 10**9
_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
_WARNINGS_LOCK = threading.Lock()  # `catch_warnings` changes the whole process


class RasterFile:
    """`version` tells a file from an earlier one at the same path."""

    block_px = 256
    crs: str | None
    transform: rasterio.Affine | None
    files: list[str]
    notes: Sequence[str] = ()
    _palette: np.ndarray | None = None

    def __init__(self, path: str, version: object) -> None:
        self.path, self._version = path, version
        self._using(self._inspect)
        self.reduces = self._palette is None  # the mean of two palette indices is no colour between theirs
        for projection in (path.rpartition(".")[0] + suffix for suffix in (".prj", ".PRJ")):
            if not self.crs and self.transform and storage.exists(projection):
                self.crs = storage.read_bytes(projection).decode("utf-8-sig", errors="replace").strip()
                self.files.append(projection)

    def _inspect(self, file: rasterio.DatasetReader) -> None:
        if not file.count:
            layers = ", ".join(file.subdatasets[:5]) or "no raster"
            raise InputError(f"{self.path} is not one map: it holds {layers}. Export one with gdal_translate.")
        self.width, self.height = int(file.width), int(file.height)
        self.transform = None if file.transform.is_identity else file.transform
        self.crs = file.crs.to_wkt() if file.crs else None
        self.files = [name.replace(_VIRTUAL_S3, storage.S3, 1) for name in file.files] or [self.path]
        self.is_picture = file.dtypes[0] == "uint8" and file.count <= 4
        self._bytes = file.dtypes[0] == "uint8"
        self._masked = MaskFlags.all_valid not in file.mask_flag_enums[0]
        kinds = file.colorinterp
        unnamed = [1, 2, 3] if file.count >= 3 else [1]
        self._bands = [kinds.index(kind) + 1 for kind in _RGB] if set(_RGB) <= set(kinds) else unnamed
        if kinds[0] == ColorInterp.palette:
            colours = file.colormap(1)
            self._palette = np.zeros((256 if self._bytes else 65_536, 4), np.uint8)
            self._palette[list(colours)] = list(colours.values())

    def block(self, level: int, row: int, column: int) -> np.ndarray | None:
        """(block_px, block_px, 4) RGBA at 1 / 2**level scale, transparent black where there is no data."""
        top, left = row * self.block_px, column * self.block_px
        height, width = (min(self.block_px, (n >> level) - at) for n, at in ((self.height, top), (self.width, left)))
        if height <= 0 or width <= 0:
            return None
        window = Window(left << level, top << level, width << level, height << level)
        values, valid = self._read(window, (height, width), Resampling.average)
        block = np.zeros((self.block_px, self.block_px, 4), np.uint8)
        inside = block[:height, :width]
        if self._palette is not None:
            inside[..., :3] = self._palette[values[0], :3]
            valid &= self._palette[values[0], 3] > 0
        else:
            scaled = values if self._bytes else np.nan_to_num(values * (255 / self._white) + 0.5).clip(0, 255)
            inside[..., :3] = np.moveaxis(scaled, 0, -1)
        inside[..., 3] = 255
        if not valid.all():
            inside[~valid] = 0
        return block

    @functools.cached_property
    def _white(self) -> float:
        """The value shown as white. Sensors fill 11 to 16 of 16 bits, so it is the top of the bits in use."""
        values, valid = self._read(None, (min(self.height, 512), min(self.width, 512)), Resampling.nearest)
        bright = max(float(np.percentile(values[:, valid], 99.9)), 1e-6) if valid.any() else 1.0
        if values.dtype.kind == "f":
            return float(2 ** np.ceil(np.log2(bright)))
        return max(2.0 ** int(bright).bit_length() - 1, 255)

    def _read(self, window: Window | None, size: tuple[int, int], how: Resampling) -> tuple[np.ndarray, np.ndarray]:
        def read(file: rasterio.DatasetReader) -> tuple[np.ndarray, np.ndarray]:
            values = file.read(self._bands, window=window, out_shape=(len(self._bands), *size), resampling=how)
            valid = np.isfinite(values).all(0)
            if self._masked:  # only 0 is no data: the "alpha" of aerial imagery is often its infrared band
                valid &= file.read_masks(self._bands, window=window, out_shape=values.shape, resampling=how).any(0)
            return values, valid

        return self._using(read)

    def _using(self, use: Callable[[rasterio.DatasetReader], T]) -> T:
        """GDAL tells an S3 outage as it tells damage, so S3 is waited for and the file is tried again."""
        remote = storage.is_s3(self.path)
        for _ in range(_S3_TRIES if remote else 1):
            try:
                with rasterio.Env(**_s3_options(s3.settings())) if remote else contextlib.nullcontext():
                    file, lock = _open(self.path, self._version)
                    with lock:
                        return use(file)
            except RasterioError as error:
                fault = error.__cause__ or error
            if remote and storage.exists(self.path):
                self._version = object()  # a dataset remembers the blocks that failed
        raise InputError(f"{self.path} is not a map, or is cut short or damaged ({fault})")


@functools.lru_cache(maxsize=64)
def _open(path: str, version: object) -> tuple[rasterio.DatasetReader, threading.Lock]:
    with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
        name = _VIRTUAL_S3 + path.removeprefix(storage.S3) if storage.is_s3(path) else path
        file = rasterio.open(name)
        if file.driver == "MBTiles" and file.width * file.height > _WIDE_BOUNDS_PX:
            tight = rasterio.open(name, USE_BOUNDS="NO")  # its `bounds` may be of a whole country, or the world
            file = min(file, tight, key=lambda each: each.width * each.height)
        return file, threading.Lock()


atexit.register(_open.cache_clear)  # GDAL logs as it closes a file, which fails once Python is shutting down


@functools.cache
def _s3_options(settings: object) -> dict[str, Any]:
    """GDAL knows fewer sources of credentials than `storage`, and has its own names for the rest."""
    options = {"session": AWSSession(s3.session()), "GDAL_HTTP_LOW_SPEED_TIME": "30", "GDAL_HTTP_LOW_SPEED_LIMIT": "1"}
    if authority := s3.ca_bundle():
        options["GDAL_CURL_CA_BUNDLE"] = authority
    if (endpoint := urlsplit(s3.endpoint() or "")).geturl():
        options["AWS_S3_ENDPOINT"] = endpoint.netloc or endpoint.geturl()
        options |= {"AWS_HTTPS": "NO" if endpoint.scheme == "http" else "YES", "AWS_VIRTUAL_HOSTING": "NO"}
    return options
