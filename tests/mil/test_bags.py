"""Bags: splits, fold assignments, relabeling, balancing and feature order."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from histoslam.constants import NORMAL
from histoslam.preprocessing.tile_store import open_store
from support.studies import MSI_TARGET, preprocess_study
from support.tile_cohorts import write_tile_cohort

LABELS = ["MSI", "MSS", "MSS"] * 6


@pytest.fixture(scope="module")
def study(tmp_path_factory, training_config):
    directory = tmp_path_factory.mktemp("study")
    cohort = write_tile_cohort(directory, "a", LABELS)
    return preprocess_study(directory, cohort, MSI_TARGET, training_config + "max_tiles_per_class = 20")


@pytest.fixture(scope="module", params=["on disk", "in memory"])
def bags(request, study):
    bags = study.bags("msi")
    return bags if request.param == "on disk" else bags.in_memory(1000)


def count_tiles_by_patient(bags):
    return bags.tiles.table.patient.astype(str).value_counts().to_dict()


@pytest.mark.parametrize("folds", [2, np.int64(2), (1, 3)])  # `fold.unique()` returns NumPy integers
def test_split_partitions_patients_and_their_tiles(bags, folds):
    train, test = bags.split(folds)
    test_patients = set(bags.slides.patient[np.isin(bags.slides.fold, folds)])
    tile_counts = pd.Series({f"a{index:02}": 4 + index % 3 + 4 * (index % 2 == 0) for index in range(18)})
    is_test = tile_counts.index.isin(test_patients)
    assert len(test_patients) == 6 * np.size(folds)
    assert count_tiles_by_patient(test) == tile_counts[is_test].to_dict()
    assert count_tiles_by_patient(train) == tile_counts[~is_test].to_dict()


def test_folds_depend_only_on_the_repeat_number(bags):
    assert bags.dealt(2).slides.fold.equals(bags.dealt(3).dealt(2).slides.fold)


def test_only_repeat_1_has_the_folds_of_the_study(bags):
    assert not bags.dealt(2).slides.fold.equals(bags.slides.fold)
    assert bags.dealt(2).dealt(1).slides.fold.equals(bags.slides.fold)


def test_repeat_folds_are_grouped_by_patient_and_stratified(bags):
    slides = bags.dealt(2).slides
    assert slides.groupby("patient").fold.nunique().max() == 1
    tumor_slides = slides.query("tissue == 'tumor'")
    assert pd.crosstab(tumor_slides["class"], tumor_slides.fold).to_numpy().tolist() == [[2, 2, 2], [4, 4, 4]]


def test_where_selects_tiles_labels_and_features(bags):
    selected = bags.where(bags.slides.slide.isin(["a02-tumor", "a03-tumor", "a04-normal"]))
    assert count_tiles_by_patient(selected) == {"a02": 6, "a03": 4, "a04": 4}
    assert selected.labels.tolist() == ["MSS", "MSI"]
    is_selected = bags.tiles.table.slide_index.isin(selected.slides.index)
    expected_features = bags.tiles.features(bags.encoder)[is_selected]
    np.testing.assert_array_equal(selected.tiles.features(bags.encoder), expected_features)


def test_relabeled_updates_tumor_slides_and_tiles_of_a_copy(bags):
    relabeled = bags.relabeled(["low"] * 5 + ["high"] * 13, ("high", "low"))
    expected = {(f"a{index:02}", "low" if index < 5 else "high") for index in range(18)}
    expected |= {(f"a{index:02}", NORMAL) for index in range(0, 18, 2)}
    for table in (relabeled.slides, relabeled.tiles.table):
        assert set(zip(table.patient, table["class"], strict=True)) == expected
    assert relabeled.classes == ("high", "low")
    assert bags.labels.tolist() == LABELS


def test_balanced_caps_tiles_and_weights_classes_and_patients_equally(study):
    slides = pd.DataFrame({"patient": list("aabcd"), "class": list("xxxyy"), "n_tiles": [50, 50, 4, 3, 9]})
    bags = replace(study.bags("msi"), classes=("x", "y"), slides=slides.assign(store=list("12345")))
    tiles = bags.balanced().table
    assert tiles.groupby("patient", observed=True).size().tolist() == [16, 4, 3, 9]
    assert tiles.groupby("patient", observed=True).weight.sum().tolist() == pytest.approx([8] * 4)


@pytest.fixture(params=[15, 400], ids=["fewer rows than tiles", "more rows than tiles"])
def resampled_tiles(request, bags):
    return bags.tiles.with_table(bags.tiles.table.sample(request.param, replace=True, random_state=0))


def test_map_features_reads_the_same_rows_as_features(bags, resampled_tiles):
    tiles, encoder = resampled_tiles, bags.encoder
    np.testing.assert_array_equal(tiles.map_features(encoder, np.asarray), tiles.features(encoder))
    first_columns = tiles.map_features(encoder, lambda rows: rows[:, :7])
    np.testing.assert_array_equal(first_columns, tiles.features(encoder, 7))


def test_features_follow_the_row_order_of_the_table(bags, resampled_tiles):
    rows = resampled_tiles.table.itertuples()
    images = [open_store(bags.tiles.cache.get_store_path(row.store))[row.tile] for row in rows]
    expected = bags.encoder.embed_batch(np.stack(images), "cpu").astype(float)
    differences = resampled_tiles.features(bags.encoder) - expected
    relative_errors = np.linalg.norm(differences, axis=1) / np.linalg.norm(expected, axis=1)
    assert relative_errors.max() < 0.02  # bfloat16 rounding depends on the batch size
