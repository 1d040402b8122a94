"""Calls in a study's tables, `predict` and `evaluate`, on simulated feature cohorts."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import histoslam as hs
from histoslam.inference.model import SavedModel
from histoslam.inference.scoring import TileSample, should_stop_sampling
from histoslam.mil.methods import Model
from histoslam.pipeline.models import apply_models
from histoslam.predict import predict
from histoslam.utils.io import read_csv
from support.feature_cohorts import write_feature_cohort, write_features
from support.studies import write_study

# Class names that a CSV reader would take for numbers.
GRADE_TARGET = '[targets.grade]\ncolumn = "GRADE"\nclasses = { 1 = ["1"], 2 = ["2"], 3 = ["3"] }\n'
BAG_COLUMNS = ["cohort", "evaluation", "method", "patient"]


def write_large_slide(path, tumor_tile_count):
    """Write 5,000 tiles as `write_feature_cohort` simulates them. The tumor tiles are adjacent."""
    features = np.random.default_rng([*path.name.encode()]).normal(size=(5000, 16))
    features[:, 0] += 8
    features[2000 : 2000 + tumor_tile_count, 0] -= 8
    write_features(path, features)
    return path


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Each cohort has two slides of 5,000 tiles: 001.tumor with 250 tumor tiles, and 002.normal."""
    directory, sections = tmp_path_factory.mktemp("study"), []
    for name, role in [("home", "train"), ("away", "external")]:
        sections.append(write_feature_cohort(directory, name, 48, role=role, tile_count=24))
        clinical = pd.read_csv(directory / f"{name}_clinical.csv")
        clinical["GRADE"] = pd.qcut(clinical.SCORE, [0, 0.45, 0.75, 1], labels=[1, 2, 3])
        clinical.to_csv(directory / f"{name}_clinical.csv", index=False)
        write_large_slide(directory / name / f"{name}001.tumor.h5", 250)
        write_large_slide(directory / name / f"{name}002.normal.h5", 0)
    study = write_study(
        directory, *sections, GRADE_TARGET, "[run]\nworkers = 1\n[evaluation]\nmaps_per_class = 0"
    )
    study.preprocess()
    return study


@pytest.fixture(scope="module", autouse=True)
def patient_scores(study):
    """Save each target's default model, and return its cross-validated and external rows by target."""
    tables = {}
    for target in ("grade", "tumor"):
        stage, bags = study.stage("train", target), study.bags(target)
        methods = {"default": hs.standard_methods(bags)["default"]}
        scores = hs.cross_validate(methods, bags)
        hs.save_models(stage, methods, bags, scores.thresholds)
        saved_model = Model(
            methods["default"], SavedModel.from_directory(study.paths.get_model_directory(target)).classifier
        )
        external = apply_models([saved_model], scores.thresholds, study.bags(target, "external"))
        tables[target] = pd.concat([scores.table, external.table])
    return tables


@pytest.fixture(scope="module")
def grade_directory(study, tmp_path_factory):
    """The output of `predict` for one external patient."""
    directory = tmp_path_factory.mktemp("predictions")
    predict_grade(study, "away005", directory)
    return directory


def predict_grade(study, patient, output_directory, model=None):
    root = study.file.parent
    slide, slide_table = root / "away" / f"{patient}.tumor.h5", root / "away_slides.csv"
    return predict(
        model or study.paths.get_model_directory("grade"), [slide], output_directory, slide_table=slide_table
    )


def copy_as_older_release(source, destination, **columns):
    """Copy a predictions directory, without the columns that 0.5.0 lacked."""
    shutil.copytree(source, destination)
    for path in destination.glob("*.csv"):
        table = read_csv(path).drop(columns=["predicted_class", "tumor_focus"], errors="ignore")
        table.assign(**columns).to_csv(path, index=False)
    return destination


def test_study_gives_every_called_patient_one_class(patient_scores):
    rows = patient_scores["grade"].query("not no_call")
    assert set(rows.groupby(BAG_COLUMNS).call.sum()) == {1}
    np.testing.assert_allclose(rows.groupby(BAG_COLUMNS).probability.sum(), 1)


@pytest.mark.parametrize("file_name", ["predictions.csv", "patients.csv"])
def test_predict_agrees_with_external_validation(patient_scores, grade_directory, file_name):
    columns = ["class", "predicted_class", "call", "probability"]
    expected = patient_scores["grade"].query("patient == 'away005'")[columns].reset_index(drop=True)
    pd.testing.assert_frame_equal(read_csv(grade_directory / file_name)[columns], expected, check_dtype=False)


def test_model_of_format_1_predicts_its_highest_score(study, tmp_path):
    model = shutil.copytree(study.paths.get_model_directory("grade"), tmp_path / "model")
    metadata = json.loads((model / "model.json").read_text())
    (model / "model.json").write_text(json.dumps(metadata | {"format": 1}))
    rows = predict_grade(study, "away005", tmp_path / "predictions", model)
    assert set(rows.predicted_class) == {rows["class"][rows.score.idxmax()]}
    assert rows.probability.sum() == pytest.approx(1)


def test_older_directory_keeps_its_rows(study, grade_directory, tmp_path):
    directory = copy_as_older_release(grade_directory, tmp_path / "older")
    expected = read_csv(directory / "predictions.csv")
    predict_grade(study, "away010", directory)
    actual = read_csv(directory / "predictions.csv")
    pd.testing.assert_frame_equal(actual.loc[expected.index, expected.columns], expected, check_dtype=False)


def test_older_multiclass_call_is_recomputed_on_request(study, grade_directory, tmp_path):
    directory = copy_as_older_release(grade_directory, tmp_path / "older", call=0)
    assert predict_grade(study, "away005", directory).call.sum() == 1


def test_multiclass_model_can_be_recalibrated(study, tmp_path):
    tables = hs.evaluate(
        study.paths.get_model_directory("grade"), study.file, tmp_path / "out", recalibrate=True
    )
    rows = tables["patient_scores"].query("evaluation == 'recalibrated' and not no_call")
    assert set(rows.groupby("patient").call.sum()) == {1}
    assert set(rows.groupby("patient").fold.nunique()) == {1}


@pytest.mark.parametrize("patient", ["home001", "away001"])
def test_study_calls_a_focus_tumor(patient_scores, patient):
    rows = patient_scores["tumor"].query("patient == @patient")
    assert set(rows.tumor_focus) == {True}
    assert set(rows.call) == {1}
    assert set(rows.ruled_out) == {0}


@pytest.mark.parametrize(
    ("slide", "expected_class"), [("away001.tumor", "tumor"), ("away002.normal", "normal")]
)
def test_predict_calls_a_large_slide_by_its_focus(study, tmp_path, slide, expected_class):
    model = shutil.copytree(study.paths.get_model_directory("tumor"), tmp_path / "model")
    metadata = json.loads((model / "model.json").read_text())
    metadata["threshold"]["tumor"] = 0.5  # as fitted on slides that are mostly tumor
    (model / "model.json").write_text(json.dumps(metadata))
    [row] = predict(model, [study.file.parent / "away" / f"{slide}.h5"], tmp_path / "out").itertuples()
    assert row.score < 0.5
    assert row.predicted_class == expected_class


@pytest.mark.parametrize(
    ("target", "tile_probabilities", "expected"),
    [
        ("tumor", [[0.99, 0.01]], True),
        ("tumor", [[0.001, 0.999]], False),  # a focus can lie in the unread tiles
        ("grade", [[0.997, 0.001, 0.001, 0.001]], True),
    ],
)
def test_quick_stopping_rule(study, target, tile_probabilities, expected):
    sample = TileSample(
        np.repeat(tile_probabilities, 256, axis=0), np.full(256, -9.0), read_count=256, unread_count=5000
    )
    assert (
        should_stop_sampling(SavedModel.from_directory(study.paths.get_model_directory(target)), sample)
        == expected
    )


def test_geojson_has_the_reason_for_a_no_call(study, tmp_path):
    slide = study.file.parent / "away" / "away004.normal.h5"
    predict(study.paths.get_model_directory("grade"), [slide], tmp_path)
    [path] = tmp_path.glob("*.geojson")
    assert json.loads(path.read_text())["no_call_reason"].startswith("too little tumor")
