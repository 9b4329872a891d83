import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cvgl_ray.errors import InputError
from cvgl_ray.evaluation.metrics import retrieval_metrics
from tests.search.descriptors import make, true_scores


def ladder(count):
    """References among which the query [1] ranks id r in place r, from 0."""
    return -np.arange(count, dtype=np.float32)[:, None]


def test_worked_example():
    metrics = retrieval_metrics(np.ones((4, 1)), ladder(300), [[0, 3], [2], [5], [10]])
    ap = ((1 + 2 / 4) / 2 + 1 / 3 + 1 / 6 + 1 / 11) / 4
    assert metrics == pytest.approx({"recall@1": 25, "recall@5": 50, "recall@10": 75, "recall@1%": 50, "ap": 100 * ap})


def test_constant_descriptors_score_badly():
    metrics = retrieval_metrics(*make("constant", 250, 250, 333), [[i] for i in range(250)])
    assert metrics == pytest.approx({"recall@1": 0, "recall@5": 0, "recall@10": 0, "recall@1%": 0, "ap": 100 / 250})


def test_positives_that_tie_with_each_other_do_not_hurt():
    assert set(retrieval_metrics([[1]], [[1], [0], [1]], [[0, 2]]).values()) == {100}


def test_query_without_positives_is_a_miss():
    assert set(retrieval_metrics(np.eye(2), np.eye(2), [[0], []]).values()) == {50}
    assert set(retrieval_metrics(np.eye(2), np.eye(2), [[], []]).values()) == {0}


@given(seed=st.integers(0, 1000), count=st.integers(1, 20), gallery=st.integers(1, 320))
def test_equals_a_sort_that_puts_tied_negatives_first(seed, count, gallery):
    rng = np.random.default_rng(seed)
    queries, references = make("grid", count, gallery, 6, seed)
    positives = [rng.integers(gallery, size=rng.integers(1, 30)) for _ in queries]
    firsts, precisions = [], []
    for scores, ids in zip(true_scores(queries, references), positives, strict=True):
        correct = np.isin(np.arange(gallery), ids)
        places = np.flatnonzero(correct[np.lexsort((correct, -scores))]) + 1
        firsts.append(places[0])
        precisions.append(np.mean(np.arange(1, len(places) + 1) / places))
    cutoffs = {"1": 1, "5": 5, "10": 10, "1%": max(1, gallery // 100)}
    expected = {f"recall@{name}": 100 * np.mean(np.array(firsts) <= k) for name, k in cutoffs.items()}
    assert retrieval_metrics(queries, references, positives) == pytest.approx(
        {**expected, "ap": 100 * np.mean(precisions)}
    )


@pytest.mark.parametrize(
    "positives", [[0, 1], np.arange(2), torch.arange(2)[:, None], [{0}, (np.int32(1),)], [[0, 0], range(1, 2)]]
)
def test_positives_come_in_any_container(positives):
    assert set(retrieval_metrics(torch.eye(2), np.eye(2), positives).values()) == {100}


@pytest.mark.parametrize(
    ("positives", "message"),
    [
        ([[0]], "1 entries for 2 queries"),
        ([[0], [2]], r"positives\[1\] holds 2, but .* from 0 to 1"),
        ([[-1], [0]], r"positives\[0\] holds -1"),
        ([[0.5], [0]], "holds 0.5"),
        ([[0], None], "holds None"),
        (np.eye(2, dtype=bool), "holds True"),
        ({0: [0], 1: [1]}, "must be a list"),
    ],
)
def test_bad_ids_are_named(positives, message):
    with pytest.raises(InputError, match=message):
        retrieval_metrics(np.eye(2), np.eye(2), positives)


def test_nan_and_nothing_are_errors():
    with pytest.raises(InputError, match="query 0 holds NaN"):
        retrieval_metrics(np.full((2, 2), np.nan), np.eye(2), [[0], [1]])
    with pytest.raises(InputError, match="Nothing to score"):
        retrieval_metrics(np.zeros((0, 2)), np.eye(2), [])
