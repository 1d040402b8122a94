"""When `histoslam predict` calls a simulated slide, and when it withholds or qualifies the call."""

import json
import shutil

import pandas as pd
import pytest

from support.annotations import make_polygon_feature, make_rectangle
from support.executors import execute_library_calls, run_goal
from support.images import write_image
from support.predictions import FEW_BOOTSTRAPS, SMALL_TILING, write_slide
from support.slide_files import tile_to_store
from support.studies import MSI_TARGET, write_study


@pytest.fixture(scope="module")
def tumor_metrics(slide_study):
    metrics = pd.read_csv(slide_study / "results/metrics.csv")
    return metrics.query("target == 'tumor' and method == 'default'").iloc[0]


@pytest.mark.parametrize("metric", ["auroc", "sensitivity", "specificity"])
def test_tumor_detection_is_perfect_on_separable_slides(tumor_metrics, metric):
    assert tumor_metrics[metric] == 1


def test_tumor_detection_also_reports_the_papers_in_sample_sensitivity(tumor_metrics):
    assert tumor_metrics.sensitivity_in_sample == pytest.approx(14 / 18)


def test_slide_with_insufficient_tumor_gets_no_call(predict_slides, new_slides):
    table, output = predict_slides(new_slides)
    assert table.call.fillna(-1).to_dict() == {"mucosa": -1, "scant": -1, "tumor": 1}
    assert table.reason["scant"].startswith(f"too little tumor: {table.n_tumor_tiles['scant']} of 12 tiles")
    assert "No call for mucosa, scant" in output


def test_training_slide_is_recognized_by_content_and_not_by_name(predict_slides, slide_study, new_slides):
    shutil.copy(slide_study / "slides/case3-T.svs", new_slides / "renamed.svs")
    write_slide(new_slides / "case4-T.svs", ["MSS"] * 4, 203)  # a training slide's name, with other pixels
    table, output = predict_slides(new_slides)
    assert table.index[table.in_training == 1].tolist() == ["renamed"]
    assert "patient3" in output


def test_model_metadata_holds_no_training_identifier(slide_study, slide_model):
    slides = pd.read_csv(slide_study / "results/slides.csv")
    stage_key = json.loads((slide_study / "results/msi/cv/run.json").read_text())["key"]
    identifiers = [stage_key, *slides.patient, *slides.slide, *slides.scan, *slides.store]
    metadata = (slide_model / "model.json").read_text()
    assert [identifier for identifier in identifiers if identifier in metadata] == []


def test_model_outside_its_study_notes_that_it_cannot_recognize_training_slides(
    predict_slides, slide_study, slide_model, tmp_path
):
    moved_model = shutil.copytree(slide_model, tmp_path / "moved")
    slide = shutil.copy(slide_study / "slides/case3-T.svs", tmp_path / "renamed.svs")
    table, _ = predict_slides(slide, model=moved_model)
    assert "cannot check whether the patient was in training" in table.note["renamed"]


def train_on_tumor_tiles(directory, training_config, cohort_setting=""):
    """Train on precut tiles without normal tissue, and return the model's directory."""
    for index, label in enumerate(["MSI", "MSS"] * 6):
        slide = write_slide(directory / "source/a.svs", [label] * 4, index)
        store = tile_to_store(slide, tile_px=32, normalize=False)
        for tile_index in range(4):
            write_image(directory / f"tiles/{label}/P{index:02}_{tile_index}.png", store[tile_index])
    cohort = '[cohorts.a]\ntiles = "tiles"\nnormalized = true\ntile_um = 256\npatient_pattern = "P.."\n'
    target = MSI_TARGET.replace('column = "MSI"', 'column = "FOLDER"')
    write_study(directory, cohort + cohort_setting, target, SMALL_TILING, FEW_BOOTSTRAPS, training_config)
    run_goal(directory, "train", executor=execute_library_calls)
    return directory / "results/msi/model"


def test_model_of_annotated_tumor_calls_only_inside_annotations(
    predict_slides, new_slides, tmp_path, training_config
):
    model = train_on_tumor_tiles(tmp_path, training_config)
    write_slide(new_slides / "pure.svs", ["MSI"] * 5, 206)
    table, _ = predict_slides(new_slides, model=model)
    assert table.no_call["pure"]
    assert "--outlines" in table.reason["mucosa"]
    assert (tmp_path / "out/mucosa.map.png").exists()

    annotation = make_polygon_feature(make_rectangle(0, 0, 5 * 256, 256))
    (new_slides / "tumor.geojson").write_text(json.dumps([annotation]))
    table, _ = predict_slides(new_slides, "--outlines", new_slides, model=model)
    assert table.n_tiles["tumor"] == 5
    assert table.call.fillna(-1).to_dict() == {"tumor": 1, "mucosa": -1, "scant": -1, "pure": -1}


def test_model_of_unannotated_tiles_calls_and_notes_that_it_cannot_detect_tumor(
    predict_slides, new_slides, tmp_path, training_config
):
    model = train_on_tumor_tiles(tmp_path, training_config, "outlined = false")
    write_slide(new_slides / "pure.svs", ["MSI"] * 5, 206)
    table, _ = predict_slides(new_slides, model=model)
    assert not table.no_call["pure"]
    assert "cannot check that the slide has enough tumor" in table.note["mucosa"]
    assert (tmp_path / "out/mucosa.map.png").exists()


def test_outlier_resolution_is_refused_until_slide_mpp_is_given(predict_slides, tmp_path):
    slide = write_slide(tmp_path / "outlier.svs", ["MSI"] * 5, 204, mpp=0.1)
    assert "far from the usual 1" in predict_slides(slide, "--mpp", 1, expected_status=1).output
    assert predict_slides(slide, "--slide-mpp", "outlier=1").table.call["outlier"] == 1
