"""CSV round trips and atomic writes."""

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histoslam.utils.io import atomic_write, read_csv, write_csv

PATIENT_IDS = st.lists(st.text("'=+-@0.7NAe ,\"", max_size=6), min_size=1)


def write_patient_ids(directory, patient_ids):
    path = directory / "patient_ids.csv"
    write_csv(pd.DataFrame({"patient": pd.Categorical(patient_ids), "score": -0.1}), path)
    return path


@given(PATIENT_IDS)
def test_csv_round_trip_preserves_ids_and_negative_numbers(tmp_path_factory, patient_ids):
    path = write_patient_ids(tmp_path_factory.getbasetemp(), patient_ids)
    assert read_csv(path).to_dict("list") == {"patient": patient_ids, "score": [-0.1] * len(patient_ids)}


@given(PATIENT_IDS)
def test_ids_are_never_written_as_spreadsheet_formulas(tmp_path_factory, patient_ids):
    path = write_patient_ids(tmp_path_factory.getbasetemp(), patient_ids)
    raw_ids = pd.read_csv(path, dtype=str, keep_default_na=False).patient
    assert not raw_ids.str.match(r"[=+\-@]").any()


def test_failed_atomic_write_leaves_only_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match="full"), atomic_write(tmp_path / "a") as temporary_path:
        temporary_path.write_text("half")
        raise OSError("full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
