"""The files of an index. Each is written once, and its size says whether it is whole."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from cvgl_ray import formats, storage
from cvgl_ray.errors import InputError


@dataclass(frozen=True)
class Blob:
    path: str
    """Relative to the index."""
    size: int

    def is_whole(self, sizes: dict[str, int]) -> bool:
        return sizes.get(self.path) == self.size


class Piece:
    """The base of a dataclass of files that are written together, and then recorded under its own name."""

    files: dict[str, Blob]

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        return cls(**fields | {"files": {name: Blob(**blob) for name, blob in fields["files"].items()}})

    @classmethod
    def recorded(cls, folder: str, record: str, sizes: dict[str, int]) -> Self | None:
        """What an interrupted build left, if it is whole."""
        kind = cls.__name__.lower()
        if record in sizes:
            with contextlib.suppress(InputError):  # cut short by a power failure
                piece = cls.parse(formats.read_record(storage.join(folder, record), kind)[kind])
                return piece if piece.is_whole(sizes) else None
        return None

    def is_whole(self, sizes: dict[str, int]) -> bool:
        return all(blob.is_whole(sizes) for blob in self.files.values())


def put(folder: str, path: str, data: bytes | memoryview | pa.Buffer) -> Blob:
    storage.write_bytes(storage.join(folder, path), data)
    return Blob(path, memoryview(data).nbytes)


def file_sizes(folder: str) -> dict[str, int]:
    return {file.name: file.size for file in storage.list_files(folder)}


def damage(folder: str, path: str) -> InputError:
    return InputError(
        f"{storage.join(folder, path)} is missing or damaged. Delete it if it is there, and run the `cvgl index` "
        "command again: only that part is rebuilt."
    )
