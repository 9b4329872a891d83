"""Descriptors that are hard to search, and the float64 brute force to check against."""

import numpy as np

KINDS = ["random", "crowded", "two-views", "duplicates", "near-duplicates", "clusters", "lengths", "grid", "constant"]


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def make(kind, queries, references, width, seed=0):
    rng = np.random.default_rng(seed)
    count = queries + references
    noise = rng.standard_normal((count, width))
    few = rng.standard_normal((max(2, count // 12), width))
    repeated = few[rng.integers(len(few), size=count)]
    both = {
        "random": lambda: unit(noise),
        "crowded": lambda: unit(few[0] + 0.05 * noise),
        "two-views": lambda: unit(few[(np.arange(count) < queries).astype(int)] + 0.1 * noise),
        "duplicates": lambda: unit(repeated),
        "near-duplicates": lambda: unit(repeated + 1e-4 * noise),
        "clusters": lambda: unit(few[rng.integers(2, size=count)] + 0.02 * noise),
        "lengths": lambda: unit(noise) * 10 ** rng.uniform(-3, 0, (count, 1)),
        "grid": lambda: rng.integers(-1, 2, (count, width)) / 8,
        "constant": lambda: unit(np.ones((count, width))),
    }[kind]().astype(np.float32)
    return both[:queries], both[queries:]


def true_scores(queries, references):
    """Each distinct pair is multiplied once, so equal vectors tie."""
    left, rows = np.unique(np.asarray(queries, np.float64), axis=0, return_inverse=True)
    right, columns = np.unique(np.asarray(references, np.float64), axis=0, return_inverse=True)
    return (left @ right.T)[np.ix_(rows.ravel(), columns.ravel())]


def assert_exact(found, queries, references, k, k_back, tolerance=1e-6):
    truth = true_scores(queries, references)
    _assert_best(found.ids, found.scores, truth, k, tolerance)
    _assert_best(found.back_ids, found.back_scores, truth.T, k_back, tolerance)


def _assert_best(ids, scores, truth, k, tolerance):
    expected = np.argsort(-truth, axis=1, kind="stable")[:, :k]
    assert (ids.shape, ids.dtype, scores.dtype) == (expected.shape, np.int64, np.float32)
    chosen = np.take_along_axis(truth, ids, 1)
    np.testing.assert_allclose(chosen, np.take_along_axis(truth, expected, 1), rtol=0, atol=tolerance)
    np.testing.assert_allclose(scores, chosen, rtol=0, atol=2 * tolerance)
    assert (np.diff(scores, axis=1) <= 0).all()
    for row, picks in zip(truth, ids, strict=True):
        for value in np.unique(row[picks]):
            tied = picks[row[picks] == value]
            assert tied.tolist() == np.flatnonzero(row == value)[: len(tied)].tolist()
