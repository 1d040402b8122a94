"""Bags from arrays in memory: the methods, their results and the plots need no study."""

import h5py
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import histoslam as hs
from support.feature_cohorts import write_feature_cohort
from support.studies import MSI_TARGET, OUTCOME_TARGETS, preprocess_study

CLASSES = ("MSI", "MSS")
THREE_CLASS_TARGET = '[targets.band]\ncolumn = "SCORE"\ncuts = [46, 54]\n'


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    cohort = write_feature_cohort(directory, "a", 36, tile_count=6) + 'hospital = "SITE"'
    return preprocess_study(directory, cohort, MSI_TARGET, THREE_CLASS_TARGET, OUTCOME_TARGETS)


@pytest.fixture(scope="module")
def slides(study):
    """The study's slide table, joined with its clinical table. The label is MSI."""
    tables = [pd.read_csv(study.file.with_name(f"a_{name}.csv")) for name in ("slides", "clinical")]
    names = {"PATIENT": "patient", "TISSUE": "tissue", "SITE": "hospital", "MSI": "label"}
    return pd.merge(*tables).rename(columns=names).sort_values("FILENAME")


@pytest.fixture(scope="module")
def features(study, slides):
    arrays = []
    for name in slides.FILENAME:
        with h5py.File(study.file.parent / "a" / name) as file:
            arrays.append(file["feats"][:])
    return arrays


@pytest.fixture(scope="module")
def bags(features, slides):
    return hs.Bags.from_arrays(features, slides, classes=CLASSES)


@pytest.fixture(scope="module")
def scores(bags):
    return hs.cross_validate(hs.standard_methods(bags), bags)


def compute_scores(bags):
    """Return the cross-validated score of each standard method, class and patient."""
    table = hs.cross_validate(hs.standard_methods(bags), bags, calls=False).table
    return table.set_index(["method", "class", "patient"]).score.sort_index()


@pytest.mark.parametrize("target", ["msi", "band", "score", "os"])
def test_scores_equal_those_of_a_study_of_the_same_features(study, features, slides, target):
    bands = ["below 46", "46 to 54", "54 or more"]
    columns, arguments = {
        "msi": ({}, {"classes": CLASSES}),
        "band": ({"label": pd.cut(slides.SCORE, [0, 46, 54, 99], labels=bands)}, {"classes": bands[::-1]}),
        "score": ({"label": slides.SCORE}, {"kind": "number"}),
        "os": ({"label": slides.STATUS == "dead", "time": slides.MONTHS}, {"kind": "survival"}),
    }[target]
    bags = hs.Bags.from_arrays(features, slides.assign(**columns), **arguments)
    pd.testing.assert_series_equal(compute_scores(bags), compute_scores(study.bags(target)))


def test_comparators_run_on_arrays(bags):
    aurocs = hs.cross_validate(hs.comparators(bags), bags, calls=False).aurocs()
    assert aurocs.set_index("method").auroc["slam_plain_soft"] > 0.8


def test_repeated_cross_validation_scores_the_whole_bags_from_a_sample(bags):
    methods = {"default": hs.standard_methods(bags)["default"]}
    _, summary = hs.repeat_cross_validation(methods, bags.in_memory(2 * len(bags.slides)), "hospital")
    assert summary.set_index("bags").auroc["whole"] > 0.8


def test_features_stay_aligned_with_their_slides():
    slides = pd.DataFrame({"patient": range(8), "label": [1, 0, None, 1, 0, 1, 0, 1]})
    bags = hs.Bags.from_arrays([np.full((index + 1, 2), index) for index in range(8)], slides)
    tiles = bags.where(bags.slides.patient != "0").tiles
    assert tiles.features(bags.encoder)[:, 0].tolist() == tiles.table.patient.astype(int).tolist()


def test_folds_in_the_table_are_kept(features, slides):
    bags = hs.Bags.from_arrays(features, slides.assign(fold=slides.FOLD), CLASSES)
    assert bags.slides.fold.tolist() == slides.FOLD.tolist()


def test_training_keys_are_applied(features, slides):
    assert hs.Bags.from_arrays(features, slides, CLASSES, folds=5).slides.fold.nunique() == 5


def test_audit_uses_covariates_that_are_indexed_by_patient(scores, slides):
    covariates = slides.groupby("patient")[["SCORE"]].first()  # it determines the label
    audit = hs.audit_scores(scores, covariates=covariates)["audit"].set_index("measure")
    assert audit.auroc["covariates alone"] == 1


@pytest.mark.parametrize(
    "plot",
    [
        lambda scores: hs.plot_performance(scores.table, scores.metrics()),
        lambda scores: hs.plot_roc(scores.table, scores.metrics()),
        lambda scores: hs.plot_confusion(scores.metrics()),
        lambda scores: hs.plot_screening(scores.table, scores.metrics()),
        lambda scores: hs.plot_forest(scores.metrics(), "Methods", row="method"),
        lambda scores: hs.plot_table(hs.results_table(scores.metrics(), scores.comparisons()), "Results"),
        lambda scores: hs.plot_audit_measures(hs.audit_scores(scores)["audit"]),
        lambda scores: hs.plot_subgroups(hs.audit_scores(scores)["subgroups"]),
    ],
)
def test_plots_of_results_need_no_study(scores, plot):
    figure = plot(scores)
    assert isinstance(figure, Figure) and figure.axes


def test_plots_of_tissue_raise_for_bags_without_images(bags):
    with pytest.raises(hs.InputError, match="needs the tiles' images"):
        hs.plot_tiles(bags.tiles.by("class"))


@pytest.mark.parametrize(
    ("columns", "arguments", "message"),
    [
        ({}, {"classes": None}, "slides.label holds 'MSI', 'MSS'. List them in `classes`"),
        ({}, {"classes": ("MSI", "stable")}, "slides.label holds 'MSS', not in classes"),
        ({}, {"kind": "survival"}, "slides has no column 'time'"),
        ({}, {"kind": "number"}, "slides.label holds 'MS.*not numbers"),
        ({}, {"folds": 1}, "folds: Input should be greater than or equal to 3"),
        ({"patient": "one"}, {}, "differs among the slides of the patients one"),
        ({"fold": lambda table: np.arange(len(table)) % 3}, {}, "slides.fold differs among the slides"),
        ({"fold": lambda table: table.FOLD.replace(1, "test")}, {}, "slides.fold: holds '0', 'test'"),
        ({"label": "MSS"}, {}, "too few training patients for 3 folds: 0 MSI, 36 MSS"),
    ],
)
def test_invalid_table_is_refused_with_the_cause(features, slides, columns, arguments, message):
    with pytest.raises(hs.InputError, match=message):
        hs.Bags.from_arrays(features, slides.assign(**columns), **{"classes": CLASSES} | arguments)


@pytest.mark.parametrize(
    "array", [np.zeros(16), np.zeros((0, 16)), np.zeros((3, 5)), np.full((3, 16), np.nan)]
)
def test_invalid_array_is_refused_with_its_index(features, slides, array):
    with pytest.raises(hs.InputError, match=r"features\[4\]"):
        hs.Bags.from_arrays([*features[:4], array, *features[5:]], slides, CLASSES)
