"""`histoslam evaluate` tests a saved model on another cohort, and can recalibrate its thresholds."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from support.images import CLASS_COLORS
from support.predictions import FEW_BOOTSTRAPS, run_command
from support.studies import MSI_TARGET, replace_text, write_study
from support.tile_cohorts import write_tile_cohort

LABELS = ["MSI", "MSS"] * 12


def run_evaluate(model, study, output_directory, *options, expected_status=0):
    """Run the command, and return its output."""
    arguments = [model, study, "--out", output_directory, *options]
    return run_command("evaluate", *arguments, expected_status=expected_status)


def read_scores(output_directory):
    return pd.read_csv(output_directory / "patient_scores.csv")


@pytest.fixture(scope="module")
def evaluation_directory(tile_study, tile_model, tmp_path_factory):
    """The output of a model on its own study. The model is a copy, which has no list of training patients."""
    directory = tmp_path_factory.mktemp("evaluation")
    run_evaluate(shutil.copytree(tile_model, directory / "model"), tile_study, directory / "out")
    return directory / "out"


def test_scores_equal_those_of_external_validation(evaluation_directory, external_scores):
    columns = ["patient", "score", "call", "probability", "ruled_out"]
    assert read_scores(evaluation_directory)[columns].to_dict("list") == external_scores[columns].to_dict(
        "list"
    )


def test_training_patients_are_excluded(evaluation_directory):
    excluded = pd.read_csv(evaluation_directory / "left_out.csv")
    assert (excluded.reason == "used to train or recalibrate the model").sum() == 24


def test_roc_figure_is_saved(evaluation_directory):
    assert (evaluation_directory / "figures/msi_roc.pdf").exists()


def test_modified_output_file_is_backed_up_on_rerun(evaluation_directory, tile_study, tile_model, tmp_path):
    output_directory = shutil.copytree(evaluation_directory, tmp_path / "out")
    (output_directory / "metrics.csv").write_text("user content")
    run_evaluate(tile_model, tile_study, output_directory)
    backups = output_directory.glob("replaced/*/metrics.csv")
    assert [path.read_text() for path in backups] == ["user content"]


def test_output_directory_of_another_model_is_refused(evaluation_directory, tile_study):
    slam_model = tile_study / "results/msi/slam"
    assert "another model's" in run_evaluate(slam_model, tile_study, evaluation_directory, expected_status=1)


def test_output_directory_with_other_files_is_refused(tile_study, tile_model, tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "not empty" in run_evaluate(tile_model, tile_study, tmp_path, expected_status=1)


@pytest.mark.parametrize(
    ("target_name", "tile_um", "options", "expected_error"),
    [
        ("msi", "256", ["--recalibrate"], "at least 10 patients of each class, and 59"),
        ("mmr", "256", [], "--target"),
        ("msi", "128", [], "of 128 µm"),
    ],
    ids=["too_few_patients", "unknown_target", "other_tile_size"],
)
def test_unsuitable_study_is_refused_before_tiling(
    tile_model, tmp_path, target_name, tile_um, options, expected_error
):
    cohort = write_tile_cohort(tmp_path, "c", LABELS[:8]).replace("256", tile_um)
    write_study(tmp_path, cohort, MSI_TARGET.replace("targets.msi", f"targets.{target_name}"))
    assert expected_error in run_evaluate(tile_model, tmp_path, tmp_path / "out", *options, expected_status=1)
    assert not (tmp_path / "derived/tiles").exists()


def test_swapped_positive_and_negative_classes_follow_the_model(tile_model, tmp_path):
    target = '[targets.x]\ncolumn = "MSI"\npositive = "mss"\nnegative = "msi"'
    write_study(tmp_path, write_tile_cohort(tmp_path, "c", LABELS[:6]), target, FEW_BOOTSTRAPS)
    run_evaluate(tile_model, tmp_path, tmp_path / "out", "--target", "x")
    scores = read_scores(tmp_path / "out")
    assert scores.label.tolist() == [1, 0] * 3
    assert scores.call.tolist() == [1, 0] * 3


@pytest.fixture(scope="module")
def shifted_study(tile_model, tmp_path_factory):
    """A study whose classes are renamed and shifted toward MSS, with the recalibration's output in `out/`."""
    directory = tmp_path_factory.mktemp("shifted")
    colors = {
        name: msi_fraction * np.array(CLASS_COLORS["MSI"])
        + (1 - msi_fraction) * np.array(CLASS_COLORS["MSS"])
        for name, msi_fraction in {"MSI": 0.3, "MSS": 0.05}.items()
    }
    cohort = write_tile_cohort(directory, "c", LABELS, normal_every=0, colors=colors)
    for old, new in [(",MSI\n", ",dMMR\n"), (",MSS", ",pMMR"), ("PATIENT,dMMR", "PATIENT,MSI")]:
        replace_text(directory / "c_clinical.csv", old, new)
    write_study(
        directory, cohort, MSI_TARGET.replace('["MSI"]', '["dMMR"]').replace("MSS", "pMMR"), FEW_BOOTSTRAPS
    )
    run_evaluate(tile_model, directory, directory / "out", "--recalibrate")
    return directory


def test_recalibrated_threshold_restores_accuracy_under_domain_shift(shifted_study):
    """Of all scored patients: with 4 tiles a slide, the shift also makes many no-calls."""
    scores = read_scores(shifted_study / "out")
    accuracy = ((scores.score >= scores.threshold) == scores.label).groupby(scores.evaluation).mean()
    assert accuracy["external"] == 0.5
    assert accuracy["recalibrated"] > 0.8


def test_recalibrated_threshold_of_a_fold_is_fitted_on_the_other_folds(shifted_study):
    scores = read_scores(shifted_study / "out").query("evaluation == 'recalibrated'")
    assert scores.fold.nunique() > 1
    for fold, held_out in scores.groupby("fold"):
        training = scores[scores.fold != fold]
        midpoint = (training.score[training.label == 0].max() + training.score[training.label == 1].min()) / 2
        assert held_out.threshold.tolist() == pytest.approx([midpoint] * len(held_out))


def test_recalibrated_model_records_its_patient_counts_and_a_lower_threshold(shifted_study):
    metadata = json.loads((shifted_study / "out/model/model.json").read_text())
    assert metadata["recalibrated"][0]["patients"] == {"MSI": 12, "MSS": 12}
    assert metadata["threshold"]["MSI"] < read_scores(shifted_study / "out").threshold[0]


def test_recalibration_does_not_change_scores(shifted_study, tile_study, external_scores, tmp_path):
    run_evaluate(shifted_study / "out/model", tile_study, tmp_path / "out")
    assert read_scores(tmp_path / "out").score.tolist() == external_scores.score.tolist()


def test_recalibrated_model_is_not_evaluated_on_its_calibration_patients(shifted_study, tmp_path):
    output = run_evaluate(shifted_study / "out/model", shifted_study, tmp_path / "out", expected_status=1)
    assert "no new patient" in output
