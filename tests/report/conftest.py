"""Real runs of a few steps, made once for all the report's tests."""

import shutil
from dataclasses import replace

import pytest

from cvgl_ray.data import example
from cvgl_ray.runs.folder import RunFolder
from tests.runs.tiny import run_here, tiny_recipe


@pytest.fixture(scope="session")
def drone_data(tmp_path_factory):
    return example.generate("drone", str(tmp_path_factory.mktemp("drone")), places=24)


@pytest.fixture(scope="session")
def street_data(tmp_path_factory):
    return example.generate("street", str(tmp_path_factory.mktemp("street")), places=24)


@pytest.fixture(scope="session")
def drone_run(drone_data, tmp_path_factory):
    return run_here(tiny_recipe("drone", "evaluate_every=1"), drone_data, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session")
def street_run(street_data, tmp_path_factory):
    return run_here(tiny_recipe("street"), street_data, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session")
def truthless_run(drone_data, tmp_path_factory):
    data = replace(drone_data, train=replace(drone_data.train, pairs=None), tests=())
    return run_here(tiny_recipe("drone"), data, tmp_path_factory.mktemp("run"))


@pytest.fixture
def copy_of(tmp_path):
    def copy(run, name="copy"):
        return RunFolder(str(shutil.copytree(run.path, tmp_path / name)))

    return copy
