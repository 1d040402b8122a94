"""The provisional results that precede the training of a large study."""

import pandas as pd
import pytest

from histoslam.features import backbones
from histoslam.pipeline import provisional
from support.executors import execute_library_calls, run_goal
from support.runner_studies import MINIMAL_EVALUATION
from support.studies import MSI_TARGET, write_study
from support.tile_cohorts import write_tile_cohort

LABELS = ["MSI", "MSS"] * 6


@pytest.fixture
def study(tmp_path, training_config, monkeypatch):
    """A study of 4 to 6 tiles per slide, with thresholds so low that it counts as large."""
    thresholds = {"PROVISIONAL_TILES_PER_SLIDE": 2, "MIN_TILE_RATIO": 2, "MIN_PENDING_TILE_COUNT": 50}
    for name, value in thresholds.items():
        monkeypatch.setattr(provisional, name, value)
    training_cohort = write_tile_cohort(tmp_path, "a", LABELS)
    external_cohort = write_tile_cohort(tmp_path, "b", LABELS, role="external")
    return write_study(
        tmp_path, training_cohort, external_cohort, MSI_TARGET, training_config, MINIMAL_EVALUATION
    )


def test_provisional_results_precede_training_and_are_replaced_by_it(study, capsys):
    run_goal(study.file, "train", "msi", executor=execute_library_calls)
    output = capsys.readouterr().out
    assert 0 < output.index("Provisional, from up to 2 tiles a slide: msi") < output.index("== 01")
    assert not (study.paths.results / "provisional.csv").exists()
    assert pd.read_csv(study.paths.results / "patient_scores.csv").n_tiles.min() == 4

    run_goal(study.file, "train", "msi", executor=execute_library_calls)
    assert "Provisional" not in capsys.readouterr().out


def test_provisional_run_embeds_only_sampled_training_tiles(study, monkeypatch):
    batch_sizes, extract_features = [], backbones.compute_features

    def record_batch_size(backbone, tiles, *arguments):
        batch_sizes.append(len(tiles))
        return extract_features(backbone, tiles, *arguments)

    monkeypatch.setattr(backbones, "compute_features", record_batch_size)
    study.provisional(2)
    assert sum(batch_sizes) - 1 == 2 * 18  # one blank tile measures the encoder's width


def test_provisional_run_writes_only_a_marked_table_of_the_training_cohort(study):
    table = study.provisional(2)
    assert table[["target", "cohort", "n"]].to_numpy().tolist() == [["msi", "a", 12], ["tumor", "a", 18]]
    assert table.note.str.startswith("Provisional").all()
    assert table.value[0] > 0.8
    assert [path.name for path in study.paths.results.glob("[!.]*")] == ["provisional.csv"]


def test_small_study_has_no_provisional_run(study, monkeypatch):
    monkeypatch.setattr(provisional, "MIN_PENDING_TILE_COUNT", 100)
    provisional.run_provisional_if_large(study.inventory, ["msi"])
    assert not study.paths.results.exists()
