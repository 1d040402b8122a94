"""Which patients train a generator, which audit it, and which test the classifiers."""

import pytest

from histoslam.constants import NORMAL
from histoslam.exceptions import InputError
from support.studies import MSI_TARGET, preprocess_study
from support.synthesis_studies import add_settings, make_synthesis_plan
from support.tile_cohorts import write_tile_cohort

TRAINING_COHORT_PATIENTS = {f"a{index:02}" for index in range(18)}


def get_patients(tiles):
    return set(tiles.table.patient)


@pytest.fixture(scope="module")
def generator_cohort_plan(tmp_path_factory, synthesis_config):
    directory = tmp_path_factory.mktemp("generator_cohort")
    cohort = write_tile_cohort(directory, "g", ["MSI", "MSS"] * 2, role="generator")
    return make_synthesis_plan(directory, cohort, add_settings(synthesis_config, "generator_cohorts = ['g']"))


def test_one_third_of_each_class_is_held_out(generator_cohort_plan):
    patient_counts = generator_cohort_plan.test.table.groupby("class").patient.nunique()
    assert patient_counts.to_dict() == {"MSI": 3, "MSS": 3}


def test_main_generator_trains_on_all_other_patients(generator_cohort_plan):
    main_recipe, _ = generator_cohort_plan.recipes
    expected = TRAINING_COHORT_PATIENTS - get_patients(generator_cohort_plan.test)
    assert get_patients(main_recipe.tiles) == expected


def test_generator_cohort_is_split_into_members_and_non_members(generator_cohort_plan):
    _, recipe = generator_cohort_plan.recipes
    assert len(get_patients(recipe.tiles)) == 2
    assert get_patients(recipe.tiles) | get_patients(recipe.non_member_tiles) == {"g00", "g01", "g02", "g03"}


def test_external_cohort_is_the_test_set_and_not_used_by_the_audit(tmp_path, synthesis_config):
    cohort = write_tile_cohort(tmp_path, "b", ["MSI", "MSS"] * 2, role="external")
    plan = make_synthesis_plan(tmp_path, cohort, synthesis_config)
    members, non_members = get_patients(plan.train), get_patients(plan.recipes[0].non_member_tiles)
    assert get_patients(plan.test) == {"b00", "b01", "b02", "b03"}
    assert len(members) == 14
    assert len(non_members) == 4
    assert members | non_members == TRAINING_COHORT_PATIENTS


@pytest.fixture(scope="module", params=["patient", "hospital"])
def fold_plan(request, tmp_path_factory, synthesis_config):
    """A plan with a generator per fold, for 36 patients of four hospitals."""
    directory = tmp_path_factory.mktemp("folds")
    cohort = write_tile_cohort(directory, "a", ["MSI", "MSS"] * 18, normal_every=3)
    settings = add_settings(synthesis_config, f"split = '{request.param}'")
    study = preprocess_study(directory, cohort + "hospital_pattern = 'a(.)'", MSI_TARGET, settings)
    return study.synthesis("msi")


def test_every_patient_is_tested_in_exactly_one_fold(fold_plan):
    tested_patients = [patient for fold in fold_plan.folds for patient in get_patients(fold.test)]
    assert sorted(tested_patients) == [f"a{index:02}" for index in range(36)]


def test_every_fold_has_a_generator_of_all_classes(fold_plan):
    assert [recipe.name for recipe in fold_plan.every_recipe] == ["default", "default-fold2", "default-fold3"]
    for recipe in fold_plan.every_recipe:
        assert set(recipe.tiles.table["class"]) == {"MSI", "MSS", NORMAL}


def test_generator_does_not_train_on_its_test_fold(fold_plan):
    column = fold_plan.settings.split
    for fold in fold_plan.folds:
        [recipe] = fold.recipes
        assert set(recipe.tiles.table[column]) & set(fold.test.table[column]) == set()


def test_non_members_are_other_patients_of_the_training_hospitals(fold_plan):
    for recipe in fold_plan.every_recipe:
        assert get_patients(recipe.tiles) & get_patients(recipe.non_member_tiles) == set()
        assert set(recipe.non_member_tiles.table.hospital) <= set(recipe.tiles.table.hospital)


def test_fidelity_encoder_must_differ_from_the_discriminators(tmp_path, synthesis_config):
    with pytest.raises(InputError, match=r"fidelity\.encoder must differ"):
        make_synthesis_plan(tmp_path, synthesis_config.replace("test_convnext", "test_resnet"))
