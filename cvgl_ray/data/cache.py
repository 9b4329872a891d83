"""Decoded, resized images on this machine's disk, named by their content so that every run shares them."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

import numpy as np

from cvgl_ray import storage

Size = tuple[int, int]


class ImageCache:
    """Raw (H, W, 3) uint8 files. When the budget is spent, or the disk full, further images are not kept.

    Nothing is evicted during a run: every epoch reads all images, so replacing one by another would gain nothing.
    `writers` is the number of processes on this machine that fill the cache; they split the room that is left.
    """

    def __init__(self, budget_bytes: int, needed: set[str], writers: int = 1) -> None:
        self.root = storage.cache_home() / "images"
        self.root.mkdir(parents=True, exist_ok=True)
        used = self._make_room(budget_bytes, needed)
        self.room = min(budget_bytes - used, shutil.disk_usage(self.root).free // 2) // writers

    def has(self, digest: str, size: Size) -> bool:
        return self._path(digest, size).exists()

    def read(self, digest: str, out: np.ndarray) -> bool:
        """Fill `out` and return True, unless the image is absent or cut short."""
        try:
            with self._path(digest, out.shape[:2]).open("rb", buffering=0) as file:
                return file.readinto(out.data) == out.nbytes
        except FileNotFoundError:
            return False

    def write(self, digest: str, image: np.ndarray) -> None:
        if self.room >= image.nbytes:
            self.room -= image.nbytes
            with contextlib.suppress(OSError):
                storage.write_bytes(str(self._path(digest, image.shape[:2])), image.tobytes())

    def _path(self, digest: str, size: tuple[int, ...]) -> Path:
        return self.root / f"{digest}-{size[0]}x{size[1]}"

    def _make_room(self, budget_bytes: int, needed: set[str]) -> int:
        """Drop the oldest images that are not `needed` until they take a quarter of the budget at most."""
        used, others = 0, []
        for entry in os.scandir(self.root):
            with contextlib.suppress(FileNotFoundError):  # another worker is doing the same
                status = entry.stat()
                used += status.st_size
                if entry.name.rpartition("-")[0] not in needed:
                    others.append((status.st_mtime, status.st_size, entry.path))
        excess = sum(size for _, size, _ in others) - budget_bytes // 4
        for _, size, path in sorted(others):
            if excess <= 0:
                break
            Path(path).unlink(missing_ok=True)
            excess, used = excess - size, used - size
        return used
