"""Every released model gives the rows that its release computed."""

import json
import shutil
from functools import cache

import pandas as pd
import pytest

from histoslam.mil.methods import FIT_FUNCTIONS
from histoslam.mil.pooling import POOLING_FUNCTIONS
from released.storage import DATA_DIRECTORY, list_names, restore_directory

MODELS = [name.removesuffix(".csv") for name in list_names("*/models/*.csv")]
MULTICLASS_MODELS = [name for name in MODELS if name.endswith("three_classes")]
OTHER_MODELS = [name for name in MODELS if name not in MULTICLASS_MODELS]
# Another CPU can round a stain-normalized pixel differently, which JPEG encoding then amplifies.
SCORE_TOLERANCE = 2e-3


def read_expected(name):
    return pd.read_csv(DATA_DIRECTORY / f"{name}.csv").set_index(["slide", "class"]).sort_index()


def select_with_column(names, column):
    return [name for name in names if column in read_expected(name)]


def assert_columns_match(actual, expected, columns, tolerance=0):
    actual, expected = (table[columns].astype(float) for table in (actual, expected))
    pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=tolerance, check_index_type=False)


@pytest.fixture(scope="module")
def get_predictions(tmp_path_factory, inputs_directory, predict_without_figures):
    """A memoized function that returns the current code's predictions for a released model."""

    @cache
    def predict_with(name):
        directory = tmp_path_factory.mktemp("model")
        model = restore_directory(name, directory / "model")
        inputs = inputs_directory / ("features" if name.endswith("feature_files") else "slides")
        table = predict_without_figures(model, [inputs], directory / "predictions")
        return table.set_index(["slide", "class"]).sort_index()

    return predict_with


def test_every_model_format_has_a_released_file():
    formats = {json.loads((DATA_DIRECTORY / name / "model.json").read_text())["format"] for name in MODELS}
    assert formats >= {1, 2, 3, 4}


@pytest.mark.parametrize("name", MODELS)
def test_model_keeps_its_scores(get_predictions, name):
    assert_columns_match(get_predictions(name), read_expected(name), ["score"], SCORE_TOLERANCE)


@pytest.mark.parametrize("name", MODELS)
def test_model_keeps_its_tile_counts(get_predictions, name):
    assert_columns_match(get_predictions(name), read_expected(name), ["n_tiles", "n_tumor_tiles"])


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_model_keeps_its_thresholds_and_calls(get_predictions, name):
    assert_columns_match(get_predictions(name), read_expected(name), ["threshold", "call", "no_call"], 1e-9)


@pytest.mark.parametrize("name", select_with_column(OTHER_MODELS, "probability"))
def test_model_keeps_its_probabilities_and_rule_out_calls(get_predictions, name):
    columns = ["probability", "ruled_out"]
    assert_columns_match(get_predictions(name), read_expected(name), columns, 5 * SCORE_TOLERANCE)


@pytest.mark.parametrize("name", MULTICLASS_MODELS)
def test_multiclass_model_keeps_its_no_calls(get_predictions, name):
    assert_columns_match(get_predictions(name), read_expected(name), ["no_call"])


@pytest.mark.parametrize("name", select_with_column(MULTICLASS_MODELS, "probability"))
def test_multiclass_probabilities_are_the_released_ones_normalized(get_predictions, name):
    expected = read_expected(name)
    expected["probability"] /= expected.probability.groupby("slide").transform("sum")
    assert_columns_match(get_predictions(name), expected, ["probability"], 5 * SCORE_TOLERANCE)


@pytest.mark.parametrize("name", select_with_column(MODELS, "unfamiliar"))
def test_model_keeps_its_out_of_distribution_flags(get_predictions, name):
    assert_columns_match(get_predictions(name), read_expected(name), ["unfamiliar"])


def test_default_model_flags_only_the_checkerboard_as_out_of_distribution(get_predictions):
    flags = get_predictions("0.5.0/models/two_classes").unfamiliar.droplevel("class")
    assert flags.to_dict() == {"simulated-checkerboard": 1, "simulated-normal": 0, "simulated-tumor": 0}


@pytest.mark.parametrize(("version", "format_version"), [("0.1.0", 1), ("0.2.1", 2)])
@pytest.mark.parametrize(
    "check", ["enough tumor", "inside outlines", "in training", "unfamiliar", "format {}"]
)
def test_early_model_names_the_checks_that_it_cannot_make(get_predictions, version, format_version, check):
    assert check.format(format_version) in get_predictions(f"{version}/models/two_classes").note.iloc[0]


@pytest.mark.parametrize("record", list_names("*/training.json"))
def test_training_record_identifies_a_training_patient(
    tmp_path, inputs_directory, predict_without_figures, record
):
    shutil.copy(DATA_DIRECTORY / record, tmp_path)
    model = restore_directory(record.replace("training.json", "models/two_classes"), tmp_path / "model")
    slide_path = inputs_directory / "slides/simulated-tumor.tif"
    slide_table = inputs_directory / "one_patient.csv"
    table = predict_without_figures(model, [slide_path], tmp_path / "predictions", slide_table=slide_table)
    assert table.in_training.tolist() == [1]


def test_stored_pooling_names_are_registered():
    """`model.json` stores one as `pool`."""
    names = {"soft_score", "mean_logit_score", "vote_score", "plain_vote_score", "plain_soft_score"}
    assert set(POOLING_FUNCTIONS) >= names | {"top_tile_score", "attention_score"}


def test_stored_fit_names_are_registered():
    """`run.json` stores one as `fit`."""
    names = {"linear_head", "wide_head", "robust_head", "plain_head", "finetuned", "attention_mil"}
    assert set(FIT_FUNCTIONS) >= names
