import itertools
import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cvgl_ray.errors import InputError, TrainingError
from cvgl_ray.pairs.mutual import Mutual
from cvgl_ray.pairs.pplr import Pplr
from cvgl_ray.pairs.selector import Selection
from cvgl_ray.pairs.steam import Steam
from cvgl_ray.training.plans import Batches, plan_images, plan_pairs
from tests.pairs.rounds import make_round

seeds = st.integers(0, 2**32)


def plan(selection, query_count=None, seed=0, **keys):
    rng = np.random.default_rng(seed)
    return np.array(plan_pairs(selection, Batches(**keys), query_count or len(selection), rng))


def one_to_one(count, **fields):
    return Selection(np.arange(count), np.arange(count), **fields)


def all_distinct(batches):
    return bool((np.diff(np.sort(batches, axis=1), axis=1) != 0).all())


def uses(batches, count):
    return np.bincount(batches.ravel(), minlength=count)


def most_in_one_batch(pairs):
    reachable = {frozenset()}
    for query in {query for query, _ in pairs}:
        reachable |= {taken | {r} for taken in reachable for q, r in pairs if q == query}
    return max(map(len, reachable))


@settings(max_examples=200)
@given(
    pairs=st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), max_size=24),
    size=st.integers(2, 9),
    min_steps=st.integers(1, 12),
    hard=st.booleans(),
    seed=seeds,
)
@example(pairs=[(q, r) for q in range(7) for r in range(q + 1)], size=7, min_steps=12, hard=False, seed=0)
def test_any_pairs_give_the_largest_batches_without_a_repeat(pairs, size, min_steps, hard, seed):
    queries, references = np.array(pairs, np.int64).reshape(-1, 2).T
    lists = np.random.default_rng(seed).integers(-1, 8, (8, 5)) if hard else None
    selection = Selection(queries, references, hard_negatives=lists)
    expected = min(size, most_in_one_batch(pairs))
    if expected < 2:
        with pytest.raises(TrainingError):
            plan(selection, 8, size=size)
        return
    batches = plan(selection, 8, seed, size=size, min_steps=min_steps)
    assert batches.shape == (max(min_steps, math.ceil(len(pairs) / expected)), expected)
    assert all_distinct(queries[batches])
    assert all_distinct(references[batches])
    assert np.array_equal(batches, plan(selection, 8, seed, size=size, min_steps=min_steps))


@settings(max_examples=150)
@given(st.lists(st.integers(1, 12), min_size=2, max_size=20), st.integers(2, 12), st.integers(1, 30), seeds)
def test_pairs_are_used_equally_unless_their_reference_is_in_every_batch(counts, size, min_steps, seed):
    references = np.repeat(np.arange(len(counts)), counts)
    batches = plan(Selection(np.arange(len(references)), references), seed=seed, size=size, min_steps=min_steps)
    assert all_distinct(references[batches])
    used = uses(batches, len(references))
    for reference in range(len(counts)):
        own = used[references == reference]
        assert own.min() >= (own if own.sum() == len(batches) else used).max() - 1


@given(st.integers(1, 200), st.integers(1, 40), st.integers(1, 20), seeds)
def test_images_are_all_used_equally_and_never_twice_in_a_batch(count, size, min_steps, seed):
    batches = np.array(plan_images(count, Batches(size=size, min_steps=min_steps), np.random.default_rng(seed)))
    assert batches.shape == (max(min_steps, math.ceil(count / size)), min(size, count))
    assert all_distinct(batches)
    assert uses(batches, count).min() >= max(1, uses(batches, count).max() - 1)


@pytest.mark.parametrize(("count", "size"), [(213, 128), (50, 50), (35_532, 128)])
def test_pplr_epochs_keep_their_length_however_few_the_pairs(count, size):
    batches = plan(one_to_one(count), 35_532, epoch="queries")
    assert batches.shape == (277, size)
    assert all_distinct(batches)
    assert np.ptp(uses(batches, count)) <= 1


def test_a_reference_meets_most_others_within_an_epoch():
    references = np.repeat(np.arange(701), 54)
    batches = references[plan(Selection(np.arange(len(references)), references), size=80)]
    for reference in (0, 350, 700):
        assert len(np.unique(batches[(batches == reference).any(axis=1)])) > 650


def test_nearly_every_pair_of_many_to_many_data_is_used_in_one_pass():
    queries = np.repeat(np.arange(1000), 4)
    references = (queries // 3 + np.tile(np.arange(4), 1000)) % 334
    used = uses(plan(Selection(queries, references), size=64), 4000)
    assert (used > 0).mean() > 0.99
    assert used.max() <= 3


@pytest.mark.parametrize("hard", [False, True])
def test_one_reference_with_most_of_the_pairs_does_not_stall_planning(hard):
    references = np.maximum(np.arange(40_000) - 39_000, 0)
    lists = np.zeros((1000, 1), np.int32) if hard else None
    batches = plan(Selection(np.arange(40_000), references, hard_negatives=lists), size=32)
    assert batches.shape == (1250, 32)
    assert all_distinct(references[batches])


@pytest.mark.parametrize(("count", "copies"), [(10, 91), (399, 3), (1000, 1)])
def test_ucvgl_repeats_its_pairs_and_lets_them_meet(count, copies):
    batches = plan(one_to_one(count), 1000, size=32, epoch="ucvgl")
    assert batches.shape == (count * copies // 32, 32)
    assert uses(batches, count).max() == copies
    assert all_distinct(batches) == (copies == 1)


def test_ucvgl_epochs_shrink_the_batch_and_honour_the_floor():
    assert plan(one_to_one(5), size=32, min_steps=7, epoch="ucvgl").shape == (7, 5)


def ring_lists(count, length):
    return (np.arange(count)[:, None] + np.arange(1, length + 1)) % count


@pytest.mark.parametrize("seed", range(3))
def test_an_anchor_brings_its_32_hardest_and_32_of_the_other_96(seed):
    first = plan(one_to_one(1280, hard_negatives=ring_lists(1280, 128)), seed=seed)[0]
    ranks = (first[1:65] - first[0]) % 1280
    assert ranks[:32].tolist() == list(range(1, 33))
    assert set(ranks[32:]) <= set(range(33, 129))
    assert ranks[32:].max() > 96


@pytest.mark.parametrize("queries_each", [1, 5])
def test_hard_batches_gather_neighbours_and_still_use_every_pair_once(queries_each):
    references = np.repeat(np.arange(640), queries_each)

    def planned(lists):
        return plan(Selection(np.arange(len(references)), references, hard_negatives=lists), size=32)

    def share_with_hardest(batches):
        return np.mean([np.isin((batch + 1) % 640, batch).mean() for batch in references[batches]])

    batches = planned(ring_lists(640, 32))
    assert (uses(batches, len(references)) == 1).mean() >= (1 if queries_each == 1 else 0.98)
    assert share_with_hardest(batches) > 0.4
    assert share_with_hardest(planned(None)) < 0.1


def test_other_seeds_give_other_batches():
    for first, second in itertools.combinations([plan(one_to_one(64), seed=seed, size=8) for seed in range(3)], 2):
        assert not set(map(frozenset, first)) & set(map(frozenset, second))


@pytest.mark.parametrize(
    ("selector", "step", "key"),
    [
        (Pplr(threshold=2), "margin_gate", "threshold"),
        (Pplr(keep_start=0.1), "coarse", "keep_start"),
        (Pplr(), "consistency", "consistency_threshold"),
        (Pplr(consistency_threshold=0, retain_start=0.1), "fine", "retain_start"),
        (Steam(threshold=2), "margin_gate", "threshold"),
        (Mutual(threshold=2, zero_logit=True, unlabelled_from=0), "margin_gate", "threshold"),
    ],
)
def test_too_few_pairs_names_the_filter_and_its_key(selector, step, key):
    scrambled = np.roll(np.eye(10), 1, axis=1)
    selection = selector.select(make_round(np.eye(10), scrambled, scrambled), {})
    with pytest.raises(TrainingError, match=rf"(?s) 10, .*'{step}': \w+ self_train\.selector\.{key}\b"):
        plan(selection, 10)


def test_batches_of_one_pair_and_empty_collections_are_refused():
    with pytest.raises(InputError, match="no negatives"):
        plan(one_to_one(4), size=1)
    with pytest.raises(InputError, match="no images"):
        plan_images(0, Batches(), np.random.default_rng(0))


def test_two_pairs_of_one_place_never_share_a_batch():
    pairs = [(3 * place + q, 6 * place + r) for place in range(10) for q in range(3) for r in range(6)]
    queries, references = np.array(pairs).T
    plan = plan_pairs(Selection(queries, references), Batches(size=8), 30, np.random.default_rng(0))
    assert len(plan) >= 20
    assert all(len(set(queries[rows] // 3)) == 8 for rows in plan)
