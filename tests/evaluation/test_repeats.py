import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from histoslam.constants import NORMAL
from histoslam.evaluation.cross_validation import cross_validate
from histoslam.evaluation.resampling import repeat_cross_validation, sample_equal_size_bags
from histoslam.exceptions import InputError
from histoslam.metrics.roc import delong_test
from histoslam.mil.bags import Bags
from histoslam.mil.methods import comparators, standard_methods
from histoslam.mil.tiles import Tiles
from support.bags import CLASSES, make_synthetic_bags, with_repeat_count
from support.studies import MSI_TARGET, preprocess_study, replace_text, write_study
from support.tile_cohorts import write_tile_cohort

LABELS = ["MSI", "MSS", "MSS"] * 6


@pytest.fixture(scope="module")
def study(tmp_path_factory, training_config):
    sections = "[cohorts.a]\nsimulated = {}", training_config, "[run]\nworkers = 1"
    return write_study(tmp_path_factory.mktemp("study"), *sections)


def simulate_bags(study, patient_count, *, signal=0.0, normal_slide_count=0, **options):
    """Return bags of alternating classes. MSI shifts feature 0 by `signal`, and normal tissue feature 1."""
    labels = np.array([*CLASSES * (patient_count // 2), *[NORMAL] * normal_slide_count])
    slide_means = np.zeros((len(labels), 12))
    slide_means[:, :2] = np.c_[signal * (labels == "MSI"), 8 * (labels == NORMAL)]
    return make_synthetic_bags(study, labels, slide_means, **options)


def select_methods(bags, *names):
    methods = standard_methods(bags) | comparators(bags)
    return {name: methods[name] for name in names}


def compute_auroc(bags, method_name):
    return cross_validate(select_methods(bags, method_name), bags, calls=False).aurocs().auroc.item()


def test_first_repeat_reproduces_the_cross_validation_of_the_study(tmp_path, training_config):
    cohort = write_tile_cohort(tmp_path, "a", LABELS)
    bags = preprocess_study(tmp_path, cohort, MSI_TARGET, training_config).bags("msi")
    methods, first_repeat = standard_methods(bags), bags.in_memory(100_000).dealt(1)
    expected, actual = (
        scores.table.pivot(index="patient", columns="method", values="score")
        for scores in (cross_validate(methods, bags), cross_validate(methods, first_repeat, calls=False))
    )
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-7, atol=1e-4)


@given(st.lists(st.integers(-1, 5), min_size=1, max_size=60), st.integers(1, 4), st.integers(0, 99))
def test_equal_bags_samples_every_patient_with_enough_tiles(study, patients, bag_size, seed):
    """Each slide has one tile. The slides of patient -1 are normal."""
    patients, indices = np.array(patients), range(len(patients))
    slides = pd.DataFrame({"patient": patients, "class": np.where(patients < 0, NORMAL, "MSI"), "n_tiles": 1})
    tiles = Tiles(None, pd.DataFrame({"slide_index": indices, "row": indices}))
    bags = Bags(None, None, "msi", CLASSES, slides, selected_tiles=tiles)
    sampled_rows = sample_equal_size_bags(bags, bag_size, np.random.default_rng(seed)).tiles.table.row
    expected = {patient: bag_size for patient in set(patients) - {-1} if sum(patients == patient) >= bag_size}
    assert pd.Series(patients[np.unique(sampled_rows)]).value_counts().to_dict() == expected


def test_bag_size_biases_only_max_pooling_on_whole_bags(study):
    bags = with_repeat_count(simulate_bags(study, 300, tile_counts=[20, 2] * 150), 2)
    _, summary = repeat_cross_validation(select_methods(bags, "sota_max", "default"), bags)
    aurocs = summary.set_index(["method", "bags"]).auroc
    assert aurocs["sota_max", "whole"] > 0.8
    assert aurocs["sota_max", "equal"] == pytest.approx(0.5, abs=0.07)
    assert aurocs["default", "whole"] == pytest.approx(0.5, abs=0.1)


def test_gain_of_a_single_repeat_matches_delong_with_doubled_variance(study):
    bags = with_repeat_count(simulate_bags(study, 120, signal=0.3), 1)
    methods = select_methods(bags, "sota_soft", "sota_max")
    _, summary = repeat_cross_validation(methods, bags)
    row = summary.query("method == 'sota_max' and bags == 'whole'").iloc[0]
    table = cross_validate(methods, bags, calls=False).table
    scores = table.pivot(index=["patient", "label"], columns="method", values="score").reset_index()
    expected = delong_test(scores.label, scores.sota_max, scores.sota_soft)
    assert row.auroc == pytest.approx(roc_auc_score(scores.label, scores.sota_max))
    assert row.gain == pytest.approx(expected["difference"])
    fixed_half_width = expected["difference"] - expected["difference_low"]
    assert row.gain - row.gain_low == pytest.approx(np.sqrt(2) * fixed_half_width, rel=0.01)


def test_permuting_labels_changes_only_tumor_slides(study):
    bags = simulate_bags(study, 120, signal=3, normal_slide_count=60)
    before = bags.slides
    after = bags.relabeled(np.random.default_rng(0).permutation(bags.labels)).dealt().slides
    assert after["class"].value_counts().to_dict() == before["class"].value_counts().to_dict()
    assert (after["class"] == NORMAL).equals(before["class"] == NORMAL)
    assert 0.3 < (after["class"] != before["class"])[before.tissue == "tumor"].mean() < 0.7
    assert after.groupby("patient").fold.nunique().max() == 1


def test_attention_concentrates_on_the_single_informative_tile(study):
    bags = simulate_bags(study, 900)
    table = bags.tiles.table
    is_informative = ((table.row % 8 == 0) & (table["class"] == "MSI")).to_numpy()
    bags.tiles.source.matrix[is_informative, :4] += 3
    scores = cross_validate(select_methods(bags, "attention"), bags, calls=False)
    assert scores.aurocs().auroc.item() > 0.95
    attention = np.concatenate(
        [softmax(scores.tile_probabilities[slide][:, -1]) for slide in bags.slides.index]
    )
    assert attention[is_informative].mean() > 3 / 8


@pytest.fixture(scope="module")
def batch_effect_bags(study):
    """Twelve single-class hospitals, each of which shifts one feature. The label shifts none."""
    bags = simulate_bags(study, 240, hospitals=[f"h{index % 12}" for index in range(240)])
    table = bags.tiles.table
    bags.tiles.source.matrix[table.row, table.slide_index % 12] += 3
    return bags


@pytest.mark.parametrize("repeat", [1, 2])
def test_repeated_hospital_folds_never_split_a_hospital(batch_effect_bags, repeat):
    slides = batch_effect_bags.dealt(repeat, "hospital").slides
    assert slides.groupby("hospital").fold.nunique().max() == 1


def test_hospital_folds_expose_a_batch_effect(batch_effect_bags):
    assert compute_auroc(batch_effect_bags, "sota_soft") > 0.95
    assert compute_auroc(batch_effect_bags.dealt(1, "hospital"), "sota_soft") < 0.75


def test_hospital_folds_are_refused_with_one_hospital_per_class(batch_effect_bags):
    with pytest.raises(InputError, match="No folds by hospital"):
        batch_effect_bags.assign_columns(hospital=batch_effect_bags.slides["class"]).dealt(1, "hospital")


@pytest.fixture
def cohort_with_sites(tmp_path):
    cohort = write_tile_cohort(tmp_path, "a", LABELS, normal_every=0) + 'hospital = "Site"'
    sites = [" Leeds", "LEEDS", "Aachen", "n/a", "Aachen", "Aachen"] * 3
    rows = [f"a{index:02},{label},{sites[index]}" for index, label in enumerate(LABELS)]
    (tmp_path / "a_clinical.csv").write_text("\n".join(["PATIENT,MSI,site", *rows]))
    return cohort


def test_hospital_names_are_read_from_the_table_and_normalized(tmp_path, cohort_with_sites, training_config):
    slides = preprocess_study(tmp_path, cohort_with_sites, MSI_TARGET, training_config).bags("msi").slides
    assert slides.hospital.value_counts().to_dict() == {"AACHEN": 9, "LEEDS": 6, "UNKNOWN": 3}


def test_conflicting_hospitals_of_a_patient_are_an_error(tmp_path, cohort_with_sites, training_config):
    replace_text(tmp_path / "a_clinical.csv", "a01,", "a00,MSI,York\na01,")
    with pytest.raises(InputError, match="conflicting values of Site for a00"):
        preprocess_study(tmp_path, cohort_with_sites, MSI_TARGET, training_config).bags("msi")
