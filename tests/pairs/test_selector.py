"""What every selector promises the trainer."""

import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load, save

from cvgl_ray.errors import TrainingError
from cvgl_ray.pairs.labelled import Labelled
from cvgl_ray.pairs.mutual import Mutual
from cvgl_ray.pairs.pplr import Pplr
from cvgl_ray.pairs.steam import Steam
from cvgl_ray.training.plans import Batches, plan_pairs
from tests.pairs.rounds import make_round, pairs_of, similarities


@pytest.mark.parametrize(
    "selector",
    [
        Pplr(history_start=0, retain_end=0.5, tie_width=0.2),
        Steam(max_age=3),
        Mutual(zero_logit=True, unlabelled_from=0),
        Labelled(hard_negatives=True, list_length=5),
    ],
    ids=lambda selector: selector.name,
)
def test_a_run_restored_from_its_state_goes_on_as_an_unbroken_one(selector):
    trusted = np.column_stack([np.arange(30), np.arange(30) % 20])
    unbroken, stored = {}, save({})
    for t, views in enumerate(similarities("clustered", 30, 20)):
        restored = load(stored)
        for array in restored.values():
            array.flags.writeable = False
        expected = selector.select(make_round(*views, epoch=t, trusted=trusted), unbroken)
        selection = selector.select(make_round(*views, epoch=t, trusted=trusted), restored)
        assert pairs_of(selection) == pairs_of(expected)
        assert np.array_equal(selection.hard_negatives, expected.hard_negatives)
        stored = save(restored)


@pytest.mark.parametrize("selector", [Pplr(), Steam(), Mutual(zero_logit=True)], ids=lambda selector: selector.name)
@pytest.mark.parametrize("scores", [np.ones((6, 6)), np.ones((6, 1)), np.ones((1, 1))], ids=["collapsed", "6x1", "1x1"])
def test_nothing_is_selected_when_references_cannot_be_told_apart(selector, scores):
    selection = selector.select(make_round(scores), {})
    assert selection.queries.shape == selection.references.shape == (0,)
    with pytest.raises(TrainingError, match="lengthen the cold start"):
        plan_pairs(selection, Batches(), len(scores), np.random.default_rng(0))


def test_selectors_and_plans_import_neither_torch_nor_scipy():
    code = (
        "import sys, cvgl_ray.training.plans, cvgl_ray.pairs.registry as registry; registry.selector_names();"
        "sys.exit(bool({'torch', 'scipy'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
