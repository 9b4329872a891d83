"""A shard's files: a Parquet table of references and descriptors, and a NumPy file for each layer."""

from __future__ import annotations

import io
import math
import posixpath
from dataclasses import asdict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cvgl_ray import formats, storage
from cvgl_ray.data.dataset import Collection
from cvgl_ray.geo.tiles import Tiles
from cvgl_ray.index.blobs import Blob, damage, put
from cvgl_ray.index.manifest import PENDING, REFERENCES, VECTORS, Shard

DESCRIPTOR = "descriptor"


def axes(planar: bool) -> tuple[str, str]:
    return ("x", "y") if planar else ("lat", "lon")


def to_table(references: Collection) -> pa.Table:
    positions = np.full((len(references), 2), np.nan) if references.positions is None else references.positions
    columns = {"name": pa.array(references.names, pa.string()), "path": pa.array(references.paths, pa.string())}
    for axis, values in zip(axes(references.planar), positions.T, strict=True):
        columns[axis] = pa.array(values, pa.float64(), mask=np.isnan(values))
    return pa.table(columns | (references.tiles.to_columns() if references.tiles else {}))


def to_collection(table: pa.Table, planar: bool) -> Collection:
    positions = np.stack([table[axis].to_numpy() for axis in axes(planar)], axis=1)
    return Collection(
        table["path"].to_pylist(),
        table["name"].to_pylist(),
        None if np.isnan(positions).all() else positions,
        planar,
        Tiles.from_columns(table, planar),
    )


def rows_digest(references: Collection, digests: list[str]) -> str:
    """Of names, contents and positions, so it is the same wherever the files lie."""
    positions = np.full((len(references), 2), np.nan) if references.positions is None else references.positions
    return formats.digest([references.names, digests, positions.round(6).tolist()])


def write_shard(
    folder: str, key: str, references: pa.Table, layers: dict[str, np.ndarray], skipped: dict[str, str]
) -> Shard:
    """Write the files, and then the record that says they are whole. `layers[VECTORS]` are the descriptors."""
    vectors = layers[VECTORS]
    descriptors = pa.FixedSizeListArray.from_arrays(pa.array(vectors.ravel()), vectors.shape[1])
    sink, names = pa.BufferOutputStream(), references.column_names
    pq.write_table(
        references.append_column(DESCRIPTOR, descriptors),
        sink,
        compression=dict.fromkeys(names, "zstd"),  # descriptors do not shrink, and trying triples the time
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    )
    files = {REFERENCES: put(folder, f"{REFERENCES}/{key}.parquet", memoryview(sink.getvalue()))}
    for name, array in layers.items():
        stream = io.BytesIO()
        np.save(stream, np.ascontiguousarray(array))
        files[name] = put(folder, f"layers/{name}/{key}.npy", stream.getbuffer())
    held = to_collection(references, "x" in names)
    levels = np.unique(held.tiles.level).tolist() if held.tiles else []
    digest = rows_digest(held, references["digest"].to_pylist())
    shard = Shard(key, len(held), held.names[0], held.paths[0], files, skipped, levels, digest)
    formats.write_record(storage.join(folder, PENDING, f"{key}.json"), "shard", {"shard": asdict(shard)})
    return shard


def pending_shards(folder: str, sizes: dict[str, int]) -> list[Shard]:
    """The whole shards that an interrupted build left."""
    records = (name for name in sizes if posixpath.dirname(name) == PENDING and name.endswith(".json"))
    return [shard for record in records if (shard := Shard.recorded(folder, record, sizes))]


def read_references(folder: str, shard: Shard) -> pa.Table:
    """Every column but the descriptors, which are not even fetched."""
    path = shard.files[REFERENCES].path

    def read() -> pa.Table:
        with storage.open_file(storage.join(folder, path)) as source:
            file = pq.ParquetFile(source, page_checksum_verification=True)
            return file.read([name for name in file.schema_arrow.names if name != DESCRIPTOR], use_threads=False)

    try:
        return storage.patiently(folder, read)
    except (OSError, pa.ArrowInvalid) as error:
        raise damage(folder, path) from error


class LayerFile:
    """One shard's layer. It is mapped into memory if it is local, and otherwise read by ranges."""

    def __init__(self, folder: str, blob: Blob) -> None:
        self._path = storage.join(folder, blob.path)
        try:
            self._source = storage.open_file(self._path)
            np.lib.format.read_magic(header := io.BytesIO(storage.read_range(self._path, self._source, 0, 1024)))
            shape, _, self._dtype = np.lib.format.read_array_header_1_0(header)
        except (OSError, ValueError) as error:
            raise damage(folder, blob.path) from error
        if self._source.size() != blob.size:
            raise damage(folder, blob.path)
        self._start, self._rows, self._row_shape = header.tell(), shape[0], shape[1:]
        self._mapped: np.ndarray | None = None
        if not storage.is_s3(folder):
            with self._source:  # the mapping outlives the file descriptor, of which a process has few
                self._source.seek(self._start)
                self._mapped = self._array(self._source.read_buffer())

    def read(self) -> np.ndarray:
        return self.rows(0, self._rows)

    def row(self, row: int) -> np.ndarray:
        return self.rows(row, 1)[0]

    def rows(self, first: int, count: int) -> np.ndarray:
        if self._mapped is not None:
            return self._mapped[first : first + count]
        row_bytes = self._dtype.itemsize * math.prod(self._row_shape)
        start = self._start + first * row_bytes
        return self._array(storage.read_range(self._path, self._source, start, count * row_bytes))

    def _array(self, data: bytes | pa.Buffer) -> np.ndarray:
        return np.frombuffer(data, self._dtype).reshape(-1, *self._row_shape)
