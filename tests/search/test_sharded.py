import numpy as np
import pytest
import torch

from cvgl_ray import collectives
from cvgl_ray.errors import InputError
from cvgl_ray.search.exact import neighbors
from cvgl_ray.search.sharded import sharded_neighbors
from tests.search.descriptors import KINDS, assert_exact, make
from tests.workers import run_workers

# With 2 queries one of 3 workers has none, and with 7 each has fewer than k_back.
CASES = [(kind, count, precision) for kind in KINDS for count in (2, 7, 90) for precision in (None, torch.bfloat16)]


def search_cases():
    results = []
    for kind, count, precision in CASES:
        queries, references = map(torch.from_numpy, make(kind, count, 60, 19))
        local = queries[collectives.shard(count)]
        results.append(sharded_neighbors(local, references, count, 5, 4, precision=precision))
    return results


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_every_worker_gets_the_global_result(world_size):
    for (kind, count, _), *results in zip(CASES, *run_workers(world_size, search_cases), strict=True):
        queries, references = make(kind, count, 60, 19)
        assert_exact(results[0], queries, references, 5, 4)
        expected = neighbors(queries, references, 5, 4) if kind in ("random", "duplicates") else results[0]
        for found in results:
            for name in ("ids", "scores", "back_ids", "back_scores"):
                np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))


def search_with_a_fault():
    queries = torch.eye(4)
    queries[3, 0] = torch.nan
    with pytest.raises(InputError) as caught:
        sharded_neighbors(queries[collectives.shard(4)], torch.eye(4), 4, 1, 1)
    return str(caught.value)


def test_one_workers_fault_is_raised_on_all():
    assert all("query 3 holds NaN" in message for message in run_workers(2, search_with_a_fault))


def test_a_shard_of_the_wrong_size_is_refused():
    with pytest.raises(InputError, match="has 3 query descriptors, but its share of 4 queries is 4"):
        sharded_neighbors(torch.eye(3), torch.eye(3), 4, 1, 1)
