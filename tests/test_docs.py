"""The docs' commands are valid and their links lead somewhere. test_docs_run.py runs them."""

import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

from cvgl_ray.cli import app
from cvgl_ray.recipes.choice import METHODS
from cvgl_ray.recipes.loading import load_recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("cvgl ")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_real_options_recipes_and_keys(page):
    for verb, *words in commands(page):
        given = get_command(app).commands[verb].make_context(verb, words).params
        if (recipe := given.get("recipe")) and recipe not in METHODS and not recipe.endswith(".yaml"):
            assert load_recipe(recipe, given["overrides"] or ()).stages


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
