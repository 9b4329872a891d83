import itertools

import numpy as np

from cvgl_ray.pairs.exclusive import exclusive_batches


def strip(photos):
    """Photo i overlaps tiles i, i + 1 and i + 2."""
    return np.array([(i, i + step) for i in range(photos) for step in range(3)])


def test_no_photo_overlaps_another_pairs_tile_and_no_pair_repeats():
    related = strip(200)
    pairs, known = related[::2], set(map(tuple, related.tolist()))
    batches = exclusive_batches(pairs, related, 16, np.random.default_rng(0))
    for batch in batches:
        assert len(batch) == 16
        assert not any((a[0], b[1]) in known for a, b in itertools.permutations(pairs[batch].tolist(), 2))
    rows = np.concatenate(batches)
    assert len(set(rows)) == len(rows) > 0.85 * len(pairs)


def test_batch_shrinks_to_what_a_small_area_holds_and_the_limit_is_kept():
    sizes = {len(batch) for batch in exclusive_batches(strip(12), strip(12), 64, np.random.default_rng(0))}
    assert len(sizes) == 1 and 3 <= sizes.pop() <= 12
    assert len(exclusive_batches(strip(200), strip(200), 8, np.random.default_rng(0), limit=5)) == 5
