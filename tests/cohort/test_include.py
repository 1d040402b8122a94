"""`include` on clinical tables with several rows per patient, and listed values that match nothing."""

import pandas as pd
import pytest

from histoslam.exceptions import InputError
from support.feature_cohorts import write_feature_cohort
from support.studies import MSI_TARGET, write_study

HEADER = ["PATIENT", "MSI", "PRIMARY", "STAGE", "AGE"]
OTHER_ROWS = [("a001", "MSS", "true", "III", "60"), ("a002", "MSI", "false", "II", "70")]


@pytest.fixture
def check_study(tmp_path):
    """A function of `include` and the rows of patient a000. It returns the study and its error, or None."""
    cohort = write_feature_cohort(tmp_path, "a", 3, normal_every=0)

    def write_and_check(include, *rows):
        table = pd.DataFrame([*(("a000", *row) for row in rows), *OTHER_ROWS], columns=HEADER)
        table.to_csv(tmp_path / "a_clinical.csv", index=False)
        settings = f'covariates = ["STAGE"]\ninclude = {{ {include} }}'
        study = write_study(tmp_path, cohort + settings, MSI_TARGET)
        try:
            study.check()
        except InputError as error:
            return study, str(error)
        return study, None

    return write_and_check


def get_values(study):
    """Return the label and the stages of patient a000."""
    return study.inventory.labels["a", "msi"]["a000"], study.inventory.clinical_values["a"]["STAGE"]["a000"]


@pytest.mark.parametrize(
    ("include", "other_row"),
    [
        pytest.param('PRIMARY = "true"', ("MSS", "false", "I", "40"), id="flag"),
        pytest.param('PRIMARY = "true"', ("MSS", "", "I", "40"), id="blank flag"),
        pytest.param('STAGE = "III"', ("MSS", "false", "I", "40"), id="covariate"),
        pytest.param("AGE = { min = 50 }", ("MSS", "false", "I", "40"), id="range"),
        pytest.param('MSI = ["MSI", "MSS"], PRIMARY = "true"', ("odd", "false", "I", "40"), id="with label"),
    ],
)
def test_only_the_matching_row_supplies_values(check_study, include, other_row):
    study, error = check_study(include, other_row, ("MSI", "true", "III", "55"))
    assert error is None
    assert get_values(study) == ("MSI", ["III"])


def test_one_row_must_meet_every_criterion(check_study):
    rows = ("MSI", "true", "I", "55"), ("MSI", "false", "III", "55")
    study, error = check_study('PRIMARY = "true", STAGE = "III"', *rows)
    assert error is None
    assert study.inventory.included_slides.patient.tolist() == ["a001"]


def test_several_rows_within_a_range_are_no_conflict(check_study):
    _, error = check_study("AGE = { min = 50 }", ("MSI", "true", "I", "55"), ("MSI", "false", "I", "58"))
    assert error is None


def test_row_with_a_blank_criterion_supplies_a_missing_label(check_study):
    study, _ = check_study('STAGE = "III"', ("", "", "III", ""), ("MSI", "", "", ""))
    assert get_values(study)[0] == "MSI"


def test_row_that_fails_supplies_no_missing_label(check_study):
    study, error = check_study('PRIMARY = "true"', ("", "true", "III", ""), ("MSI", "false", "I", ""))
    assert error is None
    assert get_values(study) == ("", ["III"])


def test_criterion_on_the_label_does_not_resolve_conflicting_labels(check_study):
    _, error = check_study('MSI = "MSI"', ("MSI", "true", "I", ""), ("MSS", "true", "I", ""))
    assert "conflicting values of MSI for the patients a000" in error


def test_check_names_the_patients_with_ignored_rows(check_study):
    study, error = check_study('PRIMARY = "true"', ("MSI", "false", "I", ""), ("MSI", "true", "III", ""))
    assert error is None
    assert any(note.endswith("other rows are ignored: a000") for note in study.check().notes)


@pytest.mark.parametrize(
    ("include", "expected"),
    [
        ('STAGE = ["II", "3"]', ["cohorts.a.include", "'3'", "STAGE holds I, II, III"]),
        ('PATIENT = ["a001", "a0000"]', ["'a0000'", "PATIENT holds a000, a001"]),
    ],
)
def test_value_that_matches_no_row_is_an_error(check_study, include, expected):
    _, error = check_study(include, ("MSI", "true", "I", "55"))
    assert [text for text in expected if text not in error] == []


def test_unmatched_value_is_accepted_if_every_value_is_listed(check_study):
    _, error = check_study('STAGE = ["I", "II", "III", "IV"]', ("MSI", "true", "I", "55"))
    assert error is None


def test_value_of_a_patient_without_a_slide_is_accepted(check_study, tmp_path):
    (tmp_path / "a/a000.tumor.h5").unlink()
    _, error = check_study('STAGE = ["I", "II"]', ("MSI", "true", "I", "55"))
    assert error is None
