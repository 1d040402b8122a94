"""A model that was trained on precut tiles: its audit, its contents, and `histoslam predict` on tiles."""

import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from support.images import make_noisy_tile, write_image
from support.predictions import run_predict


def test_run_evaluates_by_patient_by_hospital_and_externally(tile_study):
    metrics = pd.read_csv(tile_study / "results/metrics.csv")
    assert set(metrics.evaluation) == {"cv", "cv_hospital", "external"}


def test_run_is_audited(tile_study):
    findings = pd.read_csv(tile_study / "results/findings.csv")
    assert {"hospital", "new_hospital", "bag_size", "clinical", "shared_hospitals"} <= set(findings.finding)


def test_run_output_ends_with_the_audit_warning(tile_study):
    findings = pd.read_csv(tile_study / "results/findings.csv")
    [warning] = findings.text[findings.level == "warning"]
    # The bound is 0.05 ** (1 / 12).
    expected = "the 12 positives that it was fitted on give a 95% lower confidence bound of 77%"
    assert expected in warning
    assert (tile_study / "output.txt").read_text().endswith(f"{warning}\n")


def test_head_is_too_small_to_hold_a_row_per_patient_or_tile(tile_study, tile_model):
    tensors = safetensors.numpy.load_file(tile_model / "head.safetensors")
    row_count = sum(len(tensor) if tensor.ndim == 2 else 1 for tensor in tensors.values())
    tile_count = pd.read_csv(tile_study / "results/msi/cv/folds.csv").n_tiles.sum()
    assert row_count < tile_count / 5


@pytest.fixture(scope="module")
def output_directory(tile_study, tile_model, tmp_path_factory):
    """Two runs of `predict`, each with half of the tumor tiles of patient b02.

    The second also has a normal slide and an out-of-distribution slide. A column is added between the runs.
    """
    directory = tmp_path_factory.mktemp("tile_predictions")
    tiles = sorted((tile_study / "b/b02-tumor").glob("*.jpg"))
    for slide, slide_tiles in {"first/one": tiles[:2], "second/two": tiles[2:]}.items():
        (directory / slide).mkdir(parents=True)
        for tile in slide_tiles:
            shutil.copy(tile, directory / slide)
    shutil.copytree(tile_study / "b/b02-normal", directory / "second/mucosa")
    for index in range(4):
        yellow_tile = make_noisy_tile((250, 240, 10), np.random.default_rng(index))
        write_image(directory / f"second/outlier/{index}.jpg", yellow_tile)
    slide_table = directory / "slides.csv"
    slide_table.write_text(
        "Patient;Filename;Tissue\nP;one;tumor\np;two;tumor\nP;mucosa;normal\nP;outlier;tumor"
    )

    options = {"model": tile_model, "output_directory": directory / "out"}
    run_predict(directory / "first", "--slide-table", slide_table, **options)
    patients_path = directory / "out/patients.csv"
    pd.read_csv(patients_path).assign(comment="checked").to_csv(patients_path, index=False)
    run_predict(directory / "second", "--slide-table", slide_table, **options)
    return directory / "out"


@pytest.fixture
def patient_row(output_directory):
    return pd.read_csv(output_directory / "patients.csv").set_index("patient").loc["P"]


def test_slides_from_separate_runs_are_pooled_as_in_the_study(patient_row, external_scores):
    expected = external_scores.set_index("patient").loc["b02"]
    columns = ["score", "probability", "call", "ruled_out", "n_tiles"]
    assert patient_row[columns].to_dict() == pytest.approx(expected[columns].to_dict(), abs=1e-3)


def test_normal_and_out_of_distribution_slides_are_excluded_from_pooling(patient_row):
    assert patient_row.n_slides == 2
    assert patient_row.note == "Left out: mucosa (normal tissue); outlier (unfamiliar tissue)."


def test_users_column_in_the_patient_table_is_preserved(patient_row):
    assert patient_row.comment == "checked"


def test_out_of_distribution_slide_gets_no_call(output_directory):
    row = pd.read_csv(output_directory / "predictions.csv").set_index("slide").loc["outlier"]
    assert row.unfamiliar == 1
    assert row[["call", "probability", "ruled_out"]].dropna().to_dict() == {}
