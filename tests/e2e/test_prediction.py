"""`histoslam predict` in a killed process, and the Monte Carlo test of its early stopping."""

import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from histoslam.inference.model import SavedModel
from histoslam.mil.pooling import POOLING_FUNCTIONS
from support.predictions import AVERAGING_POOLS, run_predict, simulate_interim_intervals, train_slide_study


@pytest.fixture(scope="module")
def slide_study(tmp_path_factory, training_config):
    return train_slide_study(tmp_path_factory.mktemp("slide_study"), training_config, "msi")


def test_killed_prediction_preserves_its_rows_and_resumes(slide_study, tmp_path, monkeypatch):
    model, slides, output_directory = (
        slide_study / "results/msi/model",
        slide_study / "slides",
        tmp_path / "out",
    )
    table_path = output_directory / "predictions.csv"
    command = [sys.executable, "-m", "histoslam", "predict", model, slides, "--out", output_directory]
    with monkeypatch.context() as patches:
        patches.setenv("LOKY_MAX_CPU_COUNT", "2")  # the killed process has a process pool
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and not table_path.exists():
                time.sleep(0.02)
            process.kill()
    saved_slides = pd.read_csv(table_path).slide.tolist()
    assert len(saved_slides) < 36
    geojson_path = output_directory / f"{saved_slides[0]}.geojson"
    geojson_mtime_ns = geojson_path.stat().st_mtime_ns

    table, _ = run_predict(
        slides / f"{saved_slides[0]}.svs",
        slides / "case9-T.svs",
        model=model,
        output_directory=output_directory,
    )
    assert table.index.tolist() == [*saved_slides, "case9-T"]
    assert geojson_path.stat().st_mtime_ns == geojson_mtime_ns


@pytest.mark.parametrize("pool_name", AVERAGING_POOLS)
def test_interim_intervals_miss_the_full_score_in_at_most_1_of_100_slides(slide_study, pool_name):
    model = replace(
        SavedModel.from_directory(slide_study / "results/msi/model"), pool=POOLING_FUNCTIONS[pool_name]
    )
    rng, miss_count = np.random.default_rng(0), 0
    for _ in range(100):
        full_score, intervals = simulate_interim_intervals(model, rng)
        miss_count += not intervals[:, 0].max() <= full_score <= intervals[:, 1].min()
    assert miss_count <= 1
    assert np.ptp(intervals[-1]) < 0.15
