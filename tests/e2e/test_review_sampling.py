"""`make review` on a sample of tiles that is smaller than the study."""

import numpy as np
import pandas as pd
import pytest

from support.executors import execute_in_process, execute_library_calls, run_goal
from support.images import make_noisy_tile, write_image
from support.runner_studies import MINIMAL_EVALUATION
from support.studies import MSI_TARGET, write_study


@pytest.fixture(scope="module")
def review_directory(tmp_path_factory, training_config):
    """The review of a cohort of noise tiles: 24 per positive patient, and 2 per negative patient.

    A positive patient therefore has the higher maximum tile score with a probability of 12 / 13.
    """
    directory, rng = tmp_path_factory.mktemp("review"), np.random.default_rng(0)
    for patient_index in range(60):
        label, tile_count = ("MSI", 24) if patient_index % 2 else ("MSS", 2)
        for tile_index in range(tile_count):
            path = directory / f"in/{label}/P{patient_index:02}_{tile_index}.jpg"
            write_image(path, make_noisy_tile((150, 100, 150), rng))
    cohort = '[cohorts.a]\ntiles = "in"\nnormalized = true\npatient_pattern = "P.."'
    target = MSI_TARGET.replace('column = "MSI"', 'column = "FOLDER"')
    review = '[review]\ntargets = "msi"\nmax_tiles = 120\nrepeats = 1\npermutations = 2\nrandom_features = 4'
    write_study(directory, cohort, target, training_config, MINIMAL_EVALUATION, review)
    run_goal(directory, "train", executor=execute_library_calls)
    run_goal(directory, "review", executor=execute_in_process)
    return directory / "results/msi/review"


def test_random_feature_control_uses_the_full_bag_sizes(review_directory):
    aurocs = pd.read_csv(review_directory / "controls.csv").set_index(["control", "method"]).auroc
    assert abs(aurocs["random features", "sota_max"] - 12 / 13) < 0.06


def test_max_pooling_exploits_bag_size_only_on_whole_bags(review_directory):
    summary = pd.read_csv(review_directory / "summary.csv")
    aurocs = summary.query("method == 'sota_max'").set_index("bags").auroc
    assert aurocs["whole"] > 0.8
    assert aurocs["equal"] < 0.7
