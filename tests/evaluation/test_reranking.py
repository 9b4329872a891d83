import numpy as np
import pytest
import torch

from cvgl_ray.data.dataset import Collection, Split
from cvgl_ray.evaluation.reranking import Reranking
from cvgl_ray.evaluation.scoring import score, score_steps


@pytest.mark.parametrize(("protocol", "depth"), [("map", 6), ("map", 15), ("map", 40), ("university-1652", 15)])
def test_reranked_score_equals_that_of_descriptors_which_rank_the_same_way(protocol, depth):
    rng = np.random.default_rng(0)
    scores, references = rng.random((30, 40), np.float32), torch.eye(40)

    def collection(count):
        names = [str(i) for i in range(count)]
        return Collection(names, names, rng.uniform(0, 900, (count, 2)), planar=True)

    pairs = np.argwhere(rng.random(scores.shape) < 0.05)
    split = Split("test", collection(30), collection(40), pairs, protocol=protocol)
    ids = rng.permuted(np.argsort(-scores)[:, :depth], axis=1)
    new = -np.sort(-rng.random(ids.shape, np.float32))
    step = Reranking(ids, new, split.references.positions[ids[:, :5]], -np.sort(-scores)[:, depth - 1])
    exact = step._replace(positions=split.queries.positions[:, None])
    result = score_steps(torch.tensor(scores), references, split, {"rerank": step, "fuse": exact})

    before = score(torch.tensor(scores), references, split)
    np.put_along_axis(scores, ids, new + 2, axis=1)
    expected, steps = score(torch.tensor(scores), references, split), result.summary["steps"]
    assert steps["retrieval"] == before.summary["metrics"] != expected.summary["metrics"]
    assert steps["rerank"] == pytest.approx(expected.summary["metrics"])
    assert result.summary["other_rules"].keys() == expected.summary["other_rules"].keys()
    for name, metrics in expected.summary["other_rules"].items():
        assert result.summary["other_rules"][name] == pytest.approx(metrics)
    for column in ("rank", "positive", "top_references"):
        assert result.predictions[column] == expected.predictions[column]
    assert result.summary["metrics"].get("dis@1", 0) == 0 and steps["fuse"]["ap"] == steps["rerank"]["ap"]
