"""Simulated slides whose tile colors are their classes, a study of them, and `histoslam predict`."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.special import expit

from histoslam.cli import main
from histoslam.inference.scoring import TileSample, compute_score_interval
from histoslam.wsi.grid import Grid, sample_stratified_order
from support.executors import execute_library_calls, run_goal
from support.slide_files import write_svs
from support.studies import MSI_TARGET, write_study

SLIDE_COLORS = {"MSI": (200, 70, 150), "MSS": (130, 70, 200), "normal": (235, 160, 215)}
SMALL_TILING = "[tiling]\ntile_px = 32\nnormalize = false\n"
FEW_BOOTSTRAPS = "[evaluation]\nbootstraps = 100\n"
AVERAGING_POOLS = ["mean_logit_score", "soft_score", "vote_score"]


class Prediction(NamedTuple):
    table: pd.DataFrame | None  # predictions.csv indexed by slide, if it exists
    output: str


def write_slide(path, tile_classes, seed, *, mpp=1, tile_px=256, row_count=1):
    """Write a slide with one tile for each of `tile_classes`, in row-major order. Return `path`."""
    rng = np.random.default_rng(seed)
    tiles = np.array([SLIDE_COLORS[name] + rng.normal(0, 25, (32, 32, 1)) for name in tile_classes])
    image = np.vstack([np.hstack(row) for row in np.split(tiles, row_count)])
    scale = tile_px // 32
    write_svs(path, image.clip(0, 255).astype(np.uint8).repeat(scale, 0).repeat(scale, 1), mpp)
    return path


def write_new_slides(directory):
    """Write slides with 5 of 8, 0 of 8 and 1 of 12 tumor tiles, and return `directory`."""
    write_slide(directory / "tumor.svs", ["MSI"] * 5 + ["normal"] * 3, 200)
    write_slide(directory / "mucosa.svs", ["normal"] * 8, 201)
    write_slide(directory / "scant.svs", ["MSI"] + ["normal"] * 11, 202)
    return directory


def train_slide_study(directory, training_config, *targets):
    """Train on 18 patients, who each have a tumor and a normal slide in `slides/`. Return `directory`."""
    rows = ["PATIENT,FILENAME,TISSUE,MSI"]
    for index in range(18):
        label = "MSI" if index % 2 else "MSS"
        write_slide(directory / f"slides/case{index}-T.svs", [label] * 4 + ["normal"] * (index % 5), index)
        write_slide(directory / f"slides/case{index}-N.svs", ["normal"] * 6, 100 + index)
        rows.append(f"patient{index},case{index}-T,tumor,{label}")
        rows.append(f"patient{index},case{index}-N,normal,{label}")
    (directory / "table.csv").write_text("\n".join(rows))
    cohort = '[cohorts.a]\nslides = "slides"\nslide_table = "table.csv"\nclinical_table = "table.csv"'
    write_study(directory, cohort, MSI_TARGET, SMALL_TILING, FEW_BOOTSTRAPS, training_config)
    run_goal(directory, "train", *targets, executor=execute_library_calls)
    return directory


def run_command(*arguments, expected_status=0):
    """Run `histoslam` in this process and return its output. Unlike `capsys`, it works in shared fixtures."""
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
        status = main(list(map(str, arguments)))
    assert status == expected_status, output.getvalue()
    return output.getvalue()


def run_predict(*arguments, model, output_directory, expected_status=0):
    """Run `histoslam predict` with two slides per batch."""
    with patch("joblib.cpu_count", return_value=2):  # it sets the batch size, and starts no process pool
        output = run_command(
            "predict", model, *arguments, "--out", output_directory, expected_status=expected_status
        )
    path = output_directory / "predictions.csv"
    return Prediction(pd.read_csv(path).set_index("slide") if path.exists() else None, output)


def simulate_interim_intervals(model, rng):
    """Simulate a slide of 512 tiles, of which 10 to 79 adjacent ones differ from the rest.

    Return its full score, and the intervals from nested samples of 32, 64, 128 and 256 tiles.
    """
    logits = rng.normal(-2, 1, 512) + 6 * (np.arange(512) < rng.integers(10, 80))
    probabilities = np.c_[0.99 * expit(logits), 0.99 * expit(-logits), np.full(512, 0.01)]
    order = sample_stratified_order(Grid(32, 16), np.arange(512), rng)
    samples = [
        TileSample(probabilities[np.sort(order[:count])], np.zeros(count), count, 512 - count)
        for count in (32, 64, 128, 256)
    ]
    intervals = np.array([compute_score_interval(model, sample)[:, 0] for sample in samples])
    return model.pool(probabilities, "ab")[0], intervals
