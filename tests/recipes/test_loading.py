import pytest

from cvgl_ray.errors import InputError
from cvgl_ray.recipes.loading import load_recipe, recipe_names
from tests.runs.tiny import tiny_file, tiny_recipe


@pytest.mark.parametrize("name", recipe_names())
def test_printed_recipe_reads_back_the_same(name, tmp_path):
    recipe = load_recipe(name)
    (tmp_path / "copy.yaml").write_text(recipe.as_yaml())
    assert load_recipe(tmp_path / "copy.yaml") == recipe
    assert recipe.name == name and recipe.description


def test_overrides_as_strings_and_as_values_agree():
    typed = tiny_recipe("drone", "self_train.lr=1e-5", "stages.cold_start=null", "model.query_size=[48, 48]")
    given = load_recipe(tiny_file("drone"), {"self_train.lr": 1e-5, "cold_start": None, "model.query_size": (48, 48)})
    assert typed == given
    assert (typed.stages["self_train"].lr, list(typed.stages)) == (1e-5, ["self_train"])
    assert typed.stages["self_train"].batches.min_steps == 3


def test_another_selector_starts_from_its_own_defaults():
    selector = tiny_recipe("drone", "self_train.selector.max_age=2", "self_train.selector.name=steam")
    selector = selector.stages["self_train"].selector
    assert (selector.name, selector.max_age, selector.threshold) == ("steam", 2, 0.05)


def test_file_extends_a_file_beside_it(tmp_path):
    (tmp_path / "base.yaml").write_text(tiny_file("drone").read_text())
    (tmp_path / "mine.yaml").write_bytes(
        "extends: base.yaml\r\nstages:\r\n  self_train: {lr: 3e-4}".encode("utf-8-sig")
    )
    expected = tiny_recipe("drone", "self_train.lr=0.0003", "name=mine")
    assert load_recipe(tmp_path / "mine.yaml") == expected


def test_ready_made_fakes_replace_projection_and_cyclegan():
    assert list(tiny_recipe("street", "ground_fake.fakes=fakes").stages) == ["intra_view", "ground_fake", "self_train"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("self_train.epoch=3", r"self_train\.epoch: no such key\. Did you mean 'epochs'"),
        ("self_train.selector.treshold=0", r"self_train\.selector\.treshold: .* 'threshold'"),
        ("selftrain.epochs=3", "Did you mean 'self_train'"),
        ("stages.cyclgan=null", "Did you mean 'cyclegan'"),
        ("model.backbon=x", r"model\.backbon: .* 'backbone'"),
        ("self_train.lr=fast", r"self_train\.lr: .*number.*'fast'"),
        ("self_train.lr=.nan", r"self_train\.lr: .*finite"),
        ("self_train.selector.name=best", "There is no selector 'best'"),
        ("self_train.batches.size=1", "at least 2"),
        ("self_train.anchor_only_epochs=2", "needs trusted pairs"),
        ("projection=null", "cyclegan needs a projection stage"),
        ("model.shared=true", "fits one image size"),
        ("self_train.epochs", "Write key=value"),
        ("model.query_size=[1,", "not valid YAML"),
    ],
)
def test_mistake_is_named(override, message):
    with pytest.raises(InputError, match=message):
        tiny_recipe("street", override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no recipe"),
        ("seed: 1\nseed: 2", "given twice"),
        ("extends: r.yaml", "extends itself"),
        ("a: [", "YAML"),
        ("name: 2026-13-45", "YAML"),
        pytest.param("[" * 9000, "YAML", id="deep"),
    ],
)
def test_faulty_file_is_refused(text, message, tmp_path):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "r.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: steam-small\nstages:\n  self_train:\n    # lr: 1e-4\n", "'self_train' is empty: write null"),
        ("extends: pplr-street-small\nstages: {cyclegn: null}", "no stage 'cyclegn'. Did you mean 'cyclegan'"),
        ("extends: steam-small\nstages: {self_trian: {lr: 1e-4}}", "Did you mean 'self_train'"),
        ("extend: steam-small", "Did you mean 'extends'"),
        ("extends: steam-small\nseed: 010", "010 is unclear"),
    ],
)
def test_file_that_would_mean_something_else_is_refused(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "mine.yaml")


@pytest.mark.parametrize("hundred", ["1e2", "1E+2", "1.0e2", "100"])
def test_numbers_may_have_any_exponent(hundred):
    assert tiny_recipe("drone", f"self_train.epochs={hundred}").stages["self_train"].epochs == 100
