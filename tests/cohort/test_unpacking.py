"""Unpacking a cohort's archive into a directory that already holds hidden or system files."""

import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

from histoslam.cohort.locations import get_pending_directory
from histoslam.datasets.download import download_cohorts
from histoslam.exceptions import InputError
from support.downloads import make_public_archives, make_public_study
from support.studies import write_study

ARCHIVES = make_public_archives()
TRAIN_TILE_COUNT = 48


@pytest.fixture
def study(tmp_path):
    """A study whose archives are on disk, so that nothing is downloaded."""
    study = write_study(tmp_path, make_public_study("http://127.0.0.1", ARCHIVES))
    for cohort in study.settings.cohorts.values():
        cohort.download.archive.write_bytes(ARCHIVES[cohort.download.archive.name])
    return study


def write_file(path, text="original"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def count_tiles(directory):
    return len(list(directory.glob("*MSIH/*.jpg")))


@pytest.mark.parametrize(
    "name", [".DS_Store", "._MSIH", "Thumbs.db", "Desktop.ini", "__MACOSX/._MSIH", ".notes/todo.txt"]
)
def test_archive_is_unpacked_beside_a_system_file(study, tmp_path, name):
    existing = write_file(tmp_path / "TRAIN" / name)
    with suppress(OSError):
        download_cohorts(study)
    assert count_tiles(tmp_path / "TRAIN") == TRAIN_TILE_COUNT
    assert existing.read_text() == "original"
    assert {path.name for path in (tmp_path / "TRAIN").iterdir()} == {"MSIH", "nonMSIH", Path(name).parts[0]}


def test_system_files_in_the_archive_neither_nest_it_nor_overwrite(study, tmp_path):
    with zipfile.ZipFile(tmp_path / "TRAIN.zip", "a") as archive:
        for name in ("Thumbs.db", "__MACOSX/TRAIN/._MSIH", "TRAIN/desktop.ini"):
            archive.writestr(name, "archived")
    existing = write_file(tmp_path / "TRAIN/desktop.ini")
    download_cohorts(study)
    assert count_tiles(tmp_path / "TRAIN") == TRAIN_TILE_COUNT
    assert existing.read_text() == "original"


def test_damaged_archive_leaves_the_directory_unchanged(study, tmp_path):
    existing = write_file(tmp_path / "TRAIN/.DS_Store")
    (tmp_path / "TRAIN.zip").write_bytes(ARCHIVES["TRAIN.zip"][:1000])
    with pytest.raises(InputError, match="damaged or incomplete"):
        download_cohorts(study)
    assert list((tmp_path / "TRAIN").iterdir()) == [existing]


def test_interrupted_move_is_pending_and_resumes(study, tmp_path, monkeypatch):
    rename = Path.rename

    def rename_and_interrupt(source, target):
        rename(source, target)
        if target.name.endswith("MSIH"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename_and_interrupt)
        download_cohorts(study)
    assert get_pending_directory(study.settings.cohorts["train"]) == tmp_path / "TRAIN"
    download_cohorts(study)
    assert count_tiles(tmp_path / "TRAIN") == TRAIN_TILE_COUNT
