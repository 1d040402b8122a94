"""Hospital names as clinical tables spell them."""

import numpy as np
import pandas as pd
import pytest

from histoslam.cohort.covariates import find_similar_hospitals
from support.feature_cohorts import write_feature_cohort
from support.studies import MSI_TARGET, write_study

PATIENT_COUNT = 12


@pytest.fixture(scope="module")
def read_hospitals(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hospitals")
    cohort = write_feature_cohort(directory, "a", PATIENT_COUNT, tile_count=3, normal_every=0)

    def read_hospitals(values):
        """Return the hospital that the study assigns to each of `values`."""
        table = pd.read_csv(directory / "a_clinical.csv")
        table = table.assign(SITE=np.resize(values, len(table)), MSI=np.resize(["MSI", "MSS"], len(table)))
        table.to_csv(directory / "a_clinical.csv", index=False)
        study = write_study(directory, cohort + 'hospital = "SITE"', MSI_TARGET)
        study.preprocess()
        return list(study.bags("msi").slides.hospital[: len(values)])

    return read_hospitals


@pytest.mark.parametrize(
    "spellings",
    [
        ["North Clinic - Hilltown", "North Clinic Hilltown"],
        ["St. Anne's (East)", "St Annes east"],
        ["Hôpital Léon", "Hopital Leon"],
        ["Site 07", "site_7"],
        ["Mary & John", "Mary and John"],
    ],
    ids=lambda spellings: spellings[1],
)
def test_spellings_of_one_name_are_one_hospital(read_hospitals, spellings):
    assert len(set(read_hospitals(spellings))) == 1


def test_names_that_differ_in_their_numbers_are_separate_hospitals(read_hospitals):
    assert read_hospitals(["H1-2", "H12", "H120"]) == ["H1-2", "H12", "H120"]


def test_na_among_site_codes_is_a_site_code(read_hospitals):
    assert read_hospitals(["ND", "NA", "DB", "SB"]) == ["ND", "NA", "DB", "SB"]


def test_na_among_names_is_missing(read_hospitals):
    assert read_hospitals(["NA", "n/a", "Lakeside"]) == ["UNKNOWN", "UNKNOWN", "LAKESIDE"]


def test_similar_names_are_listed_unless_a_letter_or_number_distinguishes_them():
    names = ["UNIVERSITY CENTER A", "UNIVERSITY CENTER B", "SITE 10", "SITE 11", "LAKESIDE", "LAKESDE"]
    assert find_similar_hospitals(names) == [("LAKESIDE", "LAKESDE")]
