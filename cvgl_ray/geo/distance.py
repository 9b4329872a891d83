"""Ground distances. Positions are (..., 2): latitude and longitude in degrees, or x and y in metres if planar."""

from __future__ import annotations

import numpy as np
from pyproj import Geod

_WGS84 = Geod(ellps="WGS84")


def distance_m(a: np.ndarray, b: np.ndarray, planar: bool = False) -> np.ndarray:
    """Metres along the WGS 84 geodesic, or in the plane. `a` and `b` broadcast, and NaN gives NaN."""
    a, b = np.broadcast_arrays(np.asarray(a, dtype=np.float64), np.asarray(b, dtype=np.float64))
    if planar:
        return np.asarray(np.linalg.norm(a - b, axis=-1))
    (lat_a, lon_a), (lat_b, lon_b) = a.reshape(-1, 2).T, b.reshape(-1, 2).T
    return np.reshape(_WGS84.inv(lon_a, lat_a, lon_b, lat_b)[2], a.shape[:-1])


def haversine_m(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Metres on a sphere of the equator's radius, as some benchmarks measure: up to 0.7% more than `distance_m`."""
    a, b = np.radians(np.asarray(a, dtype=np.float64)), np.radians(np.asarray(b, dtype=np.float64))
    halves = np.sin((b - a) / 2) ** 2
    haversine = halves[..., 0] + np.cos(a[..., 0]) * np.cos(b[..., 0]) * halves[..., 1]
    return 2 * _WGS84.a * np.arcsin(np.sqrt(np.minimum(haversine, 1)))


def cartesian_m(positions: np.ndarray, planar: bool) -> np.ndarray:
    """Metres in which straight lines measure ground distance, for a k-d tree: (N, 2) if planar, else (N, 3).

    The three are Earth-centred, so a line is a chord. It is 1 mm shorter than the geodesic at 10 km, 1 m at 100 km.
    """
    positions = np.asarray(positions, dtype=np.float64)
    if planar:
        return positions
    lat, lon = np.radians(positions[..., 0]), np.radians(positions[..., 1])
    normal_m = _WGS84.a / np.sqrt(1 - _WGS84.es * np.sin(lat) ** 2)
    from_axis_m = normal_m * np.cos(lat)
    height_m = normal_m * (1 - _WGS84.es) * np.sin(lat)
    return np.stack([from_axis_m * np.cos(lon), from_axis_m * np.sin(lon), height_m], axis=-1)
