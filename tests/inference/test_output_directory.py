"""The output directory of `histoslam predict`: rows accumulate, and no file of the user's is replaced."""

import os

import pytest

from histoslam.exceptions import InputError
from histoslam.predict import predict
from histoslam.viewer import SlideViewer
from support.predictions import write_slide


@pytest.fixture
def first_table(predict_slides, new_slides):
    """The table after `tumor.svs` was predicted into `tmp_path / "out"`."""
    return predict_slides(new_slides / "tumor.svs").table


def read_files(directory):
    return {path: path.read_bytes() for path in directory.glob("*")}


def test_later_runs_add_rows_and_preserve_earlier_results(predict_slides, new_slides, first_table, tmp_path):
    map_path = tmp_path / "out/tumor.map.png"
    map_mtime_ns = map_path.stat().st_mtime_ns
    first_table.assign(comment="checked").to_csv(tmp_path / "out/predictions.csv")

    predict_slides(new_slides / "mucosa.svs", tmp_path / "mistyped/tumor.svs", expected_status=1)
    same_name_slide = write_slide(tmp_path / "other/tumor.svs", ["MSS"] * 5, 205)
    table, _ = predict_slides(same_name_slide, new_slides / "tumor.svs")

    assert table.call.fillna(-1).to_dict() == {"tumor": 1, "mucosa": -1, str(same_name_slide): 0}
    assert table.comment["tumor"] == "checked"
    assert table.score["tumor"] == first_table.score["tumor"]
    assert map_path.stat().st_mtime_ns == map_mtime_ns


@pytest.mark.usefixtures("first_table")
def test_users_file_with_the_name_of_a_map_is_not_replaced(predict_slides, new_slides, tmp_path):
    (tmp_path / "out/mucosa.map.png").write_text("user content")
    expected_files = read_files(tmp_path / "out")
    assert "mucosa.map.png: exists" in predict_slides(new_slides, expected_status=1).output
    assert read_files(tmp_path / "out") == expected_files


@pytest.mark.usefixtures("first_table")
def test_output_directory_of_another_model_is_refused(predict_slides, slide_study, new_slides, tmp_path):
    expected_files = read_files(tmp_path / "out")
    tumor_model = slide_study / "results/tumor/model"
    _, output = predict_slides(new_slides / "scant.svs", model=tumor_model, expected_status=1)
    assert "another model's" in output
    assert read_files(tmp_path / "out") == expected_files


@pytest.mark.usefixtures("first_table")
def test_truncated_slide_loses_its_call_and_its_maps(predict_slides, new_slides, tmp_path):
    os.truncate(new_slides / "tumor.svs", 100)
    table, _ = predict_slides(new_slides / "tumor.svs", expected_status=1)
    assert table.status.to_dict() == {"tumor": "failed"}
    assert list((tmp_path / "out").glob("tumor.*")) == []


@pytest.mark.usefixtures("first_table")
def test_viewer_shows_the_name_of_its_slide(new_slides, tmp_path):
    viewer = SlideViewer(new_slides / "tumor.svs", tmp_path / "out/tumor.geojson")
    assert "tumor.svs" in viewer.children[0].value


def test_viewer_refuses_the_map_of_another_slide(predict_slides, new_slides, tmp_path):
    predict_slides(new_slides / "mucosa.svs")
    with pytest.raises(InputError, match="is the map of mucosa"):
        SlideViewer(new_slides / "tumor.svs", tmp_path / "out/mucosa.geojson")


@pytest.mark.parametrize(("device", "message"), [("cuda:99", "no such device"), ("gpu", "device is 'gpu'")])
def test_unusable_device_is_refused(slide_model, new_slides, tmp_path, device, message):
    with pytest.raises(InputError, match=message):
        predict(slide_model, new_slides / "tumor.svs", tmp_path / "out", device=device)
