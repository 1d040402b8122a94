"""The rule for a tumor focus, on simulated tile probabilities."""

import numpy as np
import pytest
from scipy.special import expit

from histoslam.mil.focus import has_tumor_focus

POSITIONS = np.column_stack(np.divmod(np.arange(5000), 100))


def make_outputs(is_tumor, tumor_probability):
    probability = np.where(is_tumor, tumor_probability, 0.05)
    return np.column_stack([probability, 1 - probability])


def simulate_noisy_outputs(rng, is_tumor):
    """Return the outputs of a model that calls 16% of normal tiles tumor, and 91% of tumor tiles."""
    probability = expit(rng.normal(np.where(is_tumor, 4, -3), 3, len(POSITIONS)))
    return np.column_stack([probability, 1 - probability])


def make_block(row_count, column_count, corner=(20, 30)):
    return ((corner <= POSITIONS) & (np.add(corner, (row_count, column_count)) > POSITIONS)).all(axis=1)


@pytest.mark.parametrize("corner", [(0, 0), (20, 30), (45, 95)])
def test_block_of_five_by_five_tiles_is_a_focus(corner):
    assert has_tumor_focus(make_outputs(make_block(5, 5, corner), 0.6), POSITIONS)


def test_focus_is_found_in_a_sample_of_a_fifth_of_noisy_tiles():
    rng = np.random.default_rng(0)
    outputs = simulate_noisy_outputs(rng, make_block(10, 25))
    samples = [rng.permutation(5000)[:1000] for _ in range(50)]
    assert all(has_tumor_focus(outputs[sample], POSITIONS[sample]) for sample in samples)


def test_confident_tumor_tiles_are_a_focus_without_coordinates():
    assert has_tumor_focus(make_outputs(make_block(10, 25), 0.75), None)


def test_false_positives_of_a_noisy_model_are_not_a_focus():
    rng = np.random.default_rng(0)
    assert not any(has_tumor_focus(simulate_noisy_outputs(rng, False), POSITIONS) for _ in range(20))


def test_few_confident_false_positives_are_not_a_focus():
    masks = np.random.default_rng(0).random((20, 5000)) < 0.02
    assert not any(has_tumor_focus(make_outputs(mask, 0.999), POSITIONS) for mask in masks)


def test_block_of_seven_by_seven_tiles_is_a_focus_among_many_false_positives():
    outputs = simulate_noisy_outputs(np.random.default_rng(0), False)
    outputs[make_block(7, 7)] = [0.6, 0.4]
    assert has_tumor_focus(outputs, POSITIONS)
