"""CVUSA (Zhai et al., CVPR 2017): street panoramas and aerial images, one to one.

    bingmap/19/{id}.jpg    streetview/panos/{id}.jpg
    splits/{train,val}-19zl.csv    aerial, panorama and annotation paths; no header
    split_locations/all.csv        line `id`: aerial lat, lon, panorama lat, lon; optional

The papers' "Test" is `val-19zl.csv`.
"""

from __future__ import annotations

import posixpath

import numpy as np

from cvgl_ray.data.benchmarks.download import Benchmark, Download
from cvgl_ray.data.dataset import Dataset, Panorama, Split
from cvgl_ray.errors import InputError

# The 224 rows are a band of a sphere 616 rows high. UCVGL starts the band at row 176.
PANORAMA = Panorama(top_deg=90 - 180 * 176 / 616, bottom_deg=90 - 180 * 400 / 616)

_TRAIN, _TEST = "splits/train-19zl.csv", "splits/val-19zl.csv"


def recognise(download: Download) -> bool:
    return download.has_folder("bingmap") or (download.has_folder("splits") and bool(download.first_file(_TEST)))


def read(download: Download, split: str | None) -> Dataset:
    if not download.first_file(_TRAIN, _TEST):
        raise InputError(f"{download.root} has CVUSA's images but neither {_TRAIN} nor {_TEST}. Add the split lists.")
    locations = _locations(download)
    train = _split(download, "train", _TRAIN, locations, 35_532)
    test = _split(download, "test", _TEST, locations, 8_884)
    return download.dataset("cvusa", "cvusa", train, {"test": test}, panorama=PANORAMA)


def _split(
    download: Download, name: str, listing: str, locations: dict[int, list[float]], published: int
) -> Split | None:
    if not download.first_file(listing):
        return None
    photos, overheads, places = [], [], []
    for number, line in download.lines(listing):
        cells = [cell.strip() for cell in line.split(",")]
        place = posixpath.basename(cells[0]).partition(".")[0]
        if len(cells) < 2 or not place.isdecimal():
            raise download.bad_line(listing, number, "`bingmap/19/{id}.jpg,streetview/panos/{id}.jpg,...`")
        overheads.append(cells[0])
        photos.append(cells[1])
        places.append(int(place))
    where = np.array([locations.get(place, [np.nan] * 4) for place in places]).reshape(-1, 4)
    positions = (where[:, 2:], where[:, :2]) if locations else None
    return download.row_by_row(name, photos, overheads, positions, protocol="cvusa", published=published)


def _locations(download: Download) -> dict[int, list[float]]:
    listing = download.first_file("split_locations/all.csv", "all.csv")
    if not listing:
        return {}
    locations = {}
    for number, line in download.lines(listing):
        try:
            aerial_lat, aerial_lon, lat, lon = map(float, line.split(",")[:4])
        except ValueError:
            raise download.bad_line(listing, number, "four coordinates in degrees") from None
        locations[number] = [aerial_lat, aerial_lon, lat, lon]
    return locations


BENCHMARK = Benchmark("cvusa", "CVUSA", recognise, read)
