import numpy as np
import pyarrow as pa
import pytest
import shapely

from cvgl_ray import storage
from cvgl_ray.geo.distance import from_local_m, to_local_m
from cvgl_ray.geo.footprints import camera_footprints_m, find_overlaps
from cvgl_ray.geo.tiles import Relation, Tiles
from tests import ground


def pyramid(origin, step):
    """Tiles of 100 and 200 m, `step` sides apart, and their boxes in metres."""
    rows = [
        (x * step * side + side / 2, y * step * side + side / 2, side, level)
        for level, side in enumerate((100, 200))
        for x in range(-2, 2)
        for y in range(-2, 2)
    ]
    x, y, side, level = np.array(rows).T
    tiles = Tiles.squares(
        from_local_m(np.stack([x, y], 1), np.array(origin)), side, level.astype(int), 0 * level.astype(int)
    )
    return tiles, shapely.box(x - side / 2, y - side / 2, x + side / 2, y + side / 2)


def test_local_metres_agree_with_proj_both_ways():
    offsets_m = np.random.default_rng(0).uniform(-5e4, 5e4, (20, 2))
    positions = from_local_m(offsets_m, np.array(ground.ORIGIN))
    np.testing.assert_allclose(ground.metres(positions), offsets_m, atol=1e-4)
    np.testing.assert_allclose(to_local_m(positions, np.array(ground.ORIGIN)), offsets_m, atol=1e-4)


@pytest.mark.parametrize("step", [1, 0.5])
@pytest.mark.parametrize("origin", [ground.ORIGIN, (-68.0, 179.9999)])
def test_relations_are_those_of_the_boxes(origin, step):
    tiles, boxes = pyramid(origin, step)
    a, b = np.indices((len(tiles), len(tiles)))
    touch, shared = shapely.intersects(boxes[a], boxes[b]), shapely.area(shapely.intersection(boxes[a], boxes[b])) > 0
    relation, up = tiles.relation(a, b), tiles.level[b] - tiles.level[a]
    assert np.array_equal(relation == Relation.NEIGHBOUR, touch & (up == 0) & (a != b))
    assert np.array_equal(relation == Relation.PARENT, shared & (up == 1))
    assert np.array_equal(relation == Relation.CHILD, shared & (up == -1))
    assert np.array_equal(tiles.overlapping(a, b), shared)
    assert (relation.diagonal() == Relation.SAME).all()


def test_tiles_survive_parquet(tmp_path):
    tiles = pyramid(ground.ORIGIN, 1)[0]
    storage.write_table(str(tmp_path / "tiles"), pa.table(tiles.to_columns()))
    again, expected = (
        Tiles.from_columns(storage.read_table(str(tmp_path / "tiles")).slice(15, 3)),
        tiles.take([15, 16, 17]),
    )
    for field in ("corners", "level", "side_m", "map_id"):
        assert np.array_equal(getattr(again, field), getattr(expected, field))
    assert Tiles.from_columns(pa.table({"name": ["a"]})) is None


def test_a_camera_heading_east_has_its_top_left_in_the_north_east():
    corners_m = camera_footprints_m(np.array([80.0]), 2, np.array([90.0]))
    np.testing.assert_allclose(corners_m[0], [[20, 40], [20, -40], [-20, -40], [-20, 40]], atol=1e-9)


def test_a_pitched_camera_sees_a_trapezoid():
    """From 50 m up, a square field of 90 degrees pitched by 15 has its top edge at 60 and its bottom at -30."""
    corners_m = camera_footprints_m(np.array([100.0]), 1, np.array([0.0]), pitch_deg=15, fov_deg=90)[0]
    far, near, centre = 50 * np.tan(np.radians([60, -30, 15]))
    np.testing.assert_allclose(corners_m[:, 1], np.array([far, far, near, near]) - centre)
    np.testing.assert_allclose(corners_m[[1, 2], 0], 50 / np.cos(np.radians([60, 30])) * np.cos(np.radians(45)))


@pytest.mark.parametrize("origin", [ground.ORIGIN, (-68.0, 179.9999)])
def test_overlaps_equal_a_brute_force_in_metres(origin):
    tiles, boxes = pyramid(origin, 0.5)
    rng = np.random.default_rng(0)
    corners_m = camera_footprints_m(rng.uniform(60, 300, 30), 1.5, rng.uniform(0, 360, 30), rng.uniform(0, 20, 30))
    corners_m += rng.uniform(-300, 300, (30, 1, 2))
    photos = shapely.polygons(corners_m)[:, None]
    expected = shapely.area(shapely.intersection(photos, boxes)) / shapely.area(shapely.union(photos, boxes))
    footprints = from_local_m(corners_m, np.array(origin))
    footprints[3], expected[3] = np.nan, 0
    pairs, ious = find_overlaps(footprints, tiles, 0.14)
    assert len(pairs) > 50 and np.array_equal(pairs, np.argwhere(expected > 0.14))
    np.testing.assert_allclose(ious, expected[expected > 0.14], atol=2e-4)
