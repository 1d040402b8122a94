"""Trained studies for the prediction tests. Each is built once per worker, so tests must not modify it."""

import io
from contextlib import redirect_stdout
from functools import partial

import pandas as pd
import pytest

from support.coded_cohorts import train_feature_models
from support.executors import execute_library_calls, run_goal
from support.predictions import FEW_BOOTSTRAPS, run_predict, train_slide_study, write_new_slides
from support.studies import MSI_TARGET, write_study
from support.tile_cohorts import write_tile_cohort


@pytest.fixture(scope="session")
def slide_study(tmp_path_factory, training_config):
    """The directory of a study of slides, trained for the targets `msi` and `tumor`."""
    return train_slide_study(tmp_path_factory.mktemp("slide_study"), training_config)


@pytest.fixture(scope="session")
def slide_model(slide_study):
    return slide_study / "results/msi/model"


@pytest.fixture
def new_slides(tmp_path):
    return write_new_slides(tmp_path / "new")


@pytest.fixture
def predict_slides(slide_model, tmp_path):
    """`run_predict`, by default with `slide_model` and into `tmp_path / "out"`."""
    return partial(run_predict, model=slide_model, output_directory=tmp_path / "out")


@pytest.fixture(scope="session")
def tile_study(tmp_path_factory, training_config):
    """The directory of a study of tiles, trained on cohort `a` and validated on `b`. See also output.txt."""
    directory, labels = tmp_path_factory.mktemp("tile_study"), ["MSI", "MSS"] * 12
    training_cohort = write_tile_cohort(directory, "a", labels) + 'hospital = "SITE"'
    external_cohort = write_tile_cohort(directory, "b", labels, role="external")
    rows = [f"a{index:02},{label},site {index // 8}" for index, label in enumerate(labels)]
    (directory / "a_clinical.csv").write_text("\n".join(["PATIENT,MSI,SITE", *rows]))
    write_study(directory, training_cohort, external_cohort, MSI_TARGET, FEW_BOOTSTRAPS, training_config)
    with redirect_stdout(io.StringIO()) as output:
        run_goal(directory, "external", "msi", executor=execute_library_calls)
    (directory / "output.txt").write_text(output.getvalue())
    return directory


@pytest.fixture(scope="session")
def tile_model(tile_study):
    return tile_study / "results/msi/model"


@pytest.fixture
def external_scores(tile_study):
    """The scores that `tile_study` gave its external patients."""
    scores = pd.read_csv(tile_study / "results/patient_scores.csv")
    return scores.query("cohort == 'b' and method == 'default'")


@pytest.fixture(scope="session")
def feature_models(tmp_path_factory):
    """By target, the directories of models that were trained on feature files."""
    return train_feature_models(tmp_path_factory.mktemp("feature_models"))
