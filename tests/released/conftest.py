"""Fixtures that restore the simulated inputs from which the released files were computed."""

from unittest.mock import patch

import pytest

import histoslam as hs
from released.storage import restore_directory


@pytest.fixture(scope="session")
def inputs_directory(tmp_path_factory):
    """The simulated input that every release was given. Tests must not change it."""
    return restore_directory("inputs", tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="session")
def predict_without_figures():
    """`predict` without its maps and GeoJSON, which take most of its time."""
    from histoslam.predict import predict

    def predict_rows(*arguments, **options):
        with patch("histoslam.predict.write_visualizations"):
            return predict(*arguments, **options)

    return predict_rows


@pytest.fixture
def study_directory(tmp_path):
    """A copy of the simulated input that a test may change."""
    return restore_directory("inputs", tmp_path)


@pytest.fixture(scope="session")
def tile_study(tmp_path_factory):
    """`inputs/tiles.toml`, preprocessed: 12 simulated patients from 6 hospitals, with 2 tiles each."""
    study = hs.open_study(restore_directory("inputs", tmp_path_factory.mktemp("tiles")) / "tiles.toml")
    study.preprocess()
    return study
