"""Every released generator draws the pixels that its release drew, and released quiz answers keep scoring."""

import numpy as np
import pandas as pd
import pytest
import torch

import histoslam as hs
from released.storage import DATA_DIRECTORY, list_names, restore_directory

GENERATORS = [name.removesuffix(".npz") for name in list_names("*/generators/*.npz")]
PIXEL_TOLERANCE = 1  # of 255: float32 rounding differs between CPUs


def assert_samples_match(generator, expected, **options):
    """`expected` holds two tiles of each class. The first and the last class are compared."""
    for index in (0, -1):
        actual = generator.sample(generator.metadata["classes"][index], 2, seed=5, device="cpu", **options)
        np.testing.assert_allclose(actual.astype(int), expected[index], rtol=0, atol=PIXEL_TOLERANCE)


@pytest.mark.parametrize("name", GENERATORS)
def test_generator_keeps_its_pixels(tmp_path, name):
    generator = hs.load_generator(restore_directory(name, tmp_path))
    assert_samples_match(generator, np.load(DATA_DIRECTORY / f"{name}.npz")["independent"])


def test_generator_of_format_2_keeps_the_pixels_of_a_synthetic_patient(tmp_path):
    """Only these depend on the stored intra-patient correlation, `prior.kinship`."""
    generator = hs.load_generator(restore_directory("0.5.0/generators/default", tmp_path))
    expected = np.load(DATA_DIRECTORY / "0.5.0/generators/default.npz")["one_patient"]
    assert_samples_match(generator, expected, per_patient=2)


def test_generator_of_format_1_draws_synthetic_patients(tmp_path):
    generator = hs.load_generator(restore_directory("0.1.0/generators/default", tmp_path))
    assert generator.sample("MSS", 20, per_patient=10).shape == (20, 64, 64, 3)


def test_generator_keeps_its_training_previews(tmp_path):
    generator = hs.load_generator(restore_directory("0.5.0/generators/default", tmp_path))
    assert list(generator.previews) == [1, 2]


def test_paper_checkpoint_keeps_its_module_names(tile_study):
    """A real checkpoint of this architecture is too large to store."""
    gan = hs.PaperGan(2, 64, tile_study.settings.synthesis.paper, torch.device("cpu"))
    assert sorted({".".join(name.split(".")[:2]) for name in gan.state_dict()}) == [
        "discriminator.label",
        "discriminator.layers",
        "generator.label",
        "generator.layers",
        "generator.project",
    ]


@pytest.mark.parametrize("name", list_names("*/quiz"))
def test_quiz_answers_keep_their_scores(tmp_path, name):
    expected = pd.read_csv(DATA_DIRECTORY / name / "expected.csv", dtype={"quiz": str, "attempt": str})
    actual = hs.score_answers(hs.open_study(restore_directory(name, tmp_path)), "msi")
    pd.testing.assert_frame_equal(actual[expected.columns], expected, check_dtype=False)
