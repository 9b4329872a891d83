"""University-1652 (Zheng et al., ACM MM 2020): drone views and one satellite image of each building.

    train/{drone,satellite}/{id}/
    test/{query,gallery}_{drone,satellite}/{id}/

The galleries keep their 250 distractor buildings. The street, Google and 4K images are not used.
"""

from __future__ import annotations

from cvgl_ray.data.benchmarks.download import Benchmark, Download
from cvgl_ray.data.dataset import Dataset, Split

_FOLDERS = ("train/satellite", "test/gallery_satellite", "test/query_satellite", "train/drone", "test/query_drone")


def place_digits(download: Download) -> int | None:
    """How many digits the place folders have, if the download has this layout. DenseUAV shares it."""
    places = (place for folder in _FOLDERS for place in download.folders(folder))
    return next((len(place) for place in places if place.isdecimal()), None)


def recognise(download: Download) -> bool:
    return place_digits(download) == 4


def read(download: Download, split: str | None) -> Dataset:
    train, tests = read_splits(download, "university-1652", (37_854, 701), (37_855, 951), (701, 51_355))
    return download.dataset("university-1652", "university", train, tests)


def read_splits(
    download: Download,
    protocol: str,
    train: tuple[int, int],
    forward: tuple[int, int],
    backward: tuple[int, int] | None,
    *,
    folders: tuple[str, str] = ("train", "test"),
    positions: dict[str, tuple[float, float]] | None = None,
) -> tuple[Split | None, dict[str, Split | None]]:
    """The training split and both test directions of this layout, given their published counts."""

    def split(name: str, folder: str, queries: str, references: str, published: tuple[int, int] | None) -> Split | None:
        return download.place_by_place(
            name,
            download.by_place(f"{folder}/{queries}"),
            download.by_place(f"{folder}/{references}"),
            protocol=protocol,
            published=published,
            reverse=queries == "query_satellite",
            positions=positions,
        )

    training, testing = folders
    return split("train", training, "drone", "satellite", train), {
        "drone-to-satellite": split("drone-to-satellite", testing, "query_drone", "gallery_satellite", forward),
        "satellite-to-drone": split("satellite-to-drone", testing, "query_satellite", "gallery_drone", backward),
    }


BENCHMARK = Benchmark("university", "University-1652", recognise, read)
