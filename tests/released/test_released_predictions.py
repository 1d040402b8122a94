"""`predict` continues in the output directories of earlier releases."""

from unittest.mock import patch

import pandas as pd
import pytest

import histoslam as hs
from released.storage import DATA_DIRECTORY, list_names, restore_directory

DIRECTORIES = list_names("*/predictions/two_classes")
# Before 0.3, predictions.csv did not identify its model.
ANONYMOUS_DIRECTORIES = [name for name in DIRECTORIES if name.startswith(("0.1.", "0.2."))]
RESUMABLE_DIRECTORIES = [name for name in DIRECTORIES if name not in ANONYMOUS_DIRECTORIES]


@pytest.fixture
def predict_into(tmp_path, inputs_directory, predict_without_figures):
    """Predict one slide into a copy of a released directory, `tmp_path/predictions`, with its own model."""

    def predict_slide(name, slide, **options):
        model = restore_directory(name.replace("predictions", "models"), tmp_path / "model")
        directory = restore_directory(name, tmp_path / "predictions")
        return predict_without_figures(model, [inputs_directory / "slides" / slide], directory, **options)

    return predict_slide


@pytest.mark.parametrize("name", RESUMABLE_DIRECTORIES)
def test_new_slide_is_appended_to_the_released_rows(tmp_path, predict_into, name):
    predict_into(name, "simulated-normal.tif")
    expected = pd.read_csv(DATA_DIRECTORY / name / "predictions.csv").dropna(axis="columns")
    actual = pd.read_csv(tmp_path / "predictions/predictions.csv")
    assert actual.slide.tolist() == ["simulated-tumor", "simulated-normal"]
    pd.testing.assert_frame_equal(actual.loc[:0, expected.columns], expected, check_dtype=False)


@pytest.mark.parametrize("name", RESUMABLE_DIRECTORIES)
def test_released_maps_and_geojson_are_accepted_as_predictions(predict_into, name):
    """`predict` refuses to replace a PNG or GeoJSON file that lacks histoslam's mark."""
    expected = pd.read_csv(DATA_DIRECTORY / name / "predictions.csv")
    actual = predict_into(name, "simulated-tumor.tif")
    assert actual.score.tolist() == pytest.approx(expected.score.tolist(), abs=2e-3)


def test_finished_slide_is_not_embedded_again(predict_into):
    with patch("histoslam.features.encoder.Encoder.embed_stores") as embed:
        predict_into("0.5.0/predictions/two_classes", "simulated-tumor.tif")
    embed.assert_not_called()


def test_released_row_without_an_outline_stays_out_of_the_patient_bag(
    tmp_path, inputs_directory, predict_into
):
    """The row is recognized by the text of its `reason`."""
    slide_table = inputs_directory / "one_patient.csv"
    predict_into("0.5.0/predictions/outlined", "simulated-normal.tif", slide_table=slide_table)
    assert pd.read_csv(tmp_path / "predictions/patients.csv").n_slides.tolist() == [0]


@pytest.mark.parametrize("name", ANONYMOUS_DIRECTORIES)
def test_directory_from_before_0_3_is_refused_and_left_unchanged(tmp_path, predict_into, name):
    with pytest.raises(hs.InputError, match=r"predictions\.csv"):
        predict_into(name, "simulated-tumor.tif")
    for path in (DATA_DIRECTORY / name).iterdir():
        assert (tmp_path / "predictions" / path.name).read_bytes() == path.read_bytes()
