import pytest

from cvgl_ray.errors import InputError
from cvgl_ray.pairs.registry import selector_class, selector_names

OWN_SELECTOR = """
from cvgl_ray.pairs.pplr import Pplr

class Wider(Pplr):
    neighbors: int = 20
"""


@pytest.mark.parametrize("name", selector_names())
def test_a_selector_is_found_under_its_own_name(name):
    assert selector_class(name)().name == name


@pytest.mark.parametrize("name", ["pplr2", "", "schedules", "matching", ".pplr", "my/selector.py"])
def test_an_unknown_name_lists_the_known_ones(name):
    with pytest.raises(InputError, match="labelled, mutual, pplr, steam"):
        selector_class(name)


def test_a_dotted_path_finds_a_selector_outside_the_package(tmp_path, monkeypatch):
    (tmp_path / "my_lab").mkdir()
    (tmp_path / "my_lab" / "wider.py").write_text(OWN_SELECTOR)
    monkeypatch.syspath_prepend(tmp_path)
    assert selector_class("my_lab.wider")().neighbors == 20


@pytest.mark.parametrize(("name", "message"), [("no_such.module", "PYTHONPATH"), ("json.decoder", "has 0")])
def test_a_dotted_path_without_a_selector_is_explained(name, message):
    with pytest.raises(InputError, match=message):
        selector_class(name)
