import statistics
from dataclasses import replace

import numpy as np
import pytest

from cvgl_ray import storage
from cvgl_ray.report.charts import Line, pen
from cvgl_ray.report.facts import Facts
from cvgl_ray.report.groups import group_runs
from cvgl_ray.report.page import render
from tests.report.reading import page_of
from tests.runs.tiny import open_job, run_here, tiny_recipe

SLOW, FAST = "A: self_train.lr=0.0001", "B: self_train.lr=0.01"


@pytest.fixture(scope="module")
def seeds(drone_run, drone_data, tmp_path_factory):
    """They also differ in `evaluate_every`, which changes no model."""
    return [drone_run, run_here(tiny_recipe("drone", "seed=1"), drone_data, tmp_path_factory.mktemp("run"))]


@pytest.fixture(scope="module")
def variant(drone_data, tmp_path_factory):
    return run_here(tiny_recipe("drone", "self_train.lr=0.01"), drone_data, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def page(seeds, variant):
    return page_of(seeds[0], variant, seeds[1])


@pytest.fixture
def labels(drone_data, tmp_path):
    def of(*overrides):
        recipes = [tiny_recipe("drone", *changes.split()) for changes in overrides]
        runs = [open_job(recipe, drone_data, tmp_path / str(i)).run for i, recipe in enumerate(recipes)]
        return [group.label for group in group_runs([Facts(run) for run in runs])]

    return of


def final(run, metric):
    return run.scores()["self_train"]["metrics"][metric]


def test_seeds_form_a_group_with_mean_and_spread(page, seeds, variant):
    table, values = page.table("Final models"), [final(run, "ap") for run in seeds]
    assert {name: row["Runs"] for name, row in table.items()} == {SLOW: "2", FAST: "1"}
    assert table[SLOW]["AP"] == f"{np.mean(values):.2f} ± {np.std(values, ddof=1):.2f}"
    assert table[FAST]["AP"] == f"{final(variant, 'ap'):.2f}"
    cold = statistics.mean(run.scores()["cold_start"]["metrics"]["recall@1"] for run in seeds)
    assert page.table("R@1 by stage")[SLOW]["after cold_start"].startswith(f"{cold:.2f} ±")
    assert page.table("Where the groups differ") == {
        "self_train.lr": {"Setting": "self_train.lr", "A": "0.0001", "B": "0.01"}
    }
    assert {"Loss in cold_start", "Test R@1 (%) in self_train", "Precision (%) in self_train"} <= set(page.charts)


def test_ranks_are_compared_within_a_seed(page, seeds, variant):
    before, after = (
        storage.read_table(run.file("scores", "self_train.predictions.parquet"))["rank"].to_numpy()
        for run in (seeds[0], variant)
    )
    row = page.table(f"Query by query, against {SLOW}")[FAST]
    assert (row["Better (%)"], row["Worse (%)"]) == tuple(
        f"{100 * changed.mean():.2f}" for changed in (after < before, after > before)
    )


def test_band_spans_the_runs_that_reach_an_epoch():
    line = Line.of("", pen(0), {1: 1.0, 2: 5.0}, {1: 3.0})
    assert (line.x.tolist(), line.y.tolist()) == ([1, 2], [2, 5])
    assert line.spread == pytest.approx([2**0.5, np.nan], nan_ok=True)


def test_stage_left_out_is_one_difference(labels):
    assert labels("", "cold_start=null") == ["A: tiny-drone", "B: cold_start=null"]


def test_seed_that_draws_other_trusted_pairs_stays_in_its_group(labels):
    assert len(labels("self_train.trusted_share=0.5", "self_train.trusted_share=0.5 seed=1")) == 1


def test_ablations_are_named_by_what_each_changes(labels):
    changes = ["cold_start=null", "self_train.lr=0.5", "self_train.epochs=7", "self_train.selector.threshold=0.25"]
    assert [label[3:] for label in labels("", *changes)] == ["tiny-drone", *changes]


def test_many_differences_are_cut_short(labels):
    changes = "cold_start.lr=0.5 cold_start.epochs=7 self_train.lr=0.5 self_train.epochs=7"
    assert labels("", changes)[1] == "B: cold_start.epochs=7, cold_start.lr=0.5 and 2 more"


def test_different_tests_are_kept_apart(drone_run, drone_data, truthless_run, copy_of):
    data = replace(drone_data, tests=(drone_data.train,))
    other = run_here(tiny_recipe("drone"), data, copy_of(drone_run).path)
    page = page_of(truthless_run, drone_run, other)
    assert "scored on 2 different tests" in page.all("header")[0].text
    for place, run in enumerate((drone_run, other), 1):
        (row,) = page.section(f"Scores, test {place}").table("Final models").values()
        assert (row["Runs"], row["AP"]) == ("1", f"{final(run, 'ap'):.2f}")
    assert "--pairs" in page.section("Scores, not scored").text
    assert "All of these queries were also training images" in render([other])
    # Its history still holds each epoch's score on the first test.
    assert list(Facts(other).test_curve("self_train", "recall@1")) == [0, 3]


def test_unfinished_run_is_left_out_of_the_final_mean(seeds, copy_of):
    unfinished = copy_of(seeds[1], "stopped")
    storage.remove(unfinished.score_file("self_train"))
    page = page_of(seeds[0], unfinished)
    (row,) = page.table("Final models").values()
    assert (row["Runs"], row["AP"]) == ("1 of 2", f"{final(seeds[0], 'ap'):.2f}")
    assert "Unfinished: stopped" in page.all("header")[0].text


def test_one_seed_is_not_passed_off_as_two(drone_run, copy_of):
    assert page_of(drone_run, drone_run).table("Scores by stage")
    assert "have the same seed" in page_of(drone_run, copy_of(drone_run)).all("header")[0].text
