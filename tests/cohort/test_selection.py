"""User-defined folds, filters and exclusions, and numeric labels."""

import pandas as pd
import pytest

import histoslam as hs
from histoslam.cohort.labels import parse_number_column, parse_outcomes
from histoslam.config.cohorts import Target
from histoslam.exceptions import InputError
from support.feature_cohorts import write_feature_cohort
from support.studies import MSI_TARGET, preprocess_study, replace_text, write_study


@pytest.fixture
def cohort(tmp_path):
    return write_feature_cohort(tmp_path, "a", 40)


def set_column(directory, name, values):
    path = directory / "a_clinical.csv"
    pd.read_csv(path).assign(**{name: values}).to_csv(path, index=False)


def test_folds_are_read_from_the_fold_column(tmp_path, cohort):
    set_column(tmp_path, "FOLD", [None, *[0, 5, 0] * 13])
    study = preprocess_study(tmp_path, cohort + 'fold = "fold"', MSI_TARGET)
    bags = study.bags("msi")
    table = hs.cross_validate(hs.standard_methods(bags), bags).table.query("method == 'default'")
    assert table.sort_values("patient").fold.tolist() == [0, 5, 0] * 13
    assert set(study.left_out().query("patient == 'a000'").reason) == {"not included, no fold"}


def test_fold_that_contains_a_whole_class_is_an_error(tmp_path, cohort):
    set_column(tmp_path, "FOLD", pd.read_csv(tmp_path / "a_clinical.csv").MSI)
    with pytest.raises(InputError, match="without fold 1, msi has only 0 patients of MSI"):
        preprocess_study(tmp_path, cohort + 'fold = "fold"', MSI_TARGET).bags("msi")


def test_train_test_column_makes_the_test_patients_external(tmp_path, cohort):
    set_column(tmp_path, "FOLD", ["Train", "train", "val", "TEST"] * 10)
    study = preprocess_study(tmp_path, cohort + 'fold = "FOLD"', MSI_TARGET)
    train, test = (set(study.bags("msi", role).slides.patient) for role in ("train", "external"))
    assert test == {f"a{index:03}" for index in range(3, 40, 4)}
    assert len(train) == 30
    assert train.isdisjoint(test)


def test_filters_and_exclusions_are_counted_by_reason_in_the_sample_flow(tmp_path, cohort):
    set_column(tmp_path, "AGE", range(40, 80))
    # This invalid label is not an error, because the patient is filtered out.
    replace_text(tmp_path / "a_clinical.csv", "a003,MS", "a003,odd MS")
    rules = 'include = { site = ["h0", "H1", "H2"], Age = { max = 75 } }\n'
    rules += 'exclude = { "a000.normal" = "folded: twice", A002 = "out of focus" }'
    study = preprocess_study(tmp_path, cohort + rules, MSI_TARGET)
    flow = study.sample_flow().set_index(["step", "unit", "reason"]).n.sort_index()
    assert flow["tiled", "patients"].to_dict() == {
        "": 26,
        "excluded, out of focus": 1,
        "not included, Age is not at most 75": 3,
        "not included, site is not h0 or H1 or H2": 10,
    }
    assert flow["listed", "patients", ""] == 40
    assert flow["tiled", "slides", "excluded, folded: twice"] == 1
    assert len(study.bags("msi").labels) == 26


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ('exclude = { a002x = "blurred" }', "Did you mean 'a002'"),
        ('include = { Stage = "II" }', "no column 'Stage'"),
        ('include = { SITE = "H9" }', "SITE holds H0, H1"),
        ('[evaluation]\nmap_patients = "b7"', "no patient 'b7'"),
    ],
)
def test_unmatched_name_in_a_setting_is_an_error(tmp_path, cohort, setting, message):
    with pytest.raises(InputError, match=message):
        write_study(tmp_path, cohort + setting, MSI_TARGET).check().raise_errors()


def parse_numbers(*values):
    column = {index: [value] for index, value in enumerate(values)}
    return list(parse_number_column(column, "X", "t.csv", ["failed"]).values())


def test_numbers_are_parsed_in_common_notations():
    assert parse_numbers("0,5", "1,250", "NA", "−2", "1e-3", "Failed") == [0.5, 1.25, -2, 0.001]


@pytest.mark.parametrize(
    ("value", "message"),
    [("<0.1", "not numbers: '<0.1'"), ("inf", "not numbers"), ("1,250", "may be thousands")],
)
def test_invalid_or_ambiguous_number_is_an_error(value, message):
    with pytest.raises(InputError, match=message):
        parse_numbers("12", value)


def test_cuts_bin_a_number_into_classes():
    columns = {"X": {value: [str(value)] for value in (3, 4, 9, 10)}}
    target = Target(column="X", cuts=[4, 10], ignore="4 to 10")
    assert list(target.values_by_class) == ["10 or more", "below 4"]
    assert parse_outcomes(columns, target, "")[0] == {3: "below 4", 4: "", 9: "", 10: "10 or more"}


@pytest.mark.parametrize("spelling", ["-/MSS", "'-/MSS"])
def test_escaped_label_matches_with_or_without_its_apostrophe(tmp_path, spelling):
    """Earlier exports list the escaped spelling in their study.toml."""
    cohort = write_feature_cohort(tmp_path, "a", 8, tile_count=3, normal_every=0)
    replace_text(tmp_path / "a_clinical.csv", ",MSS,", ",'-/MSS,")
    study = write_study(tmp_path, cohort, MSI_TARGET.replace('["MSS"]', f'["{spelling}"]'))
    assert set(study.inventory.labels["a", "msi"].values()) == {"MSI", spelling}
