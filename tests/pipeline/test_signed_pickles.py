"""The cached pickles of models that use a notebook's functions."""

import sys
from types import ModuleType

import pytest

from histoslam.exceptions import DamagedCacheError
from histoslam.pipeline.models import load_signed_pickle, save_signed_pickle

MODULE_NAME = "module_of_an_earlier_release"


@pytest.fixture
def module(monkeypatch):
    """An importable module that defines the class `Model`."""
    module = ModuleType(MODULE_NAME)
    module.Model = type("Model", (), {"__module__": MODULE_NAME})
    monkeypatch.setitem(sys.modules, MODULE_NAME, module)
    return module


@pytest.fixture
def pickle_path(module, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # for the signing key
    return save_signed_pickle(module.Model(), tmp_path)


def test_signed_pickle_is_loaded(module, pickle_path):
    assert isinstance(load_signed_pickle(pickle_path), module.Model)


@pytest.mark.parametrize("removed", ["module", "class"])
def test_pickle_of_removed_code_is_deleted_as_a_damaged_cache(module, pickle_path, monkeypatch, removed):
    if removed == "module":
        monkeypatch.delitem(sys.modules, MODULE_NAME)
    else:
        del module.Model
    with pytest.raises(DamagedCacheError, match=rf"{MODULE_NAME}.* Run `make train`"):
        load_signed_pickle(pickle_path)
    assert not pickle_path.exists()
