"""Exporting synthetic tiles from a generator that leaks a training tile."""

import re
import shutil
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

import histoslam as hs
from histoslam.preprocessing.tile_store import decode_jpeg, open_store
from histoslam.synthesis.export import export_synthetic_cohort
from histoslam.synthesis.generators import TrainedGenerator
from support.cli import run_cli


@pytest.fixture(scope="module")
def exported(generator_study, tmp_path_factory):
    """An export of 30 tiles per class. The first sample of each class is `leaked_tile`, flipped."""
    root_directory = tmp_path_factory.mktemp("export_root")
    plan = hs.open_study(shutil.copytree(generator_study, root_directory / "study")).synthesis("msi")
    [(store_path, tile_index)] = plan.train.store_resized(32)[:1].get_locations()
    leaked_tile = open_store(store_path)[tile_index]
    original_sample = TrainedGenerator.sample

    def sample_with_leak(*arguments):
        return np.concatenate([leaked_tile[None, ::-1], original_sample(*arguments)[1:]])

    with patch.object(TrainedGenerator, "sample", sample_with_leak):
        data_card = export_synthetic_cohort(plan, root_directory / "out", per_class=30)
    return SimpleNamespace(
        study=plan.study, directory=root_directory / "out", data_card=data_card, leaked_tile=leaked_tile
    )


def test_data_card_reports_the_copies(exported):
    assert exported.data_card["audit"]["n_copies"] == 2
    assert "fired" in (exported.directory / "DATA_CARD.md").read_text()


def test_copies_are_withheld(exported):
    images = [decode_jpeg(path.read_bytes()) for path in exported.directory.glob("MS[IS]/*.jpg")]
    assert len(images) == 60 - exported.data_card["withheld"]
    assert min(np.abs(image[::-1] - exported.leaked_tile.astype(int)).mean() for image in images) > 10


def test_export_names_no_patient_or_path_and_claims_no_anonymity(exported):
    forbidden_pattern = rf"(internal|external)\d\d|{exported.directory.parent.name}|anonym"
    for path in exported.directory.rglob("*.*"):
        text = path.name if path.suffix == ".jpg" else path.read_text()
        assert not re.search(forbidden_pattern, text), path


def run_export(capsys, study, output_directory):
    options = ["--per-class", 30, "--keep-near-copies", "--out", output_directory]
    return run_cli(capsys, "export", study.file, "msi", *options)


def test_output_directory_with_files_is_refused(exported, capsys):
    status, output = run_export(capsys, exported.study, exported.directory)
    assert status == 1
    assert "not an empty directory" in output


def test_keep_near_copies_exports_every_tile(exported, tmp_path, capsys):
    status, output = run_export(capsys, exported.study, tmp_path / "out")  # reuses the cached samples
    assert status == 0, output
    assert "fired: copies" in output
    assert len(list(tmp_path.glob("out/*/*.jpg"))) == 60
