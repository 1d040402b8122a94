"""GANs that train until they converge: notebooks 04, 05 and 07, an export, and the privacy audit."""

import io
import shutil
from contextlib import redirect_stdout
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import histoslam as hs
from histoslam.mil.tiles import Tiles
from histoslam.predict import predict
from histoslam.preprocessing.tile_store import store_images
from histoslam.synthesis.export import export_synthetic_cohort
from histoslam.synthesis.privacy import Auditor
from histoslam.synthesis.quiz import make_quiz
from histoslam.utils.image import resize_square
from support.executors import STAGE_NAMES, execute_in_process, execute_library_calls, run_goal
from support.images import CLASS_COLORS, simulate_tissue, write_image
from support.notebooks import load_function
from support.studies import MSI_TARGET, preprocess_study, replace_text, write_study
from support.synthesis_studies import (
    EXPECTED_PAPER_STEPS,
    SYNTHESIS_RESULTS,
    add_settings,
    read_correct_answers,
    set_iterations,
    write_answers,
    write_three_cohort_study,
)
from support.tile_cohorts import write_tile_cohort


def execute_synthesis_notebooks(source, executed, parameters):
    """Run the cells of notebooks 04, 05 and 07, and other stages through the library."""
    is_synthesis = STAGE_NAMES[source.stem] in ("generators", "classifiers", "quiz")
    executor = execute_in_process if is_synthesis else execute_library_calls
    executor(source, executed, parameters)


def read_table(study_directory, name):
    return pd.read_csv(study_directory / SYNTHESIS_RESULTS / f"{name}.csv")


@pytest.fixture(scope="module")
def first_run(tmp_path_factory, training_config, synthesis_config):
    """The goal `synthesis` on the study of three cohorts."""
    directory = tmp_path_factory.mktemp("synthesis")
    write_three_cohort_study(directory, training_config, synthesis_config)
    with redirect_stdout(io.StringIO()) as output:
        titles = run_goal(directory, "synthesis", executor=execute_synthesis_notebooks)
    return SimpleNamespace(directory=directory, titles=titles, output=output.getvalue())


@pytest.fixture
def study_copy(first_run, tmp_path):
    return hs.open_study(shutil.copytree(first_run.directory, tmp_path / "study"))


def test_synthesis_runs_its_notebooks_in_order(first_run):
    expected = ["01_preprocessing", "04_cgan_msi", "05_synthetic_training_msi", "07_observer_quiz_msi"]
    assert first_run.titles == expected


def test_second_run_executes_no_notebook(first_run):
    assert run_goal(first_run.directory, "synthesis", executor=execute_synthesis_notebooks) == []


def test_unanswered_quiz_is_reported_and_has_no_figure(first_run):
    assert "No one has answered the quiz yet" in first_run.output
    assert list(first_run.directory.glob("figures/msi_quiz/*.png")) == []


def test_training_set_table_lists_the_steps_of_each_protocol(first_run):
    runs = read_table(first_run.directory, "training_sets")
    steps = runs[runs.seed == 1].set_index(["protocol", "training_set"]).steps
    assert steps["paper"].to_dict() == EXPECTED_PAPER_STEPS
    assert set(steps["equal_steps"]) == {24}


def test_classifiers_are_tested_on_the_external_cohort(first_run):
    patients = read_table(first_run.directory, "patient_scores").patient
    assert set(patients) == {f"external{index:02}" for index in range(14)}


def test_aurocs_match_scikit_learn(first_run):
    soft_scores = read_table(first_run.directory, "patient_scores").query("method != 'sota'")
    groups = soft_scores.groupby(["protocol", "training_set", "seed"], sort=False)
    expected = [roc_auc_score(rows.label, rows.score) for _, rows in groups]
    assert read_table(first_run.directory, "training_sets").auroc.tolist() == pytest.approx(expected)


def test_classifiers_of_synthetic_tiles_separate_real_patients(first_run):
    runs = read_table(first_run.directory, "training_sets")
    assert runs.query("training_set == 'synthetic 60'").auroc.min() > 0.9


def test_fidelity_is_measured_for_real_tiles_and_both_generators(first_run):
    fidelity = read_table(first_run.directory, "fidelity")
    assert fidelity.architecture.tolist() == ["real", "default", "default"]
    assert fidelity.n.tolist() == [40, 40, 40]


def test_privacy_is_audited_for_both_generators(first_run):
    privacy = read_table(first_run.directory, "privacy")
    assert privacy.n_members.tolist() == [10, 10]
    assert privacy.n_non_members.tolist() == [4, 4]


def test_make_quiz_reproduces_the_notebooks_page(first_run, study_copy):
    plan = study_copy.synthesis("msi")
    expected = (first_run.directory / SYNTHESIS_RESULTS / "quiz/pages/default.html").read_text()
    assert make_quiz(plan, plan.recipes[0]).page.read_text() == expected


def test_report_scores_new_quiz_answers(study_copy):
    plan, observer = study_copy.synthesis("msi"), "=<b>test script, with a name that goes on for long"
    quiz = make_quiz(plan, plan.recipes[0])
    write_answers(study_copy, quiz, "a.json", ["real"] * 100, {"observer": observer})
    write_answers(study_copy, quiz, "b.json", read_correct_answers(quiz), {"observer": observer})
    titles = run_goal(study_copy.file, "report", "msi", executor=execute_synthesis_notebooks)
    assert titles[-1] == "07_observer_quiz_msi"
    scores = read_table(study_copy.paths.directory, "observers")
    assert scores.observer.tolist() == [f"'{observer}"] * 2  # escaped, since it starts like a formula
    assert scores.correct.tolist() == [50, 100]
    assert "Observers" in (study_copy.paths.report / "figures.html").read_text()


@pytest.fixture(scope="module")
def fold_study(tmp_path_factory, training_config, synthesis_config):
    """The directory of a study with normal tissue and a generator per fold, after the goal `synthesis`."""
    directory = tmp_path_factory.mktemp("folds")
    settings = add_settings(set_iterations(synthesis_config, 150), "split = 'patient'")
    settings = settings.replace("seeds = 2", "seeds = 1").replace("sizes = [20, 60]", "sizes = [150]")
    target = MSI_TARGET.replace('["MSS"]', '["-", "MSS"]')  # a spreadsheet parses "-" as a formula
    cohort = write_tile_cohort(directory, "internal", ["MSI", "MSS"] * 7, normal_every=1)
    write_study(directory, cohort, target, training_config, settings)
    run_goal(directory, "synthesis", executor=execute_synthesis_notebooks)
    return directory


def test_every_patient_is_scored_once_across_three_generators(fold_study):
    scores = read_table(fold_study, "patient_scores").query("protocol == 'default' and kind == 'synthetic'")
    assert sorted(scores.patient) == [f"internal{index:02}" for index in range(14)]
    assert scores.generator.nunique() == 3


def test_default_method_on_synthetic_patients_separates_real_patients(fold_study):
    comparisons = read_table(fold_study, "non_inferiority").set_index(["protocol", "training_set"])
    assert comparisons.auroc["default", "synthetic 150"] > 0.9


@pytest.fixture(scope="module")
def exported_study(fold_study, tmp_path_factory, training_config):
    """The directory of an export of `fold_study`, after training on it."""
    directory = tmp_path_factory.mktemp("exported")
    export_synthetic_cohort(
        hs.open_study(fold_study).synthesis("msi", as_trained=True), directory, per_class=60
    )
    exported_config = '[training]\nencoder = "test_resnet"\ninput_px = 32\n'
    replace_text(directory / "study.toml", exported_config, training_config)
    run_goal(directory, "train", "msi", executor=execute_library_calls)
    return directory


def test_export_is_a_study_that_trains_slam(exported_study):
    metrics = pd.read_csv(exported_study / "results/metrics.csv").set_index("method")
    assert metrics.n["slam"] == 12
    assert metrics.auroc["slam_soft"] > 0.9


def test_model_of_an_export_transfers_to_the_source_slides(exported_study, fold_study, tmp_path):
    slides = sorted(fold_study.glob("internal/internal0[01]-*"))
    table = predict(exported_study / "results/msi/model", slides, tmp_path / "out").set_index("slide")
    assert table.score["internal00-tumor"] > table.score["internal01-tumor"]
    assert table.n_tumor_tiles["internal00-normal"] < table.n_tumor_tiles["internal00-tumor"]


def test_default_generator_learns_the_color_of_each_class(fold_study):
    generator = hs.load_generator(fold_study / SYNTHESIS_RESULTS / "generators/default")
    for class_name, expected in {"MSI": CLASS_COLORS["MSI"], "-/MSS": CLASS_COLORS["MSS"]}.items():
        assert generator.sample(class_name, 50).mean(axis=(0, 1, 2)) == pytest.approx(expected, abs=35)


def test_audit_detects_an_overfitted_generator(tmp_path, synthesis_config):
    """The generator is notebook 04's small GAN, which sees the tiles only through its discriminator."""
    cohort = write_tile_cohort(tmp_path, "a", ["MSI", "MSS"] * 9, normal_every=0)
    tissue = simulate_tissue(8, 9, seed=5)
    for index, path in enumerate(sorted(tmp_path.glob("a/*/*.jpg"))):
        top, left = index // 9 * 512, index % 9 * 512
        write_image(path, resize_square(tissue[top : top + 256, left : left + 256], 32))
    plan = preprocess_study(tmp_path, cohort, MSI_TARGET, synthesis_config).synthesis("msi")
    [recipe] = plan.recipes
    samples = load_function("04", "train_overfitted_gan", torch=torch)(recipe.tiles[::12].images(32))
    store_images(plan.study.paths.get_store_path("overfitted"), [samples])
    synthetic = pd.DataFrame({"store": "overfitted", "patient": "", "tile": range(len(samples))})
    result, _, _ = Auditor(plan, recipe).audit_tiles(Tiles(plan.source, synthetic))
    assert result["near_copy_share"] > 0.8
    assert result["audit"].startswith("fired")
