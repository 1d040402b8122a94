"""Study files, project records, tile stores and slide tables of earlier releases."""

import json
import shutil

import pandas as pd
import pytest

import histoslam as hs
from histoslam.commands.init import init_project
from histoslam.config.paths import BUNDLED_PROJECT_DIRECTORY
from released.storage import DATA_DIRECTORY, MTIME_NS, list_names, restore_directory

DEMO_STUDY = "data/demo/study.toml"


def flatten_settings(settings, prefix=""):
    """Return the values of nested dictionaries by their dotted keys."""
    if not isinstance(settings, dict):
        return {prefix: settings}
    children = (flatten_settings(value, f"{prefix}.{name}") for name, value in settings.items())
    return {name: value for child in children for name, value in child.items()}


@pytest.mark.parametrize("name", list_names("*/studies/*.toml"))
def test_study_file_keeps_its_settings(tmp_path, name):
    study = hs.open_study(shutil.copy(DATA_DIRECTORY / name, tmp_path))
    text = study.settings.model_dump_json(by_alias=True).replace(f"{study.file.parent}/", "")
    actual = flatten_settings(json.loads(text))
    expected = flatten_settings(json.loads((DATA_DIRECTORY / name).with_suffix(".json").read_text()))
    assert {key: actual.get(key) for key in expected} == expected


@pytest.mark.parametrize("name", list_names("*/project"))
def test_init_updates_an_unedited_file_of_a_released_project(tmp_path, name):
    init_project(restore_directory(name, tmp_path))
    assert (tmp_path / DEMO_STUDY).read_bytes() == (BUNDLED_PROJECT_DIRECTORY / DEMO_STUDY).read_bytes()


@pytest.mark.parametrize("name", list_names("*/project"))
def test_init_keeps_an_edited_file_of_a_released_project(tmp_path, name):
    path = restore_directory(name, tmp_path) / DEMO_STUDY
    edited_content = path.read_bytes() + b"# edited\n"
    path.write_bytes(edited_content)
    init_project(tmp_path)
    assert path.read_bytes() == edited_content


@pytest.mark.parametrize("name", list_names("[0-9]*/tiles"))
def test_released_tile_stores_are_reused(study_directory, name):
    """This pins their keys, and the fields of their `index.json`."""
    expected = pd.read_csv((DATA_DIRECTORY / name).with_name("slides.csv"), dtype={"store": str})
    directory = restore_directory(name, study_directory / "derived/tiles")
    actual = hs.open_study(study_directory / "slides.toml").preprocess()
    columns = ["slide", "status", "n_tiles", "mpp", "store"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns], check_dtype=False)
    assert {path.stat().st_mtime_ns for path in directory.glob("*.zip")} == {MTIME_NS}


@pytest.mark.parametrize("name", list_names("*/slides_with_missing.csv"))
def test_missing_slide_in_a_released_table_still_counts_as_failed(study_directory, name):
    """The row is recognized by the text of its `reason`."""
    (study_directory / "slides/simulated-normal.tif").unlink()
    (study_directory / "results").mkdir()
    shutil.copy(DATA_DIRECTORY / name, study_directory / "results/slides.csv")
    slides = hs.open_study(study_directory / "slides.toml").preprocess()
    assert slides.slide[slides.status == "failed"].tolist() == ["simulated-normal"]
