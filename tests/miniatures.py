"""Tiny data sets in each benchmark's real layout, with the oddities of the real downloads.

A place is a number, and its ground is a smooth random pattern. Overhead views show the pattern, drone views a
turned part of it, and panoramas its polar transform. The generator records which place each file shows.
"""

import functools
import json
import math
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import shapely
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
    ious: dict[tuple[str, str], float] = field(default_factory=dict)
    """GTA-UAV and UAV-VisLoc: photo and tile -> IoU, where that is over 0.14."""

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


def _world(place, size):
    """One picture of `size` = (W, H) in which no part looks like another."""
    rows = [np.hstack([overhead(1000 * place + 10 * row + column) for column in range(4)]) for row in range(4)]
    return Image.fromarray(np.vstack(rows)).resize(size, Image.Resampling.BILINEAR)


def _photo(world, corners):
    """The quadrilateral of `world` with these pixel corners, clockwise from the photo's top left."""
    anticlockwise = np.asarray(corners)[[0, 3, 2, 1]].ravel().tolist()
    return np.asarray(world.transform((SIDE, 48), Image.Transform.QUAD, anticlockwise, Image.Resampling.BILINEAR))


def _rectangle(half_width, half_height, anticlockwise_deg):
    """Corners as east + i north."""
    corners = np.array([-1 + 1j, 1 + 1j, 1 - 1j, -1 - 1j])
    return (corners.real * half_width + 1j * corners.imag * half_height) * np.exp(1j * np.radians(anticlockwise_deg))


def _overlaps(corners, boxes):
    photo = shapely.Polygon(corners)
    ious = {name: photo.intersection(box).area / photo.union(box).area for name, box in boxes.items()}
    return {name: iou for name, iou in ious.items() if iou > 0.14}


def _gta(mini):
    """The 691.2 m square of tile 4_0_4_13, through which the border of the cross-area split runs, at zooms 4 to 6."""
    corner, world, boxes = np.array([4, 13]) * 691.2, _world(1, (256, 256)), {}
    for zoom in (4, 5, 6):
        across = 2 ** (zoom - 4)
        for x, y in np.ndindex(across, across):
            name, box = f"{zoom}_0_{4 * across + x}_{13 * across + y}.png", np.array([x, y, x + 1, y + 1]) / across
            boxes[name] = shapely.box(*(np.tile(corner, 2) + 691.2 * box))
            pixels = world.resize((SIDE, SIDE), box=tuple(256 * box)).convert("RGBA")
            mini.add(f"satellite/{name}", np.asarray(pixels), 0, boxes[name].centroid.coords[0])
    rng, records = np.random.default_rng(0), []
    for i in range(40):
        # The last photo is too small to have a positive.
        height, yaw = 90 if i == 39 else (200, 300)[i % 2], rng.uniform(-180, 180)
        centre = corner + rng.uniform(90, 600, 2)
        centre[0] = corner[0] + 615 + i if i % 4 == 0 else centre[0]
        turned = _rectangle(*(height + 10) * np.tan(np.radians([37, 29.5])), yaw)
        corners = centre + 0.45 * np.stack([1.8206 * turned.real, -1.8220 * turned.imag], axis=1)
        name, ious = f"{height}_0001_{i:010d}.png", _overlaps(corners, boxes)
        mini.add(f"drone/images/{name}", _photo(world, (corners - corner) * 256 / 691.2), 0, tuple(centre))
        mini.ious |= {(f"drone/images/{name}", f"satellite/{tile}"): iou for tile, iou in ious.items()}
        record = {"drone_img_dir": "drone/images", "drone_img_name": name, "drone_loc_x_y": centre.tolist()}
        for kind, above in (("pos", 0.39), ("pos_semipos", 0.14)):
            tiles = [tile for tile in ious if ious[tile] > above]
            record[f"pair_{kind}_sate_img_list"] = tiles
            record[f"pair_{kind}_sate_weight_list"] = [ious[tile] for tile in tiles]
            record[f"pair_{kind}_sate_loc_x_y_list"] = [boxes[tile].centroid.coords[0] for tile in tiles]
        camera = {"height": height, "cam_roll": -90.0, "cam_pitch": 0.0, "cam_yaw": yaw}
        records.append(record | {"sate_img_dir": "satellite", "drone_metadata": camera})
    west = [record for record in records if record["drone_loc_x_y"][0] < 3375]
    east = [record for record in records if record not in west]
    for area, parts in (("same", (records[:30], records[30:])), ("cross", (west, east))):
        for part, listed in zip(("train", "test"), parts, strict=True):
            mini.write(f"{area}-area-drone2sate-{part}.json", [json.dumps(listed, indent=4)])


def _visloc(mini):
    """Regions 01 to 04, each a map of 1,501 x 1,030 pixels of about 0.3 m, so with tiles at zooms 1 and 2."""
    size, ranges = np.array([1501, 1030]), ["mapname,LT_lat_map,LT_lon_map,RB_lat_map,RB_lon_map,region"]
    for number in range(1, 5):
        region, world, rng = f"{number:02d}", _world(number, tuple(size.tolist())), np.random.default_rng(number)
        north, west, height_deg, width_deg = 29 + number, 115 + number, 0.0028, 0.0047
        world.save(mini.file(f"{region}/satellite{region}.tif"), compression="jpeg")
        ranges.append(f"satellite{region}.tif,{north},{west},{north - height_deg},{west + width_deg},Region-{number}")
        rows = ["num,filename,date,lat,lon,height,Omega,Kappa,Phi1,Phi2"]
        for i in range(11):
            x, y = (3, 3) if i == 10 else rng.uniform(0.15, 0.8, 2)  # the last photo is off the map
            lat, lon = float(north - y * height_deg), float(west + x * width_deg)
            file, height, phi = f"{region}_{i + 1:04d}.JPG", rng.uniform(190, 330), rng.uniform(-180, 180)
            rows.append(f"{2 * i + 1},{file},2018-10-23T09:00:00,{lat},{lon},{height},1.5,-0.5,{phi},{phi + 3}")
            turned = _rectangle(*height * np.tan(np.radians([18, 26])), 90 - phi)[[3, 0, 1, 2]] * 180 / np.pi / 6378137
            across, down = turned.real / math.cos(math.radians(lat)) / width_deg, -turned.imag / height_deg
            corners = np.stack([x + across, y + down], axis=1)
            mini.add(f"{region}/drone/{file}", _photo(world, np.roll(corners, 2, axis=0) * size), number, (lat, lon))
            for zoom, reduced in ((2, np.array([751, 515])), (1, np.array([376, 258]))):
                boxes = {}
                for column, row in np.ndindex(*(reduced // 256 + 1)):
                    tile = f"{region}_{zoom}_{column:03d}_{row:03d}"
                    boxes[tile] = shapely.box(256 * column, 256 * row, 256 * column + 256, 256 * row + 256)
                    u, v = (np.array([column, row]) + 0.5) * 256 / reduced
                    mini.position[tile] = north - v * height_deg, west + u * width_deg
                ious = _overlaps((corners * reduced).astype(int), boxes)
                mini.ious |= {(f"{region}/drone/{file}", tile): iou for tile, iou in ious.items()}
        mini.write(f"{region}/{region}.csv", rows)
    mini.write("satellite_ coordinates_range.csv", ranges)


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
    "gta": _gta,
    "visloc": _visloc,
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
