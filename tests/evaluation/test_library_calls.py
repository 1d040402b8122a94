"""Documented calls on bags and scores, with arguments that the notebooks do not use."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import histoslam as hs
from support.feature_cohorts import write_feature_cohort
from support.studies import MSI_TARGET, OUTCOME_TARGETS, preprocess_study

THREE_CLASS_TARGET = '[targets.band]\ncolumn = "SCORE"\ncuts = [46, 54]\n'


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    cohort = write_feature_cohort(directory, "a", 30, tile_count=6, normal_every=0)
    return preprocess_study(directory, cohort, MSI_TARGET, THREE_CLASS_TARGET, OUTCOME_TARGETS)


def cross_validate_default(bags, *, calls):
    return hs.cross_validate([hs.standard_methods(bags)["default"]], bags, calls=calls)


def test_metrics_without_calls_hold_the_auroc(study):
    scores = cross_validate_default(study.bags("msi"), calls=False)
    expected = roc_auc_score(scores.table.label, scores.table.score)
    assert scores.metrics().auroc.item() == pytest.approx(expected)


@pytest.mark.parametrize("target", ["band", "score", "os"])
def test_metrics_without_calls_rank_as_those_with_calls(study, target):
    without_calls, with_calls = (
        cross_validate_default(study.bags(target), calls=calls).metrics().filter(regex="auroc|c_index")
        for calls in (False, True)
    )
    assert without_calls.size and without_calls.equals(with_calls)


@pytest.mark.parametrize("row_difference", [-1, 1])
def test_with_features_refuses_another_row_count_than_the_tiles(study, row_difference):
    bags = study.bags("msi")
    with pytest.raises(hs.InputError, match="each of the 180 tiles"):
        bags.with_features(np.zeros((180 + row_difference, 4)))


def test_with_features_repeats_rows_on_request(study):
    bags = study.bags("msi").with_features(np.array([[1.0], [2.0]]), repeat_rows=True)
    assert bags.tiles.features(bags.encoder).ravel().tolist() == [1, 2] * 90
