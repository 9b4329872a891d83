import pytest

from tests.index.making import make_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def refining_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), refiner=True)
