import numpy as np
import pytest

from cvgl_ray.geo.distance import cartesian_m, distance_m, haversine_m


def test_known_lengths_on_the_ellipsoid():
    assert distance_m([0, 0], [0, 1]) == pytest.approx(111_319.491, abs=1e-3)
    assert distance_m([0, 30], [90, 30]) == pytest.approx(10_001_965.729, abs=1e-3)
    assert distance_m([0, 179.5], [0, -179.5]) == pytest.approx(111_319.491, abs=1e-3)


def test_planar_positions_broadcast():
    points = np.array([[0, 0], [3, 4]])
    assert distance_m(points[:, None], points, planar=True).tolist() == [[0, 5], [5, 0]]


@pytest.mark.parametrize("planar", [False, True])
def test_unknown_positions_give_nan_and_none_give_none(planar):
    distances = distance_m([[1, 1], [np.nan, 1]], [1, 1], planar)
    assert distances[0] == 0 and np.isnan(distances[1])
    assert distance_m(np.zeros((0, 2)), [1, 1], planar).shape == (0,)


def test_haversine_uses_the_equators_radius():
    assert haversine_m([0, 0], [90, 0]) == pytest.approx(6_378_137 * np.pi / 2)
    assert haversine_m([60, 0], [60, 180]) == pytest.approx(6_378_137 * np.pi / 3)


def test_cartesian_lines_measure_ground_distance_anywhere():
    rng = np.random.default_rng(0)
    a = np.vstack([rng.uniform([-89, -180], [89, 180], (200, 2)), [[10, 179.999], [89.9, 0]]])
    b = a + rng.uniform(0, 0.05, a.shape)
    lines = np.linalg.norm(cartesian_m(a, False) - cartesian_m(b, False), axis=1)
    np.testing.assert_allclose(lines, distance_m(a, b), rtol=0, atol=1e-3)
    assert (cartesian_m(a, True) == a).all()
