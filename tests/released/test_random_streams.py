"""The folds and seeds of 0.5.0. If a stream's name changes, the same study gives other results."""

import hashlib
import json
import re
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

import histoslam as hs
from histoslam.cohort.folds import assign_folds
from histoslam.config.cohorts import Simulated
from histoslam.config.paths import BUNDLED_PROJECT_DIRECTORY
from histoslam.datasets.simulation import sample_patients
from histoslam.pipeline.models import fit_ood_detector
from released.storage import restore_directory


def compute_seed(*parts):
    """Return the seed of `random_for(*parts)` in 0.5.0, without the library."""
    return int(hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24], 16)


@contextmanager
def record_seeds():
    """Yield a list that collects the seed of every NumPy generator that is created."""
    seeds = []
    default_rng = np.random.default_rng

    def create_recorded_rng(seed=None):
        seeds.append(seed)
        return default_rng(seed)

    with patch("numpy.random.default_rng", create_recorded_rng):
        yield seeds


def test_random_for_keeps_its_values():
    assert hs.random_for(0, "folds").integers(10**6, size=3).tolist() == [850260, 904687, 345611]


@pytest.mark.parametrize(
    ("repeat", "grouping", "expected"),
    [
        (1, "patient", [1, 3, 2, 1, 1, 2, 2, 1, 3, 3, 3, 2]),
        (2, "patient", [3, 2, 1, 1, 2, 3, 1, 1, 2, 3, 3, 2]),
        (1, "hospital", [3, 3, 2, 2, 2, 2, 1, 1, 3, 3, 1, 1]),
        (2, "hospital", [3, 3, 1, 1, 2, 2, 2, 2, 1, 1, 3, 3]),
    ],
)
def test_fold_assignment(tile_study, repeat, grouping, expected):
    slides = tile_study.bags("msi").dealt(repeat, grouping).slides
    assert slides.sort_values("patient").fold.tolist() == expected


def test_fold_assignment_with_normal_slides():
    rows = [(f"p{index:02}", "tumor", "MSS" if index % 3 else "MSI") for index in range(12)]
    rows += [(f"p{index:02}", "normal", hs.NORMAL) for index in range(0, 14, 2)]
    slides = pd.DataFrame(rows, columns=["patient", "tissue", "class"])
    expected = [2, 2, 2, 1, 3, 3, 3, 3, 1, 2, 1, 1, 2, 2, 3, 3, 1, 1, 1]
    assert assign_folds(slides, fold_count=3, seed=0).tolist() == expected


def test_patients_reserved_for_the_privacy_audit(tile_study):
    patients = tile_study.synthesis("msi").patients.query("part == 'audit'").sort_values(["fold", "patient"])
    assert patients.patient.tolist() == ["p02", "p05", "p02", "p09", "p04", "p07"]


def test_simulated_patients():
    patients, _ = sample_patients("a", Simulated(patients=6))
    assert patients.AGE.tolist() == [61, 61, 74, 67, 61, 94]


def test_tiles_chosen_for_class_balance(tile_study):
    table = tile_study.bags("msi").tiles.cap_per_class(3, 0).table
    assert table[["patient", "tile"]].to_numpy().tolist() == [
        ["p02", 0],
        ["p03", 0],
        ["p08", 0],
        ["p09", 1],
        ["p11", 0],
        ["p12", 0],
    ]


def test_tiles_chosen_for_an_in_memory_sample(tile_study):
    expected = [1, 0, 0, 1, 1, 1, 1, 1, 1, 0, 0, 1]
    assert tile_study.bags("msi").in_memory(12).tiles.table.tile.tolist() == expected


@pytest.fixture(scope="module")
def tiling_seeds(tmp_path_factory):
    path = restore_directory("inputs", tmp_path_factory.mktemp("tiling")) / "slides.toml"
    path.write_text(path.read_text().replace("[tiling]", '[tiling]\nstain_fit = "slide"'))
    with record_seeds() as seeds:
        hs.open_study(path).preprocess()
    return seeds


@pytest.mark.parametrize("parts", [("scan",), ("stain",), (0, "simulated-tumor.tif")], ids=str)
def test_tiling_uses_the_released_stream(tiling_seeds, parts):
    assert compute_seed(*parts) in tiling_seeds


@pytest.fixture(scope="module")
def training_seeds(tile_study):
    bags = tile_study.bags("msi")
    with record_seeds() as seeds:
        fit_ood_detector(bags, bags.encoder)
        hs.finetuned(bags, bags.classes)
    return seeds


@pytest.mark.parametrize("parts", [(0, "familiar"), (compute_seed(0, []), "finetune")], ids=str)
def test_training_uses_the_released_stream(training_seeds, parts):
    assert compute_seed(*parts) in training_seeds


@pytest.fixture(scope="module")
def resumed_generator(tile_study):
    """The generator that 0.5.0 left after iteration 1 of 2, trained to its end, and the seeds it used."""
    restore_directory("0.5.0/checkpoint/derived", tile_study.paths.derived)
    plan = tile_study.synthesis("msi")
    with record_seeds() as seeds:
        return hs.train_generator(plan, plan.recipes[0]), seeds


def test_generator_resumes_from_a_released_checkpoint(resumed_generator):
    """This pins the checkpoint's directory, and the module names of all its networks."""
    _, seeds = resumed_generator
    assert [iteration for iteration in (1, 2) if compute_seed(0, "gan", iteration) in seeds] == [2]


def test_diversity_uses_the_released_stream(resumed_generator):
    _, seeds = resumed_generator
    assert compute_seed("diversity") in seeds


def test_quiz_order_uses_the_released_stream(tile_study, resumed_generator, monkeypatch):
    generator, _ = resumed_generator
    plan = tile_study.synthesis("msi")
    monkeypatch.setattr("histoslam.synthesis.generators.TILES_PER_STORE", 1)
    with record_seeds() as seeds:
        hs.make_quiz(plan, plan.recipes[0])
    assert compute_seed(0, generator.metadata["digest"], "order") in seeds


@pytest.fixture(scope="module")
def source_text():
    paths = [
        *(BUNDLED_PROJECT_DIRECTORY / "notebooks").glob("*.ipynb"),
        *Path(hs.__file__).parent.rglob("*.py"),
    ]
    return "\n".join(path.read_text("utf-8") for path in paths).replace('\\"', '"')


@pytest.mark.parametrize(
    "name",
    [
        *("tile curve", "spread", "bags", "permute", "noise", "mixing"),
        *("calibration", "membership", "fidelity", "synthesis"),
    ],
)
def test_stream_of_a_long_analysis_keeps_its_name(source_text, name):
    """These analyses are too slow to run here, so the name is looked up next to its seed in the source."""
    assert re.search(rf'seed,\s+"{name}"\s*[,)]', source_text) is not None
