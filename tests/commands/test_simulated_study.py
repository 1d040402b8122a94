"""The tables of a study of simulated slides, and the commands that use its model and caches."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, brier_score_loss, recall_score, roc_auc_score

from histoslam.cli import main
from support.executors import execute_library_calls, run_goal
from support.real_data import REAL_DATA, requires_real_data
from support.runner_studies import MINIMAL_EVALUATION, SIMULATED_COHORTS, make_special_directory
from support.studies import MSI_TARGET, replace_text, write_study


def run_predict(*arguments, output_directory):
    """Run `histoslam predict`, and return its exit status."""
    return main(["predict", *map(str, arguments), "--out", str(output_directory)])


@pytest.fixture(scope="module")
def completed_study(tmp_path_factory, training_config):
    directory = make_special_directory(tmp_path_factory.mktemp("simulated"))
    write_study(directory, SIMULATED_COHORTS, MSI_TARGET, training_config, MINIMAL_EVALUATION)
    run_goal(directory, "all", executor=execute_library_calls)
    return directory


@pytest.fixture(scope="module")
def model_directory(completed_study):
    return completed_study / "results/msi/model"


@pytest.fixture(scope="module")
def metrics(completed_study):
    return pd.read_csv(completed_study / "results/metrics.csv").set_index(["target", "evaluation", "method"])


@pytest.fixture(scope="module")
def analyses(completed_study, metrics):
    """Pairs of a row of metrics.csv and the rows of patient_scores.csv that it summarizes."""
    scores = pd.read_csv(completed_study / "results/patient_scores.csv")
    return [(metrics.loc[name], rows) for name, rows in scores.groupby(metrics.index.names)]


def test_metrics_have_one_row_per_target_evaluation_and_method(metrics, analyses):
    assert len(metrics) == 2 * (5 + 3)
    assert len(analyses) == len(metrics)


def test_metric_counts_match_patient_scores(analyses):
    for row, scores in analyses:
        assert row.n == len(scores)
        assert row.n_positive == scores.label.sum()
        assert row.n_no_call == scores.no_call.sum()


def test_metrics_match_scikit_learn(analyses):
    for row, scores in analyses:
        assert row.auroc == pytest.approx(roc_auc_score(scores.label, scores.score))
        assert row.auroc_low <= row.auroc <= row.auroc_high
        is_called_positive = (scores.score >= scores.threshold) & ~scores.no_call
        assert row.sensitivity == pytest.approx(recall_score(scores.label, is_called_positive))
        assert row.average_precision == pytest.approx(average_precision_score(scores.label, scores.score))
        assert row.brier == pytest.approx(brier_score_loss(scores.label, scores.probability))


def test_rule_out_metrics_match_patient_scores(analyses):
    for row, scores in analyses:
        ruled_out = (scores.score < scores.rule_out_threshold) & ~scores.no_call
        assert row.tests_saved == pytest.approx(ruled_out.mean())
        assert row.rule_out_sensitivity == pytest.approx(recall_score(scores.label, ~ruled_out))


def test_every_evaluation_uses_the_cross_validation_threshold(metrics):
    for (target, _, method), threshold in metrics.threshold.items():
        assert threshold == metrics.threshold[target, "cv", method]


def test_clean_deletes_cache_directories_and_no_other_file(completed_study, tmp_path):
    directory = shutil.copytree(completed_study, tmp_path / "copy")
    (directory / "derived/notes.txt").touch()
    other_paths = [path for path in directory.rglob("*") if "derived" not in path.parts]
    assert main(["clean", str(directory)]) == 0
    assert {path.name for path in directory.glob("derived/*") if path.suffix != ".lock"} == {"notes.txt"}
    assert [path for path in other_paths if not path.exists()] == []


def test_moved_model_reproduces_the_external_score_and_map(completed_study, model_directory, tmp_path):
    moved_model = shutil.copytree(model_directory, tmp_path / "model")
    tiles = pd.read_csv(completed_study / "results/msi/external/maps.csv").query("`class` == 'MSS'")
    slide = next(completed_study.glob(f"derived/simulated/b-*/slides/{tiles.slide.iloc[0]}.tif"))
    (tmp_path / "broken.svs").write_text("not a slide")
    assert run_predict(moved_model, slide, tmp_path / "broken.svs", output_directory=tmp_path / "out") == 1

    valid_row, broken_row = pd.read_csv(tmp_path / "out/predictions.csv").itertuples()
    assert broken_row.status == "failed"
    assert valid_row.status == "ok"
    assert valid_row.n_tiles == len(tiles)
    tile_log_odds = np.log(tiles.z_positive / tiles.z_negative)
    log_odds = np.average(tile_log_odds, weights=tiles.z_positive + tiles.z_negative)
    assert valid_row.score == pytest.approx(1 / (1 + np.exp(-log_odds)), abs=1e-3)
    features = json.loads((tmp_path / f"out/{slide.stem}.geojson").read_text())["features"]
    corners = [feature["geometry"]["coordinates"][0][0] for feature in features]
    np.testing.assert_array_equal(corners, tiles[["x", "y"]])


@requires_real_data
def test_predict_maps_real_slides_once_mpp_is_set(model_directory, tmp_path, capsys):
    slide_directory = REAL_DATA / "slides"
    assert run_predict(model_directory, slide_directory, output_directory=tmp_path) == 1
    assert "tcga-cr-7395-01a-01-ts1: its header has no resolution" in capsys.readouterr().err
    assert run_predict(model_directory, slide_directory, "--mpp", 0.5, output_directory=tmp_path) == 0
    assert len(list(tmp_path.glob("*.map.png"))) == 2


def test_predict_does_not_overwrite_a_user_annotation(model_directory, tmp_path, capsys):
    (tmp_path / "a.geojson").write_text("[]")
    assert run_predict(model_directory, "a.svs", output_directory=tmp_path) == 1
    assert "a.geojson: exists" in capsys.readouterr().err
    assert (tmp_path / "a.geojson").read_text() == "[]"


def test_predict_rejects_slides_for_a_model_without_tile_size(model_directory, tmp_path, capsys):
    edited_model = shutil.copytree(model_directory, tmp_path / "model")
    replace_text(edited_model / "model.json", '\n "tile_um": 256.0', '\n "tile_um": null')
    assert run_predict(edited_model, "a.svs", output_directory=tmp_path / "out") == 1
    assert "unknown size" in capsys.readouterr().err
