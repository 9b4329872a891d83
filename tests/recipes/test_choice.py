import pytest

from cvgl_ray.data.example import generate
from cvgl_ray.data.source import Source, read
from cvgl_ray.errors import InputError
from cvgl_ray.recipes.choice import recipe_for
from tests.miniatures import make_miniature


def test_benchmark_gets_its_papers_recipe(tmp_path):
    cvusa = read(Source(make_miniature("cvusa", tmp_path)))
    assert recipe_for("pplr", cvusa) == "pplr-cvusa"
    with pytest.raises(InputError, match="no steam recipe"):
        recipe_for("steam", cvusa)


@pytest.mark.parametrize(("view", "recipe"), [("drone", "pplr-small"), ("street", "pplr-street-small")])
def test_plain_folders_are_told_apart_by_their_photos(view, recipe, tmp_path):
    generate(view, str(tmp_path), places=8)
    assert recipe_for("pplr", read(Source(tmp_path))) == recipe


def test_steam_on_panoramas_points_to_pplr():
    with pytest.raises(InputError, match="pplr-street-small"):
        recipe_for("steam", generate("street", places=8))
