"""Cross-validation and external validation, on simulated tiles whose color is their class."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import histoslam as hs
from histoslam.constants import NORMAL
from histoslam.evaluation.heatmaps import select_top_tiles
from histoslam.evaluation.tables import make_comparison_table
from histoslam.exceptions import InputError
from histoslam.features.cache import CachedFeatures
from histoslam.metrics.calls import fit_call_thresholds
from histoslam.metrics.roc import compute_auroc
from histoslam.mil.classifier import Classifier, load_classifier
from histoslam.mil.heads import fit_head
from histoslam.mil.methods import fit_methods
from histoslam.pipeline.results import make_example_maps
from histoslam.preprocessing.tile_store import open_store
from support.hospital_simulations import cross_validate_default
from support.images import CLASS_COLORS, make_noisy_tile, write_image
from support.studies import MSI_TARGET, preprocess_study, replace_text
from support.tile_cohorts import write_tile_cohort

LABELS = ["MSI", "MSS", "MSS"] * 6 + ["", ""]


def cross_validate_study(study, target="msi"):
    bags = study.bags(target)
    return hs.cross_validate(hs.standard_methods(bags), bags)


@pytest.fixture(scope="module")
def study(tmp_path_factory, training_config):
    directory = tmp_path_factory.mktemp("study")
    training_cohort = write_tile_cohort(directory, "a", LABELS)
    external_cohort = write_tile_cohort(directory, "b", LABELS[:6], role="external")
    return preprocess_study(directory, training_cohort, external_cohort, MSI_TARGET, training_config)


@pytest.fixture(scope="module")
def scores(study):
    return cross_validate_study(study)


@pytest.fixture(scope="module")
def tumor_scores(study):
    return cross_validate_study(study, "tumor")


@pytest.fixture(scope="module")
def trained_stage(study, scores):
    stage = study.stage("train", "msi")
    hs.add_results(stage, scores)
    hs.save_models(stage, hs.standard_methods(scores.bags), scores.bags, scores.thresholds)
    stage.save()
    return study.finished("train", "msi")


def test_all_methods_score_the_same_patients_in_the_same_folds(scores):
    assert set(scores.table.method) == {"sota", "sota_soft", "slam", "slam_soft", "default"}
    folds_by_patient = scores.table.groupby("patient").fold
    assert folds_by_patient.size().tolist() == [5] * 18
    assert folds_by_patient.nunique().tolist() == [1] * 18


def test_all_methods_separate_classes_of_different_colors(scores):
    assert {compute_auroc(rows.label, rows.score) for _, rows in scores.table.groupby("method")} == {1}


def test_slam_excludes_the_normal_tiles_of_tumor_slides(scores):
    slam_rows = scores.table.query("method == 'slam'")
    assert set(slam_rows.n_tiles) == {4, 5, 6}
    assert set(slam_rows.n_tumor_tiles) == {4}


def test_unlabeled_patient_contributes_only_a_normal_slide(study):
    assert study.bags("msi").slides.query("patient == 'a18'").tissue.tolist() == ["normal"]


def test_only_slam_trains_on_the_normal_slides_outside_the_test_fold(study):
    bags, training_tiles = study.bags("msi"), {}
    slides, methods = bags.slides, hs.standard_methods(bags)

    def record_and_fit(train, classes):
        training_tiles[classes, train.held_out_folds] = train.balanced().table
        return hs.linear_head(train, classes)

    spies = [
        hs.Method(name, fit=record_and_fit, normal_class=methods[name].normal_class)
        for name in ("sota", "slam")
    ]
    hs.cross_validate(spies, bags, calls=False)
    for fold in (1, 2, 3):
        slam_tiles = training_tiles[("MSI", "MSS", NORMAL), (fold,)]
        sota_tiles = training_tiles[("MSI", "MSS"), (fold,)]
        assert set(slam_tiles.store) == set(slides.store[slides.fold != fold])
        assert NORMAL not in set(sota_tiles["class"])


def test_patient_in_two_folds_is_rejected(study):
    bags = study.bags("msi")
    slides = bags.slides
    leaking_bags = bags.assign_columns(
        fold=slides.fold.mask(slides.slide == "a00-normal", slides.fold % 3 + 1)
    )
    with pytest.raises(InputError, match="slides are in different folds"):
        hs.cross_validate(hs.standard_methods(bags), leaking_bags)


def test_test_patient_does_not_affect_the_model_or_thresholds_of_its_fold(tmp_path, training_config):
    sections = write_tile_cohort(tmp_path, "a", LABELS), MSI_TARGET, training_config

    def compute_scores():
        bags = preprocess_study(tmp_path, *sections).bags("msi")
        return cross_validate_default(bags).table.set_index("patient")

    before = compute_scores()
    for path in (tmp_path / "a").glob("a00-*/*.jpg"):
        write_image(path, make_noisy_tile(CLASS_COLORS["MSS"], np.random.default_rng(0)))
    after = compute_scores().drop("a00")
    is_same_fold = after.fold == before.fold["a00"]
    for column in ("score", "threshold", "rule_out_threshold", "probability"):
        is_changed = after[column] != before[column].drop("a00")
        assert not is_changed[is_same_fold].any(), column
        assert is_changed[~is_same_fold].any(), column


@pytest.mark.parametrize("class_count", [2, 3])
def test_linear_head_matches_a_scikit_learn_pipeline(class_count):
    labels = np.arange(90) % class_count
    features = np.random.default_rng(0).normal(labels[:, None], [1, 5, 20], (90, 3)) + 100
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(C=0.5)).fit(features, labels)
    head = fit_head(features.copy(), labels, pd.Series(np.ones(90)), 0.5)
    actual = Classifier((), None, *head).probabilities(features)
    np.testing.assert_allclose(actual, pipeline.predict_proba(features), atol=0.01)


def test_top_tiles_have_the_color_of_their_class(study, scores):
    tiles = select_top_tiles(scores)
    assert tiles.groupby("class").patient.nunique().to_dict() == {"MSI": 5, "MSS": 5, NORMAL: 5}
    rows = tiles.groupby(["class", "rank"]).head(4)[["class", "store", "tile"]]
    for class_name, store, tile_index in rows.to_numpy():
        color = open_store(study.paths.get_store_path(store))[tile_index].mean(axis=(0, 1))
        assert color == pytest.approx(CLASS_COLORS["normal" if class_name == NORMAL else class_name], abs=6)


def test_maps_score_all_tiles_with_the_out_of_fold_model(tmp_path, training_config):
    cohort = write_tile_cohort(tmp_path, "a", LABELS)
    study = preprocess_study(tmp_path, cohort, MSI_TARGET, training_config, "[tiling]\nmax_tiles = 3")
    bags = study.bags("msi")
    map_rows = make_example_maps(study.inventory, cross_validate_default(bags)).query("`class` == 'MSS'")
    assert len(map_rows) == 6
    fold = int(bags.slides.set_index("slide").fold[map_rows.slide.iloc[0]])
    all_tiles = hs.Tiles(
        CachedFeatures(study), pd.DataFrame({"store": map_rows.store.iloc[0], "tile": range(6)})
    )
    network = hs.standard_methods(bags)["default"].fit(bags.split(fold)[0]).network
    expected = network.probabilities(all_tiles.features(network.encoder))[:, network.classes.index("MSS")]
    np.testing.assert_allclose(map_rows.z_negative, expected, atol=1e-6)


def test_external_validation_requires_training(study):
    """No test saves a training stage for the target "tumor"."""
    with pytest.raises(InputError, match="make train"):
        hs.validate_externally(study.finished("train", "tumor"), study.bags("tumor", "external"))


def test_external_validation_uses_the_saved_model_and_threshold(study, scores, trained_stage):
    thresholds = fit_call_thresholds(
        scores.table, study.settings.evaluation.get_target_sensitivities("msi", None)
    )
    table = hs.validate_externally(trained_stage, study.bags("msi", "external")).table
    default_rows = table.query("method == 'default'")
    assert len(default_rows) == 6
    assert compute_auroc(default_rows.label, default_rows.score) == 1
    assert set(default_rows.threshold) == set(thresholds.query("method == 'default'").threshold)


def test_external_validation_rejects_a_training_patient(study, trained_stage):
    bags = study.bags("msi", "external")
    with pytest.raises(InputError, match="were in training: A03"):
        hs.validate_externally(
            trained_stage, bags.assign_columns(patient=bags.slides.patient.replace("b03", "A03"))
        )


@pytest.mark.usefixtures("trained_stage")
def test_model_metadata_contains_no_patient_id(study):
    assert not re.search(r"\ba\d\d\b", (study.paths.get_model_directory("msi") / "model.json").read_text())


@pytest.mark.usefixtures("trained_stage")
def test_empty_head_file_is_reported_as_damaged(study, tmp_path):
    model_directory = shutil.copytree(study.paths.get_model_directory("msi"), tmp_path / "model")
    (model_directory / "head.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match=r"head\.safetensors: damaged"):
        load_classifier(model_directory)


def test_slam_is_omitted_without_normal_slides(tmp_path, training_config):
    cohort = write_tile_cohort(tmp_path, "a", LABELS, normal_every=0)
    study = preprocess_study(tmp_path, cohort, MSI_TARGET, training_config)
    assert study.inventory.targets == ["msi"]
    assert "no normal slides" in study.get_slam_error(study.bags("msi"))
    assert set(cross_validate_study(study).table.method) == {"sota", "sota_soft", "default"}


def test_multiclass_target_is_scored_one_versus_rest(tmp_path, training_config):
    target = '[targets.kind]\ncolumn = "MSI"\nclasses = { a = ["MSI"], b = ["MSS"], c = ["other"] }'
    cohort = write_tile_cohort(tmp_path, "a", ["MSI", "MSS", "other"] * 6)
    study = preprocess_study(tmp_path, cohort, target, training_config)
    table = cross_validate_study(study, "kind").table.query("method == 'slam_soft'")
    assert table.groupby("patient").score.sum().tolist() == pytest.approx([1] * 18)
    assert table.groupby("class").label.sum().to_dict() == {"a": 6, "b": 6, "c": 6}
    aurocs = {name: compute_auroc(rows.label, rows.score) for name, rows in table.groupby("class")}
    assert aurocs == {"a": 1, "b": 1, "c": 1}


def test_tumor_target_is_scored_per_slide(tumor_scores):
    table = tumor_scores.table.query("method == 'default'")
    assert len(table) == 30
    assert table.label.sum() == 20
    assert compute_auroc(table.label, table.score) == 1


def test_comparison_includes_every_tumor_slide_of_a_patient(tumor_scores):
    assert make_comparison_table(tumor_scores.table.replace({"patient": {"a01": "a00"}})).n.tolist() == [30]


def test_class_with_fewer_patients_than_folds_is_rejected(tmp_path, training_config):
    cohort = write_tile_cohort(tmp_path, "a", ["MSI", "MSS", "MSS"] * 3)
    replace_text(tmp_path / "a_clinical.csv", "a00,MSI", "a00,NA")
    with pytest.raises(InputError, match="3 folds: 2 MSI, 6 MSS"):
        preprocess_study(tmp_path, cohort, MSI_TARGET, training_config).bags("msi")


def test_sota_and_slam_use_only_the_last_layer(study):
    bags = study.bags("msi")
    models = fit_methods(list(hs.standard_methods(bags).values()), bags)
    feature_counts = {model.method.name: model.network.weight.shape[1] for model in models}
    assert feature_counts["sota"] == 96
    assert feature_counts["slam"] == 96
    assert feature_counts["default"] > 96


def test_default_uses_only_the_last_layer_if_layers_is_false(tmp_path, training_config):
    cohort = write_tile_cohort(tmp_path, "a", LABELS)
    study = preprocess_study(tmp_path, cohort, MSI_TARGET, training_config + "layers = false")
    assert cross_validate_study(study).main_model.network.weight.shape == (3, 96)
