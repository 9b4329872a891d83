"""The driver's work on a run's folder, before the workers start and after they finish."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from cvgl_ray import formats, storage
from cvgl_ray.data.dataset import Collection, Dataset, Split
from cvgl_ray.data.images import Images
from cvgl_ray.data.survey import prepare_for_training
from cvgl_ray.errors import InputError
from cvgl_ray.models import stored
from cvgl_ray.pairs.labelled import Labelled
from cvgl_ray.recipes.schema import INITIAL, Recipe
from cvgl_ray.runs import reuse
from cvgl_ray.runs.folder import RunFolder
from cvgl_ray.runs.identity import identity_of, require_same, stage_keys
from cvgl_ray.runs.job import Exam, Job
from cvgl_ray.runs.material import gather_material, set_test_aside
from cvgl_ray.training.settings import Pairs

Say = Callable[[str], None]

_UNSCORED = "The run will not be scored, because a score must not leave an image out."
_MANY_IMAGES = 10_000


class RunSetup:
    """Constructing one reads and checks the data. Nothing is written until `open`."""

    def __init__(self, recipe: Recipe, dataset: Dataset, say: Say) -> None:
        dataset = set_test_aside(recipe, dataset)
        if dataset.train is None:
            raise InputError(f"{dataset.name} has no training images here. `cvgl check` says what was found.")
        self.recipe, self.dataset, self.say = recipe, dataset, say
        if (images := len(dataset.train.queries) + len(dataset.train.references)) > _MANY_IMAGES:
            say(f"Checking {images:,} training images. Only new or changed files are read.")
        prepared = prepare_for_training(dataset.train)
        for note in (*dataset.notes, *prepared.notes):
            say(note)
        self.train = prepared.split
        self.material = gather_material(recipe, prepared, dataset.panorama)
        by_distance = any(
            isinstance(stage, Pairs) and isinstance(stage.selector, Labelled) and stage.selector.starts_geographic
            for stage in recipe.stages.values()
        )
        if by_distance and self.material.reference_positions_m is None:
            say("The references have no positions, so the first epochs' batches are random, not geographic.")
        self.identity = identity_of(recipe, self.material)
        self.exam = self._exam(dropped=bool(prepared.notes))

    def default_folder(self) -> str:
        return storage.join(
            storage.home(), f"{self.recipe.name}-{self.dataset.name}-{formats.digest(self.identity)[:6]}"
        )

    def open(self, run: RunFolder) -> Job:
        """Start the run or check that it is the same one, and give it its first model and any stage made before."""
        if run.started:
            headline = f"{run.path} holds a run with another recipe or other data:"
            record = run.record()
            require_same(record["identity"], self.identity, headline)
            keys = record["keys"]  # those that its finished stages were made under
        elif storage.list_visible(run.path):
            raise InputError(f"{run.path} has files in it and is not a run. Give --out a new or empty folder.")
        else:
            keys = stage_keys(self.identity, self.material)
        encoder = None if run.finished(INITIAL) else self._initial_encoder()
        self._describe(run, keys)
        if encoder is not None:
            from cvgl_ray.models.weights import save_encoder

            save_encoder(encoder, run.stage(INITIAL), self.recipe.as_dict())
            run.commit_stage(INITIAL, keys[INITIAL])
        for name in self.recipe.stages:
            if not run.finished(name):
                reuse.fetch(run, name, keys[name], self.say)
        return Job(run, self.recipe, keys, self.material, self.exam)

    def _exam(self, dropped: bool) -> Exam | None:
        if dropped and any(split is self.dataset.train for split in self.dataset.tests):
            self.say(_UNSCORED)
            return None
        try:
            return Exam.of(self.dataset) if self.dataset.tests else None
        except InputError as error:
            self.say(f"{error}\n{_UNSCORED}")
            return None

    def _initial_encoder(self) -> Any:
        from cvgl_ray.models.weights import initial_encoder  # torch takes seconds to import

        return initial_encoder(self.recipe.model, self.recipe.seed)

    def _describe(self, run: RunFolder, keys: dict[str, str]) -> None:
        fields = {
            "recipe": self.recipe.as_dict(),
            "dataset": self.dataset.name,
            "subset": self.dataset.subset,
            "identity": self.identity,
            "keys": keys,
            "test": self.exam.key if self.exam else None,
        }
        formats.write_record(run.file("run.json"), "run", fields)
        storage.write_bytes(run.file("recipe.yaml"), self.recipe.as_yaml().encode())
        _write_split(run.file("data", "train"), self.train, self.material.queries, self.material.references)
        if self.exam:
            _write_split(run.file("data", "test"), *self.exam.splits[0])


def is_complete(job: Job) -> bool:
    """Whether the workers would have nothing to do."""
    scored = not job.exam or len(job.run.scores()) == 1 + len(job.recipe.encoder_stages)
    return scored and all(job.run.finished(name) for name in job.recipe.stages)


def publish_model(job: Job) -> None:
    """The run's result is the model that its last stage left."""
    if not storage.exists(job.run.file("model", stored.RECORD)):
        last = job.run.stage(job.recipe.encoder_stages[-1])
        for name in (stored.WEIGHTS, stored.RECORD):
            reuse.copy_files(last, job.run.file("model"), [name])


def _write_split(folder: str, split: Split, queries: Images, references: Images) -> None:
    """The tables that give meaning to the ids in selections. Workers never read them."""

    def table(collection: Collection, images: Images) -> pa.Table:
        columns = {"name": collection.names, "path": images.paths, "digest": images.digests}
        return pa.table({name: pa.array(values, pa.string()) for name, values in columns.items()})

    storage.write_table(storage.join(folder, "queries.parquet"), table(split.queries, queries))
    storage.write_table(storage.join(folder, "references.parquet"), table(split.references, references))
    pairs = np.empty((0, 2), np.int64) if split.pairs is None else split.pairs
    storage.write_table(
        storage.join(folder, "pairs.parquet"), pa.table({"query": pairs[:, 0], "reference": pairs[:, 1]})
    )
