"""Performance, audit, figures and review of numeric and survival targets, on 180 simulated patients."""

import numpy as np
import pandas as pd
import pytest

from support.executors import STAGE_NAMES, execute_in_process, execute_library_calls, run_goal
from support.outcome_studies import read_metrics, read_scores, write_outcome_study


def execute_figures_and_review(source, executed, parameters):
    executor = (
        execute_in_process if STAGE_NAMES[source.stem] in ("figures", "review") else execute_library_calls
    )
    executor(source, executed, parameters)


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("outcomes")
    write_outcome_study(directory, training_count=120, external_count=60, has_hospitals=True)
    run_goal(directory, "all", "msi", "score", "os", executor=execute_figures_and_review)
    return directory


@pytest.mark.parametrize("evaluation", ["cv", "external"])
def test_numeric_target_is_predicted_in_its_unit(study_directory, evaluation):
    scores = read_scores(study_directory, "score", evaluation)
    slope, _ = np.polyfit(scores.score, scores.SCORE, 1)
    assert slope == pytest.approx(1, abs=0.2)
    assert read_metrics(study_directory, "score", evaluation).spearman_low > 0.85


def test_survival_model_is_better_than_chance(study_directory):
    assert read_metrics(study_directory, "os", "external").c_index_low > 0.6


def test_survival_audit_reports_c_indices(study_directory):
    findings = pd.read_csv(study_directory / "results/findings.csv")
    texts = findings.query("target == 'os' and cohort == 'a'").set_index("finding").text
    assert "the C-index is" in texts["new_hospital"]
    assert "The covariates alone (AGE) score 0.4" in texts["clinical"]


def test_attention_model_generalizes_to_the_external_cohort(study_directory):
    assert read_metrics(study_directory, "msi", "external", "attention").auroc > 0.8


@pytest.mark.parametrize("file_name", ["score_scatter.png", "msi_maps_b.png"])
def test_figure_is_saved(study_directory, file_name):
    assert (study_directory / "figures" / file_name).exists()


def test_permuted_survival_labels_give_a_c_index_of_one_half(study_directory):
    controls = pd.read_csv(study_directory / "results/os/review/controls.csv")
    c_indices = controls.query("control == 'permuted labels'").c_index
    assert c_indices.tolist() == pytest.approx([0.5, 0.5], abs=0.05)


def test_survival_learning_curve_ends_at_the_cross_validated_c_index(study_directory):
    curve = pd.read_csv(study_directory / "results/os/review/learning_curve.csv")
    assert curve.patients.is_monotonic_increasing
    assert curve.c_index.iloc[-1] == pytest.approx(read_metrics(study_directory, "os", "cv").c_index)
