"""A stage is saved only if it is complete and from one run, in whatever order the cells were run."""

import json
import pickle
import shutil
from unittest.mock import Mock

import nbformat
import pytest

import histoslam as hs
from histoslam.config.paths import BUNDLED_PROJECT_DIRECTORY
from histoslam.exceptions import InputError
from histoslam.pipeline.runner import hash_notebook_source
from support.executors import execute_stub, run_goal
from support.feature_cohorts import write_feature_cohort
from support.notebooks import run_source
from support.runner_studies import MINIMAL_EVALUATION
from support.studies import MSI_TARGET, OUTCOME_TARGETS, preprocess_study, replace_text


def cross_validate_method(study, target="msi", **options):
    """Return one method by name, and its cross-validated scores."""
    bags = study.bags(target)
    method = hs.Method("default", fit=hs.linear_head, **options) if options else None
    methods = {"default": method or hs.standard_methods(bags)["default"]}
    return methods, hs.cross_validate(methods, bags)


def fill_stage(stage, methods, scores):
    hs.add_results(stage, scores)
    hs.save_models(stage, methods, scores.bags, scores.thresholds)
    return stage


def read_results(directory):
    paths = [*directory.glob("results/*.csv"), *directory.glob("results/msi/*/*.csv")]
    return {path: path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def trained_study(tmp_path_factory):
    """A study in which `msi` is trained, with the methods and scores of that training."""
    directory = tmp_path_factory.mktemp("interactive")
    cohorts = [
        write_feature_cohort(directory, name, count, role=role, tile_count=4, normal_every=0)
        for name, count, role in [("a", 24, "train"), ("b", 8, "external"), ("c", 8, "external")]
    ]
    study = preprocess_study(directory, *cohorts, MSI_TARGET, OUTCOME_TARGETS, MINIMAL_EVALUATION)
    methods, scores = cross_validate_method(study)
    fill_stage(study.stage("train", "msi"), methods, scores).save()
    return study, methods, scores


@pytest.fixture
def study(trained_study):
    """The trained study, whose settings and results are restored after the test."""
    study = trained_study[0]
    settings_text, backup = study.file.read_text(), study.file.with_name("backup")
    shutil.copytree(study.paths.results, backup)
    yield study
    study.file.write_text(settings_text)
    shutil.rmtree(study.paths.results)
    backup.rename(study.paths.results)


@pytest.fixture
def methods(trained_study):
    return trained_study[1]


@pytest.fixture
def scores(trained_study):
    return trained_study[2]


def test_recreated_stage_with_only_models_keeps_the_saved_tables(study, methods, scores):
    expected_results = read_results(study.file.parent)
    stage = study.stage("train", "msi")
    hs.save_models(stage, methods, scores.bags, scores.thresholds)
    with pytest.raises(InputError, match=r"add_results.*Rerun"):
        stage.save()
    assert read_results(study.file.parent) == expected_results
    assert study.finished("train", "msi")


def test_results_without_models_are_refused(study, scores):
    hs.add_results(stage := study.stage("train", "msi"), scores)
    with pytest.raises(InputError, match="save_models"):
        stage.save()


def test_recreated_stage_needs_the_unsaved_tables_of_its_predecessor(study, scores):
    first_stage = study.stage("figures")
    first_stage.table("first", scores.thresholds)
    stage = study.stage("figures")
    stage.table("second", scores.thresholds)
    with pytest.raises(InputError, match=r"first.*notebook 06"):
        stage.save()


def test_allow_partial_removes_a_table_of_an_earlier_run(study, scores):
    for name in ("first", "second"):
        stage = study.stage("figures")
        stage.table(name, scores.thresholds)
        stage.save(allow_partial=True)
    assert not (study.paths.results / "first.csv").exists()


def test_scores_of_another_target_are_refused(study, scores):
    with pytest.raises(InputError, match="'msi', not 'os'"):
        hs.add_results(study.stage("train", "os"), scores)


def test_scores_from_before_a_changed_setting_are_refused(study, scores):
    replace_text(study.file, "[evaluation]", "[evaluation]\nsensitivity = 0.6")
    with pytest.raises(InputError, match="from before"):
        hs.add_results(hs.open_study(study.file).stage("train", "msi"), scores)


def test_scores_from_before_reopening_an_unchanged_study_are_saved(study, methods, scores):
    expected_results = read_results(study.file.parent)
    fill_stage(hs.open_study(study.file).stage("train", "msi"), methods, scores).save()
    assert read_results(study.file.parent) == expected_results


def test_new_pooling_with_old_thresholds_is_refused(study, methods, scores):
    edited_method = hs.Method("default", fit=methods["default"].fit_function, pool=hs.vote_score)
    with pytest.raises(InputError, match=r"default.*cross_validate"):
        fill_stage(study.stage("train", "msi"), {"default": edited_method}, scores)
    assert study.finished("train", "msi")


def test_pooling_whose_global_variable_changed_is_refused(study):
    namespace = {"hs": hs, "POWER": 1}
    pool = run_source("lambda *arguments: hs.soft_score(*arguments) ** POWER", namespace)
    methods, scores = cross_validate_method(study, pool=pool)
    namespace["POWER"] = 2
    with pytest.raises(InputError, match=r"default.*cross_validate"):
        fill_stage(study.stage("train", "msi"), methods, scores)


def test_training_that_was_replaced_after_opening_cannot_be_read(study):
    trained = study.finished("train", "msi")
    fill_stage(study.stage("train", "msi"), *cross_validate_method(study, pool=hs.vote_score)).save()
    with pytest.raises(InputError, match="changed since"):
        hs.validate_externally(trained, study.bags("msi", "external"))


def test_validation_of_replaced_models_is_refused(study):
    stage = study.stage("external", "msi")
    hs.add_results(
        stage, hs.validate_externally(study.finished("train", "msi"), study.bags("msi", "external"))
    )
    fill_stage(study.stage("train", "msi"), *cross_validate_method(study, pool=hs.vote_score)).save()
    with pytest.raises(InputError, match=r"changed since.*notebook 03"):
        stage.save()


def test_validation_that_lacks_a_cohort_is_refused(study):
    stage, bags = study.stage("external", "msi"), study.bags("msi", "external")
    first_cohort = bags.where(bags.slides.cohort == "b")
    hs.add_results(stage, hs.validate_externally(study.finished("train", "msi"), first_cohort))
    with pytest.raises(InputError, match="cohorts c"):
        stage.save()


def test_run_of_one_target_names_the_stale_targets(study, capsys):
    replace_text(study.file, "[evaluation]", "[evaluation]\nsensitivity = 0.6")
    run_goal(study.file, "train", "score", executor=execute_stub)
    assert 'Run `make train TARGETS="msi"`' in capsys.readouterr().out


def test_text_below_the_exercises_keeps_the_notebook_digest(tmp_path):
    source = BUNDLED_PROJECT_DIRECTORY / "notebooks/02_training.ipynb"
    notebook = nbformat.read(source, 4)
    notebook.cells.append(nbformat.v4.new_markdown_cell("The AUROC is 0.8."))
    nbformat.write(notebook, tmp_path / source.name)
    assert hash_notebook_source(tmp_path / source.name) == hash_notebook_source(source)


def test_unpickled_study_has_the_methods_of_a_study(study):
    restored = pickle.loads(pickle.dumps(study))
    assert type(restored) is type(study)
    assert restored.slides.equals(study.slides)


def test_attributes_of_study_and_stage_neither_download_nor_lock(study, monkeypatch):
    for name in ("filelock.BaseFileLock.acquire", "socket.getaddrinfo", "socket.socket.connect"):
        monkeypatch.setattr(name, Mock(side_effect=AssertionError(f"{name} was called")))
    stage = hs.open_study(study.file).finished("train", "msi")
    assert stage.is_current
    assert stage.dependencies == []
    assert stage.slides.equals(stage.study.slides)


def test_model_of_a_number_is_valid_json_and_is_not_backed_up_when_saved_again(study):
    methods, scores = cross_validate_method(study, "score")
    for _ in range(2):
        fill_stage(study.stage("train", "score"), methods, scores).save()
    invalid_constants = []
    for path in study.paths.results.rglob("*.json"):
        json.loads(path.read_text(), parse_constant=invalid_constants.append)
    assert invalid_constants == []
    assert not (study.paths.results / "replaced").exists()
