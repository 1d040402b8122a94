import json
import os
import shutil
import zipfile

import numpy as np
import pytest
import tifffile

from histoslam.datasets.simulation import write_pyramid
from histoslam.exceptions import InputError
from histoslam.preprocessing.tile_store import TileStore, decode_jpeg
from histoslam.wsi import grid
from support.annotations import make_polygon_feature, make_rectangle
from support.images import simulate_tissue, write_image
from support.studies import MSI_TARGET, preprocess_study, replace_text, write_study
from support.tile_cohorts import write_tile_cohort

COHORT = '[cohorts.a]\nslides = "in"\n'


@pytest.fixture(scope="module")
def faulty_cohort_directory(tmp_path_factory):
    """One valid slide and four invalid ones."""
    directory = tmp_path_factory.mktemp("faulty")
    write_pyramid(directory / "in/sub directory/Müller é.tif", simulate_tissue(1, 2), 0.5)
    write_pyramid(directory / "in/blank.tif", np.full((512, 1024, 3), 244, np.uint8), 0.5)
    write_pyramid(directory / "in/small.tif", simulate_tissue()[:300], 0.5)
    write_pyramid(directory / "in/truncated.tif", simulate_tissue(2, 3), 0.5, level_count=1)
    os.truncate(directory / "in/truncated.tif", 200_000)
    (directory / "in/empty.svs").touch()
    return directory


def test_too_many_failed_slides_stop_preprocessing(faulty_cohort_directory):
    with pytest.raises(InputError, match=r"4 failed(.|\n)*max_failed_share"):
        write_study(faulty_cohort_directory, COHORT).preprocess()


@pytest.fixture(scope="module")
def faulty_slides(faulty_cohort_directory):
    study = write_study(faulty_cohort_directory, COHORT, "[run]\nmax_failed_share = 0.8")
    return study.preprocess().set_index("slide")


def test_valid_slide_is_tiled_beside_invalid_ones(faulty_slides):
    assert faulty_slides.status["Müller é"] == "ok"
    assert faulty_slides.n_tiles["Müller é"] == 2


@pytest.mark.parametrize(
    ("slide", "reason"),
    [
        ("blank", "no usable tissue"),
        ("small", "smaller than one tile"),
        ("truncated", "truncated"),
        ("empty", "cannot read"),
    ],
)
def test_invalid_slide_fails_with_its_reason(faulty_slides, slide, reason):
    assert faulty_slides.status[slide] == "failed"
    assert reason in faulty_slides.reason[slide]


def test_slide_over_the_grid_size_limit_is_rejected(tmp_path, monkeypatch):
    write_pyramid(tmp_path / "in/a.tif", simulate_tissue(2, 3), 0.5)
    monkeypatch.setattr(grid, "MAX_GRID_POSITION_COUNT", 5)
    with pytest.raises(InputError, match="3 × 2 tiles is over the limit"):
        preprocess_study(tmp_path, COHORT)


def test_only_a_replaced_slide_is_tiled_again(tmp_path):
    for seed in range(2):
        write_pyramid(tmp_path / f"in/{seed}.tif", simulate_tissue(seed=seed), 0.5)
    before = preprocess_study(tmp_path, COHORT).slides.store
    write_pyramid(tmp_path / "in/1.tif", simulate_tissue(seed=2), 0.5)
    with pytest.raises(InputError, match="out of date"):
        _ = write_study(tmp_path, COHORT).slides
    # Both headers have a resolution, so the cohort's `mpp` does not affect their keys.
    assert (preprocess_study(tmp_path, COHORT + "mpp = 1").slides.store == before).tolist() == [True, False]


def test_label_image_is_not_written_to_any_output(tmp_path):
    (tmp_path / "in").mkdir()
    with tifffile.TiffWriter(tmp_path / "in/a.svs") as tiff:
        tiff.write(
            simulate_tissue(1, 2),
            tile=(256, 256),
            compression="jpeg",
            description="Aperio|MPP = 0.5",
            metadata=None,
        )
        for name in ("thumbnail", "label", "macro"):
            tiff.write(
                np.full((300, 300, 3), (255, 0, 255), np.uint8), description=f"Aperio\n{name}", metadata=None
            )
    preprocess_study(tmp_path, COHORT)
    with zipfile.ZipFile(next(tmp_path.glob("derived/tiles/*.zip"))) as store:
        jpegs = [store.read(name) for name in store.namelist() if name.endswith(".jpg")]
    jpegs.append((tmp_path / "results/qc/a/a.jpg").read_bytes())
    assert len(jpegs) == 4
    for content in jpegs:
        distances_to_label_color = np.abs(decode_jpeg(content) - np.array([255, 0, 255])).max(axis=2)
        assert distances_to_label_color.min() >= 30


def make_classified_feature(name, *rings):
    return make_polygon_feature(*rings, classification={"name": name})


def tile_with_annotation(tmp_path, file, content):
    """Return the grid indices of the tiles that an annotation selects, on a slide of 2 × 3 tiles."""
    write_pyramid(tmp_path / "in/a.1.tif", simulate_tissue(2, 3), 0.5)
    write_pyramid(tmp_path / "in/a.2.tif", simulate_tissue(), 0.5)
    (tmp_path / "in" / file).write_text(content if isinstance(content, str) else json.dumps(content))
    study = preprocess_study(tmp_path, COHORT + 'outlines = "in"')
    slides = study.slides
    assert slides.reason[1] == "no outline"
    return TileStore(study.paths.get_store_path(slides.store[0])).grid_indices.tolist()


def test_qupath_annotation_excludes_holes_and_other_classes(tmp_path):
    tumor = make_classified_feature(
        "Tumor", make_rectangle(0, 0, 1536, 600), make_rectangle(600, 100, 900, 400)
    )
    collection = {
        "type": "FeatureCollection",
        "features": [tumor, make_classified_feature("Stroma", make_rectangle(0, 600, 1536, 1024))],
    }
    assert tile_with_annotation(tmp_path, "a.1.tif.geojson", collection) == [0, 2]


def test_csv_annotation_with_repeated_headers_has_several_polygons(tmp_path):
    polygons = make_rectangle(0, 0, 400, 400), make_rectangle(1100, 600, 1500, 1000)
    content = "".join("X_base, Y_base\n" + "".join(f"{x}.5, {y}\n" for x, y in ring) for ring in polygons)
    assert tile_with_annotation(tmp_path, "a.1.csv", content) == [0, 5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not GeoJSON"),
        ([], "holds no outline"),
        ([make_classified_feature(name, make_rectangle(0, 0, 9, 9)) for name in "ab"], "none is 'Tumor'"),
    ],
)
def test_invalid_annotation_error_names_the_file_and_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"a\.1\.geojson: .*{message}"):
        tile_with_annotation(tmp_path, "a.1.geojson", content)


@pytest.fixture(scope="module")
def study_with_exclusions(tmp_path_factory):
    """Six patients, of whom only a00 has both a label and a usable tumor slide."""
    directory = tmp_path_factory.mktemp("exclusions")
    cohort = write_tile_cohort(directory, "a", ["MSI", "MSS", "", "MSS", "MSS"], normal_every=4)
    shutil.rmtree(directory / "a/a01-tumor")
    write_image(directory / "a/unlisted/1.jpg", simulate_tissue())
    for path in [*directory.glob("a/a03-tumor/*"), *directory.glob("a/a04-tumor/*")]:
        path.write_bytes(b"")
    replace_text(directory / "a_clinical.csv", "a04,MSS", "a04,MSS\na05,MSI")
    study = write_study(directory, cohort, MSI_TARGET, "[run]\nmax_failed_share = 1")
    study.preprocess()
    return study


def test_every_excluded_patient_has_a_reason(study_with_exclusions):
    reasons = study_with_exclusions.left_out().query("slide == ''").set_index("patient").reason
    assert reasons.to_dict() == {
        "a01": "no slide",
        "a05": "no slide",
        "a03": "no usable slide",
        "a02": "no label",
        "a04": "no tumor slide",
    }


def test_sample_flow_accounts_for_every_patient_and_slide(study_with_exclusions):
    flow = study_with_exclusions.sample_flow()
    assert flow[flow.reason == ""].n.tolist() == [6, 8, 3, 4, 1]
    assert flow.query("step == 'tiled' and unit == 'slides'").n.sum() == 8


def test_cohort_table_counts_only_patients_with_tiles(study_with_exclusions):
    assert study_with_exclusions.cohort_table().a.tolist()[-3:] == ["1 (33%)"] * 3


def test_format_1_store_of_a_tinted_slide_is_not_reused(tmp_path, monkeypatch):
    image = np.pad(simulate_tissue(1, 2), [(1024, 1024), (1024, 1024), (0, 0)], constant_values=245)
    write_pyramid(tmp_path / "in/tinted.tif", (image * (0.95, 0.85, 0.8)).astype(np.uint8), 0.5)
    with monkeypatch.context() as patch:
        patch.setattr("histoslam.preprocessing.tile_store.TILE_STORE_FORMAT", 1)
        [old_store] = preprocess_study(tmp_path, COHORT).slides.store
    study = preprocess_study(tmp_path, COHORT)
    [new_store] = study.slides.store
    assert new_store != old_store
    assert TileStore(study.paths.get_store_path(new_store)).format == 2
