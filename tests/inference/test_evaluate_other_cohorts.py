"""`evaluate` on cohorts with other codes, units or shared ids, and repeated `evaluate` and `compare`."""

import json
import shutil
from unittest.mock import patch

import pandas as pd
import pytest
from matplotlib.figure import Figure

import histoslam as hs
from histoslam.commands.label_matching import match_classes
from histoslam.config.cohorts import Target
from support.coded_cohorts import (
    CODED_TARGET,
    NUMBER_TARGET,
    RUN_SETTINGS,
    update_clinical_table,
    write_coded_cohort,
)
from support.studies import replace_text, write_study


@pytest.fixture
def evaluate_study(feature_models, tmp_path):
    """Write a study of `sections`, evaluate a model on it into `tmp_path / "out"`, and return the tables."""

    def evaluate_sections(target, *sections, **options):
        write_study(tmp_path, *sections, RUN_SETTINGS)
        with patch("histoslam.commands.evaluate.add_evaluation_figures"):
            return hs.evaluate(feature_models[target], tmp_path, tmp_path / "out", **options)

    return evaluate_sections


def test_shifted_binary_codes_keep_the_declared_positive_class(evaluate_study, tmp_path):
    cohort = write_coded_cohort(tmp_path, "b", 8)
    expected = update_clinical_table(tmp_path, "b", SHIFTED=lambda table: table.CODE + 1).CODE
    target = '[targets.coded]\ncolumn = "SHIFTED"\npositive = "2"\nnegative = "1"'
    assert evaluate_study("coded", cohort, target)["patient_scores"].label.tolist() == expected.tolist()


def test_reversed_binary_codes_are_refused(evaluate_study, tmp_path):
    target = '[targets.coded]\ncolumn = "CODE"\npositive = "0"\nnegative = "1"'
    with pytest.raises(hs.InputError, match=r"positive in one is negative in the other.*class_names"):
        evaluate_study("coded", write_coded_cohort(tmp_path, "b", 8), target)


def test_three_classes_are_matched_by_name_before_value(evaluate_study, tmp_path):
    cohort = write_coded_cohort(tmp_path, "b", 9)
    expected = update_clinical_table(tmp_path, "b", REVERSED=lambda table: 2 - table.GRADE).GRADE
    target = '[targets.grade]\ncolumn = "REVERSED"\nclasses = { 0 = ["2"], 1 = ["1"], 2 = ["0"] }'
    scores = evaluate_study("grade", cohort, target)["patient_scores"]
    actual = scores[scores.label == 1].sort_values("patient")["class"]
    assert actual.tolist() == expected.astype(str).tolist()


@pytest.mark.parametrize(
    ("model_classes", "settings", "expected"),
    [
        (["2", "1"], {"positive": "1", "negative": "0"}, ["1", "0"]),
        (["G2", "G1"], {"positive": "G1", "negative": "G2"}, ["G2", "G1"]),
        (["MSI/1", "MSS/0"], {"positive": ["MSI", "0"], "negative": ["MSS", "1"]}, ["MSI/0", "MSS/1"]),
        (["H", "L/MSS"], {"positive": ["H", "L"], "negative": "MSS"}, ["H/L", "MSS"]),
        (["1", "0"], {"positive": "0", "negative": "1", "class_names": {"0": "1", "1": "0"}}, ["0", "1"]),
        (["50 or more", "below 50"], {"cuts": [0.5]}, ["0.5 or more", "below 0.5"]),
        (["low", "high"], {"cuts": [5]}, ["below 5", "5 or more"]),
        (["0", "1", "2"], {"classes": {"2": ["3"], "1": ["2"], "0": ["1"]}}, ["0", "1", "2"]),
        (["1", "2", "3"], {"classes": {"c": ["3"], "b": ["2"], "a": ["1"]}}, ["a", "b", "c"]),
    ],
)
def test_classes_are_matched_to_the_model(model_classes, settings, expected):
    assert match_classes(model_classes, Target(column="X", **settings), "study") == expected


@pytest.mark.parametrize(
    ("model_classes", "settings"),
    [
        (["adenoma", "mucosa"], {"positive": "carcinoma", "negative": "adenoma"}),
        (["2 to 3", "below 2"], {"cuts": [2, 3], "ignore": "below 2"}),
        (["0", "1", "2"], {"classes": {name: [name] for name in "123"}}),
    ],
)
def test_ambiguous_classes_are_refused(model_classes, settings):
    with pytest.raises(hs.InputError, match="class_names"):
        match_classes(model_classes, Target(column="X", **settings), "study")


@pytest.mark.parametrize(("factor", "expected"), [(1, "ok"), (0.01, "warning"), (12, "warning")])
def test_numeric_labels_in_another_unit_get_a_warning(evaluate_study, tmp_path, factor, expected):
    cohort = write_coded_cohort(tmp_path, "b", 12)
    update_clinical_table(tmp_path, "b", SCORE=lambda table: table.SCORE * factor)
    findings = evaluate_study("score", cohort, NUMBER_TARGET)["findings"]
    assert findings.level[findings.finding == "label_scale"].tolist() == [expected]


def test_reversed_ranking_gets_a_warning(evaluate_study, tmp_path):
    cohort = write_coded_cohort(tmp_path, "b", 20)
    update_clinical_table(tmp_path, "b", SCORE=lambda table: 100 - table.SCORE)
    findings = evaluate_study("score", cohort, NUMBER_TARGET)["findings"]
    assert findings.level[findings.finding == "label_direction"].tolist() == ["warning"]


def test_recalibration_separates_patients_of_two_cohorts_who_share_an_id(evaluate_study, tmp_path):
    cohorts = [write_coded_cohort(tmp_path, name, 12) for name in "bc"]
    for name in ("c_clinical.csv", "c_slides.csv"):
        replace_text(tmp_path / name, "\nc0", "\nb0")
    scores = evaluate_study("coded", *cohorts, CODED_TARGET, recalibrate=True)["patient_scores"]
    external, recalibrated = (
        sorted(zip(rows.score, rows.label, strict=True)) for _, rows in scores.groupby("evaluation")
    )
    assert len(recalibrated) == 24
    assert recalibrated == external
    record = json.loads((tmp_path / "out/training.json").read_text())
    assert sum(slide["patient"] == "b000" for slide in record["slides"]) == 2


def read_outputs(directory):
    paths = [*directory.glob("*.csv"), *directory.glob("model/*"), *directory.glob("training.json")]
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def test_evaluation_of_another_cohort_backs_up_the_first_with_its_model(evaluate_study, tmp_path):
    evaluate_study("coded", write_coded_cohort(tmp_path, "b", 24), CODED_TARGET, recalibrate=True)
    expected = read_outputs(tmp_path / "out")
    evaluate_study("coded", write_coded_cohort(tmp_path, "c", 8), CODED_TARGET)
    assert not (tmp_path / "out/model").exists()
    assert list(map(read_outputs, (tmp_path / "out").glob("replaced/*"))) == [expected]


def test_repeated_evaluation_changes_nothing(evaluate_study, tmp_path):
    cohort = write_coded_cohort(tmp_path, "b", 24)
    evaluate_study("coded", cohort, CODED_TARGET, recalibrate=True)
    expected = read_outputs(tmp_path / "out")
    evaluate_study("coded", cohort, CODED_TARGET, recalibrate=True)
    assert read_outputs(tmp_path / "out") == expected
    assert not (tmp_path / "out/replaced").exists()


def test_only_a_different_comparison_backs_up_the_first(feature_models, tmp_path):
    study_directory = feature_models["coded"].parents[2]
    first, second, third = (
        shutil.copytree(study_directory, tmp_path / name) for name in ("first", "second", "third")
    )
    with patch("histoslam.commands.compare.plot_forest", return_value=Figure()):
        for other in (second, third, third):
            hs.compare([first, other])
    backups = first.glob("results/replaced/*/comparison/comparison.csv")
    assert [pd.read_csv(path).study[0] for path in backups] == ["second"]
