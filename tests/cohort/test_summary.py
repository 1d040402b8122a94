"""The summary of a covariate in the cohort table."""

from histoslam.cohort.summary import summarize_covariate


def test_numeric_covariate_is_summarized_by_median_and_iqr():
    expected = {"median (IQR)": "4 (2.75–5.5)", "missing": "1 (12%)"}
    assert summarize_covariate(["1", "2", "3,5", "4", "5", "6", "7", ""]) == expected


def test_categorical_covariate_is_counted_case_insensitively():
    assert summarize_covariate(["II", "ii", "I", "I"]) == {"I": "2 (50%)", "II": "2 (50%)"}


def test_empty_covariate_is_summarized_as_missing():
    assert summarize_covariate([""]) == {"missing": "1 (100%)"}


def test_value_with_an_ambiguous_comma_is_counted_as_other():
    assert summarize_covariate([*"1234567", "1,049"]) == {"median (IQR)": "4 (2.5–5.5)", "other": "1 (12%)"}
