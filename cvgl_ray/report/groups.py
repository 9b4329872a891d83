"""Runs that differ only in seed form a group, named by the settings that tell it from the others."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from cvgl_ray import formats
from cvgl_ray.report.blocks import Pen
from cvgl_ray.report.charts import pen
from cvgl_ray.report.facts import Facts
from cvgl_ray.report.wording import all_keys
from cvgl_ray.runs.identity import flatten

_KEYS_IN_A_LABEL = 3
_PATHS = ("model.weights", "model.start_from", ".fakes")
_LEFT_OUT = "null"  # as an override spells it
_DERIVED = ("stage order", "training data")


@dataclass(frozen=True, eq=False)
class Group:
    runs: list[Facts]
    label: str
    pen: Pen
    differences: dict[str, str]
    """Its value of each setting on which the groups disagree, and which it has."""


def group_runs(runs: list[Facts]) -> list[Group]:
    """In the order in which they were given. A group's runs have one test, so that their scores can be averaged."""
    members: dict[str, list[Facts]] = {}
    for run in runs:
        members.setdefault(formats.digest([_settings(run), run.record["test"]]), []).append(run)
    firsts = [group[0] for group in members.values()]
    differences = _differences(firsts)
    recipes = [run.recipe["name"] for run in firsts]
    groups = []
    for place, group in enumerate(members.values()):
        words = _words(differences[place], recipes[place], recipes_differ=len(set(recipes)) > 1)
        label = words if len(members) == 1 else f"{_letter(place)}: {words}"
        groups.append(Group(sorted(group, key=lambda run: run.recipe["seed"]), label, pen(place), differences[place]))
    return groups


def _settings(run: Facts) -> dict[str, Any]:
    """The run's identity, less what the seed decides."""
    flat = {key.removeprefix("stages."): value for key, value in flatten(run.record["identity"]).items()}
    del flat["seed"]
    flat["stage order"] = flat.pop("order of stages")
    flat["training data"] = formats.digest([flat.pop("queries"), flat.pop("references")])
    # The seed draws which pairs are trusted, so only their number is kept.
    return {key: value.split()[0] if key.endswith(".true pairs") else value for key, value in flat.items()}


def _differences(runs: list[Facts]) -> list[dict[str, str]]:
    """A setting that only some runs have is compared among those: a stage or a selector that differs says the rest."""
    settings = [_settings(run) for run in runs]
    common = set.intersection(*(set(run.stages) for run in runs))
    optional = [stage for stage in all_keys(run.stages for run in runs) if stage not in common]
    for flat in settings:
        flat["stage order"] = [stage for stage in flat["stage order"] if stage in common]
    keys = [key for key in all_keys(settings) if len({json.dumps(flat[key]) for flat in settings if key in flat}) > 1]
    keys.sort(key=lambda key: (key in _DERIVED, not key.endswith((".name", ".kind", ".backbone"))))
    return [
        {stage: "on" if stage in run.stages else _LEFT_OUT for stage in optional}
        | {key: _shown(run, key, flat[key]) for key in keys if key in flat}
        for run, flat in zip(runs, settings, strict=True)
    ]


def _shown(run: Facts, key: str, value: Any) -> str:
    """An identity holds hashes where a reader knows names."""
    if key == "training data":
        return f"{run.record['dataset']} ({value[:6]})"
    if key.endswith(_PATHS) and value:
        recipe = flatten(run.recipe)
        return f"{recipe.get(key) or recipe[f'stages.{key}']} ({value[:6]})"
    return value if isinstance(value, str) else json.dumps(value)


def _words(differences: dict[str, str], recipe: str, *, recipes_differ: bool) -> str:
    pairs = [f"{key}={value}" for key, value in differences.items() if value != "on"]
    if len(pairs) > _KEYS_IN_A_LABEL:
        lead = [recipe] if recipes_differ else []
        return ", ".join([*lead, *pairs[:2]]) + f" and {len(pairs) - 2} more"
    return ", ".join(pairs) or recipe


def _letter(place: int) -> str:
    rounds, letter = divmod(place, 26)
    return chr(ord("A") + letter) + (str(rounds + 1) if rounds else "")
