"""What an index consists of. `index.json` is written last, and names only files that are whole."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from cvgl_ray import formats, storage
from cvgl_ray.errors import InputError
from cvgl_ray.index.atlas.layout import Layout
from cvgl_ray.index.blobs import Blob, Piece

MANIFEST = "index.json"
STARTED = "started.json"
"""Claims the folder for a model, before there is a manifest."""
MODEL = "model"
PENDING = "pending"
"""A record for each finished shard that the manifest does not name yet."""

REFERENCES, VECTORS, TOKENS, FAISS = "references", "vectors", "tokens", "faiss"


@dataclass(frozen=True)
class Shard(Piece):
    key: str
    rows: int
    first_name: str
    first_path: str
    """Of its first reference, by which its place in the data is found again if its files are lost."""
    files: dict[str, Blob]
    """The Parquet table under `REFERENCES`, and a NumPy file for each layer."""
    skipped: dict[str, str]
    """Path -> why that image could not be read."""
    levels: list[int]
    """Those that its tiles lie on. The reranker needs the whole gallery's range, without reading it all."""
    rows_digest: str
    """By which its references are known again if their table is lost."""


@dataclass(frozen=True)
class Approximation:
    """A FAISS index of every reference, and how well it did."""

    file: Blob
    factory: str
    trained_on: int
    """How many references there were when its lists were placed."""
    probes: int
    recall_at_10: float
    recall_queries: int


@dataclass(frozen=True)
class Manifest:
    model: str
    """The model's fingerprint."""
    planar: bool
    shards: list[Shard]
    """A reference's id is its row in these, joined in this order."""
    approximation: Approximation | None = None
    atlas: Layout | None = None
    """Of every map that the references come from, or of none."""

    @property
    def count(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def blobs(self) -> list[Blob]:
        blobs = [blob for shard in self.shards for blob in shard.files.values()]
        blobs += self.atlas.blobs if self.atlas else []
        return [*blobs, self.approximation.file] if self.approximation else blobs

    def commit(self, folder: str) -> None:
        formats.write_record(storage.join(folder, MANIFEST), "index", {"count": self.count, **asdict(self)})


def read_manifest(folder: str) -> Manifest:
    path = storage.join(folder, MANIFEST)
    if not storage.exists(path):
        if storage.exists(storage.join(folder, STARTED)):
            raise InputError(f"The index in {folder} is not finished. Run its `cvgl index` command again to resume it.")
        raise InputError(f"There is no index in {folder}: it has no {MANIFEST}. `cvgl index` makes one.")
    record = formats.read_record(path, "index")
    try:
        fields = record["approximation"]
        approximation = Approximation(**fields | {"file": Blob(**fields["file"])}) if fields else None
        shards, atlas = list(map(Shard.parse, record["shards"])), record.get("atlas")
        return Manifest(record["model"], record["planar"], shards, approximation, atlas and Layout.parse(atlas))
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from None
