"""Tiny data sets in each benchmark's real layout, with the oddities of the real downloads.

A place is a number, and its ground is a smooth random pattern. Overhead views show the pattern, drone views a
turned part of it, and panoramas its polar transform. The generator records which place each file shows.
"""

import functools
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

SIDE = 64
TRAIN, TEST, DISTRACTORS = 12, 6, 2

SUES_TRAIN = (1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 13, 15)
SUES_TEST = (8, 12, 14, 17, 18, 19)
CITIES = {
    "Chicago": (41.87, -87.68),
    "NewYork": (40.73, -73.99),
    "SanFrancisco": (37.77, -122.42),
    "Seattle": (47.61, -122.33),
}


@dataclass
class Miniature:
    root: Path
    place: dict[str, int] = field(default_factory=dict)
    """File, relative to `root` -> the place it shows."""
    position: dict[str, tuple[float, float]] = field(default_factory=dict)
    covering: dict[str, set[str]] = field(default_factory=dict)
    """VIGOR panorama -> its semi-positive tiles."""

    def add(self, name, pixels, place, position=None):
        Image.fromarray(pixels).save(self.file(name), **({} if name.endswith(".tif") else {"quality": 92}))
        self.place[name] = place
        if position is not None:
            self.position[name] = position

    def copy(self, name, to):
        shutil.copyfile(self.root / name, self.file(to))
        self.place[to] = self.place[name]
        if name in self.position:
            self.position[to] = self.position[name]

    def write(self, name, lines, end="\n", last="\n"):
        self.file(name).write_bytes((end.join(lines) + last).encode())

    def file(self, name):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        return self.root / name


@functools.cache
def overhead(place, year=0):
    rng = np.random.default_rng(place)
    coarse, fine = (
        np.asarray(Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)).resize((SIDE, SIDE), method), float)
        for n, method in ((4, Image.Resampling.BICUBIC), (12, Image.Resampling.NEAREST))
    )
    return (0.75 * coarse + (0.25 - 0.02 * year) * fine).astype(np.uint8)


def drone(place, view):
    turned = Image.fromarray(overhead(place)).rotate(7 * view % 31 - 15, Image.Resampling.BILINEAR)
    margin = 6 + view % 4
    part = turned.resize((SIDE, SIDE), box=(margin, margin, SIDE - margin, SIDE - margin))
    return (np.asarray(part) * (0.9 + 0.001 * view)).astype(np.uint8)


def panorama(place, view=0, top_deg=90.0, bottom_deg=-90.0, size=(SIDE, 2 * SIDE)):
    """Flat ground from a camera 6 pixels above it, north in the centre column, under a plain sky."""
    height, width = size
    azimuth = ((np.arange(width) + 0.5) / width - 0.5) * 2 * np.pi
    elevation = np.radians(top_deg + (np.arange(height) + 0.5) / height * (bottom_deg - top_deg))[:, None]
    distance = np.minimum(6 / np.tan(np.maximum(-elevation, 1e-3)), SIDE / 2 - 2)
    rows = (SIDE / 2 - distance * np.cos(azimuth) + view).astype(int)
    columns = (SIDE / 2 + distance * np.sin(azimuth)).astype(int)
    return np.where(elevation[..., None] > 0, (150, 190, 235), overhead(place)[rows, columns]).astype(np.uint8)


def _cvusa(mini):
    ids = [int(i) for i in np.random.default_rng(0).permutation(TRAIN + TEST + 3)[: TRAIN + TEST] + 1]
    where = {i: (round(30 + i / 7, 6), round(-100 - i / 9, 6)) for i in range(1, TRAIN + TEST + 4)}
    near = {i: (round(lat + 1e-4, 6), round(lon - 2e-4, 6)) for i, (lat, lon) in where.items()}
    for i in ids:
        mini.add(f"bingmap/19/{i:07d}.jpg", overhead(i), i, where[i])
        mini.add(f"streetview/panos/{i:07d}.jpg", panorama(i, 0, 38.57, -26.88, (32, 176)), i, near[i])
        Image.new("L", (176, 32)).save(mini.file(f"streetview/annotations/{i:07d}.png"))
    row = "bingmap/19/{0:07d}.jpg,streetview/panos/{0:07d}.jpg,streetview/annotations/{0:07d}.png".format
    mini.write("splits/train-19zl.csv", map(row, ids[:TRAIN]))
    mini.write("splits/val-19zl.csv", map(row, ids[TRAIN:]))
    mini.write("split_locations/all.csv", ("{},{},{},{},0".format(*where[i], *near[i]) for i in where))


def _cvact(mini, mat="ACT_data.mat"):
    from scipy.io import savemat

    total = TRAIN + 1 + 2 * TEST
    rng = np.random.default_rng(1)
    ids = [f"_{i:02d}_" + "".join(rng.choice(list("abcXYZ019-_"), 18)) for i in range(total)]
    utm = np.array([(692_000.25 + 40 * i, 6_093_000.5 + 25 * (i % 5)) for i in range(total)])
    train, val, test = np.split(rng.permutation(total), [TRAIN + 1, TRAIN + 1 + TEST])
    utm[test[1]] = utm[test[0]] + (3, 0)  # within OriCNN's 5 m
    for folder, rows in (("ANU_data_small", [*train, *val]), ("ANU_data_test", test)):
        for i in map(int, rows):
            mini.add(f"{folder}/satview_polish/{ids[i]}_satView_polish.jpg", overhead(i), i, tuple(utm[i]))
            if i != train[3]:  # the download lacks one training image
                mini.add(f"{folder}/streetview/{ids[i]}_grdView.jpg", panorama(i), i, tuple(utm[i]))
    groups = {"trainSet": ("trainInd", train), "valSet": ("valInd", val), "valSetAll": ("valInd", test)}
    structs = {group: {"other": 0, key: rows[:, None] + 1.0} for group, (key, rows) in groups.items()}
    savemat(mini.file(mat), {"panoIds": np.array(ids), "utm": utm, **structs})


def _university(mini):
    def building(place, drone_folder, satellite_folder):
        views = [f"{drone_folder}/{place:04d}/image-{view:02d}.jpeg" for view in (1, 2, 3, *[55] * (place == 0))]
        for view, name in enumerate(views):
            mini.add(name, drone(place, view), place)
        mini.add(f"{satellite_folder}/{place:04d}/{place:04d}.jpg", overhead(place), place)
        return [*views, f"{satellite_folder}/{place:04d}/{place:04d}.jpg"]

    for place in range(839, 839 + TRAIN):
        building(place, "train/drone", "train/satellite")
    for place in range(TEST + DISTRACTORS):
        for name in building(place, "test/gallery_drone", "test/gallery_satellite"):
            if place not in (2, 5):  # the distractors
                mini.copy(name, name.replace("gallery_", "query_"))
    for folder in ("train/drone/0838", "train/google/0839", "test/query_drone/0002", "test/4K_drone"):
        (mini.root / folder).mkdir(parents=True)
    mini.add("train/street/0839/1.jpg", drone(839, 9), 839)
    mini.write("train/drone/0839/Thumbs.db", ["not an image"])


def _sues(mini, copied=False):
    top = "" if copied else "SUES-200-512x512/"
    for scene in (*SUES_TRAIN, *SUES_TEST):
        if not copied:
            mini.add(f"{top}satellite-view/{scene:04d}/0.png", overhead(scene), scene)
        for level, height in enumerate((150, 200, 250, 300)):
            views = {f"{view}.jpg": drone(scene, 2 * level + view) for view in range(2)}
            folders = [f"Testing/{height}/gallery_"]
            folders.append(f"Training/{height}/" if scene in SUES_TRAIN else f"Testing/{height}/query_")
            for folder in folders if copied else []:
                mini.add(f"{folder}satellite/{scene:04d}/0.png", overhead(scene), scene)
            targets = [f"{folder}drone/{scene:04d}" for folder in folders]
            for target in targets if copied else [f"{top}drone_view_512/{scene:04d}/{height}"]:
                for name, pixels in views.items():
                    mini.add(f"{target}/{name}", pixels, scene)


def _vigor(mini, rearranged=False, corrected=False):
    for number, (city, (lat, lon)) in enumerate(CITIES.items()):
        ground, sky = (
            (f"ground/{city}", f"satellite/{city}") if rearranged else (f"{city}/panorama", f"{city}/satellite")
        )
        places = range(100 * number, 100 * number + 8)
        centres = [(lat + 3.28e-4 * (i // 4), lon + 4.41e-4 * (i % 4)) for i in range(8)]
        tiles = ["satellite_{}_{}.png".format(*centre) for centre in centres]
        for tile, place, centre in zip(tiles, places, centres, strict=True):
            mini.add(f"{sky}/{tile}", overhead(place), place, centre)
        lines = []
        for view, i in enumerate((0, 1, 2, 0, 4, 5, 6)):  # tile 0 has two panoramas; tiles 3 and 7 have none
            position = round(centres[i][0] + 1e-5 * (view + 1), 6), round(centres[i][1] - 2e-5, 6)
            name = "-{}_pano{},{:.6f},{:.6f},.jpg".format(city[:3], view, *position)
            four = [tiles[j] for j in (i, i ^ 1, i ^ 4, i ^ 5)]
            mini.add(f"{ground}/{name}", panorama(places[i], int(view == 3)), places[i], position)
            mini.covering[f"{ground}/{name}"] = {f"{sky}/{tile}" for tile in four[1:]}
            lines.append(" ".join([name, *(f"{tile} 23.0 -29.0" for tile in four)]))
        folder, suffix = (f"splits__corrected/{city}", "__corrected") if corrected else (f"splits/{city}", "")
        ends = ("\r\n", "") if corrected else ("\n", "\n")
        mini.write(f"{folder}/satellite_list.txt", tiles[::-1])
        mini.write(f"{folder}/same_area_balanced_train{suffix}.txt", lines[:4], *ends)
        mini.write(f"{folder}/same_area_balanced_test{suffix}.txt", lines[4:], *ends)
        mini.write(f"{folder}/pano_label_balanced{suffix}.txt", lines, *ends)


def _denseuav(mini):
    lines = []
    for place in (*range(TRAIN), *range(2256, 2256 + TEST)):
        part = "train" if place < 2256 else "test"
        lat, lon = position = round(30.32 + 1.8e-4 * (place % 7), 8), round(120.33 + 2.1e-4 * (place % 97), 8)
        lines.append(f"{part}/satellite/{place:06d}/H80.tif E{lon} N{lat} 90.137")
        for view, height in enumerate((80, 90, 100)):
            folder = "train/drone" if part == "train" else "test/query_drone"
            mini.add(f"{folder}/{place:06d}/H{height}.JPG", drone(place, view), place, position)
            for old, name in enumerate((f"{place:06d}/H{height}.tif", f"{place:06d}/H{height}_old.tif")):
                mini.add(f"test/gallery_satellite/{name}", overhead(place, 2 * view + old), place, position)
                mini.copy(
                    f"test/gallery_satellite/{name}",
                    ("train/" if part == "train" else "test/query_") + f"satellite/{name}",
                )
    mini.write("Dense_GPS_ALL.txt", lines)
    mini.write("Dense_GPS_train.txt", lines[:TRAIN])
    mini.write("Dense_GPS_test.txt", lines[TRAIN:])


def _folders(mini):
    for part, places in (("train", range(TRAIN)), ("test", range(TRAIN, TRAIN + TEST))):
        pairs, positions = ["query,reference"], ["file,lat,lon"]
        for place in places:
            tile, position = f"tile {99 - place}.png", (47 + place / 1024, 8 - place / 512)
            mini.add(f"{part}/references/{tile}", overhead(place), place, position)
            positions.append("{},{},{}".format(tile, *position))
            for view in range(2):
                mini.add(f"{part}/queries/flight{view}/DJI_{place:04d}.JPG", drone(place, view), place)
                pairs.append(f"flight{view}/DJI_{place:04d}.JPG,{tile}")
        mini.write(f"{part}/pairs.csv", pairs)
        mini.write(f"{part}/positions.csv", positions)


FAMILIES = {
    "cvusa": _cvusa,
    "cvact": _cvact,
    "university": _university,
    "sues": _sues,
    "vigor": _vigor,
    "denseuav": _denseuav,
    "folders": _folders,
}


def generate(family: str, root: Path, **variant) -> Miniature:
    """Write a miniature into `root`, and return the truth about it."""
    mini = Miniature(root)
    FAMILIES[family](mini, **variant)
    mini.write(".DS_Store", ["not an image"])
    return mini


def make_miniature(family: str, root: Path) -> Path:
    """Write a miniature into `root`, and return the folder to give as `--data`."""
    return generate(family, root).root
